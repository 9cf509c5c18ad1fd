"""Sends commands and subscriptions on Redis connections, bypassing redis-py's client.

The client would cost as much as the round trip itself. It may also repeat a command whose reply was
lost, and the scheduler must learn of such a loss.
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
from celery_tsumugi.store.waiting import in_time, poller

# A connection that was used this lately needs none of the pool's checks.
_WARM = 0.5


class _IdleCache:
    def __init__(self, discard: Callable[[Any], object], capacity: float = math.inf) -> None:
        self._discard = discard
        self._capacity = capacity
        # Each with its process and the time of its last use.
        self._kept: deque[tuple[Any, int, float]] = deque()

    def put(self, item: Any) -> None:
        if len(self._kept) < self._capacity:
            self._kept.append((item, os.getpid(), time.monotonic()))
        else:
            self._discard(item)

    def take(self, warm: float) -> Any:
        """Returns an item that was used in the last ``warm`` seconds, and discards older ones."""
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
        self._connections = _IdleCache(pool.release)
        self._subscribers = _IdleCache(PubSub.close, capacity=2)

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
        subscribed = has_failed = False
        pause = poller()

        def receive(seconds: float) -> None:
            nonlocal subscribed
            if not subscribed:
                # The confirmation also ends a wait, so no notification is missed.
                subscriber.subscribe(channel)
                subscribed = True
            while message := subscriber.get_message(timeout=seconds):
                # Other messages are left over from the subscriber's last use.
                if message["channel"] == channel:
                    break

        def wait(seconds: float) -> None:
            nonlocal has_failed
            if has_failed:
                pause(seconds)
                return
            try:
                in_time(receive, seconds)
            except (RedisError, StoreUnavailableError):
                has_failed = True

        is_reusable = False
        try:
            yield wait
            with suppress(RedisError, StoreUnavailableError):
                if subscribed and not has_failed:
                    in_time(subscriber.unsubscribe)
                is_reusable = not has_failed
        finally:
            # Otherwise it may have been cut off in the middle of an answer.
            if is_reusable:
                self._subscribers.put(subscriber)
            else:
                subscriber.close()

    def release(self) -> None:
        """Hands all connections back to the pool."""
        self._connections.take(warm=0)
        self._subscribers.take(warm=0)
