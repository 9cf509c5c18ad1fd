"""Follows an ``apply_async`` that leaves its work to Django's ``transaction.on_commit``."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

Callback = Callable[[], object]


class Transactions:
    """The transactions that are open in this thread, before ``apply_async`` is called."""

    def __init__(self, connections: Iterable[Any]) -> None:
        self._open = [(c, len(c.run_on_commit)) for c in connections if c.in_atomic_block]

    @classmethod
    def of_this_thread(cls) -> "Transactions":
        return cls(_connections())

    def has_callbacks(self) -> bool:
        return any(connection.run_on_commit[count:] for connection, count in self._open)

    def take_over(self, on_commit: Callable[[Callback], None], on_rollback: Callback) -> bool:
        """Hands the callbacks that were registered since to ``on_commit``. False if none was."""
        for connection, count in self._open:
            if added := connection.run_on_commit[count:]:
                # The override's savepoints are those of the first.
                savepoints = added[0][0]
                pending = _Pending([entry[1] for entry in added], on_commit, on_rollback)
                connection.run_on_commit[count:] = [(savepoints, pending.commit, True)]
                return True
        return False


NO_TRANSACTIONS = Transactions(())


class _Pending:
    """Django tells nobody of a rollback, but it then lets go of the callbacks."""

    def __init__(
        self,
        callbacks: list[Callback],
        on_commit: Callable[[Callback], None],
        on_rollback: Callback,
    ) -> None:
        self._commit = partial(on_commit, partial(_call_all, callbacks))
        self._dropped = weakref.finalize(self, _report, os.getpid(), on_rollback)
        self._dropped.atexit = False

    def commit(self) -> None:
        self._dropped.detach()
        self._commit()


def is_any_open() -> bool:
    return any(connection.in_atomic_block for connection in _connections())


def close_connections() -> None:
    """Django leaves that to whoever has made a thread."""
    for connection in _connections():
        connection.close()


def _connections() -> list[Any]:
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        return list(db.connections.all(initialized_only=True))
    return []


def _call_all(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()


def _report(pid: int, on_rollback: Callback) -> None:
    # This thread is in the middle of Django's rollback, and the store may be on its connection.
    if pid == os.getpid():
        threading.Thread(target=on_rollback, name="tsumugi-rollback").start()
