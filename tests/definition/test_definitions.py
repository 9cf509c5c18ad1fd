"""What is refused when a flow is defined, and when it is started."""

import asyncio
import enum
from datetime import UTC, datetime

import pytest
from celery import Celery
from pydantic import BaseModel

import celery_tsumugi
from celery_tsumugi import (
    Args,
    Backoff,
    FlowBuilder,
    FlowDefinitionError,
    FlowNotFoundError,
    InvalidInputError,
    NodeNotFoundError,
    NodeState,
    NotInRunError,
    Rate,
    RunNotFoundError,
    RunState,
    Tsumugi,
    TsumugiError,
    context,
)


@pytest.fixture
def rig(memory_rig):
    return memory_rig


def one_node_flow(rig, name):
    nodes = []
    flow = rig.flow(name=name)(lambda f: nodes.append(f.node("a", rig.echo)))
    return flow, nodes[0]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda f, r: None, "has no nodes"),
        (lambda f, r: f.node("a b", r.echo), "node 'a b'.*ASCII"),
        (lambda f, r: f.node("a\n", r.echo), "ASCII"),
        (lambda f, r: f.node("a" * 129, r.echo), "1 to 128"),
        (lambda f, r: [f.node("a", r.echo), f.node("a", r.echo)], "node 'a'.*twice"),
        (
            lambda f, r: f.node("b", r.echo, after=[one_node_flow(r, "x")[1]]),
            "node 'b'.*another flow",
        ),
        (lambda f, r: f.node("b", r.echo, after=["a"]), "not a node"),
        (lambda f, r: f.node("b", r.echo, after=f.node("a", r.echo)), "must be a list"),
        (lambda f, r: f.node("a", r.echo, trigger="always"), "node 'a'.*needs nodes in after"),
        (
            lambda f, r: f.node("b", r.echo, after=[f.node("a", r.echo)], trigger="alway"),
            "mean 'always'",
        ),
        (lambda f, r: f.node("a", r.echo, max_attemps=2), "node 'a'.*mean 'max_attempts'"),
        (lambda f, r: f.node("a", r.echo, max_attempts=0), "at least 1"),
        (lambda f, r: f.node("a", r.echo, priority=2**21), "from 0 to 2097151"),
        (lambda f, r: f.node("a", r.echo, timeout=float("nan")), "positive"),
        (lambda f, r: f.node("a", r.echo, backoff=5), "Backoff.fixed"),
        (lambda f, r: f.node("a", r.echo, rate="10/s"), "Rate"),
        (lambda f, r: f.node("a", r.echo, guarantee="once"), "at-least-once"),
        (lambda f, r: f.node("a", r.echo, input=[1]), "input must be Args"),
        (lambda f, r: f.node("a", r.echo, input=lambda i: i), r"input must take \(i, d\)"),
        (lambda f, r: f.node("a", r.echo, when=asyncio.sleep), "when cannot be async"),
        (lambda f, r: f.node("a", len), "performer makes a task"),
        (lambda f, r: f.node("a", one_node_flow(r, "x")[0]), "use f.subflow"),
        (lambda f, r: f.fan_out("a", r.echo, over=None), "over must be a reference"),
        (lambda f, r: f.fan_out("a", r.echo, over=list, max_parallel=0), "max_parallel"),
        (lambda f, r: f.subflow("a", one_node_flow(r.twin(), "x")[0]), "node 'a'.*another Tsumugi"),
        (lambda f, r: f.subflow("a", one_node_flow(r, "x")[0], timeout=1), "only tasks"),
        (lambda f, r: f.wait_for_event("a", timeout=-1), "positive"),
        (lambda f, r: [f.node("a", r.echo)], "must return one of its own nodes"),
    ],
)
def test_bad_flows(rig, declare, message):
    with pytest.raises(FlowDefinitionError, match=message):
        rig.flow(name="bad")(lambda f: declare(f, rig))
    assert "bad" not in rig.tsumugi.flows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deadline": 0}, "deadline must be positive"),
        ({"name": "taken"}, "used twice"),
        ({"name": "a:b"}, "ASCII"),
        ({"dedline": 1}, "unknown option 'dedline'; did you mean 'deadline'"),
        ({"group_concurrency": 0}, "at least 1"),
    ],
)
def test_bad_options_of_flows_and_workflows(rig, options, message):
    one_node_flow(rig, "taken")
    with pytest.raises(FlowDefinitionError, match=message):
        rig.flow(**{"name": "a.b", **options})(lambda f: f.node("a", rig.echo))
    with pytest.raises(FlowDefinitionError, match=message):
        rig.workflow(**{"name": "a.b", **options})(lambda i, step: None)


