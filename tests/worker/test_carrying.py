"""Nodes that skip the broker, on real workers. Nobody may be able to tell."""

import os
import signal
from collections import Counter

import pytest
from celery import chain, chord

from tests.support.carrying import is_in, messages, ran, start, warmed_up
from tests.support.cluster import reaches, settle, states
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    return warmed_up(new_shared_cluster)


@pytest.mark.parametrize(
    ("pool", "broker"), [("prefork", "rabbitmq"), ("threads", "redis"), ("gevent", "redis")]
)
def test_short_tasks_come_to_skip_the_broker(new_cluster, pool, broker):
    c = new_cluster("carrying", broker=broker)
    c.worker("-P", pool)
    assert messages(c, start(c, "plain")) == {"first": 1}
    assert messages(c, start(c, "chain")) == {"first": 1, "acts": 1}
    assert messages(c, start(c, "chain")) == {"first": 1}
    assert messages(c, start(c, "seen")) == {"routed": 1}
    sent, carried = (n.result for n in settled_nodes(c, "seen"))
    assert {**carried, **own_parts(sent)} == sent
    tags = {sent["tag"], carried["tag"], settled_nodes(c, "seen")[1].result["tag"]}
    assert len(tags) == (3 if broker == "redis" else 1)


def settled_nodes(c, name):
    (run := c.tsumugi.start(name)).wait(60)
    return list(run.nodes())


def own_parts(seen):
    """What differs between two messages. The first was made by the test, which has no handler."""
    names = "id", "root_id", "made_for", "headers", "reply_to", "tag"
    return {name: seen[name] for name in names}


def test_a_carried_node_has_what_routers_and_handlers_give_its_own_message(c):
    assert messages(c, start(c, "seen")) == {"routed": 1}
    _, node = settled_nodes(c, "seen")
    seen = node.result
    assert (seen["id"], seen["made_for"]) == (node.task_id, [node.task_id, "routed"])
    assert (seen["route"], seen["delivery_info"]["priority"]) == ("r", 3)


def test_children_and_canvases_skip_it_too(c):
    assert messages(c, start(c, "branches")) == {"first": 1}
    assert messages(c, start(c, "wide", 50)).total() == 1
    assert messages(c, start(c, chain(c.first.s(1), *[c.second.s()] * 5))) == {"first": 1}
    members = c.first.si(1) | chord([c.second.si(n) for n in range(30)], c.first.s())
    assert messages(c, start(c, members)).total() <= 2


def test_what_the_main_process_must_see_has_a_message_of_its_own(c):
    for option in c.OWN_MESSAGE:
        assert messages(c, start(c, f"with_{option}")) == {option: 3, "second": 1}
    assert messages(c, start(c, "limited")) == {"first": 1, "brief": 1}
    run = c.tsumugi.start("delayed")
    assert messages(c, lambda: run)["postponed"] == 1
    assert run.node("1").attempts == len(c.kit.effects("published", run.node("1").task_id)) == 1


def test_a_node_with_no_priority_has_kombus_default_on_rabbitmq(new_cluster):
    c = new_cluster("carrying", broker="rabbitmq")
    c.worker()
    sent, carried = (node.result for node in settled_nodes(c, "unrouted"))
    assert sent == carried == c.priority.delay().get(60) == 0


@pytest.mark.parametrize("command", ["rate_limit", "time_limit"])
def test_a_limit_from_a_control_command_rules_it_out(new_cluster, command):
    c = new_cluster("carrying")
    worker = c.worker()
    eventually(lambda: c.app.control.ping([worker.name], timeout=0.2))
    limit = {"rate_limit": "9/s"} if command == "rate_limit" else {"hard": 50}
    asked = {"destination": [worker.name], "reply": True, "timeout": 60}
    assert "ok" in getattr(c.app.control, command)("second", **limit, **asked)[0][worker.name]
    assert messages(c, start(c, "plain"))["second"] == 1


