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


def test_a_cancel_during_the_last_step_is_cleaned_up_too(rig, note):
    @rig.workflow
    def flow(i, step):
        step.on_abort("refund", note, "refund")
        step.do("charge", lambda: run.cancel())

    run = flow.start()
    rig.drain()
    assert (rig.calls, states(run)) == (["refund"], {"main": "CANCELLED"})


def test_each_clean_up_has_the_timeout_and_one_that_exceeds_it_stops_no_other(rig):
    def takes(seconds):
        rig.calls.append(seconds)
        rig.clock.now += seconds

    @rig.workflow(timeout=100)
    def flow(i, step):
        for seconds in 1, 101, 70, 60:
            step.on_abort(str(seconds), takes, seconds)
        step.wait_for_event("never")

    run = flow.start()
    rig.drain()
    run.cancel()
    rig.drain()
    assert (rig.calls, run.status().state) == ([60, 70, 101, 1], "CANCELLED")
    assert run.node("main").steps[0].state == "done"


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