def test_a_workflow_has_one_handler_of_two_parameters(rig):
    workflow = rig.tsumugi.define_workflow("w")
    with pytest.raises(FlowDefinitionError, match="two arguments"):
        workflow.handle(lambda i: None)
    workflow.handle(lambda i, step: None)
    with pytest.raises(FlowDefinitionError, match="already has a handler"):
        workflow.handle(lambda i, step: None)


def test_a_workflow_cannot_take_a_tasks_name(rig):
    rig.app.finalize()
    with pytest.raises(FlowDefinitionError, match="Celery task"):
        rig.workflow(name="echo")(lambda i, step: None)


def test_bad_performers_rates_and_backoffs(rig):
    with pytest.raises(FlowDefinitionError, match="did you mean 'timeout'"):
        rig.tsumugi.performer(timeot=1)
    for make in (lambda: Rate(0), lambda: Rate(1, per=0), lambda: Backoff.fixed(-1)):
        with pytest.raises(ValueError, match="must be"):
            make()


def test_defining_touches_neither_network_nor_settings():
    app = Celery(broker="redis://127.0.0.1:1", backend="redis://127.0.0.1:1", set_as_current=False)
    tsumugi = Tsumugi(app)

    @tsumugi.performer
    @app.task(shared=False)
    def task():
        return 1

    tsumugi.flow(name="f")(lambda f: f.node("a", task))
    assert (app.finalized, app.configured) == (False, False)
    assert (task(), "tsumugi.advance" in app.tasks) == (1, True)


class Greeting(BaseModel):
    prefix: str


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (None, {}, "valid dictionary"),
        ({"prefix": 5}, {}, "prefix: Input should be a valid string"),
        ({"prefix": "x" * 200}, {}, "tsumugi_max_value_size"),
        ({"prefix": ""}, {"id": "a:b"}, "ASCII"),
        ({"prefix": ""}, {"delay": 1, "at": datetime.now(UTC)}, "not both"),
        ({"prefix": ""}, {"at": datetime(2030, 1, 1)}, "time zone"),
        ({"prefix": ""}, {"deadline": 0}, "positive"),
        ({"prefix": ""}, {"if_exists": "skip"}, "'return' or 'raise'"),
        ({"prefix": ""}, {"headers": {"id": "x"}}, "Celery's own"),
        ({"prefix": ""}, {"headers": {"a": object()}}, "JSON"),
        ({"prefix": ""}, {"max_attempts": 2}, "no node options"),
        ({"prefix": ""}, {"group": ""}, "group must be"),
    ],
)
def test_a_bad_start_stores_nothing(rig, value, options, message):
    rig.configure(max_value_size=100)

    @rig.flow
    def flow(f: FlowBuilder[Greeting]):
        f.node("a", rig.echo)

    with pytest.raises(InvalidInputError, match=message):
        flow.start(value, **options)
    assert rig.store.calls == []


def test_unknown_names(rig):
    flow, _ = one_node_flow(rig, "greetings")
    with pytest.raises(FlowNotFoundError, match="did you mean 'greetings'"):
        rig.tsumugi.start("greeting")
    with pytest.raises(InvalidInputError, match="unexpected keyword"):
        rig.tsumugi.start("echo", Args(wrong=1))
    for run_id in "greetings:nope", "\x00", None:
        with pytest.raises(RunNotFoundError):
            rig.tsumugi.run(run_id)
    with pytest.raises(NodeNotFoundError):
        flow.start().node("b")
    with pytest.raises(NotInRunError):
        context()


def test_a_group_function_that_raises_refuses_the_input(rig):
    workflow = rig.workflow(name="w", group=lambda i: i["user"])(lambda i, step: None)
    with pytest.raises(InvalidInputError, match="group function of 'w' raised KeyError: 'user'"):
        workflow.start({})


def test_states_are_str_enums_and_exceptions_share_a_base():
    exported = [getattr(celery_tsumugi, name) for name in celery_tsumugi.__all__]
    errors = [x for x in exported if isinstance(x, type) and issubclass(x, Exception)]
    assert errors
    assert [error for error in errors if not issubclass(error, TsumugiError)] == []
    assert all(issubclass(kind, enum.StrEnum) for kind in (RunState, NodeState))
