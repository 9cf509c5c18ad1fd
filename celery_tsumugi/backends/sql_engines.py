"""Opens the SQL stores behind Celery's ``db+`` backend. SQLAlchemy only makes the connections."""

from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery import Celery
from celery.utils.imports import symbol_by_name
from sqlalchemy import create_engine, event
from sqlalchemy.engine import Engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError
from sqlalchemy.pool import NullPool

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.store import TIMEOUT, Store, UnsupportedStoreError
from celery_tsumugi.store.postgres.connections import CONNECT_DEFAULTS, Connections
from celery_tsumugi.store.postgres.store import PostgresStore
from celery_tsumugi.store.postgres.watchdog import Watch
from celery_tsumugi.store.sqlite import SQLiteStore

# Holds the watchdog's timeout until the connection that is being made is ready.
_connecting: ContextVar[ExitStack] = ContextVar("tsumugi_connecting")


def open_sql_store(app: Celery, url: str, settings: Settings) -> Store:
    """Raises ``ValueError`` for a URL that cannot serve."""
    # The options of the backend's engine are not meant for another database.
    inherits = settings.store_url is None
    try:
        engine = _create_engine(url, app.conf.database_engine_options if inherits else None)
    except NoSuchModuleError:
        raise UnsupportedStoreError(
            "SQLAlchemy does not know its driver (psycopg needs SQLAlchemy 2; 1.4 has psycopg2)"
        ) from None
    except ArgumentError as error:
        raise ValueError(error) from None
    except ImportError as error:
        raise ConfigurationError(f"{error}; install celery-tsumugi's `postgres` extra") from error
    if inherits and (callback := app.conf.get("database_engine_callback")):
        symbol_by_name(callback)(engine)
    prefix = f"{settings.namespace}:"
    if engine.name == "postgresql":
        event.listen(engine, "connect", _watch, insert=True)
        driver: Any = engine.dialect.dbapi
        return PostgresStore(driver, Connections(driver, partial(_connect, engine)), prefix)
    return SQLiteStore(partial(_connect, engine), prefix)


def _create_engine(url: str, given: dict[str, Any] | None) -> Engine:
    parsed = make_url(url)
    options = {k: v for k, v in (given or {}).items() if not k.startswith(("pool", "max_overflow"))}
    connect_args = options.pop("connect_args", {})
    dialect = parsed.get_backend_name()
    if dialect == "postgresql":
        if (driver := parsed.get_driver_name()) not in ("psycopg", "psycopg2"):
            raise UnsupportedStoreError(
                f"the driver {driver} is not supported; psycopg and psycopg2 are"
            )
        defaults = {k: v for k, v in CONNECT_DEFAULTS.items() if k not in parsed.query}
        connect_args = defaults | connect_args | {"client_encoding": "UTF8"}
        options.pop("client_encoding", None)
        options["isolation_level"] = "AUTOCOMMIT"
        return create_engine(parsed, connect_args=connect_args, poolclass=NullPool, **options)
    if dialect != "sqlite":
        raise UnsupportedStoreError(f"{dialect} is not supported")
    if parsed.database in (None, "", ":memory:"):
        raise UnsupportedStoreError("workers cannot share an SQLite database in memory")
    connect_args = {**connect_args, "check_same_thread": False}
    return create_engine(parsed, connect_args=connect_args, poolclass=NullPool, **options)


def _watch(connection: Any, _: object) -> None:
    """SQLAlchemy, and the user's listeners, send queries of their own on a new connection."""
    if stack := _connecting.get(None):
        stack.enter_context(Watch(connection.fileno(), TIMEOUT))


def _connect(engine: Engine) -> Any:
    """The engine only makes connections, which the stores then keep. Raises the driver's errors."""
    with ExitStack() as stack:
        stack.callback(_connecting.reset, _connecting.set(stack))
        try:
            pooled: Any = engine.raw_connection()
        except DBAPIError as error:
            raise error.orig or error from None
    connection = pooled.dbapi_connection
    pooled.detach()
    return connection
