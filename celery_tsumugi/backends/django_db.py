"""The SQL stores behind django-celery-results' ``django-db`` backend.

They use the settings of Django's connection, but connections of their own: a run's state must not
wait for the caller's transaction, nor be rolled back with it. Under Django's test runner, runs go
to the test database and end with their test, like any other rows.
"""

import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections, router, transaction
from django.db.models.signals import post_migrate

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.store import Store
from celery_tsumugi.store.postgres.connections import CONNECT_DEFAULTS, Connections
from celery_tsumugi.store.postgres.store import PostgresStore
from celery_tsumugi.store.sqlite import SQLiteStore

_TABLES = {"tsumugi_cells", "tsumugi_members"}


def open_django_store(prefix: str) -> Store:
    if not apps.models_ready:
        raise ConfigurationError("the django-db store needs Django: call django.setup() first")
    alias = DEFAULT_DB_ALIAS
    if apps.is_installed("django_celery_results"):
        alias = router.db_for_write(apps.get_model("django_celery_results", "TaskResult"))
    if (vendor := connections[alias].vendor) not in ("sqlite", "postgresql"):
        raise ConfigurationError(
            f"runs cannot be kept in Django's {vendor} database. Use SQLite or PostgreSQL, "
            "or set tsumugi_store_url (CELERY_TSUMUGI_STORE_URL)."
        )
    kind = _DjangoSQLiteStore if vendor == "sqlite" else _DjangoPostgresStore
    return _DjangoStore(alias, lambda: kind(alias, prefix))


def _is_testing() -> bool:
    """Whether ``setup_test_environment()`` is in force, as under Django's and pytest's runners."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


class _DjangoStore:
    """Follows the alias, which the test runner points at another database once apps are loaded."""

    def __init__(self, alias: str, open_store: Callable[[], Store]) -> None:
        self._alias = alias
        self._open = open_store
        self._store, self._opened_for = open_store(), self._database()
        post_migrate.connect(self._on_flush)

    def transact(self, transaction: Transaction) -> Reply:
        return self._current().transact(transaction)

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        return self._current().listen(channel)

    def describe(self) -> tuple[str, dict[str, str | None]]:
        return self._current().describe()

    def close(self) -> None:
        self._store.close()

    def _database(self) -> tuple[str, bool]:
        return str(connections[self._alias].settings_dict["NAME"]), _is_testing()

    def _current(self) -> Store:
        if (database := self._database()) != self._opened_for:
            self._store.close()
            self._store, self._opened_for = self._open(), database
        return self._store

    def _on_flush(self, using: str, **details: Any) -> None:
        """A TransactionTestCase ends with a flush, which knows only the tables of models."""
        # A flush sends the same signal as a migration, but with no plan.
        if _is_testing() and using == self._alias and "plan" not in details:
            connection = connections[using]
            with connection.cursor() as cursor:
                for table in _TABLES.intersection(connection.introspection.table_names(cursor)):
                    cursor.execute(f"DELETE FROM {table}")


class _DjangoPostgresStore(PostgresStore):
    def __init__(self, alias: str, prefix: str) -> None:
        self._alias = alias
        driver = self._django.Database
        # Idle connections would keep Django's test runner from dropping its database.
        pooled = Connections(driver, self._connect_like_django, keeps_idle=not _is_testing())
        role = self._django.settings_dict["OPTIONS"].get("assume_role")
        super().__init__(driver, pooled, prefix, role)

    @property
    def _django(self) -> Any:
        return connections[self._alias]

    def _connect_like_django(self) -> Any:
        parameters = CONNECT_DEFAULTS | self._django.get_connection_params()
        # These serve Django's ORM.
        for name in "context", "cursor_factory", "prepare_threshold":
            parameters.pop(name, None)
        return self._django.Database.connect(**parameters)

    def _execute(self, preamble: str, statement: str, *parameters: object) -> Any:
        if not any(block._from_testcase for block in self._django.atomic_blocks):
            return super()._execute(preamble, statement, *parameters)
        # This transaction has begun, with the role and the isolation that Django gave it.
        with transaction.atomic(self._alias):
            return self._connections.ask(self._django.connection, statement, parameters)


class _DjangoSQLiteStore(SQLiteStore):
    """SQLite has one writer, so inside the caller's transaction there is no choice but to join."""

    def __init__(self, alias: str, prefix: str) -> None:
        def connect() -> Any:
            return sqlite3.connect(**connections[alias].get_connection_params())

        super().__init__(connect, prefix)
        self._alias = alias

    @contextmanager
    def _isolated(self, writes: bool) -> Iterator[sqlite3.Connection]:
        django_connection: Any = connections[self._alias]
        if not (django_connection.in_atomic_block or django_connection.is_in_memory_db()):
            with super()._isolated(writes) as connection:
                yield connection
            # An open connection would leave its journal behind when the test database is deleted.
            if _is_testing():
                self.close()
            return
        try:
            with transaction.atomic(self._alias):
                yield django_connection.connection
        except OperationalError as error:
            raise sqlite3.OperationalError(str(error)) from error
