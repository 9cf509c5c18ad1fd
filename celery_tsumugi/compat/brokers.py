"""Reaches into kombu's connections and transports."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from kombu import Connection
from kombu.transport import virtual


def connection_settings(connection: Connection) -> dict[str, Any]:
    """``clone()`` fails on a connection from Celery's pool, and ``info()`` loses the transport."""
    return dict(connection._info(resolve=False))


def drop_socket(connection: Connection) -> None:
    """``collect()`` alone says goodbye on AMQP, and ``connection.connection`` would reconnect."""
    if hasattr(connection._connection, "sock"):
        connection._connection.collect()


def batch(producer: Any) -> AbstractContextManager[object]:
    """From kombu 5.7, the messages that are published within it share a round trip to Redis."""
    return producer.batch() if hasattr(producer, "batch") else nullcontext()


def keep_redis_client(channel: Any) -> None:
    """kombu builds a Redis client for each message, which costs more than sending it.

    This gives the channel one client with one connection, so only one thread may use it at a time.
    """
    client = channel.Client(connection_pool=channel.pool, single_connection_client=True)
    channel.conn_or_acquire = lambda given=None: nullcontext(given or client)


def has_queue_lengths(transport: Any) -> bool:
    """A transport that cannot count inherits a method which says that each queue is empty."""
    return getattr(getattr(transport, "Channel", None), "_size", None) is not virtual.Channel._size


def binding_matches(exchange_type: str, binding_key: str, routing_key: str) -> bool:
    """kombu's rules for direct and topic exchanges are otherwise reached only through a broker."""
    if kind := virtual.exchange.STANDARD_EXCHANGE_TYPES.get(exchange_type):
        rules = kind(None)
        binding = rules.prepare_bind("queue", "exchange", binding_key, None)
        return bool(rules.lookup([binding], "exchange", routing_key, None))
    return False


def poll_sql_broker_every(seconds: float) -> None:
    """kombu hands its ``polling_interval`` option to SQLAlchemy, which refuses it."""
    from kombu.transport.sqlalchemy import Transport

    Transport.polling_interval = seconds


@cache
def survive_lost_redis_broker() -> None:
    """Celery collects a lost connection and then closes it, which can end the worker.

    Errors can cut the collecting short and leave a channel open. kombu then restores that one's
    messages through the client that it has dropped, and raises ``AttributeError``. Skipping the
    restore leaves them where one that failed in the outage would.
    """
    from kombu.transport.redis import QoS

    restore = QoS.restore_unacked

    def restore_unless_collected(self: Any, client: Any = None) -> None:
        transport = self.channel.connection
        if transport is None or transport.client is not None:
            restore(self, client)

    QoS.restore_unacked = restore_unless_collected