@pytest.mark.parametrize(
    ("name", "value", "node_id"),
    [("batch", [None, "die", None, None], "each:1"), ("branches", {"a": "die"}, "a")],
)
def test_a_killed_node_stalls_alone_and_gets_the_blame(c, name, value, node_id):
    run = c.tsumugi.start(name, value)
    settle(run)
    assert [(n, s) for n, s in states(run).items() if s != "COMPLETED"] == [(node_id, "STALLED")]
    assert len(ran(c, run)) == len(set(ran(c, run)))
    ids = {node.task_id for node in run.nodes()}
    failures = eventually(lambda: [f for f in c.kit.effects("task_failure") if f[2] in ids])
    assert failures == [("acts", ["die"], run.node(node_id).task_id, "WorkerLostError")]


@pytest.mark.parametrize(
    ("name", "value", "node_id"),
    [
        ("batch", [None, "dies in sending", None], "each:1"),
        ("chain", {"2": "dies in sending"}, "2"),
    ],
)
def test_a_node_whose_body_had_not_begun_outlives_its_process(c, name, value, node_id):
    c.kit.open("dies in sending")
    run = c.tsumugi.start(name, value)
    assert settle(run).state == "COMPLETED"
    assert len(ran(c, run)) == len(set(ran(c, run)))
    node = run.node(node_id)
    assert (node.attempts, len(c.kit.effects("published", node.task_id))) == (1, 2)
    ids = {node.task_id for node in run.nodes()}
    assert not [failure for failure in c.kit.effects("task_failure") if failure[2] in ids]


@pytest.mark.parametrize("node_id", "01")
def test_retry_on_worker_lost_sends_nothing_beside_the_run(c, node_id):
    what = f"in {node_id}"
    c.tsumugi.start("retried", {node_id: what}).wait(60)
    # A task that Celery had sent would come before this one.
    c.first.delay().get(60)
    assert len(c.kit.effects("dies_once", what)) == 2


def revoke(c, task_id, **options):
    assert c.app.control.revoke(task_id, reply=True, limit=1, timeout=60, **options)


@pytest.mark.parametrize(
    ("name", "value", "running", "revoked"),
    [
        ("chain", {"1": "r1", "2": "unrun"}, "1", "2"),
        ("batch", ["r2", "unrun", None], "each:0", "each:1"),
    ],
)
def test_a_revoked_node_is_not_carried(c, name, value, running, revoked):
    run = c.tsumugi.start(name, value)
    is_in(c, run, running)
    revoke(c, run.node(revoked).task_id)
    c.kit.open("r1" if name == "chain" else "r2")
    settle(run)
    assert [node for node, state in states(run).items() if state == "CANCELLED"] == [revoked]
    assert revoked not in ran(c, run)
    heard = eventually(lambda: c.kit.effects("task_revoked", run.node(revoked).task_id))
    assert heard == [(False, ["unrun"])]


def test_terminate_hits_the_node_that_it_names_and_no_other(c):
    run = c.tsumugi.start("chain", {"1": "spared", "2": "never"})
    is_in(c, run, "1")
    revoke(c, run.node("0").task_id, terminate=True)
    c.kit.open("spared")
    is_in(c, run, "2")
    revoke(c, task_id := run.node("2").task_id, terminate=True)
    settle(run)
    assert list(states(run).values()) == ["COMPLETED", "COMPLETED", "CANCELLED", "SKIPPED"]
    assert eventually(lambda: c.kit.effects("task_revoked", task_id)) == [(True, ["never"])]
    assert c.kit.effects("task_revoked", run.node("0").task_id) == []


