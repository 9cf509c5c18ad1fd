"""The way to the broker for the messages of one commit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from celery import Celery

from celery_tsumugi.store.forks import between_forks
from celery_tsumugi.worker.stencils import Stencil

# Timers do the retrying. One quick second try gets past a connection that has gone stale.
RETRY = {"max_retries": 1, "interval_start": 0, "interval_step": 0, "interval_max": 0}


class Outlet:
    def __init__(self, producer: Any) -> None:
        self.producer = producer

    @property
    def is_broken(self) -> bool:
        """kombu may reconnect in order to declare a queue, and then trip over the old channel."""
        return bool(getattr(self.producer._channel, "closed", False))

    def publish(self, body: Any, options: dict[str, Any]) -> None:
        # kombu keeps this cache too, but copies each queue before it looks.
        declared = self.producer.connection.declared_entities
        options["declare"] = [
            queue for queue in options["declare"] or () if hash(queue) not in declared
        ]
        self.producer.publish(body, **options)

    def repeat(self, stencil: Stencil, body: Any, headers: dict[str, Any]) -> None:
        self.publish(body, stencil.options_with(headers))


class Outlets:
    """On Redis each process keeps one. Celery's pool serves other threads and other brokers."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        # By process. The list is empty while its outlet is lent.
        self._kept: dict[int, list[Any]] = {}

    @contextmanager
    def lend(self, *, is_batch: bool = False) -> Iterator[Outlet]:
        """The messages are sure to have left only when the block has ended."""
        if (shelf := self._kept.get(os.getpid())) is None:
            shelf = self._kept.setdefault(os.getpid(), self._to_keep())
        try:
            outlet = shelf.pop()
        except IndexError:
            outlet = None
        if outlet is None:
            with self.producer() as producer, producer.batch() if is_batch else nullcontext():
                yield Outlet(producer)
            return
        try:
            with outlet.open(is_batch):
                yield outlet
        finally:
            shelf.append(outlet)

    @contextmanager
    def producer(self) -> Iterator[Any]:
        with self._app.producer_or_acquire() as producer:
            is_sql = producer.__connection__.transport.driver_type == "sql"
            with between_forks() if is_sql else nullcontext():
                yield producer

    def close(self) -> None:
        for outlet in self._kept.pop(os.getpid(), ()):
            outlet.close()

    def _to_keep(self) -> list[Outlet]:
        connection = self._app.connection_for_write()
        # Without a pool limit, Celery is meant to keep no connection.
        if connection.transport.driver_type != "redis" or not self._app.conf.broker_pool_limit:
            return []
        from celery_tsumugi.worker.redis_outlet import RedisOutlet

        return [RedisOutlet(connection)]
