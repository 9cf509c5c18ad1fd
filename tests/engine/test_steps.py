import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from celery_tsumugi import (
    Args,
    EventTimeoutError,
    InvalidStateError,
    RunFailedError,
    Step,
    StepFailedError,
    context,
)
from tests.support.cluster import states

DAY = 86400


@dataclass
class Point:
    x: int


class Signup(BaseModel):
    user: int


class Declined(Exception):
    def __init__(self, code, *, retry):
        super().__init__(f"declined with {code}")
        self.code, self.retry = code, retry


@pytest.fixture
def note(rig):
    def note(name, value=None):
        rig.calls.append(name)
        if isinstance(value, BaseException):
            raise value
        return value

    return note


def test_a_replay_gives_equal_values_and_repeats_no_step(rig, note):
    def locate() -> Point:
        return note("locate", Point(1))

    seen = []

    @rig.workflow
    def flow(i: Signup, step: Step) -> Point:
        seen.append(
            (i, step.do("locate", locate), step.do("any \x00 text\n紬", note, "odd", (1, {2})))
        )
        try:
            step.wait("sleep", timedelta(days=3))
        except Exception:
            note("caught the suspension")
        return seen[-1][1]

    run = flow.start({"user": 7})
    rig.pass_time(3 * DAY - 1)
    assert (states(run), rig.queued) == ({"main": "WAITING"}, [])
    rig.pass_time(2)
    node = run.node("main")
    assert (run.wait(0), rig.calls, node.attempts) == (Point(1), ["locate", "odd"], 1)
    assert seen == [(Signup(user=7), Point(1), (1, {2}))] * 2
    assert [(step.name[:5], step.state) for step in node.steps] == [
        ("locat", "done"),
        ("any \x00", "done"),
        ("sleep", "done"),
    ]


def test_wait_until(rig):
    @rig.workflow
    def flow(when, step):
        step.wait_until("past", when - timedelta(days=9))
        step.wait_until("future", when)

    when = datetime.fromtimestamp(rig.clock.now + 100, UTC)
    run = flow.start(when)
    rig.pass_time(200)
    assert (round((run.status().finished_at - when).total_seconds()), len(rig.broker.sent)) == (
        0,
        2,
    )


def test_a_step_that_raised_runs_again_and_a_resume_keeps_the_finished_ones(rig, note):
    @rig.workflow(max_attempts=2)
    def flow(i, step):
        step.do("outer", lambda: (step.do("inner", note, "inner"), note("outer", ValueError())))

    run = flow.start()
    rig.pass_time(5)
    run.resume()
    rig.drain()
    assert rig.calls == ["inner", "outer", "outer", "outer"]
    assert [step.name for step in run.node("main").steps] == ["outer|inner"]
    rig.pass_time(5)
    run.resume(from_node="main")
    rig.deliver()
    assert rig.calls[-2:] == ["inner", "outer"]


@pytest.mark.parametrize(
    "error",
    [
        Declined(51, retry=False),
        FileNotFoundError(2, "gone", "a.txt"),
        KeyError("k"),
        Declined(HTTPStatus.GONE, retry=Point(1)),
        ExceptionGroup("two", [ValueError(1), KeyError()]),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    ],
    ids=repr,
)
def test_a_caught_error_is_raised_again_as_it_was(rig, note, error):
    caught = []

    @rig.workflow
    def flow(i, step):
        try:
            step.do("charge", note, "charge", error)
        except type(error) as raised:
            caught.append((type(raised), str(raised), repr(vars(raised))))
        step.wait("sleep", 10)

    run = flow.start()
    rig.pass_time(11)
    run.wait(0)
    assert (rig.calls, caught) == (["charge"], [(type(error), str(error), repr(vars(error)))] * 2)


def test_a_name_used_twice_fails_with_no_retry(rig):
    @rig.workflow(max_attempts=5)
    def flow(i, step):
        for _ in range(2):
            step.do("same", int)

    run = flow.start()
    rig.drain()
    assert "'same' is used twice" in run.status().error


def test_each_step_has_its_own_idempotency_key(rig):
    @rig.workflow(max_attempts=2)
    def flow(i, step):
        def key():
            rig.calls.append(context().idempotency_key)

        key()
        step.do("a", key)
        step.do("b", lambda: (key(), 1 / 0))

    flow.start()
    rig.pass_time(5)
    own, a, b, own_again, b_again = rig.calls
    assert (len({own, a, b}), own, b) == (3, own_again, b_again)


