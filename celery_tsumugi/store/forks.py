"""Makes ``fork()`` wait until our threads, and SQLite, hold no locks.

A pool's new process inherits every lock that another thread holds, and nobody in it will release
that. SQLite tracks its file locks in process memory, and each of kombu's cached properties has one
lock for all instances.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from weakref import WeakKeyDictionary, WeakMethod

# A guarded block that takes longer is waiting for a server or a callback, which may never end.
_LONGEST_WAIT = 1.0

_lock = threading.RLock()
# A fork holds it throughout, so that no thread makes a guard that it has not seen.
_joining = threading.RLock()
_before_fork: list[WeakMethod[Callable[[], None]]] = []
_guards: WeakKeyDictionary["ForkGuard", None] = WeakKeyDictionary()
_paused: list["ForkGuard"] = []
_guarded = ContextVar("tsumugi_guarded", default=False)


def fork_lock(before_fork: Callable[[], None] | None = None) -> AbstractContextManager[object]:
    """A lock that no fork happens under. ``before_fork``, a method, is called under it."""
    if before_fork:
        _before_fork.append(WeakMethod(before_fork, _before_fork.remove))
    return _lock


def is_worker_thread() -> bool:
    """Whether the caller is one of the worker's own threads."""
    return _guarded.get()


class ForkGuard:
    """A worker's thread enters this for each piece of work. A fork waits for it to leave."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._began = 0.0
        with _joining:
            _guards[self] = None

    def __enter__(self) -> None:
        self._began = time.monotonic()
        self._lock.acquire()
        _guarded.set(True)

    def __exit__(self, *_: object) -> None:
        _guarded.set(False)
        self._lock.release()

    def resume(self) -> None:
        self._lock.release()

    def pause(self) -> bool:
        while not self._lock.acquire(timeout=0.01):
            if time.monotonic() > self._began + _LONGEST_WAIT:
                return False
        return True


def _prepare() -> None:
    _joining.acquire()
    # The oldest guard is taken last. It is the renewer's, which must not pause for long.
    paused = [guard for guard in reversed(list(_guards)) if guard.pause()]
    _lock.acquire()
    _paused[:] = paused
    for reference in list(_before_fork):
        if method := reference():
            method()


def _after_in_parent() -> None:
    while _paused:
        _paused.pop().resume()
    _lock.release()
    _joining.release()


def _after_in_child() -> None:
    _guards.clear()
    _joining._at_fork_reinit()  # type: ignore[attr-defined]
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
