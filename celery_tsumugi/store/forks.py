"""Keeps SQLite away from ``fork()``.

SQLite tracks its file locks in process memory. A pool child that is forked while another thread
uses a database inherits locks that nobody in it will release.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from weakref import WeakMethod

_lock = threading.RLock()
_before_fork: list[WeakMethod[Callable[[], None]]] = []


def between_forks(before_fork: Callable[[], None] | None = None) -> AbstractContextManager[object]:
    """A lock that no fork happens under. ``before_fork``, a method, is called under it."""
    if before_fork:
        _before_fork.append(WeakMethod(before_fork, _before_fork.remove))
    return _lock


def _prepare() -> None:
    _lock.acquire()
    for reference in list(_before_fork):
        if method := reference():
            method()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
