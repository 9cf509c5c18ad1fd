"""What only the store on Redis does."""

from contextlib import ExitStack

import pytest

from celery_tsumugi.model.transaction import Transaction
from tests.support.servers import Redis, eventually
from tests.support.stores import OpenStore


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("celery_tsumugi.store.redis.connections._WARM", 3600)
    with Redis() as server:
        yield server


def wait_for_notice(store, channel):
    with store.listen(channel) as wait:
        wait(3600)
        store.transact(Transaction(notify=[channel]))
        wait(3600)


def test_waits_in_a_row_share_a_connection_and_leave_no_subscription(server):
    store = OpenStore(server.url).store
    wait_for_notice(store, "first")
    connections = server.client.info("stats")["total_connections_received"]
    for channel in "abc":
        wait_for_notice(store, channel)
    assert server.client.info("stats")["total_connections_received"] == connections
    eventually(lambda: not server.client.pubsub_channels())
    store.close()
    eventually(lambda: len(server.client.client_list()) == 1)


def test_a_crowd_of_waiters_leaves_few_connections(server):
    store = OpenStore(server.url).store
    with ExitStack() as stack:
        for number in range(20):
            stack.enter_context(store.listen(str(number)))(3600)
    eventually(lambda: len(server.client.client_list()) == 1 + 2)
