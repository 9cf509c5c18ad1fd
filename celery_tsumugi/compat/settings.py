"""Stands in for the settings that ``apply_async`` reads at every call.

Celery finds a default only after six misses, each of which raises. Its five look-ups are about
a third of the time of a call that sends nothing, and no option spares them. So while we make a
message, a setting that has just been found to have its default is not looked up again.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from operator import is_
from typing import Any, TypeVar

from celery.app.defaults import DEFAULTS
from celery.app.utils import Settings

T = TypeVar("T")

_READ_BY_EACH_CALL = "task_send_sent_event", "task_repr_maxlevels", "broker_pool_acquire_timeout"
# A write to `app.conf` is seen at once, and a change in its source after this many seconds.
_MAX_AGE = 0.1


class _Lookup:
    """A look-up that has found the default, and for how long that holds."""

    def __init__(self, conf: Settings) -> None:
        self._conf, self._written = conf, list(conf.changes.values())
        self._expires_at = time.monotonic() + _MAX_AGE

    def holds_for(self, conf: Settings) -> bool:
        if conf is not self._conf or time.monotonic() >= self._expires_at:
            return False
        # By identity, since `==` would run the code of users' values.
        written = list(conf.changes.values())
        return len(written) == len(self._written) and all(map(is_, written, self._written))


_latest: dict[str, _Lookup] = {}
_is_our_message = ContextVar("tsumugi_is_our_message", default=False)


def with_recent_settings(make_message: Callable[[], T]) -> T:
    token = _is_our_message.set(True)
    try:
        return make_message()
    finally:
        _is_our_message.reset(token)


def patch(recorder: Callable[[], object]) -> None:
    """Installs the properties.

    `task_always_eager` also reads as false while ``recorder`` returns a recorder. Otherwise the
    canvas that is being recorded would run its tasks, and send nothing to record.
    """
    for name in DEFAULTS.keys() & _READ_BY_EACH_CALL:
        setattr(Settings, name, property(partial(_setting, name)))
    Settings.task_always_eager = property(
        lambda conf: recorder() is None and _setting("task_always_eager", conf)
    )


def _setting(name: str, conf: Settings) -> Any:
    if not _is_our_message.get():
        return conf.__getattr__(name)
    if (latest := _latest.get(name)) and latest.holds_for(conf):
        return DEFAULTS[name]
    # It comes first, so that a write by another thread meanwhile outdates it.
    lookup = _Lookup(conf)
    if (value := conf.__getattr__(name)) is DEFAULTS[name]:
        _latest[name] = lookup
    return value
