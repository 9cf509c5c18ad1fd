"""Stands in for the settings that ``apply_async`` reads at every call.

Celery finds a default only after six misses, each of which raises. Its five look-ups are nearly
half the time of a call that sends nothing, and no option spares them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery.app.utils import Settings

_READ_BY_EACH_CALL = "task_send_sent_event", "task_repr_maxlevels", "broker_pool_acquire_timeout"


class KnownSettings:
    """Remembers what Celery has looked up in one app's ``conf``, until that is written to."""

    def __init__(self, conf: Settings) -> None:
        self.conf = conf
        self._known: tuple[dict[str, Any], dict[str, Any]] = {}, {}

    def get(self, name: str) -> Any:
        # They are replaced as a pair, since threads share them.
        changes, values = self._known
        if changes != self.conf.changes:
            changes, values = self._known = dict(self.conf.changes), {}
        if name not in values:
            values[name] = self.conf.__getattr__(name)
        return values[name]


# It is set while a node's message is made.
known_settings: ContextVar[KnownSettings | None] = ContextVar("tsumugi_settings", default=None)


def patch(is_recording: Callable[[], bool]) -> None:
    for name in _READ_BY_EACH_CALL:
        setattr(Settings, name, property(partial(_setting, name)))
    Settings.task_always_eager = property(
        lambda conf: not is_recording() and _setting("task_always_eager", conf)
    )


def _setting(name: str, conf: Settings) -> Any:
    known = known_settings.get()
    return known.get(name) if known and known.conf is conf else conf.__getattr__(name)
