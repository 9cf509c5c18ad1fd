"""Keeps the publisher's connections to the broker, on which every call has a timeout.

They are apart from Celery's pool, so that the user's own messages keep the user's settings. A
connection on which a call has failed is never used again.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from celery import Celery
from kombu import Connection
from kombu.exceptions import ChannelError, LimitExceeded

from celery_tsumugi import compat
from celery_tsumugi.broker import transports
from celery_tsumugi.model.messages import UNKNOWN
from celery_tsumugi.store.forks import fork_lock

T = TypeVar("T")

# A load balancer may forget an idle connection, and AMQP would then lose messages silently.
_LONGEST_IDLE = 60


class Publication(NamedTuple):
    """The arguments of one call of kombu's ``Producer.publish``."""

    body: Any
    options: dict[str, Any]


class _Pool:
    def __init__(self, limit: int | None) -> None:
        # As in Celery, no limit also means that no connection is kept.
        self.slots = threading.BoundedSemaphore(limit) if limit else None
        self.idle: list[tuple[float, Any]] = []


class Connections:
    def __init__(self, app: Celery, like: Connection | None = None) -> None:
        self._app = app
        self._like = like
        # A child keeps its parent's pool unused, since closing that would end the parent's.
        self._pools: dict[int, _Pool] = {}

    @cached_property
    def template(self) -> Connection:
        """A connection that is only cloned, and never connected."""
        like = self._like or self._app.connection_for_write()
        settings = compat.connection_settings(like)
        settings["transport_options"] = transports.with_timeouts(like)
        return self._app.amqp.Connection(**settings)

    def publish(self, groups: Sequence[Sequence[Publication]]) -> dict[int, Exception]:
        """Raises in an outage. Gives the errors of the groups that can never be sent, by index."""
        return self.use(partial(_publish, groups))

    def count(self, queue: str) -> int:
        if not transports.can_count(self.template):
            return UNKNOWN
        return self.use(partial(_count, queue))

    def close(self) -> None:
        pool = self._pools.pop(os.getpid(), None)
        deadline = time.monotonic() + transports.TIMEOUT
        while pool and pool.idle:
            _, producer = pool.idle.pop()
            if time.monotonic() < deadline:
                _close(producer)
            else:
                transports.drop(producer.connection)

    def use(self, work: Callable[[Any], T]) -> T:
        """Calls ``work`` with a producer."""
        if (pool := self._pools.get(os.getpid())) is None:
            pool = self._pools.setdefault(os.getpid(), _Pool(self._app.conf.broker_pool_limit))
        if pool.slots and not pool.slots.acquire(timeout=transports.TIMEOUT):
            raise LimitExceeded("all connections that broker_pool_limit allows are busy")
        try:
            with fork_lock() if self._is_sqlite else nullcontext():
                return self._use_pool(pool, work)
        finally:
            if pool.slots:
                pool.slots.release()

    @cached_property
    def _is_sqlite(self) -> bool:
        return str(self.template.hostname).startswith(("sqlite:", "sqlite+"))

    def _use_pool(self, pool: _Pool, work: Callable[[Any], T]) -> T:
        """A connection that was kept may have gone stale, so a new one gets a second try."""
        try:
            used_at, producer = pool.idle.pop()
        except IndexError:
            return _work_with(pool, self._connect(), work)
        if time.monotonic() - used_at > _LONGEST_IDLE:
            transports.drop(producer.connection)
        else:
            try:
                return _work_with(pool, producer, work)
            except Exception:
                # The others have been idle for longer.
                with suppress(IndexError):
                    while True:
                        transports.drop(pool.idle.pop()[1].connection)
        return _work_with(pool, self._connect(), work)

    def _connect(self) -> Any:
        connection = self.template.clone()
        try:
            transports.connect(connection)
            if connection.transport.driver_type == "redis":
                compat.keep_redis_client(connection.default_channel)
            return self._app.amqp.Producer(connection, auto_declare=False)
        except BaseException:
            transports.drop(connection)
            raise


def _work_with(pool: _Pool, producer: Any, work: Callable[[Any], T]) -> T:
    try:
        value = work(producer)
    except BaseException:
        transports.drop(producer.connection)
        raise
    if pool.slots:
        pool.idle.append((time.monotonic(), producer))
    else:
        _close(producer)
    return value


def _close(producer: Any) -> None:
    try:
        producer.connection.release()
    except Exception:
        transports.drop(producer.connection)


def _publish(groups: Sequence[Sequence[Publication]], producer: Any) -> dict[int, Exception]:
    refused = {}
    declared = producer.connection.declared_entities
    with compat.batch(producer) if len(groups) > 1 else nullcontext():
        for index, publications in enumerate(groups):
            try:
                for body, options in publications:
                    # kombu keeps this cache too, but copies each queue before it looks.
                    declare = [q for q in options.get("declare") or () if hash(q) not in declared]
                    # kombu's own retries would reconnect with no timeout.
                    producer.publish(body, **options | {"declare": declare, "retry": False})
            except Exception as error:
                if not transports.is_refusal(error):
                    raise
                refused[index] = error
    return refused


def _count(queue: str, producer: Any) -> int:
    connection = producer.connection
    # RabbitMQ closes a channel that asks for a missing queue.
    is_amqp = connection.transport.driver_type == "amqp"
    channel = connection.channel() if is_amqp else producer.channel
    try:
        count = int(channel.queue_declare(queue, passive=True).message_count)
    except ChannelError as error:
        if "NOT_FOUND" not in str(error):
            raise
        # It will have to be declared anew.
        connection.declared_entities.clear()
        count = 0
    if is_amqp:
        channel.close()
    return count
