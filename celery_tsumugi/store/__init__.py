"""Defines the contract of a store.

A store holds text cells and ordered sets, and knows no flow rules. It has one atomic operation,
which ``model/transaction.py`` describes. ``tests/store/test_contract.py`` runs on every store.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from celery_tsumugi.errors import ConfigurationError, StoreUnavailableError
from celery_tsumugi.model.transaction import Reply, Transaction

# A store raises these while it can serve no transaction. Workers wait and try again.
OUTAGES = (StoreUnavailableError, ConfigurationError)

# A server that stays silent for this many seconds counts as unavailable.
TIMEOUT = 10
# A URL's options or a large commit may extend the timeout up to this.
LONGEST_TIMEOUT = 30


class UnsupportedStoreError(ValueError):
    """A well-formed URL of something that cannot be a store. The message quotes no credentials."""


class Store(Protocol):
    def transact(self, transaction: Transaction) -> Reply:
        """Takes effect as a whole or not at all. It raises one of three errors.

        `StoreUnavailableError`: the trouble may pass, and it may or may not have committed.
        `ConfigurationError`: the store refuses until an operator fixes it. Nothing was written.
        `StoreRefusedError`: this transaction cannot succeed, but others can. Nothing was written.
        """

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
