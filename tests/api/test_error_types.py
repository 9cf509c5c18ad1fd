"""Each name under which a failure is shown or raised finds its run."""

from functools import partial

import pytest
from celery import chord

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Destination, Receipt, Sent
from celery_tsumugi.model.outcomes import Lost, Stopped, TimedOut
from celery_tsumugi.model.states import NodeState
from tests.engine.canvas.conftest import equip


@pytest.fixture
def rig(memory_rig):
    return equip(memory_rig)


def found(rig, name):
    return [status.id for status in rig.tsumugi.runs(error_type=name)]


def report(outcome):
    return lambda rig: rig.claim().report(outcome)


def revoke(rig):
    entries, failure = rig.take_message().entries, Failure("its Celery task was revoked")
    state = NodeState.CANCELLED
    rig.commit(partial(delivery.refused, entries=entries, state=state, failure=failure))


def expire(rig):
    receipt = Receipt(rig.take_message(), Sent(Destination("celery"), 0, 10))
    rig.commit(lambda draft: delivery.after_send(draft, [receipt]))
    rig.pass_time(11)


# How the first task ends, the run's `error_type`, and the other names that find it.
ENDS = {
    "raised": (lambda rig: rig.claim().fail(), "RuntimeError", ["builtins.RuntimeError"]),
    "lost": (
        report(Lost("its worker process was lost (SystemExit: 3)")),
        "worker lost",
        ["WorkerLostError", "billiard.exceptions.WorkerLostError", "SystemExit", "lost", "STALLED"],
    ),
    "timed out": (
        report(TimedOut(Failure("too slow", "AttemptTimeoutError"))),
        "AttemptTimeoutError",
        ["timed out"],
    ),
    "revoked": (revoke, "revoked", ["TaskRevokedError", "cancelled"]),
    "terminated": (
        report(Stopped("its Celery task was revoked and terminated")),
        "revoked",
        ["TaskRevokedError", "CANCELLED"],
    ),
    "expired": (expire, "expired", ["TaskRevokedError"]),
    "late": (lambda rig: rig.pass_time(2, work=False), "deadline", []),
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("form", ["chain", "chord", "fan-out"])
def test_a_run_is_found_by_each_name_of_its_failure_and_by_no_other(rig, form, end):
    act, shown, names = ENDS[end]

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=[1], celery_options={"expires": 10})

    first, deadline = rig.echo.si(1).set(expires=10), 1 if end == "late" else None
    if form == "fan-out":
        run = flow.start(deadline=deadline)
    else:
        canvas = first | rig.echo.s() if form == "chain" else chord([first], rig.echo.s())
        run = rig.tsumugi.start(canvas, deadline=deadline)
    act(rig)
    rig.drain()
    if form != "fan-out":
        names = [*names, type(run.async_result.result).__name__]
    for name in *names, shown:
        for spelling in name, name.swapcase(), name.replace(" ", "_"):
            assert found(rig, spelling) == [run.id], spelling
    [error] = [error for flow in rig.tsumugi.summary() for error in flow.errors]
    assert run.status().error_type == error.type == shown
    others = {"WorkerLostError", "TaskRevokedError", "ChordError", "timed out", "expired", "other"}
    classes = {"Timeout", "requests.Timeout", "shop.Lost", "shop.Cancelled", "shop.Deadline"}
    for name in {*others, *classes, "revoked"} - {*names, shown}:
        assert found(rig, name) == [], name


def test_the_deadline_of_a_workflow_in_a_flow_is_a_deadline_too(rig):
    @rig.workflow(deadline=1)
    def slow(i, step):
        step.wait("nap", 60)

    @rig.flow
    def flow(f):
        f.node("slow", slow)

    run = flow.start()
    rig.pass_time(5)
    assert found(rig, "deadline") == [run.id]


def test_a_cancelled_subflow_gives_its_parent_that_type(rig):
    @rig.flow
    def inner(f):
        f.wait_for_event("go")

    @rig.flow
    def outer(f):
        f.subflow("inner", inner)

    run = outer.start()
    rig.drain()
    rig.tsumugi.run(run.node("inner").child_run_id).cancel()
    rig.drain()
    assert found(rig, "cancelled") == [run.id]
