"""Lends the publisher a producer.

For each message, Celery's pool sets a producer up anew and kombu makes a Redis client, which
together cost more than the message's round trip. So on a Redis broker each process keeps one
producer of its own, with one client. Celery's pool serves other brokers, whose connections are
dear, and other threads meanwhile.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

from celery import Celery

from celery_tsumugi.store.forks import between_forks


class Producers:
    def __init__(self, app: Celery) -> None:
        self._app = app
        # By process. Empty while it is lent, and None before its first use.
        self._own: dict[int, list[Any]] = {}

    def lend(self) -> AbstractContextManager[Any]:
        return self._kept() if self._keeps_one else self.from_pool()

    @contextmanager
    def from_pool(self) -> Iterator[Any]:
        with self._app.producer_or_acquire() as producer:
            is_sql = producer.__connection__.transport.driver_type == "sql"
            with between_forks() if is_sql else nullcontext():
                yield producer

    def close(self) -> None:
        for producer in filter(None, self._own.pop(os.getpid(), ())):
            producer.connection.release()

    @cached_property
    def _keeps_one(self) -> bool:
        """Without a pool limit, Celery is meant to keep no connection."""
        is_redis = self._app.connection_for_write().transport.driver_type == "redis"
        return bool(is_redis and self._app.conf.broker_pool_limit)

    @contextmanager
    def _kept(self) -> Iterator[Any]:
        slot = self._own.setdefault(os.getpid(), [None])
        try:
            producer = slot.pop()
        except IndexError:
            with self.from_pool() as producer:
                yield producer
            return
        try:
            producer = producer or self._app.amqp.Producer(self._app.connection_for_write())
            yield producer
            # Only now, since asking for the channel before a publish would wait out an outage.
            if producer.connection.connected and "conn_or_acquire" not in vars(producer.channel):
                _keep_client(producer.channel)
        except BaseException:
            broken, producer = producer, None
            if broken:
                broken.connection.collect()
            raise
        finally:
            slot.append(producer)


def _keep_client(channel: Any) -> None:
    from celery_tsumugi.store.redis_line import Line

    line, prefix = Line(channel.pool), channel.global_keyprefix
    with channel.conn_or_acquire() as kept:
        kept.lpush = lambda queue, message: line.call("LPUSH", prefix + queue, message)
    channel.conn_or_acquire = lambda client=None: nullcontext(client or kept)
