"""The SQL stores behind Celery's ``db+`` backend."""

import sqlite3
from typing import Any

from celery import Celery
from celery.utils.imports import symbol_by_name
from sqlalchemy import Engine, NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.store import Store, UnfitStoreError
from celery_tsumugi.store.postgres import PostgresStore
from celery_tsumugi.store.sqlite import SQLiteStore

# A server that stays silent for ten seconds counts as away.
POSTGRES_TIMEOUTS = {"connect_timeout": 10, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
POSTGRES_POOL = {
    "isolation_level": "AUTOCOMMIT",
    "pool_size": 4,
    "max_overflow": 4,
    "pool_reset_on_return": None,
    "pool_use_lifo": True,
}


def open_sql_store(app: Celery, url: str, settings: Settings) -> Store:
    """Raises ``ValueError`` for a URL that cannot serve."""
    # The options of the backend's engine are not meant for another database.
    inherits = settings.store_url is None
    try:
        engine = _create_engine(url, app.conf.database_engine_options if inherits else None)
    except ArgumentError as error:
        raise ValueError(error) from None
    except ImportError as error:
        raise ConfigurationError(f"{error}; install celery-tsumugi's `postgres` extra") from error
    if inherits and (callback := app.conf.database_engine_callback):
        symbol_by_name(callback)(engine)
    prefix = f"{settings.namespace}:"
    if engine.name == "postgresql":
        return PostgresStore(engine, prefix)
    return SQLiteStore(lambda: _detached_connection(engine), prefix)


def _create_engine(url: str, given: dict[str, Any] | None) -> Engine:
    parsed = make_url(url)
    options = {k: v for k, v in (given or {}).items() if not k.startswith(("pool", "max_overflow"))}
    connect_args = options.pop("connect_args", {})
    dialect = parsed.get_backend_name()
    if dialect == "postgresql":
        timeouts = {k: v for k, v in POSTGRES_TIMEOUTS.items() if k not in parsed.query}
        return create_engine(
            parsed, connect_args=timeouts | connect_args, **options | POSTGRES_POOL
        )
    if dialect != "sqlite":
        raise UnfitStoreError(f"{dialect} is not supported")
    if parsed.database in (None, "", ":memory:"):
        raise UnfitStoreError("workers cannot share an SQLite database in memory")
    connect_args = {**connect_args, "check_same_thread": False}
    return create_engine(parsed, connect_args=connect_args, poolclass=NullPool, **options)


def _detached_connection(engine: Engine) -> sqlite3.Connection:
    try:
        pooled: Any = engine.raw_connection()
    except DBAPIError as error:
        raise sqlite3.OperationalError(str(error.orig)) from error
    connection: sqlite3.Connection = pooled.dbapi_connection
    pooled.detach()
    return connection
