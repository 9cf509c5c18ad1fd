"""Implements the store on SQLite, in WAL mode, with one SQL transaction for each of ours.

A process has one connection. It is closed before a fork, which SQLite's locks do not survive.
"""

import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

from celery_tsumugi.errors import (
    ConfigurationError,
    StoreRefusedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.model.transaction import CLEAR_LIMIT, Cell, Member, Range, Reply, Transaction
from celery_tsumugi.store.forks import fork_lock
from celery_tsumugi.store.tables import Tables
from celery_tsumugi.store.waiting import poller

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS tsumugi_cells (
        key TEXT NOT NULL, field TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (key, field))""",
    """CREATE TABLE IF NOT EXISTS tsumugi_members (
        key TEXT NOT NULL, name TEXT NOT NULL, score REAL NOT NULL, PRIMARY KEY (key, name)
    ) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS tsumugi_members_order ON tsumugi_members (key, score)",
    # Counting a set would scan it. Triggers keep the sizes, since release 0.1.0 must too.
    """CREATE TABLE IF NOT EXISTS tsumugi_sizes (
        key TEXT NOT NULL PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID""",
    # Whether a REPLACE fires the trigger for deletions depends on the connection's settings.
    """CREATE TRIGGER IF NOT EXISTS tsumugi_member_replaced BEFORE INSERT ON tsumugi_members BEGIN
        DELETE FROM tsumugi_members WHERE key = new.key AND name = new.name;
    END""",
    """CREATE TRIGGER IF NOT EXISTS tsumugi_member_added AFTER INSERT ON tsumugi_members BEGIN
        INSERT INTO tsumugi_sizes VALUES (new.key, 1)
        ON CONFLICT (key) DO UPDATE SET size = size + 1;
    END""",
    """CREATE TRIGGER IF NOT EXISTS tsumugi_member_removed AFTER DELETE ON tsumugi_members BEGIN
        UPDATE tsumugi_sizes SET size = size - 1 WHERE key = old.key;
        DELETE FROM tsumugi_sizes WHERE key = old.key AND size = 0;
    END""",
    "DELETE FROM tsumugi_sizes",
    "INSERT INTO tsumugi_sizes SELECT key, count(*) FROM tsumugi_members GROUP BY key",
)
_BUSY_SECONDS = 5.0
_SYNCHRONOUS = ("off", "normal", "full", "extra")


class SQLiteStore:
    def __init__(self, connect: Callable[[], sqlite3.Connection], prefix: str) -> None:
        """``connect`` gives a new connection that any thread may use."""
        self._connect = connect
        self._prefix = prefix
        self._connection: sqlite3.Connection | None = None
        self._lock = fork_lock(self._disconnect)

    def transact(self, transaction: Transaction) -> Reply:
        try:
            try:
                return self._transact(transaction)
            except sqlite3.OperationalError as error:
                if not str(error).startswith("no such table"):
                    raise
            with self._isolated(writes=True) as connection:
                for statement in _SCHEMA:
                    connection.execute(statement)
            return self._transact(transaction)
        except sqlite3.DatabaseError as error:
            raise _translate(error) from error

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        return nullcontext(poller())

    def describe(self) -> tuple[str, dict[str, str | None]]:
        try:
            with self._isolated(writes=False) as connection:
                (mode,) = connection.execute("PRAGMA journal_mode").fetchone()
                (level,) = connection.execute("PRAGMA synchronous").fetchone()
        except sqlite3.DatabaseError as error:
            raise _translate(error) from error
        return "SQLite", {"journal_mode": mode, "synchronous": _SYNCHRONOUS[level]}

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _transact(self, transaction: Transaction) -> Reply:
        with self._isolated(transaction.writes) as connection:
            return _Tables(connection, self._prefix).apply(transaction, time.time())

    @contextmanager
    def _isolated(self, writes: bool) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._connection is None:
                self._connection = self._open()
            # The connection's own context commits, or rolls back.
            with self._connection as connection:
                _execute_when_free(connection, "BEGIN IMMEDIATE" if writes else "BEGIN")
                if not writes:
                    _execute_when_free(connection, "PRAGMA schema_version")
                yield connection

    def _open(self) -> sqlite3.Connection:
        connection = self._connect()
        # We begin transactions ourselves, whatever the user's connection options say.
        if sys.version_info >= (3, 12):
            connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
        connection.isolation_level = None
        connection.execute("PRAGMA busy_timeout = 0")
        _execute_when_free(connection, "PRAGMA journal_mode = WAL")
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            with closing(self._connection):
                self._connection = None


