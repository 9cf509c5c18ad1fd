"""A worker that is told to stop ends, whatever it was doing, even if the store is away."""

import signal

import pytest

from celery_tsumugi import Args
from tests.support.cluster import settle
from tests.support.servers import Redis, eventually

TERM, QUIT = signal.SIGTERM, signal.SIGQUIT


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def began(c, run):
    eventually(lambda: c.kit.effects(run.id, "began"))
    return run


def outcomes(run):
    return [attempt.outcome for attempt in run.node("main").history]


def tell(worker, number):
    worker.process.send_signal(number)
    eventually(lambda: "worker: " in worker.log, what="the worker to take the signal")


def test_threads_stop_on_a_quit_that_comes_while_the_log_is_locked(new_cluster):
    c = new_cluster("stopping")
    worker = c.worker("-P", "threads", trap="log")
    run = began(c, c.tsumugi.start(c.payment, Args("gate")))
    c.kit.open("quit")
    c.tsumugi.start(c.safe, Args("gate"))
    eventually(lambda: "worker: " in worker.log)
    c.kit.open("gate")
    worker.process.wait(60)
    assert run.wait(0) == 1
    assert "Traceback" not in worker.log


@pytest.mark.parametrize(("pool", "trap"), [("threads", "submit"), ("prefork", "pipe")])
def test_a_worker_stops_on_a_quit_that_comes_as_it_hands_a_task_over(new_cluster, pool, trap):
    c = new_cluster("stopping")
    worker = c.worker("-P", pool, trap=trap)
    c.kit.open("gate")
    c.kit.open("quit")
    c.tsumugi.start(c.safe, Args("gate"))
    worker.process.wait(60)
    assert c.kit.effects("quit")
    assert "Traceback" not in worker.log


@pytest.mark.slow
def test_threads_keep_the_lease_through_a_cold_shutdown_until_the_body_has_ended(new_cluster):
    c = new_cluster("stopping", tsumugi_lease=2)
    worker = c.worker("-P", "threads")
    run = began(c, c.tsumugi.start(c.payment, Args("gate")))
    tell(worker, QUIT)
    c.worker()
    c.kit.open("open")
    c.tsumugi.start(c.safe, Args("open"), delay=6).wait(60)
    c.kit.open("gate")
    assert run.wait(60) == 1
    worker.process.wait(60)


def test_a_body_that_a_quit_cuts_short_on_the_solo_pool_is_lost_and_not_failed(new_cluster):
    c = new_cluster("stopping")
    worker = c.worker("-P", "solo")
    run = began(c, c.tsumugi.start(c.safe, Args("gate")))
    worker.stop(QUIT)
    assert outcomes(run) == ["lost"]
    assert run.status().state == "RUNNING"


def test_a_quit_stops_a_gevent_worker_that_runs_a_node(new_cluster):
    c = new_cluster("stopping", tsumugi_lease=2)
    worker = c.worker("-P", "gevent")
    run = began(c, c.tsumugi.start(c.safe, Args("gate")))
    worker.stop(QUIT)
    assert "BlockingSwitchOutError" not in worker.log
    c.kit.open("gate")
    c.worker()
    assert settle(run).state == "COMPLETED"


@pytest.fixture
def store():
    with Redis(*Redis.DURABLE) as server:
        yield server


@pytest.mark.parametrize(
    ("pool", "number", "outage"),
    [
        (pool, number, outage)
        if (pool, number, outage) in [("prefork", TERM, "down"), ("threads", QUIT, "down")]
        else slow(pool, number, outage)
        for pool in ("prefork", "threads", "solo", "gevent")
        for number in (TERM, QUIT)
        for outage in ("down", "frozen")
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_stop_ends_while_the_store_is_away(new_cluster, store, pool, number, outage):
    c = new_cluster("stopping", store=store.url, tsumugi_lease=2)
    worker = c.worker("-P", pool, warm_patience=1 if number == TERM else 600)
    run = began(c, c.journey.start("gate"))
    store.kill() if outage == "down" else store.process.send_signal(signal.SIGSTOP)
    c.kit.open("gate")
    eventually(lambda: c.kit.effects(run.id, "ended"))
    worker.stop(number)

    store.kill()
    store.start()
    c.worker()
    assert settle(run).result == 2
    assert outcomes(run) == ["lost", "completed"]


@pytest.mark.parametrize("pool", ["prefork", slow("threads")])
def test_a_warm_shutdown_keeps_an_outcome_through_a_short_outage(new_cluster, store, pool):
    c = new_cluster("stopping", store=store.url)
    worker = c.worker("-P", pool)
    run = began(c, c.tsumugi.start(c.payment, Args("gate")))
    store.kill()
    tell(worker, TERM)
    c.kit.open("gate")
    # With the default lease, the pool says so long before the renewer does.
    eventually(lambda: "The store is unavailable; waiting for it" in worker.log)
    store.start()
    worker.process.wait(60)
    assert run.wait(0) == 1
