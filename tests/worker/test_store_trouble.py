"""Live workers stay live, whatever their bodies and the store's clock do."""

import pytest

from celery_tsumugi import Args
from tests.support.servers import eventually

LEASE = 2


def started(c, task, *arguments):
    run = c.tsumugi.start(task, Args(*arguments))
    eventually(lambda: c.kit.effects(run.id))
    return run


@pytest.mark.parametrize("store", ["postgres", pytest.param("sqlite", marks=pytest.mark.slow)])
def test_busy_greenlets_leave_the_renewer_its_turn(new_cluster, store):
    c = new_cluster("troubled_store", store, tsumugi_lease=LEASE)
    c.worker("-P", "gevent", "-c", "13")
    runs = [c.tsumugi.start(c.beats, Args("gate")) for _ in range(12)]
    eventually(lambda: len(c.kit.effects()) == 12)
    c.worker("-P", "solo")
    c.sleeper.start(2 * LEASE).wait(60)
    c.kit.open("gate")
    assert [run.wait(60) for run in runs] == [1] * 12


def test_no_worker_is_lost_and_no_body_is_late_when_the_stores_clock_steps(new_cluster):
    c = new_cluster("troubled_store", tsumugi_lease=LEASE)
    for worker in [c.worker("-c", "3", wait=False) for _ in range(2)]:
        worker.wait_until_ready()
    runs = [started(c, c.quiet, "gate"), started(c, c.chatters, "gate")]
    # By then each keeper may expire leases.
    c.sleeper.start(1.5 * LEASE).wait(60)
    for seconds in 60, -60:
        c.shift_clock(seconds)
        c.sleeper.start(1.5 * LEASE).wait(90)
    c.kit.open("gate")
    assert [run.wait(60) for run in runs] == [1, 1]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("store", ["postgres", "redis", "sqlite"])
def test_more_results_than_one_reply_can_hold(new_cluster, store):
    c = new_cluster("troubled_store", store)
    c.worker()
    run = c.heavy.start([7_000_000] * 40)
    run.wait(280)
    assert [run.node(name).result for name in ("paged", "joined")] == [280_000_000] * 2
