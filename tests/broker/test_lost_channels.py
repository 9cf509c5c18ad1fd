"""What a worker still does on a Redis channel that Celery has given up after an outage."""

import logging
from contextlib import suppress

import pytest
from celery import Celery
from kombu import Connection, Exchange, Queue
from kombu.common import ignore_errors

from celery_tsumugi.broker import transports
from tests.support.cluster import unique
from tests.support.servers import Redis

logger = logging.getLogger(__name__)


@pytest.fixture(scope="module")
def server():
    with Redis(*Redis.DURABLE) as server:
        transports.prepare_worker(Celery(broker=server.url, set_as_current=False))
        yield server


class Held:
    """A message that a worker holds, on a connection that also listens for remote control."""

    def __init__(self, server):
        self.server, self.connection = server, Connection(server.url)
        self.errors = self.connection.connection_errors
        channel = self.connection.default_channel
        self.queue = Queue(unique(), Exchange(unique(), "topic"), "key")(channel)
        self.queue.declare()
        self.queue.exchange.publish("body", "key")
        self.message = self.queue.get()
        control = Queue(unique(), Exchange(unique(), "fanout"), auto_delete=True)
        self.connection.Consumer([control], self.connection.channel(), no_ack=True).consume()

    def lose(self, *, is_polling):
        """With a poll under way, collecting is cut short before it closes the message's channel."""
        if is_polling:
            self.connection.Consumer([Queue(unique())]).consume()
            with suppress(TimeoutError):
                self.connection.drain_events(timeout=0.01)
        self.server.kill()
        with suppress(Exception):
            self.connection.collect()

    def close(self):
        ignore_errors(self.connection, self.connection.close)

    def places(self):
        client = self.server.client
        is_held = client.hexists("unacked", self.message.delivery_tag)
        return ["unacked"] * is_held + ["queue"] * client.llen(self.queue.name)


@pytest.mark.parametrize("is_polling", [True, False])
@pytest.mark.parametrize(
    ("method", "options", "places"),
    [
        ("ack_log_error", {}, []),
        ("reject_log_error", {}, []),
        ("reject_log_error", {"requeue": True}, ["queue"]),
    ],
)
def test_a_message_is_settled_once_the_broker_is_back(server, is_polling, method, options, places):
    held = Held(server)
    settle = getattr(held.message, method)
    try:
        held.lose(is_polling=is_polling)
        held.close()
        settle(logger, held.errors, **options)
    finally:
        server.start()
    assert held.places() == ["unacked"]
    settle(logger, held.errors, **options)
    assert held.places() == places


def test_a_message_is_restored_if_the_broker_is_back_before_the_channel_closes(server):
    held = Held(server)
    held.lose(is_polling=True)
    server.start()
    held.close()
    assert held.places() == ["queue"]
    held.message.reject_log_error(logger, held.errors, requeue=True)
    assert held.places() == ["queue"]
