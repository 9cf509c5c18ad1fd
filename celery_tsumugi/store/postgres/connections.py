"""Pools PostgreSQL connections, and runs statements and ``LISTEN`` on them.

No call waits for ever: `watchdog` breaks a connection that gets no answer. A connection is closed
after any error, because its exchange may have been cut short.

A pooler may run each statement in another session. So once one has been seen, nothing is prepared
and nobody listens.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import signature
from typing import Any, TypeVar

from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.store import LONGEST_TIMEOUT, TIMEOUT
from celery_tsumugi.store.forks import is_worker_thread
from celery_tsumugi.store.postgres.watchdog import Watch, has_input
from celery_tsumugi.store.waiting import in_time, poller, time_left

T = TypeVar("T")

# What we ask of libpq, unless the URL or Django's options say otherwise.
CONNECT_DEFAULTS = {
    "connect_timeout": TIMEOUT,
    "tcp_user_timeout": TIMEOUT * 1000,
    "keepalives_idle": TIMEOUT,
}

_CALLS = 8
_LISTENERS = 2
# Beyond this many idle connections, one that has gone unused for `_COLD` seconds is closed.
_KEPT = 4
_COLD = 30.0
# A connection that was used this lately needs no check.
_WARM = 0.5
_BYTES_PER_SECOND = 2**21
# The session lacks our prepared statement, or has one of its name already.
_OTHER_SESSION = "26000", "42P05"


class _Gate:
    """A semaphore that serves in order. With Python's, whoever leaves can come straight back."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._lock = threading.Lock()
        # The first ``places`` entries hold the semaphore, and the others wait.
        self._queue: deque[object] = deque()

    def call(self, function: Callable[[], T]) -> T:
        entry, queue = object(), self._queue
        try:
            with self._lock:
                # An event is slow to make, and most callers need none.
                queue.append(entry := entry if len(queue) < self._places else threading.Event())
            if isinstance(entry, threading.Event) and not entry.wait(TIMEOUT):
                raise StoreUnavailableError(f"PostgreSQL: no connection came free in {TIMEOUT} s")
            return function()
        finally:
            with self._lock:
                if entry in queue:
                    queue.remove(entry)
                last = queue[self._places - 1] if len(queue) >= self._places else None
                if isinstance(last, threading.Event):
                    last.set()


