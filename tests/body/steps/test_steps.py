"""Replays, and workflows among flows."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from celery_tsumugi import (
    Args,
    Step,
    context,
)
from tests.support.cluster import states

DAY = 86400


@dataclass
class Point:
    x: int


class Signup(BaseModel):
    user: int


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