def test_parallel_stores_the_others_before_one_fails(rig, note):
    @rig.workflow(max_attempts=2)
    def flow(i, step):
        failure = ValueError() if context().attempt == 1 else 1
        return step.parallel({"a": lambda: note("a", failure), "b": lambda: note("b", 2)})

    run = flow.start()
    rig.pass_time(5)
    assert (run.wait(0), sorted(rig.calls)) == ({"a": 1, "b": 2}, ["a", "a", "b"])


def test_parallel_steps_may_run_tasks_and_sleep(rig):
    @rig.workflow
    def flow(i, step):
        branches = {str(n): partial(rig.echo, n) for n in range(3)}
        return step.parallel({**branches, "nap": lambda: step.wait("sleep", 5)})

    run = flow.start()
    rig.deliver()
    assert len(rig.queued) == 3
    rig.pass_time(6)
    assert (run.wait(0), sorted(rig.calls)) == ({"0": 0, "1": 1, "2": 2, "nap": None}, [0, 1, 2])


def test_a_task_behind_a_step_is_a_child_on_its_own_queue(rig):
    rig.app.conf.task_routes = {"boom": {"queue": "elsewhere"}}

    @rig.workflow(max_attempts=2)
    def flow(i, step):
        try:
            step.do("caught", rig.boom, "first")
        except StepFailedError as error:
            assert "RuntimeError: first" in str(error)
        step.do("uncaught", rig.boom, "second")

    run = flow.start()
    rig.pass_time(5)
    assert (rig.calls, run.node("main:caught").queue) == (
        ["first", "second", "second"],
        "elsewhere",
    )
    with pytest.raises(RunFailedError, match="step 'uncaught' failed: RuntimeError: second"):
        run.wait(0)


def test_a_stalled_task_behind_a_step_runs_again_only_after_a_resume(rig):
    @rig.workflow(max_attempts=5)
    def flow(i, step):
        return step.do("pay", rig.echo, "paid")

    run = flow.start()
    rig.deliver()
    rig.twin().claim()
    rig.pass_time(100)
    assert (states(run), rig.calls) == ({"main": "FAILED", "main:pay": "STALLED"}, [])
    run.resume()
    rig.drain()
    assert run.wait(0) == "paid"


def test_events_may_come_early_late_or_never(rig):
    @rig.workflow
    def flow(i, step):
        got = [step.wait_for_event("early"), step.wait_for_event("late")]
        try:
            step.wait_for_event("never", timeout=10)
        except EventTimeoutError:
            got.append("timed out")
        step.wait("sleep", 100)
        return got

    run = flow.start()
    run.send("early", 1)
    with pytest.raises(InvalidStateError, match="already has a value"):
        run.send("early", 2)
    rig.pass_time(DAY)
    run.send("late", None)
    rig.pass_time(11)
    run.send("never", "too late")
    rig.pass_time(100)
    assert run.wait(0) == [1, None, "timed out"]
    with pytest.raises(InvalidStateError, match="COMPLETED"):
        run.send("more", 1)


def test_an_event_nodes_timeout_fails_it_and_a_redo_waits_anew(rig):
    @rig.flow
    def flow(f):
        return f.wait_for_event("approval", timeout=10)

    run = flow.start()
    rig.pass_time(11)
    assert "EventTimeoutError" in run.status().error
    run.resume()
    run.send("approval", "yes")
    assert run.wait(0) == "yes"
    run.resume(from_node="approval")
    assert states(run) == {"approval": "WAITING"}


@pytest.mark.parametrize("cause", ["cancel", "deadline"])
def test_clean_ups_run_once_last_first_and_one_failing_stops_none(rig, note, cause):
    @rig.workflow(deadline=50)
    def flow(i, step):
        step.on_abort("first", note, "first")
        step.on_abort("second", note, "second", ValueError("stuck"))
        step.wait("sleep", 1000)
        step.on_abort("unreached", note, "unreached")

    run = flow.start()
    rig.drain()
    if cause == "cancel":
        run.cancel()
    rig.pass_time(2000)
    assert (rig.calls, run.status().state) == (
        ["second", "first"],
        "CANCELLED" if cause == "cancel" else "FAILED",
    )
    assert "stuck" in run.node("main").steps[1].error


def test_in_a_cancelled_run_the_step_in_flight_is_stored_and_cleaned_up(rig, note):
    @rig.workflow
    def flow(i, step):
        step.do("charge", lambda: (note("charge"), run.cancel()))
        step.on_abort("refund", note, "refund")
        step.do("ship", note, "ship")

    run = flow.start()
    rig.drain()
    assert (rig.calls, run.status().state) == (["charge", "refund"], "CANCELLED")


