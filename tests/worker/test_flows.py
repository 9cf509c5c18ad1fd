"""Flows and workflows on real workers, with each store and each broker."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from uuid import UUID

import pytest

from celery_tsumugi import (
    Args,
    ResultExpiredError,
    RunAlreadyExistsError,
    RunCancelledError,
    RunFailedError,
)
from tests.support.cluster import reaches, settle, states, unique
from tests.support.servers import eventually
from tests.support.stores import OpenStore
from tests.support.values import SAMPLES

SET_UPS = [("redis", "redis"), ("postgres", "rabbitmq"), ("sqlite", "sqlite")]


@pytest.fixture(scope="module", params=SET_UPS, ids="-".join)
def c(request, new_shared_cluster):
    cluster = new_shared_cluster("flows", *request.param)
    # Two, so that they race for claims and timers.
    cluster.worker()
    cluster.worker("-P", "threads", "-c", "4")
    yield cluster
    for worker in cluster.workers:
        worker.kill()
        assert "The keeper failed" not in worker.log
        assert "Could not go on" not in worker.log


def executions(c, run):
    return Counter(entry[0] for entry in c.kit.effects(run.id))


def test_a_workflow_tells_of_each_failure(c):
    gate = unique()
    run = c.alerting.start(gate)
    for times in 1, 2:
        with pytest.raises(RunFailedError, match="no luck"):
            run.wait(60)
        assert run.node("on_failure").result[:2] == [gate, "main"]
        assert executions(c, run)["on_failure"] == times
        if times == 1:
            run.resume()


def test_a_flow_with_a_fan_out_gives_its_result(c):
    run = c.greetings.start({"prefix": "hello"})
    assert run.wait(60) == ["HELLO ADA", "HELLO GRACE"]
    status = c.tsumugi.run(run.id).status()
    assert (status.state, status.input) == ("COMPLETED", c.Greeting(prefix="hello"))
    assert status.counts == {"COMPLETED": 5}
    assert list(states(run)) == ["list", "greet", "greet:0", "greet:1", "report"]
    child = run.node("greet:0")
    assert (child.payload, child.result) == ({"name": "hello Ada"}, c.Greeting(prefix="HELLO ADA"))
    assert run.id in [status.id for status in c.tsumugi.runs(flow="greetings", state="COMPLETED")]


def test_values_keep_their_types_through_input_payload_and_result(c):
    assert repr(c.round_trip.start(SAMPLES).wait(60)) == repr(SAMPLES)


def test_a_dependency_of_two_joins_runs_once(c):
    run = c.shared_dependency.start()
    run.wait(60)
    assert executions(c, run) == dict.fromkeys(["left", "shared", "right", "one", "two", "end"], 1)


def test_six_dense_layers_of_ten(c):
    run = c.dense.start()
    assert run.wait(60) == 10**5
    assert list(executions(c, run).values()) == [1] * 60


@pytest.mark.parametrize("count", [0, 1, 500])
def test_fan_outs(c, count):
    run = c.wide.start(count)
    assert run.wait(120) == sum(range(count))
    summary = run.node("each").result
    assert (summary.total, summary.succeeded, summary.failed) == (count, count, 0)


def test_a_join_over_failed_members(c):
    run = c.join_over_failures.start()
    assert run.wait(60) == [3, 2]
    assert run.status().failed_children == 2
    assert [node.id for node in run.children("each", failed=True)] == ["each:1", "each:3"]


def test_two_failures_have_one_handler_and_a_resume_mends_them(c):
    gate = unique()
    run = c.two_failures.start(gate)
    with pytest.raises(RunFailedError, match="no luck") as failed:
        run.wait(60)
    assert (failed.value.type, failed.value.node in "ab") == ("ValueError", True)
    assert "fail_unless" in failed.value.traceback
    assert executions(c, run) == {"a": 1, "b": 1, "kept": 1, "handler": 1, "unlock": 1}
    c.kit.open(gate)
    run.resume()
    assert run.wait(60) == "done"
    assert executions(c, run) == {"a": 2, "b": 2, "kept": 1, "handler": 1, "next": 1, "unlock": 2}
    assert [attempt.outcome for attempt in run.node("a").history] == ["failed", "completed"]
    run.resume(from_node="kept")
    run.wait(60)
    assert (executions(c, run)["kept"], executions(c, run)["a"]) == (2, 2)


def test_an_id_starts_one_run(c):
    name = unique()
    first, second = (c.tsumugi.start(c.echo, Args(n), id=name) for n in (1, 2))
    assert (first.created, second.created, second.wait(60)) == (True, False, 1)
    with pytest.raises(RunAlreadyExistsError):
        c.tsumugi.start(c.echo, id=name, if_exists="raise")


def test_delay_and_at_hold_a_run_back(c):
    moment = datetime.now(UTC) + timedelta(seconds=0.5)
    at, delayed = c.wide.start(0, at=moment), c.wide.start(0, delay=0.5)
    assert settle(at).started_at >= moment
    assert settle(delayed).started_at >= moment


def test_wait_times_out(c):
    run = c.wide.start(0, delay=3600)
    with pytest.raises(TimeoutError):
        run.wait(0.05)
    assert run.status().state == "SCHEDULED"


def test_a_spawned_tree_fails_and_resumes_at_its_leaves(c):
    gate = unique()
    run = c.tsumugi.start(c.grow, Args(3, gate))
    assert settle(run).counts == {"FAILED": 15}
    c.kit.open(gate)
    run.resume()
    assert settle(run).counts == {"COMPLETED": 15}
    assert Counter(executions(c, run).values()) == {1: 7, 2: 8}
    node = run.node("main:l")
    assert (node.logs, node.progress, node.parent) == (["depth 2"], {"depth": 2}, "main")


def test_subflows_resume_in_place(c):
    gate = unique()
    run = c.nested.start(gate, id=gate)
    assert "1 is odd" in settle(run).error
    c.kit.open(gate)
    run.resume()
    assert run.wait(60).results == {"0": 2, "1": 3}
    child = c.tsumugi.run(f"pipeline:{gate}-one")
    assert child.status().parent_id == run.id
    assert executions(c, child) == {"first": 1, "second": 2}


def test_cancel_reaches_a_subflow_whose_finally_waits_for_live_work(c):
    run = c.outer_job.start()
    inner = c.tsumugi.run(reaches(run, "inner", "WAITING").child_run_id)
    reaches(inner, "work", "RUNNING")
    run.cancel()
    with pytest.raises(RunCancelledError):
        run.wait(60)
    assert states(inner) == {"work": "CANCELLED", "after": "CANCELLED", "unlock": "COMPLETED"}
    assert c.kit.effects(inner.id) == [("work", "noticed"), ("unlock",)]


def test_a_deadline_fails_the_run(c):
    run = c.long_job.start(deadline=0.5)
    assert settle(run).error == "run deadline exceeded"
    assert states(run) == {"work": "FAILED", "after": "FAILED", "unlock": "COMPLETED"}


def test_retention_leaves_nothing_behind(c):
    name = unique()
    run = c.short_lived.start(id=name)
    opened = OpenStore(c.config["result_backend"], c.config["tsumugi_namespace"])
    eventually(lambda: not [key for key in opened.keys() if name in key])  # noqa: SIM118
    opened.store.close()
    assert executions(c, run)["tree:l:r"] == 1
    with pytest.raises(ResultExpiredError):
        run.wait(1)


def test_an_event_node(c):
    run = c.approval.start()
    assert "answer" in reaches(run, "answer", "WAITING").waiting_for
    run.send("answer", {1, 2})
    assert run.wait(60) == {1, 2}


def test_a_workflow_repeats_no_step_and_takes_the_same_branch_after_a_sleep(c):
    run = c.order.start(0.2)
    run.send("ship", "now")
    assert run.wait(60) == ("no funds", {"a": 1, "b": 2}, "from a task", 4, "now")
    steps = sorted(entry[1] for entry in c.kit.effects(run.id) if entry[0] == "main")
    assert steps == ["a", "b", "charge", "reserve"]
    assert run.node("main").attempts == 1


def test_cancelling_a_sleeping_workflow_runs_its_clean_up(c):
    run = c.order.start(3600)
    reaches(run, "main", "WAITING")
    run.cancel()
    assert settle(run).state == "CANCELLED"
    assert c.kit.effects(run.id, "main").count(("release",)) == 1


def test_a_hundred_runs_of_one_group_keep_their_order_through_a_retry(c):
    group = unique()
    runs = [c.in_order.start({"group": group, "number": n}) for n in range(100)]
    runs[-1].wait(120)
    assert [n for (n,) in c.kit.effects("order", group)] == sorted([*range(100), 3])


def test_limits_hold_across_workers(c):
    name = unique()
    run = c.limited.start(name)
    run.wait(120)
    for lane, limit in {"capped": 2, "parallel": 3, "a": 1, "b": 1}.items():
        assert (
            0
            < max(accumulate(step for (step,) in c.kit.effects("span", f"{name}-{lane}")))
            <= limit
        )
    starts = sorted(node.started_at for node in run.children("rated"))
    assert min(b - a for a, b in zip(starts, starts[3:], strict=False)) >= timedelta(seconds=0.499)


def test_pause_holds_a_performer_until_unpause(c):
    c.tsumugi.pause(c.spanning.name)
    run = c.tsumugi.start(c.spanning, Args(unique()))
    assert "pause" in reaches(run, "main", "SCHEDULED").waiting_for
    c.tsumugi.unpause(c.spanning.name)
    assert settle(run).state == "COMPLETED"


def test_two_workers_fire_each_occurrence_once(c):
    name = unique()
    c.tick.upsert_schedule(name, cron="* * * * * *", input=name)
    eventually(lambda: len(c.kit.effects("tick", name)) >= 3)
    c.tick.remove_schedule(name)
    due = c.kit.effects("tick", name)
    assert len(set(due)) == len(due)


def test_batched_children_each_run_once(c):
    run = c.batched.start(50)
    assert run.wait(60) == sum(range(50))
    assert list(executions(c, run).values()) == [1] * 50


def test_inline_nodes_have_task_ids_of_their_own_and_the_runs_headers(c):
    run = c.inlined.start(headers={"tenant": "acme"})
    run.wait(60)
    _, task_ids, tenants = zip(*(node.result for node in run.nodes()), strict=True)
    assert (len(set(task_ids)), set(tenants)) == (5, {"acme"})
    assert {UUID(task_id).version for task_id in task_ids} == {4}
