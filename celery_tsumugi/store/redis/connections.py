"""Commands and subscriptions on Redis connections that are kept while they are in demand.

The client's own path would cost as much as the round trip itself. It may also repeat a command
whose reply was lost, which the scheduler must get to know of.
"""

import inspect
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hiredis import pack_command
from redis import ConnectionPool, RedisError, ResponseError
from redis.client import PubSub

from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.store.waiting import in_time, poll

# A connection that was used this lately needs none of the pool's checks.
_WARM = 0.5


class _Shelf:
    def __init__(self, discard: Callable[[Any], object], room: float = math.inf) -> None:
        self._discard = discard
        self._room = room
        # Each with its process and the time of its last use.
        self._kept: deque[tuple[Any, int, float]] = deque()

    def put(self, item: Any) -> None:
        if len(self._kept) < self._room:
            self._kept.append((item, os.getpid(), time.monotonic()))
        else:
            self._discard(item)

    def take(self, warm: float) -> Any:
        """A warm one, if there is one. Colder ones are discarded."""
        while True:
            try:
                item, pid, used_at = self._kept.pop()
            except IndexError:
                return None
            if pid != os.getpid():
                continue
            if time.monotonic() - used_at < warm:
                return item
            self._discard(item)


class Connections:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        # redis-py before 5.3 requires a command's name, and later versions warn of one.
        name = inspect.signature(pool.get_connection).parameters.get("command_name")
        self._command_name = ["EVAL"] if name and name.default is name.empty else []
        self._connections = _Shelf(pool.release)
        self._subscribers = _Shelf(PubSub.close, room=2)

    def call(self, *command: Any) -> Any:
        connection = self._connections.take(_WARM) or self._pool.get_connection(*self._command_name)
        try:
            connection.send_packed_command([pack_command(command)], check_health=False)
            answer = connection.read_response()
        except BaseException as error:
            if not isinstance(error, ResponseError):
                # A time limit may have struck between the command and its answer.
                connection.disconnect()
            self._pool.release(connection)
            raise
        self._connections.put(connection)
        return answer

    @contextmanager
    def listen(self, channel: str) -> Iterator[Callable[[float], object]]:
        """Subscribes at the first wait, and polls once that has failed."""
        subscriber: Any = self._subscribers.take(_WARM) or PubSub(self._pool)
        subscribed = deaf = False

        def hear(seconds: float) -> None:
            nonlocal subscribed
            if not subscribed:
                # The confirmation also ends a wait, so no notification is missed.
                subscriber.subscribe(channel)
                subscribed = True
            while message := subscriber.get_message(timeout=seconds):
                # The rest is left over from its last use.
                if message["channel"] == channel:
                    break

        def wait(seconds: float) -> None:
            nonlocal deaf
            if deaf:
                pause(seconds)
                return
            try:
                in_time(hear, seconds)
            except (RedisError, StoreUnavailableError):
                deaf = True

        is_sound = False
        try:
            with poll() as pause:
                yield wait
            with suppress(RedisError, StoreUnavailableError):
                if subscribed and not deaf:
                    in_time(subscriber.unsubscribe)
                is_sound = not deaf
        finally:
            # Otherwise it may have been cut off in the middle of an answer.
            if is_sound:
                self._subscribers.put(subscriber)
            else:
                subscriber.close()

    def release(self) -> None:
        """Hands all connections back to the pool."""
        self._connections.take(warm=0)
        self._subscribers.take(warm=0)