def _translate(error: sqlite3.DatabaseError) -> TsumugiError:
    code = getattr(error, "sqlite_errorname", "")
    if code == "SQLITE_NOTADB":
        return ConfigurationError(
            "the store's file is not an SQLite database; name a new file, or one that is"
        )
    if code.startswith(("SQLITE_READONLY", "SQLITE_CORRUPT")):
        return ConfigurationError(
            f"SQLite: {error}. The store needs a sound file that it may write, in a folder that "
            "it may write too."
        )
    if isinstance(error, sqlite3.OperationalError):
        return StoreUnavailableError(f"SQLite: {error}")
    return StoreRefusedError(f"SQLite cannot take this change: {error}")


def _execute_when_free(connection: sqlite3.Connection, statement: str) -> None:
    """Waits for a lock. SQLite's own waits grow to 100 ms, and would block all greenlets."""
    give_up = time.monotonic() + _BUSY_SECONDS
    pause = 0.0001
    while True:
        try:
            connection.execute(statement).fetchall()
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > give_up:
                raise
        time.sleep(pause)
        pause = min(pause * 1.5, 0.005)


class _Tables(Tables):
    def __init__(self, connection: sqlite3.Connection, prefix: str) -> None:
        self._connection = connection
        self._prefix = prefix

    def _rows(self, statement: str, key: str, *parameters: object) -> list[Any]:
        return self._connection.execute(statement, (self._prefix + key, *parameters)).fetchall()

    def _value(self, statement: str, key: str, *parameters: object) -> Any:
        rows = self._rows(statement, key, *parameters)
        return rows[0][0] if rows else None

    def text(self, cell: Cell) -> Any:
        query = "SELECT value FROM tsumugi_cells WHERE key = ? AND field = ?"
        return self._value(query, *cell)

    def score(self, member: Member) -> Any:
        query = "SELECT score FROM tsumugi_members WHERE key = ? AND name = ?"
        return self._value(query, *member)

    def size(self, key: str, most: int) -> int:
        return min(int(self._value("SELECT size FROM tsumugi_sizes WHERE key = ?", key) or 0), most)

    def range(self, span: Range) -> list[tuple[str, float]]:
        order = "DESC" if span.descending else "ASC"
        query = f"""SELECT name, score FROM tsumugi_members
            WHERE key = ? AND score > ? AND score <= ?
            ORDER BY score {order}, name {order} LIMIT ?"""
        return self._rows(query, span.key, span.after, span.until, span.limit)

    def exists(self, key: str) -> bool:
        return any(
            self._rows(f"SELECT 1 FROM {table} WHERE key = ? LIMIT 1", key)
            for table in ("tsumugi_cells", "tsumugi_members")
        )

    def clear(self, key: str) -> None:
        for table, column in ("tsumugi_cells", "field"), ("tsumugi_members", "name"):
            some = f"SELECT {column} FROM {table} WHERE key = ? LIMIT {CLEAR_LIMIT}"
            statement = f"DELETE FROM {table} WHERE key = ? AND {column} IN ({some})"
            self._rows(statement, key, self._prefix + key)

    def put(self, cell: Cell, text: str | None) -> None:
        if text is None:
            self._rows("DELETE FROM tsumugi_cells WHERE key = ? AND field = ?", *cell)
        else:
            statement = """INSERT INTO tsumugi_cells VALUES (?, ?, ?)
                ON CONFLICT (key, field) DO UPDATE SET value = excluded.value"""
            self._rows(statement, *cell, text)

    def place(self, member: Member, score: float | None) -> None:
        if score is None:
            self._rows("DELETE FROM tsumugi_members WHERE key = ? AND name = ?", *member)
        else:
            self._rows("INSERT OR REPLACE INTO tsumugi_members VALUES (?, ?, ?)", *member, score)
