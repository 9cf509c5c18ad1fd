"""Stores: cells, ordered sets and one atomic operation. They know no flow rules."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from celery_tsumugi.model.transaction import Reply, Transaction


class UnfitStoreError(ValueError):
    """A well-formed URL of something that cannot be a store. The message quotes no credentials."""


class Store(Protocol):
    def transact(self, transaction: Transaction) -> Reply:
        """Raises `StoreUnavailableError`, in which case it may or may not have committed."""

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        """Gives a function that waits for a notification, for at most so many seconds.

        It may return early, and notifications may be lost: they are only a hint.
        """

    def close(self) -> None:
        """Releases connections. A later call opens new ones."""

    def describe(self) -> tuple[str, dict[str, str | None]]:
        """The kind of store, and the settings that decide whether it keeps what it acknowledged.

        A setting that the server hides is None. Raises `StoreUnavailableError`.
        """
