"""Spawned children and subflows."""

import pytest

from celery_tsumugi import Args, InvalidStateError, RunFailedError, context
from tests.support.cluster import states


def test_children_come_with_success_and_never_with_a_failed_attempt(rig):
    @rig.task
    def parent():
        attempt = context().attempt
        for _ in range(2):
            context().spawn(f"kid{attempt}", rig.echo, Args(attempt))
        if attempt == 1:
            raise ValueError
        return "own result"

    run = rig.start(parent, max_attempts=2)
    rig.deliver()
    rig.pass_time(2, work=False)
    rig.deliver()
    assert states(run) == {"main": "WAITING", "main:kid2": "QUEUED"}
    rig.drain()
    assert (run.wait(0), rig.calls) == ("own result", [2])


def test_a_spawned_child_takes_options(rig):
    @rig.task
    def parent():
        context().spawn("kid", rig.boom, max_attempts=3, queue="other")

    run = rig.start(parent)
    rig.pass_time(10)
    assert (run.node("main:kid").attempts, run.node("main:kid").queue) == (3, "other")
    with pytest.raises(RunFailedError, match=r"boom \(in child 'main:kid'\)"):
        run.wait(0)


def test_a_failed_descendant_counts_as_one_failed_child_of_a_fan_out(rig):
    @rig.task
    def parent(fails):
        for key in "ab":
            context().spawn(key, rig.boom if fails else rig.echo)

    @rig.flow
    def flow(f):
        return f.fan_out("each", parent, over=lambda i, d: [True, False], max_failures=None)

    run = flow.start()
    rig.drain()
    assert (run.wait(0).succeeded, run.wait(0).failed, run.status().failed_children) == (1, 1, 1)


def test_spawning_goes_to_any_depth(rig):
    @rig.task
    def dig(depth):
        if depth:
            context().spawn("x" * 100, dig, Args(depth - 1))

    run = rig.start(dig, 120)
    rig.drain()
    assert list(states(run).values()) == ["COMPLETED"] * 121


def test_many_spawns_go_out_in_pieces(memory_rig):
    @memory_rig.task
    def parent():
        for number in range(1500):
            context().spawn(number, memory_rig.echo)

    run = memory_rig.start(parent)
    memory_rig.drain()
    assert run.status().counts == {"COMPLETED": 1501}
    assert max(len(call.cells) for call in memory_rig.store.calls) < 700


def test_runaway_spawning_aborts_at_max_nodes(rig):
    rig.configure(max_nodes=20)

    @rig.task
    def breed():
        for key in "ab":
            context().spawn(key, breed)

    run = rig.start(breed)
    rig.drain()
    assert "more than 20 nodes (tsumugi_max_nodes)" in run.status().error
    assert len(states(run)) <= 20


@pytest.fixture
def nested(rig):
    @rig.flow
    def child(f):
        return f.node("work", rig.echo, input=lambda i, d: Args(i))

    @rig.flow
    def parent(f):
        return f.subflow("sub", child, input=lambda i, d: i + 1)

    return child, parent


def test_a_subflow_is_a_run_of_its_own_with_the_parents_headers(rig, nested):
    run = nested[1].start(1, id="p", headers={"tenant": "acme"})
    assert rig.broker.messages[0].headers == {"tenant": "acme"}
    rig.drain()
    child = rig.tsumugi.run("child:p-sub")
    assert (run.wait(0), child.wait(0)) == (2, 2)
    assert (run.node("sub").child_run_id, child.status().parent_id) == (child.id, run.id)


def test_a_run_with_the_childs_id_is_not_adopted(rig, nested):
    stranger = nested[0].start(100, id="p-sub")
    run = nested[1].start(1, id="p")
    rig.drain()
    assert (run.wait(0), stranger.wait(0)) == (2, 100)
    assert run.node("sub").child_run_id == "child:p-sub-2"


def test_cancelling_the_child_alone_fails_the_parent_which_alone_can_resume_it(rig, nested):
    run = nested[1].start(1, id="p")
    child = rig.tsumugi.run("child:p-sub")
    child.cancel()
    assert (states(run), run.status().state) == ({"sub": "CANCELLED"}, "FAILED")
    with pytest.raises(InvalidStateError, match="root"):
        child.resume()
    run.resume()
    rig.drain()
    assert (run.wait(0), child.wait(0)) == (2, 2)


def test_going_past_max_depth_fails_the_node(rig, nested):
    rig.configure(max_depth=1)

    @rig.flow
    def top(f):
        f.subflow("sub", nested[1], input=lambda i, d: 1)

    shallow, deep = nested[1].start(1), top.start()
    rig.drain()
    assert shallow.wait(0) == 2
    assert "tsumugi_max_depth" in deep.status().error


def test_a_fan_out_over_a_flow_is_windowed_and_capped(rig, nested):
    @rig.flow
    def wide(f):
        return f.fan_out("each", nested[0], over=lambda i, d: range(300), collect=True)

    @rig.flow
    def narrow(f):
        f.fan_out("each", nested[0], over=lambda i, d: range(10), max_parallel=2)

    run = wide.start()
    rig.advance()
    assert len(rig.queued) == 128
    rig.drain()
    assert list(run.wait(0).results.values()) == list(range(300))
    narrow.start()
    rig.advance()
    assert len(rig.queued) == 2
