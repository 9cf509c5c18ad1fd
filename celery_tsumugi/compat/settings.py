"""Stands in for the settings that ``apply_async`` reads at every call.

Celery finds a default only after six misses, each of which raises. Its five look-ups are about
a third of the time of a call that sends nothing, and no option spares them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery.app.utils import Settings

_READ_BY_EACH_CALL = "task_send_sent_event", "task_repr_maxlevels", "broker_pool_acquire_timeout"


class KnownSettings:
    """What Celery has looked up in one app's ``conf``."""

    def __init__(self, conf: Settings) -> None:
        self.conf, self._changes = conf, dict(conf.changes)
        self.values: dict[str, Any] = {}

    @property
    def is_outdated(self) -> bool:
        """Whether ``conf`` has been written to since."""
        return bool(self._changes != self.conf.changes)


# It is set while a carried node's message is made.
known_settings: ContextVar[KnownSettings | None] = ContextVar("tsumugi_settings", default=None)


def patch(is_recording: Callable[[], bool]) -> None:
    for name in _READ_BY_EACH_CALL:
        setattr(Settings, name, property(partial(_setting, name)))
    Settings.task_always_eager = property(
        lambda conf: not is_recording() and _setting("task_always_eager", conf)
    )


def _setting(name: str, conf: Settings) -> Any:
    known = known_settings.get()
    if known is None or known.conf is not conf:
        return conf.__getattr__(name)
    if name not in known.values:
        known.values[name] = conf.__getattr__(name)
    return known.values[name]
