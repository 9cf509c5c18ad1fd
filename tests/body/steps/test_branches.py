"""Coroutines that lose a race, are cancelled, or are still at work when another ends the pass."""

import asyncio
import threading
from itertools import count

import pytest

from celery_tsumugi.body.threads import MAX_THREADS
from celery_tsumugi.testing import run_locally


async def first_of(*coroutines):
    tasks = list(map(asyncio.create_task, coroutines))
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return next(task for task in tasks if task in done).result()


@pytest.mark.parametrize("order", [1, -1], ids=["receive first", "timer first"])
@pytest.mark.parametrize("is_worker_late", [False, True])
def test_a_receive_that_has_lost_a_race_takes_no_message(memory_rig, order, is_worker_late):
    @memory_rig.workflow
    async def polling(i, step):
        for n in count():
            race = step.aio.receive(f"mail {n}", "topic"), step.aio.wait(f"timer {n}", 60)
            if message := await first_of(*race[::order]):
                return message.value

    run = polling.start()
    memory_rig.drain()
    memory_rig.pass_time(90, work=not is_worker_late)
    run.post("topic", "hello")
    memory_rig.pass_time(1)
    assert run.status().result == "hello"


@pytest.mark.parametrize("ended_by", ["race", "task group"])
def test_a_replay_does_not_begin_a_step_that_was_cancelled(memory_rig, ended_by):
    async def slow():
        memory_rig.calls.append("begun")
        await asyncio.sleep(3600)

    @memory_rig.workflow
    async def cancelling(i, step):
        if ended_by == "race":
            await first_of(step.aio.do("slow", slow), step.aio.do("fast", abs, 1))
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(step.aio.do("slow", slow))
                    group.create_task(step.aio.do("fails", int, "x"))
            except* ValueError:
                pass
        await step.aio.wait("nap", 60)

    run_locally(cancelling).wait()
    assert memory_rig.calls == ["begun"]


def test_steps_that_a_deploy_adds_do_not_wait_for_the_stored_ones_below_them(memory_rig):
    def deploy(rig, names):
        @rig.workflow
        async def growing(i, step):
            await asyncio.gather(*(step.aio.do(name, rig.calls.append, name) for name in names))
            await step.aio.do("old", rig.calls.append, "old")
            await step.aio.wait("nap", 60)

        return growing

    run = deploy(memory_rig, "").start()
    memory_rig.drain()
    deploy(newer := memory_rig.twin(), "ab")
    newer.pass_time(100)
    assert (run.status().state, sorted(newer.calls)) == ("COMPLETED", ["a", "b"])


@pytest.mark.parametrize("ended_by", ["failure", "plain wait"])
def test_a_running_step_ends_before_the_pass_does(memory_rig, ended_by):
    tries = []

    @memory_rig.workflow(max_attempts=2)
    async def busy(i, step):
        async def slow():
            memory_rig.calls.append("begun")
            await asyncio.sleep(0.05)

        async def flaky():
            tries.append(1)
            return 1 / (len(tries) - 1)

        async def ending():
            return await step.aio.do("flaky", flaky) if ended_by == "failure" else step.wait("a", 9)

        await asyncio.gather(step.aio.wait("nap", 60), step.aio.do("slow", slow), ending())

    run_locally(busy).wait()
    assert memory_rig.calls == ["begun"]


def test_steps_that_wait_for_a_thread_do_not_begin_after_a_cancel(memory_rig):
    runs, all_asked = [], threading.Event()

    def effect():
        memory_rig.calls.append("effect")
        all_asked.wait(30)

    @memory_rig.workflow
    async def wide(i, step):
        async def cancel():
            runs[0].cancel()
            all_asked.set()

        await asyncio.gather(*(step.aio.do(f"step {n}", effect) for n in range(80)), cancel())

    runs.append(wide.start())
    memory_rig.drain()
    assert runs[0].status().state == "CANCELLED"
    assert len(memory_rig.calls) <= MAX_THREADS


def test_stop_iteration_in_a_thread_fails_the_step(memory_rig):
    @memory_rig.workflow
    async def exhausted(i, step):
        await step.aio.do("next", next, iter([]))

    assert "StopIteration" in run_locally(exhausted).status().error


def test_a_timeout_error_leaves_its_thread_as_it_is(memory_rig):
    error = TimeoutError("slow")

    def call():
        raise error

    @memory_rig.workflow
    async def calling(i, step):
        try:
            await step.aio.do("call", call)
        except TimeoutError as caught:
            return caught is error

    assert run_locally(calling).wait() is True


def test_a_wait_in_an_async_generator_suspends_at_once(memory_rig):
    # A coroutine that seems busy would hold the worker this long.
    memory_rig.configure(lease=3600)

    @memory_rig.workflow
    async def reading(i, step):
        async def messages():
            for n in range(2):
                yield await step.aio.receive(f"mail {n}", "topic")

        return [message.value async for message in messages()]

    run = reading.start()
    for value in "ab":
        memory_rig.drain()
        run.post("topic", value)
    memory_rig.drain()
    assert run.status().result == ["a", "b"]


def test_a_thread_that_has_lost_a_race_holds_up_no_later_step(memory_rig):
    memory_rig.configure(lease=3600)
    has_lost = threading.Event()

    @memory_rig.workflow
    async def racing(i, step):
        background = asyncio.create_task(asyncio.sleep(3600))
        begun = threading.Event()

        def slow():
            begun.set()
            has_lost.wait(30)

        await first_of(step.aio.do("slow", slow), step.aio.do("fast", begun.wait, 30))
        await asyncio.sleep(0)
        has_lost.set()
        while "slow" not in [each.name for each in run.node("main").steps]:
            await asyncio.sleep(0.001)
        await step.aio.do("later", abs, 1)
        background.cancel()

    run = racing.start()
    memory_rig.drain()
    assert run.status().state == "COMPLETED"
