"""Sleeps, events and clean-ups."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from celery_tsumugi import (
    EventTimeoutError,
    InvalidStateError,
)
from tests.support.cluster import states

DAY = 86400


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


@pytest.mark.parametrize(("goes_on", "result"), [(True, "reminded"), (False, "paid")])
def test_a_resume_waits_anew_unless_a_step_followed_the_timeout(rig, goes_on, result):
    def remind():
        if not rig.calls:
            rig.calls.append("tried")
            raise ConnectionError
        return "reminded"

    @rig.workflow
    def flow(i, step):
        try:
            return step.wait_for_event("payment", timeout=10)
        except EventTimeoutError:
            if not goes_on:
                raise
            return step.do("remind", remind)

    run = flow.start()
    rig.pass_time(11)
    run.resume()
    run.send("payment", "paid")
    rig.drain()
    assert run.wait(0) == result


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


def test_an_event_timeout_that_failed_the_run_is_waited_out_anew_after_a_resume(rig):
    @rig.workflow(max_attempts=2)
    def flow(i, step):
        return step.wait_for_event("approval", timeout=10)

    run = flow.start()
    rig.pass_time(15)
    assert run.status().state == "FAILED"
    run.resume()
    rig.pass_time(9)
    run.send("approval", "yes")
    rig.drain()
    assert run.wait(0) == "yes"


def test_asyncios_own_base_exceptions(memory_rig):
    @memory_rig.workflow
    async def flow(i, step):
        async with asyncio.TaskGroup():
            step.wait("sleep", 1)
        raise asyncio.CancelledError

    run = flow.start()
    memory_rig.pass_time(2)
    assert (states(run), run.node("main").attempts) == ({"main": "FAILED"}, 1)
    assert "CancelledError" in run.status().error


@pytest.mark.parametrize(("sent_after", "state"), [(9, "COMPLETED"), (11, "FAILED")])
def test_an_event_counts_by_when_it_was_sent_however_late_the_workers_are(rig, sent_after, state):
    @rig.workflow
    def workflow(i, step):
        return step.wait_for_event("approval", timeout=10)

    @rig.flow
    def flow(f):
        return f.wait_for_event("approval", timeout=10)

    runs = workflow.start(), flow.start()
    rig.drain()
    rig.clock.now += sent_after
    for run in runs:
        run.send("approval", "yes")
    rig.clock.now += 3600
    rig.pass_time(1)
    assert [run.status().state for run in runs] == [state, state]
