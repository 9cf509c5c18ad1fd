"""What must hold on every pool."""

import time

import pytest

from celery_tsumugi import Args
from tests.support import features
from tests.support.cluster import reaches, settle, unique

LEASE = 2
POOLS = {
    "prefork": (["-P", "prefork"], {}),
    "spawned": (["-P", "prefork"], {"worker_pool_start_method": "spawn"}),
    "threads": (["-P", "threads"], {}),
    "solo": (["-P", "solo"], {}),
    "gevent": (["-P", "gevent"], {}),
}


@pytest.fixture(scope="module", params=POOLS)
def c(request, new_shared_cluster):
    arguments, settings = POOLS[request.param]
    features.require_settings(*settings)
    cluster = new_shared_cluster("faults", tsumugi_lease=LEASE)
    cluster.pool = request.param
    worker = cluster.worker(*arguments, **settings)
    yield cluster
    worker.kill()


def test_a_flow_and_a_workflow(c):
    c.kit.open("open")
    flow, workflow = c.chord.start(), c.journey.start({"gate": "open", "sleep": 0.1})
    assert flow.wait(60) == 45
    workflow.wait(60)
    assert [name for (name,) in c.kit.effects(workflow.id) if name != "between"] == [
        "one",
        "two",
        "three",
    ]


def test_async_tasks_run_side_by_side(c):
    mark, count = unique(), 1 if c.pool == "solo" else 2
    runs = [c.tsumugi.start(c.meets, Args(mark, count)) for _ in range(count)]
    assert [run.wait(60) for run in runs] == [run.id for run in runs]


def test_a_task_outlives_many_leases(c):
    gate = unique()
    run = c.tsumugi.start(c.payment, Args(gate))
    reaches(run, "main", "RUNNING")
    time.sleep(3 * LEASE)
    c.kit.open(gate)
    assert run.wait(60) == 1


def test_a_timeout_fails_the_attempt_and_a_heartbeat_restarts_it(c):
    assert c.tsumugi.start(c.dawdles, Args(2, beat=True), timeout=1.5).wait(60) == "finished"
    # Where the body cannot be interrupted, its late result is dropped.
    run = c.tsumugi.start(c.dawdles, Args(1 if c.pool == "threads" else 3600))
    assert "timed out" in settle(run).error
    assert c.tsumugi.start(c.noop, Args(7)).wait(60) == 7
    assert run.node("main").result is None


def test_sys_exit_in_a_body_stalls_the_node(c):
    if c.pool == "solo":
        pytest.skip("on this pool it ends the whole worker, as it does without runs")
    run = c.tsumugi.start(c.quitter)
    assert settle(run).counts == {"STALLED": 1}
