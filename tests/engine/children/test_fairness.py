"""Work that could run is not held back by the window, nor by a group's own member."""

from functools import partial

import pytest

from celery_tsumugi.engine.children.parents import MIN_WINDOW


@pytest.mark.parametrize("child", ["task", "subflow"])
def test_children_that_begin_with_a_delay_all_start(memory_rig, child):
    rig = memory_rig

    @rig.flow
    def delayed(f):
        f.node("a", rig.echo, delay=60)

    @rig.flow
    def flow(f):
        target, options = (rig.echo, {"delay": 60}) if child == "task" else (delayed, {})
        f.fan_out("each", target, over=lambda i, d: range(500), **options)

    run = flow.start()
    rig.pass_time(1)
    assert run.status().counts["PENDING"] == 0
    rig.pass_time(61)
    assert (run.status().state, len(rig.calls)) == ("COMPLETED", 500)


@pytest.mark.parametrize("child", ["task", "subflow"])
def test_children_on_an_unserved_queue_do_not_block_their_siblings(memory_rig, child):
    rig = memory_rig

    def queue(number, *_):
        return "unserved" if number < 300 else "celery"

    @rig.flow
    def routed(f):
        f.node("a", rig.echo, queue=queue)

    @rig.flow
    def flow(f):
        target, options = (rig.echo, {"queue": queue}) if child == "task" else (routed, {})
        f.fan_out("each", target, over=lambda i, d: range(600), **options)

    def serve():
        rig.advance()
        while served := [m for m in rig.broker.messages if m.queue == "celery"]:
            rig.broker.messages.remove(served[0])
            rig.deliver(message=served[0])
            rig.advance()

    run = flow.start()
    serve()
    assert len(rig.queued) == MIN_WINDOW
    # A subflow's queue is known only once it has begun.
    for _ in range(3 * (child == "subflow")):
        rig.pass_time(31, work=False)
        serve()
    assert len(rig.calls) == 300
    rig.pass_time(1)
    assert (run.status().state, len(rig.calls)) == ("COMPLETED", 600)


@pytest.mark.parametrize("through", ["step", "subflow"])
def test_a_workflow_that_calls_itself_in_its_group_runs_in_its_own_place(rig, through):
    @rig.workflow(group="account")
    def countdown(number, step):
        target = countdown if through == "step" else wrapper
        return number + step.do("rest", target, number - 1) if number else 0

    @rig.flow
    def wrapper(f):
        return f.subflow("again", countdown, input=lambda i, d: i)

    first = countdown.start(3 if through == "step" else 1)
    second = countdown.start(0)
    rig.deliver()
    assert second.status().state == "SCHEDULED"
    rig.drain()
    assert (first.wait(0), second.wait(0)) == (6 if through == "step" else 1, 0)
    assert rig.tsumugi.limits() == []


def test_steps_in_their_callers_place_take_turns(memory_rig):
    @memory_rig.workflow(group="account")
    def twice(is_top, step):
        if is_top:
            step.parallel({name: partial(step.do, "inner", twice, False) for name in "ab"})

    run = twice.start(True)
    memory_rig.deliver()
    assert sorted(node.state for node in run.children("main")) == ["QUEUED", "SCHEDULED"]
    memory_rig.drain()
    assert run.status().state == "COMPLETED"
