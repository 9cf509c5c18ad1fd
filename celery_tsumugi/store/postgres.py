"""The store on PostgreSQL: two tables and one function, which `postgres.sql` holds."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any
from zlib import crc32

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from celery_tsumugi.errors import ConfigurationError, StoreUnavailableError
from celery_tsumugi.model.failure import mask_passwords
from celery_tsumugi.model.names import digest
from celery_tsumugi.model.transaction import (
    BAND,
    CLEAR_LIMIT,
    Cell,
    Exists,
    Like,
    Member,
    Next,
    Range,
    Read,
    Reply,
    Size,
    Transaction,
)
from celery_tsumugi.model.values import dumps
from celery_tsumugi.store.polling import poll

_SCHEMA = files(__package__).joinpath("postgres.sql").read_text(encoding="utf-8")

# PostgreSQL's lock table is small, so keys share locks.
_LOCKS = 1024
_LISTENERS = 2
_NOT_INSTALLED = {"42883", "42P01"}
_NOT_ALLOWED = "42501"
_READ_ONLY = "25006"
# Connection, rollback, resources, lock time-out, operator and system errors.
_OUTAGE_CLASSES = {"08", "40", "53", "55", "57", "58"}


class PostgresStore:
    def __init__(self, engine: Engine, prefix: str) -> None:
        """``engine`` must be in autocommit mode."""
        self.engine = engine
        self._prefix = prefix
        self._pid = os.getpid()
        self._listeners = threading.Semaphore(_LISTENERS)
        self._driver: Any = engine.dialect.dbapi

    def transact(self, transaction: Transaction) -> Reply:
        plan = dumps(
            {
                "locks": self._locks(transaction),
                "guards": list(map(self._question, transaction.guards)),
                "expected": list(transaction.guards.values()),
                "writes": list(self._writes(transaction)),
                "reads": list(map(self._question, transaction.reads)),
            }
        )
        committed, now, values, totals = json.loads(self._call(plan))
        asked: Iterable[Read] = transaction.reads if committed else transaction.guards
        return Reply(committed, now, list(map(_answer, asked, values)), totals)

    @contextmanager
    def listen(self, channel: str) -> Iterator[Callable[[float], object]]:
        with poll() as pause:
            # A listener holds a connection, and the server has few.
            if self.engine.driver != "psycopg" or not self._listeners.acquire(blocking=False):
                yield pause
                return
            listener: Any = None

            def wait(seconds: float) -> None:
                nonlocal listener
                try:
                    if listener is None:
                        listener = self._checkout()
                        listener.execute(f"LISTEN {self._channel(channel)}")
                    else:
                        list(listener.notifies(timeout=seconds, stop_after=1))
                except (self._driver.Error, DBAPIError, PoolTimeoutError):
                    time.sleep(min(seconds, 0.2))

            try:
                yield wait
            finally:
                self._listeners.release()
                if listener is not None:
                    try:
                        listener.execute("UNLISTEN *")
                    except self._driver.Error:
                        listener.invalidate()
                    listener.close()

    def describe(self) -> tuple[str, dict[str, str | None]]:
        with self._translating_errors():
            return "PostgreSQL", {
                name: self._execute("SELECT current_setting(%s)", (name,))
                for name in ("fsync", "synchronous_commit")
            }

    def close(self) -> None:
        self.engine.dispose(close=self._pid == os.getpid())

    def _checkout(self) -> Any:
        if self._pid != os.getpid():
            self.engine.dispose(close=False)
            self._pid = os.getpid()
        return self.engine.raw_connection()

    def _call(self, plan: str) -> str:
        with self._translating_errors():
            try:
                return self._execute("SELECT tsumugi_transact_1(%s::jsonb)", (plan,))
            except self._driver.Error as error:
                if _sqlstate(error) not in _NOT_INSTALLED:
                    raise
            self._execute(_SCHEMA, None)
            return self._execute("SELECT tsumugi_transact_1(%s::jsonb)", (plan,))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._driver.Error, DBAPIError, PoolTimeoutError) as error:
            cause = getattr(error, "orig", None) or error
            state = _sqlstate(cause)
            text = mask_passwords(str(cause).partition("\n")[0])
            if state == _NOT_ALLOWED:
                raise ConfigurationError(
                    f"PostgreSQL: {text}. The role needs CREATE on the schema once, and after "
                    "that full access to the tables tsumugi_cells and tsumugi_members."
                ) from error
            if state and state != _READ_ONLY and state[:2] not in _OUTAGE_CLASSES:
                raise
            # The other pooled connections lead to the same dead or demoted server.
            self.engine.dispose()
            raise StoreUnavailableError(f"PostgreSQL: {text}") from error

    def _execute(self, statement: str, parameters: tuple[str] | None) -> str:
        connection = self._checkout()
        try:
            cursor = connection.cursor()
            cursor.execute(statement, parameters)
            return str(cursor.fetchone()[0]) if parameters else ""
        except BaseException:
            # A time limit may have cut the exchange short.
            with suppress(Exception):
                connection.invalidate()
            raise
        finally:
            connection.close()

    def _channel(self, channel: str) -> str:
        return f"tsumugi_{digest(self._prefix + channel)}"

    def _locks(self, transaction: Transaction) -> list[tuple[int, bool]]:
        """Sorted ``(lock, exclusive)`` pairs. Absent things are locked like present ones.

        Cells are locked by key. A set's writers share its lock and lock their members, so
        that only what depends on the whole set has to have it alone.
        """
        if not transaction.writes:
            return []
        wanted: list[tuple[str, bool]] = [(key, True) for key in transaction.clears]
        for guard in transaction.guards:
            wanted.append((guard.key, isinstance(guard, Size)))
            if isinstance(guard, Member):
                wanted.append((guard.key + guard.name, False))
        wanted += [(cell.key, True) for cell in (*transaction.cells, *transaction.counters)]
        alarms = {add.alarm: 0.0 for add in transaction.counters.values() if add.alarm}
        for member, score in (*transaction.members.items(), *alarms.items()):
            wanted += [(member.key, isinstance(score, Next)), (member.key + member.name, True)]
        locks: dict[int, bool] = {}
        for name, exclusive in wanted:
            lock = crc32((self._prefix + name).encode()) % _LOCKS
            locks[lock] = exclusive or locks.get(lock, False)
        return sorted(locks.items())

    def _member(self, member: Member) -> tuple[str, str, str]:
        name = member.name
        return self._prefix + member.key, name if len(name) <= 200 else digest(name), name

    def _question(self, read: Read) -> tuple[Any, ...]:
        key = self._prefix + read.key
        match read:
            case Cell():
                return "cell", key, read.field
            case Member():
                return "member", *self._member(read)
            case Size():
                return "size", key, read.least, read.most
            case Exists():
                return "exists", key
            case Range():
                order = "descending" if read.descending else "ascending"
                return order, key, read.limit, repr(read.after), repr(read.until)

    def _writes(self, transaction: Transaction) -> Iterator[tuple[Any, ...]]:
        prefix = self._prefix
        for key in transaction.clears:
            yield "clear", prefix + key, CLEAR_LIMIT
        for cell, text in transaction.cells.items():
            yield "delete" if text is None else "put", prefix + cell.key, cell.field, text
        for member, score in transaction.members.items():
            if isinstance(score, Next):
                yield "next", *self._member(member), score.base, score.base + BAND - 1
            elif isinstance(score, Like):
                yield "like", *self._member(member), prefix + score.key
            else:
                yield "remove" if score is None else "score", *self._member(member), score
        for cell, add in transaction.counters.items():
            yield "add", prefix + cell.key, cell.field, add.amount, add.start
            if add.alarm:
                yield "alarm", *self._member(add.alarm), add.alarm_at
        for channel in transaction.notify:
            yield "notify", self._channel(channel)


def _sqlstate(error: BaseException) -> str | None:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _answer(read: Read, value: Any) -> Any:
    return list(map(tuple, value)) if isinstance(read, Range) else value
