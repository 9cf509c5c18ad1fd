"""What events, `inspect` and heartbeats say of nodes that skip the broker, on real workers."""

from collections import Counter

import pytest
from celery import chain

from celery_tsumugi import Args
from tests.support.carrying import is_in, warmed_up
from tests.support.cluster import settle, task_events
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    return warmed_up(new_shared_cluster)


def test_monitors_see_each_node_once_and_in_time(c):
    with task_events(c) as events:
        run = c.tsumugi.start("chain", {"0": 7, "2": "watched"})
        is_in(c, run, "2")
        ids = [node.task_id for node in run.nodes()]

        def seen():
            return Counter(
                (ids.index(e["uuid"]), e["type"]) for e in events if e.get("uuid") in ids
            )

        eventually(lambda: seen()[0, "task-succeeded"] and seen()[2, "task-started"])
        [[active]] = c.app.control.inspect(timeout=60, limit=1).active().values()
        assert (active["id"], active["name"], active["args"]) == (ids[2], "acts", "('watched',)")
        [known] = c.app.control.inspect(timeout=60, limit=1).query_task(*ids).values()
        assert {task_id: state for task_id, (state, _) in known.items()} == {ids[2]: "active"}
        c.kit.open("watched")
        run.wait(60)
        # It follows whatever the main process has to say of the message.
        last = c.first.delay()
        eventually(lambda: any(e.get("uuid") == last.id and "result" in e for e in events))
        eventually(lambda: seen()[3, "task-succeeded"])
    kinds = "task-received", "task-started", "task-succeeded"
    assert seen() == {(number, kind): 1 for number in range(4) for kind in kinds}
    details = {(e["uuid"], e["type"]): e for e in events if "uuid" in e}
    assert details[ids[0], "task-succeeded"]["result"] == "7"
    assert details[ids[2], "task-received"]["args"] == "('watched',)"


@pytest.mark.parametrize("how", ["ignore", "reject", "requeue", "replace", "retry", "fail"])
def test_monitors_hear_of_each_kind_of_end_as_from_celery(c, how):
    def heard(task_id):
        kinds = Counter(e["type"] for e in events if e.get("uuid") == task_id)
        return kinds, [f[1:2] + f[3:] for f in c.kit.effects("task_failure") if f[2] == task_id]

    def step(what):
        (sig := c.ends.si(what)).freeze()
        return sig

    def flush():
        """Whatever the worker had to say of earlier tasks has come once this returns."""
        inspect = c.app.control.inspect([c.workers[0].name], timeout=60)
        eventually(lambda: not any(inspect.active().values()))
        last = c.first.delay()
        eventually(lambda: heard(last.id)[0]["task-succeeded"])

    with task_events(c) as events:
        (plain := step(how)).delay()
        bodies = 2 if how in ("requeue", "replace", "retry") else 1
        eventually(lambda: len(c.kit.effects("ends", plain.id)) == bodies)
        own, carried, followed = step(how), step(how), step(how)
        for sig in own, step(None) | carried, followed | step(None):
            before = len(c.kit.effects("message", "ends"))
            settle(c.tsumugi.start(sig))
            assert len(c.kit.effects("message", "ends")) - before <= bodies
        flush()
        assert heard(plain.id)[0]["task-started"] == bodies
        for sig in own, carried, followed:
            eventually(lambda sig=sig: heard(sig.id) == heard(plain.id), what=heard(sig.id))
    # The broker is told of a rejection, for its dead letters, and never asked to requeue.
    for sig in own, followed:
        expected = [(False,)] if how == "reject" else []
        eventually(lambda sig=sig, expected=expected: c.kit.effects("rejected", sig.id) == expected)


