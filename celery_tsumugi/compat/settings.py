"""Stands in for the settings that ``apply_async`` reads at every call.

Celery finds a default only after six misses, each of which raises. Its five look-ups are about
a third of the time of a call that sends nothing, and no option spares them. So the messages that
we make in quick succession share them. Any other reader gets Celery's own look-up.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from celery.app.utils import Settings

T = TypeVar("T")

_READ_BY_EACH_CALL = "task_send_sent_event", "task_repr_maxlevels", "broker_pool_acquire_timeout"
# A write to `app.conf` is seen at once, and a change in its source after this many seconds.
_MAX_AGE = 0.1


class _Known:
    """What Celery has looked up in one app's ``conf``."""

    def __init__(self, conf: Settings) -> None:
        self.conf, self._changes = conf, dict(conf.changes)
        self._expires_at = time.monotonic() + _MAX_AGE
        self.values: dict[str, Any] = {}

    def is_valid_for(self, conf: Settings) -> bool:
        is_recent = conf is self.conf and time.monotonic() < self._expires_at
        return is_recent and self._changes == conf.changes


_latest: _Known | None = None
_in_use: ContextVar[_Known | None] = ContextVar("tsumugi_settings", default=None)


def with_recent_settings(conf: Settings, make_message: Callable[[], T]) -> T:
    global _latest
    if not (_latest and _latest.is_valid_for(conf)):
        _latest = _Known(conf)
    token = _in_use.set(_latest)
    try:
        return make_message()
    finally:
        _in_use.reset(token)


def patch(recorder: Callable[[], object]) -> None:
    for name in _READ_BY_EACH_CALL:
        setattr(Settings, name, property(partial(_setting, name)))
    Settings.task_always_eager = property(
        lambda conf: recorder() is None and _setting("task_always_eager", conf)
    )


def _setting(name: str, conf: Settings) -> Any:
    known = _in_use.get()
    if known is None or known.conf is not conf:
        return conf.__getattr__(name)
    if name not in known.values:
        known.values[name] = conf.__getattr__(name)
    return known.values[name]
