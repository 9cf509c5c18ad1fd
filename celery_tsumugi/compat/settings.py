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

# While a node's message is made: its app's `conf`, and the values that need no look-up.
known_settings: ContextVar[tuple[Any, dict[str, Any]]] = ContextVar("tsumugi_known_settings")


def patch(is_recording: Callable[[], bool]) -> None:
    for name in _READ_BY_EACH_CALL:
        setattr(Settings, name, property(partial(_setting, name)))
    Settings.task_always_eager = property(
        lambda conf: not is_recording() and _setting("task_always_eager", conf)
    )


def _setting(name: str, conf: Any) -> Any:
    owner, known = known_settings.get((None, {}))
    if owner is not conf:
        return conf.__getattr__(name)
    if name not in known:
        known[name] = conf.__getattr__(name)
    return known[name]
