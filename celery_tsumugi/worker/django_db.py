"""The SQL stores behind django-celery-results' ``django-db`` backend.

They use the settings of Django's connection, but connections of their own: a run's state must not
wait for the caller's transaction, nor be rolled back with it.
"""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections, router, transaction
from django_celery_results.models import TaskResult
from sqlalchemy import NullPool, create_engine

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.store import Store
from celery_tsumugi.store.postgres import PostgresStore
from celery_tsumugi.store.sqlite import SQLiteStore
from celery_tsumugi.worker.sql_engines import POSTGRES_POOL, POSTGRES_TIMEOUTS


def open_django_store(prefix: str) -> Store:
    alias = router.db_for_write(TaskResult)
    vendor = connections[alias].vendor
    if vendor == "sqlite":
        return _DjangoSQLiteStore(alias, prefix)
    if vendor != "postgresql":
        raise ConfigurationError(
            f"runs cannot be kept in Django's {vendor} database. Use SQLite or PostgreSQL, "
            "or set tsumugi_store_url (CELERY_TSUMUGI_STORE_URL)."
        )
    database = connections[alias].Database
    # Idle connections would keep Django's test runner from dropping its database.
    testing = hasattr(sys.modules.get("django.core.mail"), "outbox")
    pool: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "poolclass": NullPool}
    engine = create_engine(
        f"postgresql+{database.__name__}://",
        creator=lambda: _connect_postgres(alias),
        **(pool if testing else POSTGRES_POOL),
    )
    return PostgresStore(engine, prefix)


def _connect_postgres(alias: str) -> Any:
    django_connection = connections[alias]
    parameters = POSTGRES_TIMEOUTS | django_connection.get_connection_params()
    # Django's adapters and cursors serve its ORM.
    parameters.pop("context", None)
    parameters.pop("cursor_factory", None)
    return django_connection.Database.connect(**parameters)


class _DjangoSQLiteStore(SQLiteStore):
    """SQLite has one writer, so inside the caller's transaction there is no choice but to join."""

    def __init__(self, alias: str, prefix: str) -> None:
        super().__init__(self._connect_like_django, prefix)
        self._alias = alias

    def _connect_like_django(self) -> sqlite3.Connection:
        connection: sqlite3.Connection = sqlite3.connect(
            **connections[self._alias].get_connection_params()
        )
        return connection

    @contextmanager
    def _isolated(self, writes: bool) -> Iterator[sqlite3.Connection]:
        django_connection = connections[self._alias]
        if django_connection.in_atomic_block or django_connection.is_in_memory_db():
            with transaction.atomic(self._alias):
                yield django_connection.connection
        else:
            with super()._isolated(writes) as connection:
                yield connection
