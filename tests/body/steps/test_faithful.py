"""A replay sees what the first pass saw."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from enum import Enum

import pytest
from pydantic import BaseModel

from celery_tsumugi import EventTimeoutError, NonRecoverableError, RunFailedError, context
from celery_tsumugi.body.steps import journals
from celery_tsumugi.testing import run_locally


def test_a_result_that_no_longer_fits_its_type_is_not_the_steps_error(memory_rig):
    effects = []

    def deploy(rig, fields):
        booking = type("Booking", (BaseModel,), {"__annotations__": fields})

        def book() -> booking:
            effects.append("booked")
            return booking(seat=1)

        @rig.workflow(max_attempts=3)
        def trip(i, step):
            try:
                step.do("book", book)
            except ValueError:
                step.do("apologise", effects.append, "sorry")
            step.wait("nap", 60)

        return trip

    run = deploy(memory_rig, {"seat": int}).start()
    memory_rig.drain()
    deploy(newer := memory_rig.twin(), {"seat": int, "meal": str})
    newer.pass_time(600)
    assert (run.status().state, run.node("main").attempts, effects) == ("FAILED", 1, ["booked"])
    assert "meal" in run.status().error


def test_a_result_that_cannot_be_stored_cannot_be_caught(memory_rig):
    effects = []

    @memory_rig.workflow(max_attempts=3)
    def careless(i, step):
        try:
            step.do("make", lambda: effects.append("made") or object())
        except BaseException:
            return "swallowed"

    assert "cannot be stored" in run_locally(careless).status().error
    assert effects == ["made"]


def test_a_stored_wait_ignores_its_arguments(memory_rig):
    until = memory_rig.clock.now + 60

    @memory_rig.workflow
    def napping(i, step):
        left = timedelta(seconds=until - memory_rig.clock.now - 1)
        step.wait("nap", left)
        with pytest.raises(EventTimeoutError):
            step.wait_for_event("never", left + timedelta(seconds=30))
        step.wait("again", 60)
        return "woke"

    run = napping.start()
    memory_rig.pass_time(600)
    assert run.status().result == "woke"


def test_an_event_is_awaited_again_after_its_timeout(memory_rig):
    @memory_rig.workflow
    def nagging(i, step):
        for reminders in range(10):
            try:
                return reminders, step.wait_for_event("ok", 60)
            except EventTimeoutError:
                step.do(f"remind {reminders}", memory_rig.calls.append, reminders)

    run = nagging.start()
    memory_rig.pass_time(150)
    run.send("ok", "yes")
    memory_rig.drain()
    assert (run.status().result, memory_rig.calls) == ((2, "yes"), [0, 1])


def test_an_event_that_has_come_is_not_awaited_twice(memory_rig):
    @memory_rig.workflow
    def twice(i, step):
        step.wait_for_event("ok")
        step.wait_for_event("ok")

    with pytest.raises(RunFailedError, match="used twice"):
        run_locally(twice, events={"ok": 1}).wait()


def test_a_line_between_steps_is_logged_once(memory_rig):
    seen = []

    @memory_rig.workflow
    def chatty(i, step):
        for n in range(3):
            context().log(f"before {n}")
            seen.append(context().replaying)
            step.do(f"step {n}", lambda: context().log("inside"))
            step.wait(f"nap {n}", 1)
        context().log("end")

    logs = run_locally(chatty).node("main").logs
    assert logs == [*(line for n in range(3) for line in (f"before {n}", "inside")), "end"]
    assert seen == [False, True, False, True, True, False, True, True, True]


def test_a_task_without_steps_logs_in_each_attempt(memory_rig):
    @memory_rig.performer(max_attempts=2)
    def flaky():
        context().log("trying")
        raise ValueError

    run = memory_rig.start(flaky)
    memory_rig.pass_time(10)
    assert run.node("main").logs == ["trying"] * 2


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failure_in_a_thread_is_retried_though_another_step_follows(memory_rig, threads):
    tries = []

    def flaky():
        tries.append(threading.current_thread())
        return 1 / (len(tries) - 1)

    @memory_rig.workflow(max_attempts=2)
    def threaded(i, step):
        with ThreadPoolExecutor(threads) as pool:
            first = pool.submit(step.do, "flaky", flaky)
            first.exception()
            second = pool.submit(step.do, "fine", memory_rig.calls.append, "fine")
        step.wait("nap", 1)
        return first.result(), second.result()

    assert run_locally(threaded).wait() == (1, None)
    assert (len(tries), memory_rig.calls) == (2, ["fine"])


def test_a_failure_in_a_thread_that_is_undone_is_history(memory_rig):
    def charge():
        memory_rig.calls.append("charge")
        raise ValueError

    @memory_rig.workflow(max_attempts=2)
    def saga(i, step):
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(step.do, "charge", charge).result()
        except ValueError:
            step.do("release", memory_rig.calls.append, "release")
            raise

    assert run_locally(saga).node("main").attempts == 2
    assert memory_rig.calls == ["charge", "release"]


def test_a_final_error_in_a_group_is_not_retried(memory_rig):
    @memory_rig.workflow(max_attempts=3)
    def grouped(i, step):
        raise ExceptionGroup("", [ValueError(), ExceptionGroup("", [NonRecoverableError("no")])])

    assert run_locally(grouped).node("main").attempts == 1


@pytest.mark.parametrize("way", ["do", "parallel", "aio"])
def test_an_error_that_is_falsy_is_raised_and_is_history(memory_rig, way):
    class EmptyError(Exception):
        def __len__(self):
            return 0

    def call():
        memory_rig.calls.append("call")
        raise EmptyError

    @memory_rig.workflow
    async def calling(i, step):
        try:
            if way == "aio":
                await step.aio.do("call", call)
            else:
                step.do("call", call) if way == "do" else step.parallel({"call": call})
        except EmptyError:
            step.wait("nap", 60)
            return "caught"

    assert (run_locally(calling).wait(), memory_rig.calls) == ("caught", ["call"])


def test_steps_that_a_worker_has_no_room_to_keep_are_read_again(memory_rig, monkeypatch):
    monkeypatch.setattr(journals, "KEPT_BYTES", 10_000)

    @memory_rig.workflow
    def bulky(size: int, step):
        text = step.do("make", lambda: memory_rig.calls.append(size) or "x" * size)
        step.wait("nap", 60)
        return len(text)

    sizes = [3000, 3001, 3002, 3003, 20_000]
    runs = [bulky.start(size) for size in sizes]
    memory_rig.drain()
    assert len(journals._kept[memory_rig.runtime.scheduler].journals) == 2
    memory_rig.pass_time(100)
    assert [run.status().result for run in runs] == sorted(memory_rig.calls) == sizes


class Verdict(Enum):
    DECLINED = 1


def test_a_caught_error_keeps_an_enum_whose_name_a_plain_class_has_too(memory_rig):
    namesake = type("Verdict", (), {})

    def pay():
        raise ValueError(Verdict.DECLINED)

    @memory_rig.workflow
    def order(i, step):
        try:
            step.do("pay", pay)
        except ValueError as error:
            step.wait("nap", 1)
            return error.args == (Verdict.DECLINED,) and not isinstance(error.args[0], namesake)

    assert run_locally(order).wait() is True
