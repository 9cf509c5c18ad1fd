"""The producer that a process keeps for a Redis broker."""

import threading
from contextlib import ExitStack

import pytest
from celery import Celery

from celery_tsumugi import Args, Tsumugi
from tests.support.servers import Redis, eventually


def ignore(value):
    pass


@pytest.fixture
def broker():
    with Redis() as server:
        yield server


@pytest.fixture
def connect(broker, tmp_path):
    def connect(**settings):
        store = f"db+sqlite:///{tmp_path}/runs.sqlite"
        app = stack.enter_context(Celery(broker=broker.url, backend=store, set_as_current=False))
        app.conf.update(settings)
        app.task(name="task", shared=False)(ignore)
        tsumugi = Tsumugi(app)
        stack.callback(tsumugi.close)
        return tsumugi

    with ExitStack() as stack:
        yield connect


def start(tsumugi, count=1):
    return [tsumugi.start("task", Args(number)) for number in range(count)]


def test_later_messages_go_where_the_first_went(broker, connect):
    options = {"global_keyprefix": "shop:", "sep": "/"}
    start(connect(broker_transport_options=options, task_default_priority=3), 4)
    assert broker.client.llen("shop:celery/3") == 4


def test_a_dropped_connection_delays_no_message(broker, connect):
    tsumugi = connect()
    start(tsumugi, 2)
    broker.client.client_kill_filter(_type="normal", skipme=True)
    start(tsumugi, 2)
    assert broker.client.llen("celery") == 4


def test_an_outage_is_reported_once_and_then_forgotten(broker, connect, caplog):
    tsumugi = connect()
    start(tsumugi, 2)
    broker.kill()
    waits = {run.node("main").waiting_for for run in start(tsumugi, 3)}
    broker.start()
    start(tsumugi, 2)
    assert (waits, broker.client.llen("celery")) == ({"the broker to come back"}, 2)
    assert caplog.text.count("The broker is unavailable") == 1


def test_another_thread_does_not_wait_for_it(broker, connect):
    tsumugi = connect()
    with tsumugi._cluster._publisher._producers.lend():
        thread = threading.Thread(target=start, args=(tsumugi,))
        thread.start()
        thread.join()
    assert broker.client.llen("celery") == 1


@pytest.mark.parametrize("limit", [10, None])
def test_closing_leaves_no_connection(broker, connect, limit):
    tsumugi = connect(broker_pool_limit=limit)
    start(tsumugi, 3)
    if limit:
        assert len(broker.client.client_list()) > 1
        tsumugi.close()
    eventually(lambda: len(broker.client.client_list()) == 1, 10)
