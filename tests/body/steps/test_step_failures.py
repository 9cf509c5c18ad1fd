"""Steps that raise, run in parallel, or stand for a task."""

from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from urllib.error import URLError

import pytest
from pydantic import TypeAdapter

from celery_tsumugi import (
    NonRecoverableError,
    RunFailedError,
    StepFailedError,
    context,
)
from tests.support.cluster import states


@dataclass
class Point:
    x: int


class Declined(Exception):
    def __init__(self, code, *, retry):
        super().__init__(f"declined with {code}")
        self.code, self.retry = code, retry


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


def raise_from_timeout():
    raise URLError(TimeoutError("timed out")) from TimeoutError()


def raise_a_class_that_is_gone_later():
    kind = type("NoSuchKey", (KeyError,), {})
    _made.append(kind)
    raise kind("k")


_made = []


@pytest.mark.parametrize(
    ("call", "look"),
    [
        (raise_from_timeout, lambda e: (str(e), type(e.reason), type(e.__cause__))),
        (partial(TypeAdapter(int).validate_python, "x"), lambda e: [p["type"] for p in e.errors()]),
        (raise_a_class_that_is_gone_later, lambda e: (isinstance(e, KeyError), type(e).__name__)),
    ],
)
def test_a_replay_sees_in_a_caught_error_what_the_first_pass_saw(memory_rig, call, look):
    @memory_rig.workflow
    def flow(i, step):
        try:
            step.do("call", call)
        except Exception as error:
            memory_rig.calls.append(look(error))
        step.wait("sleep", 1)

    flow.start()
    memory_rig.drain()
    for kind in _made:
        kind.__qualname__ = "Gone"
    memory_rig.pass_time(2)
    first, replayed = memory_rig.calls
    assert first == replayed


@pytest.mark.parametrize("nested", [False, True], ids=["task", "in-a-flow"])
def test_a_task_that_cannot_recover_is_not_run_again_by_the_workflows_retry(rig, nested):
    @rig.performer
    def charge():
        rig.calls.append("charge")
        raise NonRecoverableError("the card is stolen")

    payment = rig.flow(name="payment")(lambda f: f.node("charge", charge))

    @rig.workflow(max_attempts=3)
    def flow(i, step):
        step.do("pay", payment if nested else charge)

    run = flow.start()
    rig.pass_time(60)
    assert "the card is stolen" in run.status().error
    assert (rig.calls, run.node("main").attempts) == (["charge"], 1)
    run.resume()
    rig.drain()
    assert rig.calls == ["charge", "charge"]


@pytest.mark.parametrize("nested", [False, True], ids=["child", "grandchild"])
def test_a_cancelled_run_behind_a_step_is_not_revived_by_the_workflows_retry(rig, nested):
    payout = rig.flow(name="payout")(lambda f: f.node("pay", rig.echo, delay=100))
    wrapper = rig.flow(name="wrapper")(lambda f: f.subflow("inner", payout))

    @rig.workflow(max_attempts=3)
    def flow(i, step):
        step.do("pay", wrapper if nested else payout)

    run = flow.start()
    rig.drain()
    [child] = rig.tsumugi.runs(flow="payout")
    rig.tsumugi.run(child.id).cancel()
    rig.pass_time(300)
    assert (run.status().state, rig.calls) == ("FAILED", [])
    run.resume()
    rig.pass_time(300)
    assert (run.status().state, rig.calls) == ("COMPLETED", [None])


@pytest.mark.parametrize("parallel", [False, True], ids=["before-finally", "parallel"])
def test_a_step_may_call_retry(rig, parallel):
    @rig.task(bind=True)
    def fetch(self):
        def ask():
            if not self.request.retries:
                raise self.retry(countdown=5)
            return "answer"

        step = context().step
        try:
            return step.parallel({"ask": ask})["ask"] if parallel else step.do("ask", ask)
        finally:
            step.do("log", rig.calls.append, "log")

    run = rig.start(fetch)
    rig.pass_time(10)
    assert (run.wait(0), rig.calls) == ("answer", ["log"])
