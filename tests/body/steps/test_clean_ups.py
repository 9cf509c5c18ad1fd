"""What `step.on_abort` registers."""

from itertools import count

import pytest

from celery_tsumugi import signals
from tests.support.cluster import states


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


@pytest.mark.parametrize("cause", ["cancel", "deadline"])
def test_a_clean_up_that_fails_is_reported(rig, note, cause, caplog):
    @rig.workflow(deadline=50)
    def flow(i, step):
        step.on_abort("refund", note, "refund", ValueError("no such card"))
        step.wait("sleep", 1000)

    def on_failure(error, **_):
        failures.append(error)

    failures = []
    signals.attempt_failed.connect(on_failure)
    run = flow.start()
    rig.drain()
    if cause == "cancel":
        run.cancel()
    rig.pass_time(100)
    signals.attempt_failed.disconnect(on_failure)
    [failure] = failures
    for text in failure, run.node("main").error, caplog.text:
        assert "clean-up 'refund' failed: ValueError: no such card" in text
    if cause == "deadline":
        assert run.status().error_node == "main"
        assert run.status().error.startswith("run deadline exceeded")


def test_a_clean_ups_step_calls_a_task_in_this_process(rig):
    @rig.workflow
    def flow(i, step):
        step.on_abort("undo", lambda: step.do("task", rig.echo, "undone"))
        step.wait_for_event("never")

    run = flow.start()
    rig.drain()
    run.cancel()
    rig.drain()
    assert (rig.calls, run.node("main").error) == (["undone"], "the run was cancelled")


def cancel_after_deploy(rig, note, new_code):
    @rig.workflow(name="booking")
    def old_code(i, step):
        step.on_abort("first", note, "first")
        step.on_abort("release", note, step.do("reserve", str, "seat"))
        step.wait_for_event("paid")

    run = old_code.start()
    rig.drain()
    new = rig.twin()
    new.workflow(name="booking")(new_code)
    run.cancel()
    new.drain()
    assert run.status().state == "CANCELLED"
    return run.node("main").error


def test_steps_that_a_deploy_adds_neither_run_nor_hide_a_clean_up(rig, note):
    def new_code(i, step):
        step.on_abort("first", note, "first")
        step.on_abort("undo audit", note, step.do("audit", note, "audit"))
        step.wait("pause", 10)
        step.wait_for_event("consent")
        step.on_abort("release", note, step.do("reserve", str, "seat"))
        step.wait_for_event("paid")

    assert cancel_after_deploy(rig, note, new_code) == "the run was cancelled"
    assert rig.calls == ["seat", "first"]


def decides_on_a_new_step(step):
    return "this way" if step.do("new", bool) else "that way"


def loops_for_ever(step):
    for number in count():
        step.do(f"new {number}", bool)


@pytest.mark.parametrize("rest", [decides_on_a_new_step, loops_for_ever, lambda step: None])
def test_a_clean_up_that_the_new_code_cannot_find_is_reported(rig, note, rest):
    def new_code(i, step):
        step.on_abort("first", note, "first")
        rest(step)

    assert "clean-up 'release' did not run" in cancel_after_deploy(rig, note, new_code)
    assert rig.calls == ["first"]


def test_work_that_ends_after_a_cancel_is_cleaned_up_below_a_new_step(rig, note):
    def define(worker, is_new):
        @worker.workflow
        def flow(i, step):
            if is_new:
                step.do("audit", note, "audit")
            step.on_abort("first", note, "first")
            step.do("charge", worker.echo)
            step.on_abort("refund", note, "refund")

        return flow

    run, new = define(rig, False).start(), rig.twin()
    define(new, True)
    rig.deliver()
    charge = rig.claim()
    run.cancel()
    charge.succeed()
    new.drain()
    assert rig.calls == ["refund", "first"]


def test_a_child_step_past_the_node_limit_still_has_the_clean_ups_run(rig, note):
    rig.configure(max_nodes=1)

    @rig.workflow
    def flow(i, step):
        step.do("reserve", note, "reserve")
        step.on_abort("release", note, "release")
        step.do("child", rig.echo)

    run = flow.start()
    rig.drain()
    assert (run.status().state, rig.calls) == ("FAILED", ["reserve", "release"])
