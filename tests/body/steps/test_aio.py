"""``step.aio``, on the real engine and a real event loop."""

import asyncio
import threading
from functools import partial

import gevent.monkey
import greenlet
import pytest
from celery import Task

from celery_tsumugi import EventTimeoutError, RunFailedError, StepFailedError, context
from celery_tsumugi.testing import run_locally


async def by_gather(*coroutines):
    return await asyncio.gather(*coroutines)


async def by_gather_of_errors(*coroutines):
    return await asyncio.gather(*coroutines, return_exceptions=True)


async def by_task_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


together = pytest.mark.parametrize("join", [by_gather, by_gather_of_errors, by_task_group])


@together
def test_steps_overlap_on_the_workflows_loop_and_in_threads(memory_rig, join):
    @memory_rig.workflow
    async def overlapping(i, step):
        loop, threads = asyncio.get_running_loop(), threading.Barrier(2)
        coroutines = asyncio.Barrier(2)

        async def on_loop():
            await coroutines.wait()
            return asyncio.get_running_loop() is loop

        def in_thread():
            threads.wait(30)
            return threading.current_thread() is not threading.main_thread()

        calls = on_loop, lambda: on_loop(), in_thread, in_thread
        return await join(*(step.aio.do(f"step {n}", call) for n, call in enumerate(calls)))

    assert run_locally(overlapping).wait() == [True] * 4


@together
def test_a_sleep_lets_running_steps_end_and_the_earliest_wakes_the_node(memory_rig, join):
    rig = memory_rig

    @rig.workflow
    async def sleeping(i, step):
        async def slow():
            await asyncio.sleep(0.02)
            rig.calls.append("slow")

        async def branch(name, seconds):
            await step.aio.wait(f"nap {name}", seconds)
            await step.aio.do(name, rig.calls.append, name)
            return name

        return await join(branch("late", 600), step.aio.do("slow", slow), branch("soon", 60))

    run = sleeping.start()
    rig.pass_time(59)
    assert (run.node("main").state, rig.calls) == ("WAITING", ["slow"])
    rig.pass_time(2)
    assert rig.calls == ["slow", "soon"]
    rig.pass_time(600)
    assert (run.status().result, rig.calls) == (["late", None, "soon"], ["slow", "soon", "late"])


def test_a_parked_coroutine_does_not_starve_one_that_pauses_or_waits_for_a_lock(memory_rig):
    rig = memory_rig

    @rig.workflow
    async def polite(i, step):
        lock = asyncio.Lock()

        async def pausing():
            await asyncio.sleep(0.02)
            await step.aio.do("after the pause", rig.calls.append, "paused")

        async def locking(name):
            async with lock:
                return await step.aio.wait_for_event(name)

        return await asyncio.gather(locking("a"), locking("b"), pausing())

    run = polite.start()
    rig.drain()
    assert rig.calls == ["paused"]
    run.send("b", 2)
    run.send("a", 1)
    rig.drain()
    assert run.status().result == [1, 2, None]


def test_a_replay_sees_steps_end_in_the_first_order(memory_rig):
    orders = []

    @memory_rig.workflow
    async def racing(i, step):
        async def after(seconds):
            await asyncio.sleep(seconds)
            return seconds

        steps = [step.aio.do(f"after {s}", after, s) for s in (0.06, 0, 0.03)]
        tasks = list(map(asyncio.create_task, steps))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        orders.append([len(done), *[await each for each in asyncio.as_completed(tasks)]])
        await step.aio.wait("nap", 1)

    run_locally(racing).wait()
    assert orders[0] == orders[1]
    assert orders[0][:2] == [1, 0]


