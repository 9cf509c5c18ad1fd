"""Messages are lost, pile up, or reach the wrong worker."""

import pytest

from celery_tsumugi import Args
from tests.support.cluster import reaches, settle
from tests.support.servers import eventually

LEASE = 2


def backlog(c):
    return c.tsumugi._cluster.scheduler.publisher._connections.count(c.queue)


def bystander(c):
    """A worker that fires timers and consumes none of the tasks."""
    return c.worker("-P", "solo", "-Q", f"{c.queue}-idle")


def let_leases_pass(c, count):
    """By a run that only the bystander's timers move."""
    run = c.tsumugi.start(c.noop, delay=count * LEASE, queue=f"{c.queue}-idle")
    run.wait(120)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "sqlite"])
def test_a_purged_queue_is_filled_again(new_cluster, broker):
    c = new_cluster("faults", broker=broker, tsumugi_lease=LEASE)
    runs = [c.tsumugi.start(c.quick, Args(n)) for n in range(5)]
    eventually(lambda: backlog(c) == 5)
    assert c.app.control.purge() == 5
    c.worker()
    assert [run.wait(60) for run in runs] == list(range(5))
    assert len(c.kit.effects()) == 5


def test_a_message_lost_from_a_queue_that_never_empties_is_sent_again(new_cluster):
    c = new_cluster("faults", tsumugi_lease=LEASE)
    run = c.tsumugi.start(c.noop, Args(7))
    assert c.app.control.purge() == 1

    def top_up():
        for _ in range(200 - backlog(c)):
            c.plain_nap.apply_async(ignore_result=True)
        return run.status().state == "COMPLETED"

    top_up()
    c.worker("-P", "solo")
    eventually(top_up)


def test_a_backlog_of_ten_thousand_is_not_multiplied(new_cluster):
    c = new_cluster("faults", tsumugi_lease=LEASE)
    runs = [c.tsumugi.start(c.noop, Args(n)) for n in range(10_000)]
    bystander(c)
    eventually(lambda: "nobody claims it" in runs[-1].node("main").waiting_for, 120)
    let_leases_pass(c, 2)
    assert backlog(c) == 10_000
    assert c.queue in runs[0].node("main").waiting_for


def test_prefetched_messages_are_not_sent_again(new_cluster):
    c = new_cluster("faults", tsumugi_lease=LEASE)
    worker = c.worker("-c", "1")
    runs = [c.tsumugi.start(c.payment, Args("gate")) for _ in range(4)]
    bystander(c)
    let_leases_pass(c, 3)
    c.kit.open("gate")
    assert [run.wait(60) for run in runs] == [1] * 4
    assert (worker.log.count("] received"), backlog(c)) == (4, 0)


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_worker_without_tsumugi_never_runs_a_body(new_cluster, pool):
    c = new_cluster("faults", tsumugi_lease=LEASE)
    foreign = c.worker("-P", pool, app="tests.apps.foreign")
    bystander(c)
    run = c.tsumugi.start(c.anything, Args(1, two=2))
    eventually(lambda: "multiple values" in foreign.log)
    note = eventually(lambda: "nobody claims" in (why := run.node("main").waiting_for) and why)
    assert c.queue in note
    assert c.kit.effects("anything") == []
    foreign.kill()
    c.worker()
    run.wait(90)
    assert c.kit.effects("anything") == [("ran",)]


def test_a_sleep_longer_than_the_visibility_timeout_wakes_once(new_cluster):
    options = {"visibility_timeout": 0.5}
    c = new_cluster("faults", broker_transport_options=options, tsumugi_lease=LEASE)
    worker = c.worker()
    run = c.sleeper.start(4)
    settle(run)
    assert c.kit.effects(run.id) == [("awake",)]
    assert worker.log.count("] received") == 2


def test_a_thousand_sleeping_workflows_hold_no_slot_and_no_message(new_cluster, redis_server):
    c = new_cluster("faults", tsumugi_concurrency=2)
    worker = c.worker()
    runs = [c.sleeper.start(86400) for _ in range(1000)]
    for run in runs:
        reaches(run, "main", "WAITING")
    (limit,) = c.tsumugi.limits()
    assert (limit.in_use, limit.waiting, backlog(c)) == (0, 0, 0)
    inspect = c.app.control.inspect([worker.name], timeout=30)
    assert inspect.scheduled() == inspect.reserved() == {worker.name: []}
    assert c.chord.start().wait(60) == 45
