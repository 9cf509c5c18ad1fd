"""The helpers that users test with."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from celery_tsumugi import (
    Args,
    Backoff,
    FlowBuilder,
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    NotInRunError,
    RunFailedError,
    context,
)
from celery_tsumugi.testing import Restarted, fake_context, run_locally, simulate_flow


@pytest.fixture
def rig(memory_rig):
    yield memory_rig
    assert memory_rig.store.calls == []


class Greeting(BaseModel):
    prefix: str


@pytest.fixture
def greetings(rig):
    @rig.task
    def greet(name):
        rig.calls.append(name)

    @rig.flow(deadline=600)
    def greetings(f: FlowBuilder[Greeting]):
        names = f.node(
            "list", rig.echo, input=lambda i, d: Args([i.prefix]), max_attempts=9, delay=999
        )
        each = f.fan_out("greet", greet, after=[names], over=lambda i, d: d[names], max_failures=1)
        return f.node(
            "report",
            rig.echo,
            after=[each],
            input=lambda i, d: Args((d[each].total, d[each].failed)),
        )

    return greetings


def test_simulate_flow_runs_no_task(rig, greetings):
    results = {"list": ["a", "b"], "report": lambda payload: payload["value"]}
    simulation = simulate_flow(greetings, {"prefix": "hi"}, results=results, fails=["greet:1"])
    assert [node.id for node in simulation.nodes] == [
        "list",
        "greet:0",
        "greet:1",
        "greet",
        "report",
    ]
    assert (simulation.state, simulation.result, rig.calls) == ("COMPLETED", (2, 1), [])
    assert simulation.nodes[1].payload == {"name": "a"}


def test_simulate_flow_with_failures_one_function_and_mistakes(greetings):
    failed = simulate_flow(greetings, {"prefix": ""}, fails=["list"])
    assert [(n.state, n.attempts) for n in failed.nodes] == [
        ("FAILED", 1),
        ("SKIPPED", 0),
        ("SKIPPED", 0),
    ]
    assert simulate_flow(greetings, {"prefix": ""}, results=lambda node: [node.id]).result == [
        "report"
    ]
    with pytest.raises(NodeNotFoundError, match="did you mean 'list'"):
        simulate_flow(greetings, {"prefix": ""}, fails=["lsit"])
    with pytest.raises(InvalidInputError):
        simulate_flow(greetings, {})


def test_subflows_and_events_are_opaque_and_waves_order_the_nodes(rig, greetings):
    @rig.flow
    def outer(f):
        sub = f.subflow("sub", greetings, input=lambda i, d: {"prefix": "x"})
        event = f.wait_for_event("event", after=[sub])
        f.fan_out("many", greetings, over=lambda i, d: [{"prefix": "y"}])
        return f.node(
            "last", "remote", after=[sub, event], input=lambda i, d: {"both": d[sub] + d[event]}
        )

    nodes = simulate_flow(outer, results={"sub": 1, "event": 2}).nodes
    assert [node.id for node in nodes] == ["sub", "many:0", "many", "event", "last"]
    assert nodes[-1].payload == {"both": 3}


def test_run_locally_skips_sleeps_and_backoff(rig, greetings):
    @rig.workflow(max_attempts=2, backoff=Backoff.fixed(3600))
    def slow(i, step):
        step.wait("settle", timedelta(days=3))
        if context().attempt == 1:
            raise ConnectionError
        return step.wait_for_event("answer", timeout=5)

    @rig.flow
    def outer(f):
        return f.subflow("sub", slow)

    assert run_locally(outer, events={"answer": 42}).wait() == 42
    with pytest.raises(RunFailedError, match="EventTimeoutError"):
        run_locally(slow).wait()


async def metering(total, step):
    message = await step.aio.receive("next", "used", "close")
    await step.aio.wait("pause", 60)
    if message.topic == "close":
        return await step.aio.do("bill", str, total)
    step.restart(total + await step.aio.do("read", asyncio.sleep, 0, message.value))


def test_run_locally_posts_messages(rig):
    meter = rig.workflow(metering)
    assert (
        run_locally(meter, 0, messages=[("used", 5), ("used", 7), ("close", None)]).wait() == "12"
    )
    with pytest.raises(InvalidStateError, match=r"a message of 'used'.*messages="):
        run_locally(meter, 0, messages=[("used", 5)])
    with pytest.raises(InvalidInputError, match="pairs of a topic and a value"):
        run_locally(meter, 0, messages={"used": 5})


def test_a_fake_context_has_messages_restarts_and_awaited_steps():
    with fake_context(messages=[("other", 1), ("used", 5), ("close", None)]) as fake:
        with pytest.raises(Restarted) as restarted:
            asyncio.run(metering(2, fake.step))
        assert asyncio.run(metering(restarted.value.input, fake.step)) == "7"
    assert fake.messages == [("other", 1)]


def test_run_locally_runs_real_tasks_and_can_resume(rig):
    @rig.task(bind=True)
    def retrying(self):
        if not self.request.retries:
            raise self.retry(countdown=999)
        context().spawn("kid", rig.boom)

    @rig.flow
    def flow(f):
        f.node("a", retrying)
        f.node("remote", "not.here")

    run = run_locally(flow)
    assert "not registered in this process" in run.node("remote").error
    run.resume()
    assert (run.status().state, rig.calls) == ("FAILED", ["boom", "boom"])


def test_what_a_task_starts_under_run_locally_stays_local(rig):
    @rig.workflow
    def starter(i, step):
        step.do("start", lambda: rig.start(rig.echo, "inner").id)

    run_locally(starter)
    assert rig.calls == ["inner"]


def test_run_locally_says_which_event_is_missing(rig):
    flow = rig.flow(name="f")(lambda f: f.wait_for_event("approval"))
    with pytest.raises(InvalidStateError, match=r"the event 'approval'.*events="):
        run_locally(flow)


def test_with_task_always_eager_start_runs_here(rig):
    rig.app.conf.update(task_always_eager=True, task_eager_propagates=True)

    @rig.workflow
    def flow(i, step):
        step.wait("nap", timedelta(days=30))
        return step.do("task", rig.echo, step.wait_for_event("go"))

    failed, waiting = rig.start(rig.boom), flow.start()
    waiting.send("go", 1)
    assert (rig.tsumugi.run(waiting.id).wait(0), failed.status().state) == (1, "FAILED")


def test_waiting_for_an_eager_run_inside_another_is_refused(rig):
    rig.app.conf.task_always_eager = True
    inner = rig.workflow(name="inner")(lambda i, step: 1)
    outer = rig.workflow(name="outer")(lambda i, step: inner.start().wait(10))
    assert "Use step.do(name, flow, input)" in outer.start().status().error


def test_run_locally_refuses_a_task(rig):
    with pytest.raises(InvalidInputError, match="fake_context"):
        run_locally(rig.echo)


def test_fake_context(rig):
    @rig.task
    def crawl(url):
        node = context()
        node.log(f"attempt {node.attempt}")
        node.heartbeat(0.5)
        for _ in range(2):
            node.spawn("next", crawl, Args(url + "/next"), max_attempts=2)
        return node.step.do("length", len, url), node.cancel_requested

    with fake_context(attempt=2, cancel_requested=True) as fake:
        assert crawl("/a") == (2, True)
    assert (fake.logs, fake.progress) == (["attempt 2"], 0.5)
    assert fake.spawned == [("next", crawl, Args("/a/next"), {"max_attempts": 2})]
    with pytest.raises(NotInRunError):
        crawl("/a")
