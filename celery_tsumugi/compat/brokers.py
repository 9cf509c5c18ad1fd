"""Reaches into kombu's connections and transports."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any

from kombu import Connection
from kombu.transport import virtual

from celery_tsumugi.compat.functions import Function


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
    """Lets a closed Redis channel still acknowledge, reject and restore its messages.

    Celery does all three on the channel that it has lost. kombu drops the channel's pool on
    closing, and makes another from the connection's settings. If those are gone too, it raises
    ``AttributeError``, which ends the worker. A pool that is kept connects again when it is used,
    or raises a connection error, which Celery expects.
    """
    from kombu.transport.redis import Channel

    def keeping(name: str, method: Function) -> Function:
        @wraps(method)
        def patched(channel: Any) -> None:
            kept = getattr(channel, name)
            try:
                method(channel)
            finally:
                setattr(channel, name, kept)

        return patched

    # After a fork kombu calls this too, and redis-py's pool then starts afresh by itself.
    Channel._disconnect_pools = keeping("_pool", Channel._disconnect_pools)
    # Without them, a message that is put back through a named exchange would be dropped.
    Channel.close = keeping("exchange_types", Channel.close)
