"""Keeps our threads, and SQLite, away from ``fork()``.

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

# A turn that takes longer is waiting for a server or a callback, which may never end.
_LONGEST_TURN = 1.0

_lock = threading.RLock()
_before_fork: list[WeakMethod[Callable[[], None]]] = []
_turns: WeakKeyDictionary["ForkGuard", None] = WeakKeyDictionary()
_paused: list["ForkGuard"] = []
_in_turn = ContextVar("tsumugi_in_turn", default=False)


def fork_lock(before_fork: Callable[[], None] | None = None) -> AbstractContextManager[object]:
    """A lock that no fork happens under. ``before_fork``, a method, is called under it."""
    if before_fork:
        _before_fork.append(WeakMethod(before_fork, _before_fork.remove))
    return _lock


def is_worker_thread() -> bool:
    """Whether the caller is one of the worker's own threads."""
    return _in_turn.get()


class ForkGuard:
    """Entered for each short stretch of one thread's work. A fork waits for its end."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._began = 0.0
        _turns[self] = None

    def __enter__(self) -> None:
        self._began = time.monotonic()
        self._lock.acquire()
        _in_turn.set(True)

    def __exit__(self, *_: object) -> None:
        _in_turn.set(False)
        self._lock.release()

    def resume(self) -> None:
        self._lock.release()

    def pause(self) -> bool:
        while not self._lock.acquire(timeout=0.01):
            if time.monotonic() > self._began + _LONGEST_TURN:
                return False
        return True


def _prepare() -> None:
    # The oldest last: that is the renewer's, which must not pause for long.
    paused = [turns for turns in reversed(list(_turns)) if turns.pause()]
    _lock.acquire()
    _paused[:] = paused
    for reference in list(_before_fork):
        if method := reference():
            method()


def _go_on_in_parent() -> None:
    while _paused:
        _paused.pop().resume()
    _lock.release()


def _go_on_in_child() -> None:
    _turns.clear()
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare, after_in_parent=_go_on_in_parent, after_in_child=_go_on_in_child
    )
