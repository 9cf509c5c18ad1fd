"""Stores: cells, ordered sets and one atomic operation. They know no flow rules."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from celery_tsumugi.model.transaction import Reply, Transaction


class Store(Protocol):
    def transact(self, transaction: Transaction) -> Reply:
        """Raises `StoreUnavailableError`, in which case it may or may not have committed."""

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        """Gives a function that waits for a notification, for at most so many seconds.

        It may return early, and notifications may be lost: they are only a hint.
        """

    def close(self) -> None:
        """Releases connections. A later call opens new ones."""