class Connections:
    def __init__(self, driver: Any, connect: Callable[[], Any], *, keeps_idle: bool = True) -> None:
        """``driver`` is the module psycopg or psycopg2, and ``connect`` uses it."""
        self._driver = driver
        self._connect = connect
        self._keeps_idle = keeps_idle
        self._is_psycopg3 = driver.__name__ == "psycopg"
        # Django may bring a psycopg before 3.2, whose wait for a notification takes no timeout.
        self._can_listen = (
            self._is_psycopg3 and "timeout" in signature(driver.Connection.notifies).parameters
        )
        # By its connection. It is quicker than a new one, since it knows the types.
        self._last_cursor: dict[Any, Any] = {}
        self._prepared: set[str] = set()
        self._has_pooler = False
        self._pid = 0
        self._reset_after_fork()

    def prepare(self, statement: str) -> None:
        """Lets sessions keep this statement's plan, which must not depend on the tables' sizes."""
        self._prepared.add(statement)

    def execute(self, statement: str, *parameters: object) -> Any:
        """Gives the first row of the last result. Raises the driver's errors too."""
        return in_time(self._execute, statement, parameters)

    def ask(self, connection: Any, statement: str, parameters: tuple[object, ...] = ()) -> Any:
        """Only the first parameter may be large."""
        # Only a simple query can hold several statements, and it takes no parameters.
        is_simple = self._is_psycopg3 and ";" in statement
        if is_simple:
            cursor = self._driver.ClientCursor(connection)
        else:
            cursor = self._last_cursor.pop(connection, None) or connection.cursor()
        prepare = statement in self._prepared and not self._has_pooler
        options = {"prepare": prepare} if self._is_psycopg3 else {}
        size = len(parameters[0]) if parameters and isinstance(parameters[0], str) else 0
        seconds = min(TIMEOUT + size // _BYTES_PER_SECOND, LONGEST_TIMEOUT, time_left())
        with Watch(connection.fileno(), seconds) as watch:
            try:
                cursor.execute(statement, parameters or None, **options)
            except self._driver.Error as error:
                if watch.expired:
                    problem = f"PostgreSQL: no answer in {seconds:.0f} s"
                    raise StoreUnavailableError(problem) from error
                if getattr(error, "sqlstate", None) in _OTHER_SESSION:
                    # A pooler has passed on the real process id. Nothing has run.
                    self._has_pooler = True
                    raise StoreUnavailableError(f"PostgreSQL: {error}") from error
                raise
        while is_simple and cursor.nextset():
            pass
        row = cursor.fetchone() if cursor.rowcount > 0 else None
        if not is_simple:
            self._last_cursor = {connection: cursor}
        if watch.expired:
            # The answer had come, but other greenlets kept us from it.
            connection.close()
        return row

    @contextmanager
    def listen(self, channel: str) -> Iterator[Callable[[float], object]]:
        """Subscribes at the first wait, and polls if it cannot."""
        self._reset_after_fork()
        listeners, listener, pause = self._listeners, None, poller()
        # A listener holds a connection, and the server has few.
        may_listen = self._can_listen and not self._has_pooler
        has_place = is_listening = may_listen and listeners.acquire(blocking=False)

        def wait(seconds: float) -> None:
            nonlocal listener, is_listening
            try:
                if not is_listening:
                    pause(seconds)
                elif listener is None:
                    listener = in_time(self._subscribe, channel)
                    is_listening = listener is not None
                else:
                    list(listener.notifies(timeout=seconds, stop_after=1))
            except (self._driver.Error, StoreUnavailableError):
                is_listening = False

        try:
            yield wait
        finally:
            if has_place:
                listeners.release()
            if listener is not None:
                with suppress(self._driver.Error, StoreUnavailableError):
                    self._ask_once("UNLISTEN *", (), listener)

    def release(self) -> None:
        """Closes the idle connections."""
        self._reset_after_fork()
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _execute(self, statement: str, parameters: tuple[object, ...]) -> Any:
        self._reset_after_fork()
        # The renewer and the keeper never queue behind bodies, or their worker would seem lost.
        ask = partial(self._ask_once, statement, parameters)
        return ask() if is_worker_thread() else self._gate.call(ask)

    def _subscribe(self, channel: str) -> Any:
        connection = self._take()
        if self._has_pooler:
            self._give_back(connection)
            return None
        self._ask_or_close(connection, f"LISTEN {channel}")
        return connection

    def _ask_once(self, statement: str, parameters: tuple[object, ...], taken: Any = None) -> Any:
        """The connection goes back to the pool afterwards."""
        connection = self._take() if taken is None else taken
        row = self._ask_or_close(connection, statement, parameters)
        self._give_back(connection)
        return row

    def _ask_or_close(
        self, connection: Any, statement: str, parameters: tuple[object, ...] = ()
    ) -> Any:
        try:
            return self.ask(connection, statement, parameters)
        except BaseException:
            connection.close()
            raise

    def _take(self) -> Any:
        while True:
            try:
                connection, used_at = self._idle.pop()
            except IndexError:
                break
            # Input on an idle connection means that the server is closing it.
            if time.monotonic() - used_at < _WARM or not has_input(connection.fileno()):
                return connection
            connection.close()
        connection = self._connect()
        connection.autocommit = True
        if self._is_psycopg3 and not self._has_pooler:
            # Poolers make up a process id.
            (process,) = self._ask_or_close(connection, "SELECT pg_backend_pid()")
            if process != connection.info.backend_pid:
                self._has_pooler = True
        return connection

    def _give_back(self, connection: Any) -> None:
        if connection.closed or not self._keeps_idle:
            connection.close()
            return
        self._idle.append((connection, now := time.monotonic()))
        if len(self._idle) > _KEPT:
            with suppress(IndexError):
                if now - self._idle[0][1] > _COLD:
                    self._idle.popleft()[0].close()

    def _reset_after_fork(self) -> None:
        """Forgets the parent's connections. The drivers do not close those in a child."""
        if self._pid != os.getpid():
            self._idle: deque[tuple[Any, float]] = deque()
            self._gate = _Gate(_CALLS)
            self._listeners = threading.Semaphore(_LISTENERS)
            self._pid = os.getpid()