def test_no_clean_up_follows_success_or_plain_failure(rig, note):
    @rig.workflow
    def flow(divisor, step):
        step.on_abort("undo", note, "undo")
        return 1 / divisor

    runs = flow.start(1), flow.start(0)
    rig.drain()
    assert ([run.status().state for run in runs], rig.calls) == (["COMPLETED", "FAILED"], [])


def test_any_task_of_a_flow_has_steps_and_a_workflow_may_be_a_node(rig, note):
    @rig.task
    def sleepy(value):
        context().step.do("once", note, "once")
        context().step.wait("nap", 5)
        return value

    @rig.workflow(group=lambda i: i.user)
    def inner(i: Signup, step) -> Signup:
        step.wait("nap", 5)
        return i

    @rig.flow
    def flow(f):
        first = f.node("first", sleepy, input=lambda i, d: Args(3))
        return f.node("second", inner, after=[first], input=lambda i, d: {"user": d[first]})

    run = flow.start()
    rig.pass_time(6)
    assert inner.start({"user": 3}).status().waiting_for == "group '3'"
    rig.pass_time(5)
    assert (run.wait(0), rig.calls) == (Signup(user=3), ["once"])


def test_input_that_the_workers_code_refuses_is_not_retried(rig):
    light = rig.tsumugi.define_workflow("signup", input=dict, max_attempts=5)
    worker = rig.twin()
    worker.tsumugi.define_workflow("signup", input=Signup, max_attempts=5).handle(
        lambda i, step: i.user
    )
    good, bad = light.start({"user": 1}), light.start({"name": "x"})
    worker.pass_time(100)
    assert (good.wait(0), bad.node("main").attempts) == (1, 1)
    assert "user: Field required" in bad.status().error


@pytest.mark.parametrize("swallow", [False, True], ids=["finally", "bare-except"])
def test_no_step_runs_while_a_suspension_unwinds(rig, note, swallow):
    @rig.workflow
    def flow(i, step):
        try:
            step.do("outer", step.wait_for_event, "approval")
            step.do("work", note, "work")
        except BaseException:
            if not swallow:
                raise
        finally:
            with suppress(*[BaseException] * swallow):
                step.do("unlock", note, "unlock")

    run = flow.start()
    rig.drain()
    assert (states(run), rig.calls) == ({"main": "WAITING"}, [])
    run.send("approval")
    rig.drain()
    assert (run.status().state, rig.calls) == ("COMPLETED", ["work", "unlock"])


def test_a_parallel_step_that_failed_does_not_run_again_after_its_siblings_sleep(rig, note):
    @rig.workflow(max_attempts=2)
    def flow(i, step):
        step.parallel({"a": partial(note, "a", ValueError()), "b": partial(rig.echo, "b")})

    flow.start()
    rig.drain()
    assert rig.calls == ["a", "b"]
    rig.pass_time(5)
    assert rig.calls == ["a", "b", "a"]


def test_an_attribute_that_cannot_be_stored_fails_the_replay_with_advice(rig, note):
    @rig.workflow
    def flow(i, step):
        try:
            step.do("charge", note, "charge", Declined(object(), retry=False))
        except Declined as error:
            step.wait("short" if error.code else "long", 1)

    run = flow.start()
    rig.pass_time(2)
    assert "Declined.code of a caught error cannot be stored" in run.status().error


def test_an_async_workflow_takes_async_steps(rig):
    async def fetch(number):
        await asyncio.sleep(0)
        return number

    @rig.workflow
    async def flow(i, step):
        first = step.do("first", fetch, 1)
        step.wait("sleep", 1)
        return first + await fetch(2)

    run = flow.start()
    rig.pass_time(2)
    assert run.wait(0) == 3


def test_a_validator_that_only_the_worker_has_refuses_the_input(memory_rig):
    strict = []

    class Order(BaseModel):
        count: Annotated[int, AfterValidator(lambda n: int("no") if strict else n * 10)]

    @memory_rig.workflow(max_attempts=5)
    def flow(order: Order, step):
        return order.count

    good, bad = flow.start({"count": 1}), flow.start({"count": 1})
    memory_rig.deliver()
    strict.append(True)
    memory_rig.pass_time(100)
    assert (good.wait(0), bad.node("main").state, bad.node("main").attempts) == (10, "FAILED", 1)
