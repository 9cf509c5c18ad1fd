"""Knows what differs between kombu's transports: their timeouts, queue lengths and errors."""

import re
from contextlib import suppress
from typing import Any

from amqp.exceptions import FrameSyntaxError
from celery import Celery
from kombu import Connection
from kombu.exceptions import EncodeError, SerializerNotInstalled

from celery_tsumugi import compat

# In seconds, for each call to the broker. `start()` may wait for two or three of them.
TIMEOUT = 5

# kombu polls an SQL broker once a second, which would be the time of each hop.
_SQLITE_POLL = 0.02

# Kafka counts only what this process consumes, and Pub/Sub's figure is minutes old.
_UNCOUNTED = "kafka", "gcpubsub"
_MALFORMED = EncodeError, SerializerNotInstalled, FrameSyntaxError, TypeError, ValueError
_TOO_LARGE = re.compile(r"too.?large|larger than|SizeExceeded|UndefinedQueue", re.IGNORECASE)
_TRANSIENT = re.compile(r"throttl|limit|quota|expired|timeout|unavailable|exist", re.IGNORECASE)


def with_timeouts(connection: Connection) -> dict[str, Any]:
    """Gives the transport options, with a timeout wherever the user has set none."""
    options = dict(connection.transport_options)

    def fill(within: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        return within | {name: v for name, v in defaults.items() if within.get(name) is None}

    def fill_part(name: str, defaults: dict[str, Any]) -> dict[str, Any]:
        return options | {name: fill(options.get(name) or {}, defaults)}

    match connection.get_transport_cls().driver_type:
        case "redis":
            timeouts = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
            if options.get("sentinel_kwargs") is not None:
                options = fill_part("sentinel_kwargs", timeouts)
            return fill(options, timeouts)
        case "sqs":
            timeouts = {"connect_timeout": TIMEOUT, "read_timeout": TIMEOUT}
            return fill_part("client-config", timeouts | {"retries": {"total_max_attempts": 1}})
        case "kafka":
            return fill_part("kafka_producer_config", {"message.timeout.ms": TIMEOUT * 1000})
    return options


def connect(connection: Connection) -> None:
    """Tries each of the broker's URLs once. Timers do the retrying."""
    connection.connect_timeout = connection.connect_timeout or TIMEOUT
    others = max(len(connection.alt) - 1, 0)
    connection.ensure_connection(max_retries=others, interval_start=0, timeout=2 * TIMEOUT)
    if sock := getattr(connection.connection, "sock", None):
        # py-amqp's own options for this have no effect under gevent.
        sock.settimeout(connection.transport_options.get("read_timeout") or TIMEOUT)


def drop(connection: Connection) -> None:
    """Closes a connection without waiting for the broker, which may not answer."""
    with suppress(Exception):
        compat.drop_socket(connection)
    with suppress(Exception):
        connection.collect()


def can_count(connection: Connection) -> bool:
    transport = connection.get_transport_cls()
    return transport.driver_type not in _UNCOUNTED and compat.has_queue_lengths(transport)


def is_refusal(error: Exception) -> bool:
    """Whether publishing this message can never work. Any other error counts as an outage."""
    if isinstance(error, OSError):
        return False
    if isinstance(error, _MALFORMED) or _TOO_LARGE.search(f"{type(error).__name__} {error}"):
        return True
    # SQS answers 400 both to a message that it will never take and when it throttles.
    if isinstance(response := getattr(error, "response", None), dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
        code = response.get("Error", {}).get("Code", "")
        is_servers = status >= 500 or status in (408, 429) or code.startswith("Internal")
        return not is_servers and not _TRANSIENT.search(code)
    return False


def prepare_worker(app: Celery) -> None:
    compat.survive_lost_redis_broker()
    if str(app.conf.broker_read_url).startswith(("sqla+sqlite:", "sqlalchemy+sqlite:")):
        compat.poll_sql_broker_every(_SQLITE_POLL)