def test_a_race_between_an_event_and_a_sleep_keeps_its_winner(memory_rig):
    @memory_rig.workflow
    async def racing(i, step):
        event = asyncio.create_task(step.aio.wait_for_event("reply"))
        timer = asyncio.create_task(step.aio.wait("timer", 60))
        done, pending = await asyncio.wait([event, timer], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        await step.aio.wait("nap", 600)
        return ["reply" if task is event else "timer" for task in done]

    run = racing.start()
    memory_rig.pass_time(100)
    run.send("reply")
    memory_rig.pass_time(1000)
    assert run.status().result == ["timer"]


@pytest.mark.parametrize("join", [by_gather, by_task_group])
def test_failures_in_coroutines_are_retried_together(memory_rig, join):
    tries = []

    def flaky(name):
        tries.append(name)
        return 1 / (tries.count(name) - 1)

    @memory_rig.workflow(max_attempts=2)
    async def failing(i, step):
        async def goes_on():
            await step.aio.do("first", memory_rig.calls.append, "first")
            await step.aio.do("second", memory_rig.calls.append, "second")

        return await join(step.aio.do("a", flaky, "a"), step.aio.do("b", flaky, "b"), goes_on())

    assert run_locally(failing).wait() == [1, 1, None]
    assert (sorted(tries), memory_rig.calls) == (["a", "a", "b", "b"], ["first", "second"])


def test_a_failure_that_gather_has_returned_is_history(memory_rig):
    tries = []

    def flaky():
        tries.append("flaky")
        return 1 / (len(tries) - 1)

    @memory_rig.workflow(max_attempts=2)
    async def tolerant(i, step):
        results = await by_gather_of_errors(step.aio.do("a", flaky), step.aio.do("b", abs, 1))
        await step.aio.do("undo", memory_rig.calls.append, "undo")
        raise results[0]

    assert run_locally(tolerant).node("main").attempts == 2
    assert (tries, memory_rig.calls) == (["flaky"], ["undo"])


def test_tasks_events_messages_and_nested_steps_are_awaited(memory_rig):
    rig = memory_rig

    @rig.workflow
    async def everything(i, step):
        async def outer():
            await step.aio.wait("inner nap", 5)
            return await step.aio.do("inner", abs, -3)

        def plain_outer():
            step.wait("inner nap", 10)
            return 4

        results = await by_gather_of_errors(
            step.aio.do("task", rig.echo, 1),
            step.aio.do("boom", rig.boom),
            step.aio.do("outer", outer),
            step.aio.do("plain", plain_outer),
            step.aio.wait_for_event("never", 20),
            step.aio.receive("mail", "topic"),
        )
        assert [type(results[n]) for n in (1, 4)] == [StepFailedError, EventTimeoutError]
        return [results[0], results[2], results[3], results[5].value]

    run = everything.start()
    rig.pass_time(30)
    run.post("topic", 5)
    rig.drain()
    assert (run.status().result, sorted(map(str, rig.calls))) == ([1, 3, 4, 5], ["1", "boom"])


def test_a_cancel_lets_running_steps_end_and_runs_the_clean_ups(memory_rig):
    rig, runs = memory_rig, []

    @rig.workflow
    async def cancelled(i, step):
        step.on_abort("undo", rig.calls.append, "undo")

        async def cancelling():
            runs[0].cancel()
            await asyncio.sleep(0.02)
            rig.calls.append("ended")

        async def later():
            await asyncio.sleep(0.01)
            await step.aio.do("later", rig.calls.append, "later")

        await by_gather_of_errors(step.aio.do("cancel", cancelling), later())

    runs.append(cancelled.start())
    rig.drain()
    assert (runs[0].status().state, rig.calls) == ("CANCELLED", ["ended", "undo"])


def test_a_timeout_stops_a_body_under_gather(memory_rig):
    @memory_rig.workflow(timeout=0.05)
    async def stuck(i, step):
        async def spin():
            while True:
                pass

        await by_gather_of_errors(step.aio.do("spin", spin), asyncio.sleep(3600))
        memory_rig.calls.append("went on")

    with pytest.raises(RunFailedError, match="AttemptTimeoutError"):
        run_locally(stuck).wait()
    assert memory_rig.calls == []


def test_a_base_class_encloses_an_async_body(memory_rig):
    rig = memory_rig

    class Enclosing(Task):
        def __call__(self, *args, **kwargs):
            rig.calls.append("enter")
            value = super().__call__(*args, **kwargs)
            rig.calls.append("exit")
            return value

    @rig.task(base=Enclosing)
    async def enclosed():
        await asyncio.sleep(0)
        await context().step.aio.do("body", partial(rig.calls.append, "body"))
        return 1

    run = rig.start(enclosed)
    rig.drain()
    assert (run.status().result, rig.calls) == (1, ["enter", "body", "exit"])


async def by_wait_for(awaitable, seconds=0.05):
    return await asyncio.wait_for(awaitable, seconds)


async def by_timeout(awaitable, seconds=0.05):
    async with asyncio.timeout(seconds):
        return await awaitable


@pytest.mark.parametrize("bounded", [by_wait_for, by_timeout])
@pytest.mark.parametrize("is_thread", [False, True])
def test_a_step_that_asyncio_has_timed_out_times_out_in_each_replay(memory_rig, bounded, is_thread):
    rig, may_end = memory_rig, threading.Event()

    def in_thread():
        rig.calls.append("slow")
        may_end.wait(30)

    async def on_loop():
        rig.calls.append("slow")
        while not may_end.is_set():
            await asyncio.sleep(0.001)

    @rig.workflow
    async def impatient(i, step):
        try:
            await bounded(step.aio.do("slow", in_thread if is_thread else on_loop))
            path = "in time"
        except TimeoutError:
            path = "late"
        await step.aio.do("let it end", may_end.set)
        await step.aio.wait("nap", 60)
        return path

    run = impatient.start()
    rig.pass_time(100)
    assert (run.wait(0), rig.calls) == ("late", ["slow"])


@pytest.mark.parametrize("bounded", [by_wait_for, by_timeout])
def test_a_timeout_of_asyncio_that_nobody_catches_is_retried(memory_rig, bounded):
    async def slow_at_first():
        await asyncio.sleep(30 if context().attempt == 1 else 0)
        return "quick"

    @memory_rig.workflow(max_attempts=2)
    async def impatient(i, step):
        call = step.aio.do("slow", slow_at_first)
        return await (bounded(call) if context().attempt == 1 else call)

    run = impatient.start()
    memory_rig.pass_time(100)
    assert run.wait(0) == "quick"


@pytest.mark.parametrize("bounded", [by_wait_for, by_timeout])
def test_a_sleep_inside_a_timeout_of_asyncio_is_refused(memory_rig, bounded):
    @memory_rig.workflow(max_attempts=3)
    async def forgetful(i, step):
        await bounded(step.aio.wait_for_event("never"), 3600)

    run = forgetful.start()
    memory_rig.pass_time(100)
    assert "race it against step.aio.wait" in run.status().error
    assert run.node("main").attempts == 1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("comes_after", "winner"), [(1, "answer"), (20, "timer")])
@pytest.mark.parametrize("how", ["send", "post"])
def test_the_earliest_wins_a_race_that_no_worker_saw(memory_rig, how, comes_after, winner, order):
    rig = memory_rig

    @rig.workflow
    async def approval(i, step):
        answer = step.aio.wait_for_event("ok") if how == "send" else step.aio.receive("ok", "ok")
        waits = [("answer", answer), ("timer", step.aio.wait("timer", 10))][::order]
        names = {asyncio.create_task(wait): name for name, wait in waits}
        done, losers = await asyncio.wait(names, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        await step.aio.wait("nap", 5)
        return [names[task] for task in done]

    run = approval.start()
    rig.drain()
    rig.pass_time(comes_after, work=False)
    getattr(run, how)("ok")
    rig.pass_time(20, work=False)
    rig.pass_time(100)
    assert run.wait(0) == [winner]


def test_greenlets_are_left_alone_where_gevent_is_only_imported(memory_rig):
    @memory_rig.workflow
    async def tracing(i, step):
        return greenlet.gettrace() is None

    run = tracing.start()
    memory_rig.drain()
    assert (gevent.monkey.is_anything_patched(), run.wait(0)) == (False, True)