@pytest.mark.parametrize("has_ended", [False, True])
def test_terminate_finds_a_retry_whose_first_message_has_gone_on(c, has_ended):
    run = c.tsumugi.start("retrying", ["never", gate := f"sibling-{has_ended}"])
    is_in(c, run, "each:0")
    is_in(c, run, "each:1")
    if has_ended:
        c.kit.open(gate)
        reaches(run, "each:1", "COMPLETED")
        inspect = c.app.control.inspect(timeout=60, limit=1)
        eventually(lambda: [len(tasks) for tasks in inspect.active().values()] == [1])
    revoke(c, run.node("each:0").task_id, terminate=True)
    reaches(run, "each:0", "CANCELLED")
    c.kit.open(gate)
    settle(run)
    assert run.node("each:1").state == "COMPLETED"


def test_a_body_that_its_run_has_given_up_still_gets_the_blame(c):
    run = c.tsumugi.start("chain", {"1": "never"})
    pid, task_id = is_in(c, run, "1"), run.node("1").task_id
    run.cancel(grace=0)
    settle(run)
    os.kill(pid, signal.SIGKILL)
    failures = eventually(lambda: [f for f in c.kit.effects("task_failure") if f[2] == task_id])
    assert failures == [("acts", ["never"], task_id, "WorkerLostError")]


def test_each_body_has_its_own_time_limits(new_cluster):
    c = new_cluster("carrying", turn=2, task_soft_time_limit=1, task_time_limit=1.5)
    c.worker("-c", "1")
    c.tsumugi.start("inlined", {"0": 0.6, "1": 0.6, "2": 0.1}).wait(60)
    run = c.tsumugi.start("inlined", {"1": "deaf"})
    assert "TimeLimitExceeded(1.5" in settle(run).error
    assert ran(c, run) == ["0", "1", "soft limit"]
    assert list(states(run).values()) == ["COMPLETED", "FAILED", "SKIPPED"]
    failures = eventually(lambda: c.kit.effects("task_failure"))
    assert {failure[2:] for failure in failures} == {(run.node("1").task_id, "TimeLimitExceeded")}
    assert f"Soft time limit (1s) exceeded for acts[{run.node('1').task_id}]" in c.workers[0].log


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_slow_body_holds_back_no_sibling(new_cluster, pool):
    c = new_cluster("carrying", turn=1, tsumugi_lease=3600)
    c.worker("-P", pool, "-c", "3")
    c.tsumugi.start("branches").wait(60)
    for name, value, others in (
        ("branches", dict.fromkeys("abc", "together"), "abc"),
        ("batch", ["slow", None, None], ["each:1", "each:2"]),
    ):
        run = c.tsumugi.start(name, value)
        for node_id in others:
            is_in(c, run, node_id)
        c.kit.open("together" if name == "branches" else "slow")
        run.wait(60)
        assert len(ran(c, run)) == 3


@pytest.mark.parametrize(
    ("limit", "most"), [("--max-tasks-per-child=4", 4), ("--max-memory-per-child=1", 1)]
)
def test_a_process_is_replaced_as_if_each_node_were_a_message(new_cluster, limit, most):
    c = new_cluster("carrying")
    c.worker("-c", "1", limit)
    run = c.tsumugi.start("inlined" if most == 1 else "long")
    run.wait(60)
    assert set(Counter(pid for _, pid in c.kit.effects(run.id)).values()) == {most}


def test_a_warm_shutdown_ends_the_turn(new_cluster):
    c = new_cluster("carrying")
    worker = c.worker()
    eventually(lambda: c.app.control.ping([worker.name], timeout=0.2))
    run = c.tsumugi.start("inlined", {"1": "stopping"})
    is_in(c, run, "1")
    worker.process.send_signal(signal.SIGTERM)
    eventually(lambda: "Warm shutdown" in worker.log)
    # The worker says so just before it tells its pool.
    eventually(lambda: not c.app.control.ping([worker.name], timeout=0.2))
    c.kit.open("stopping")
    worker.process.wait(60)
    assert (ran(c, run), reaches(run, "2", "QUEUED").attempts) == (["0", "1"], 0)
