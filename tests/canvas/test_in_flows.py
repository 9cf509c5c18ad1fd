"""Signatures, and tasks that use Celery's canvas and backend, as nodes on a real worker."""

from datetime import UTC, datetime

import pytest
from celery.exceptions import WorkerLostError

from celery_tsumugi import Args
from tests.support.cluster import settle, states, unique
from tests.support.servers import eventually


def test_a_signature_is_a_node_and_the_children_of_a_fan_out(c):
    runs = [c.with_canvases.start(n) for n in (10, 0)]
    assert [run.wait(60) for run in runs] == [{"0": 25, "1": 2}, {"0": 5, "1": 2}]
    assert len({run.node("sums:1").task_id for run in runs}) == 2


def test_a_signature_is_a_spawned_child(c):
    c.tsumugi.start(c.spawn_canvas, Args(key := unique())).wait(60)
    assert c.kit.effects(key) == [([11, 12],)]


def test_a_step_may_be_a_signature_or_a_task_that_is_replaced_or_ignored(c):
    assert c.with_canvas_steps.start(10).wait(60) == [[11, 12], 3, None]


def test_a_replacement_gives_the_node_its_result(c):
    run = c.replacing.start(4)
    assert (run.wait(60), run.node("first").result) == (106, 6)
    assert c.app.AsyncResult(run.node("first").task_id).get(60) == 6


@pytest.mark.parametrize(
    ("how", "first", "following", "result"),
    [
        ("ignore", "SKIPPED", "SKIPPED", None),
        ("end", "COMPLETED", "SKIPPED", "ended"),
        ("succeed", "COMPLETED", "COMPLETED", "my own"),
        ("requeue", "COMPLETED", "COMPLETED", "again"),
        ("fail", "FAILED", "SKIPPED", None),
        ("reject", "FAILED", "SKIPPED", None),
    ],
)
def test_celerys_ways_to_end_a_task(c, how, first, following, result):
    run = c.controlled.start([how, key := unique()])
    status = settle(run)
    assert states(run) == {"first": first, "next": following, "always": "COMPLETED"}
    assert (status.result, status.state == "FAILED") == (result, first == "FAILED")
    redelivered = [bool(flag) for (flag,) in c.kit.effects("control", key)]
    assert redelivered == ([False, True] if how == "requeue" else [False])
    if how == "fail":
        assert status.error.startswith("Mine: why")
        assert c.app.AsyncResult(run.node("first").task_id).state == "FAILURE"


def test_an_ignored_child_has_neither_succeeded_nor_failed(c):
    summary = c.ignoring_children.start(["ignore", "succeed"]).wait(60)
    assert (summary.total, summary.succeeded, summary.failed) == (2, 1, 0)
    assert (summary.results, summary.errors) == ({"1": "my own"}, {})


@pytest.mark.parametrize(("then", "end"), [("return", list), ("raise", KeyError), ("die", None)])
def test_a_tasks_own_state_is_its_progress_and_comes_to_an_end(c, then, end):
    run = c.tsumugi.start(c.report, Args(gate := unique(), then))
    result = c.app.AsyncResult(run.node("main").task_id)
    eventually(lambda: result.state == "PROGRESS")
    assert run.node("main").progress == result.info == {"done": 1}
    c.kit.open(gate)
    settle(run)
    assert result.ready()
    assert type(result.result) is (end or WorkerLostError)


def test_celery_options_apply_to_their_node_alone(c):
    run = c.with_options.start()
    following, first = run.wait(60), run.node("first")
    assert first.result["id"] == first.task_id
    seen = [(r["limits"][0], r["tenant"]) for r in (first.result, following)]
    assert (seen, first.result["priority"]) == ([(30, "a"), (None, None)], 3)


def test_a_node_goes_by_its_routing_key_and_expires(c):
    c.app.control.add_consumer(key := unique(), reply=True, limit=1, timeout=60)
    began, options = datetime.now(UTC), {"exchange": key, "routing_key": key, "expires": 600}
    routing_key, expires = c.tsumugi.start(c.route_of, Args(), celery_options=options).wait(60)
    assert routing_key == key
    assert 599 < (datetime.fromisoformat(expires) - began).total_seconds() < 700


def test_a_nodes_retry_may_change_its_headers_and_its_expiry(c):
    run = c.tsumugi.start(c.page_through, Args(), celery_options={"headers": {"tenant": "a"}})
    cursor, tenant, expires = run.wait(60)
    assert (cursor, tenant, bool(expires)) == (7, "a", True)