@pytest.mark.parametrize("how", ["reject", "requeue"])
def test_a_request_class_of_the_users_gets_a_rejection(c, how):
    def heard(task_id):
        failures = [f[:2] for f in c.kit.effects("task_failure") if f[2] == task_id]
        return c.kit.effects("own request", task_id), failures

    plain = c.watched.delay(how).id
    eventually(lambda: c.kit.effects("rejected", plain))
    settle(run := c.tsumugi.start(c.watched, Args(how)))
    task_id = run.node("main").task_id
    assert heard(plain)[0] == [("Reject",)]
    eventually(lambda: heard(task_id) == heard(plain), what=heard(task_id))
    # The run sends the node again, so the broker must not.
    expected = [(False,)] if how == "reject" else []
    eventually(lambda: c.kit.effects("rejected", task_id) == expected)


def test_inspect_knows_a_carried_node_by_its_shadow_name(c):
    worker, steps = c.workers[0], [c.acts.si(what) for what in (None, None, "shadowed")]
    run = c.tsumugi.start(chain(step.set(shadow="shade") for step in steps))
    is_in(c, run, "main:2")
    [active] = c.app.control.inspect([worker.name], timeout=60).active()[worker.name]
    c.kit.open("shadowed")
    run.wait(60)
    assert (active["name"], active["type"]) == ("shade", "acts")
    eventually(lambda: totals(c, worker).get("shade") == 3)


def run_short_tasks(c):
    """Gives the number of nodes of each task. Most have had no message."""
    tasks = Counter()
    for name, value in ("plain", None), ("chain", None), ("wide", 50):
        (run := c.tsumugi.start(name, value)).wait(60)
        tasks.update(node.task for node in run.nodes() if node.attempts)
    assert len(c.kit.effects("message")) < tasks.total() / 2
    return tasks


def totals(c, worker):
    stats = c.app.control.inspect([worker.name], timeout=1).stats() or {}
    found = stats.get(worker.name, {}).get("total", {})
    return {name: count for name, count in found.items() if name != "tsumugi.advance"}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_inspect_stats_counts_each_node_once(new_cluster, pool):
    c = new_cluster("carrying")
    worker = c.worker("-P", pool, "--max-tasks-per-child=20")
    tasks = run_short_tasks(c)
    # Asking again adds nothing.
    for _ in range(2):
        eventually(lambda: totals(c, worker) == tasks)


def test_inspect_stats_counts_nodes_that_overtake_or_are_overtaken(new_cluster):
    c = new_cluster("carrying")
    runs = [c.tsumugi.start(c.first, priority=number) for number in range(10)]
    worker = c.worker("-c", "1")
    for run in runs:
        run.wait(60)
    # It follows the messages of the nodes that have overtaken.
    c.second.delay().get(60)
    eventually(lambda: totals(c, worker) == {"first": 10, "second": 1})


def test_inspect_stats_counts_each_attempt_in_one_process(new_cluster):
    c = new_cluster("carrying")
    worker = c.worker()
    c.tsumugi.start(c.ends, Args("requeue"), inline=True).wait(60)
    assert c.kit.effects("message") == [("ends",)]
    eventually(lambda: totals(c, worker) == {"ends": 2})


def test_heartbeats_count_each_node_once(new_cluster):
    c = new_cluster("carrying")
    c.worker_flags = "--without-gossip", "--without-mingle"
    worker = c.worker("--heartbeat-interval=1")
    nodes = run_short_tasks(c).total()

    def is_right(event):
        advances = c.kit.effects("message").count(("tsumugi.advance",))
        return (event["hostname"], event.get("processed")) == (worker.name, nodes + advances)

    with task_events(c) as events:
        eventually(lambda: any(map(is_right, events)))


def test_inspect_shows_the_arguments_of_a_messages_own_node_and_no_records(c):
    run = c.tsumugi.start(c.acts, Args("inspected"))
    is_in(c, run, "main")
    [[active]] = c.app.control.inspect(timeout=60, limit=1).active().values()
    c.kit.open("inspected")
    run.wait(60)
    assert (active["args"], active["kwargs"]) == ("('inspected',)", "{}")
