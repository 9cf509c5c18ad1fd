"""What cannot be stored is refused before anything runs."""

import json
from dataclasses import dataclass

import pytest
from celery import chain, chord, group

from celery_tsumugi import (
    Args,
    FlowDefinitionError,
    InvalidInputError,
    InvalidStateError,
    RunNotFoundError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.testing import run_locally


@dataclass
class Point:
    x: int


def cyclic(task):
    first, second = task.s(), task.s()
    first.link(second)
    second.link(first)
    return first


def deep(task, depth):
    canvas = task.s()
    for _ in range(depth):
        canvas = group([task.s(), chain([task.s(), canvas], app=task.app)])
    return canvas


REFUSED = {
    "a later argument": (lambda t: t.s() | t.si(object()), UnstorableValueError, "serializable"),
    "a link's": (lambda t: t.s().set(link=t.si({1})), UnstorableValueError, "serializable"),
    "an option": (lambda t: t.s().set(priority=object()), UnstorableValueError, "options"),
    "a pickle": (lambda t: t.s(Point(1)).set(serializer="pickle"), UnstorableValueError, "pickle"),
    "a size": (lambda t: t.s() | t.si("x" * 2000), ValueTooLargeError, "max_value_size"),
    "nodes": (lambda t: group(t.s() for _ in range(700)), InvalidInputError, "max_nodes"),
    "a cycle": (cyclic, InvalidInputError, "leads back"),
    "depth": (lambda t: deep(t, 26), InvalidInputError, "nested more than 50"),
    "more depth than Python has": (lambda t: deep(t, 60), InvalidInputError, "more than 50"),
    "a plain dict": (lambda t: dict(t.s() | t.s()), InvalidInputError, r"app\.signature\(\)"),
    "arguments": (lambda t: t.s(1, 2) | t.s(), InvalidInputError, "positional"),
    "no body": (lambda t: chord([t.s()]), InvalidInputError, "needs its body"),
    "our task": (
        lambda t: t.s() | t.app.signature("tsumugi.advance"),
        InvalidInputError,
        "internal",
    ),
    "ours in a map": (
        lambda t: t.app.tasks["tsumugi.advance"].map([1]),
        InvalidInputError,
        "internal",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_start_raises_and_stores_nothing(memory_rig, name):
    rig, (make, error, words) = memory_rig, REFUSED[name]
    rig.configure(max_value_size=1000, max_nodes=600)
    with pytest.raises(error, match=words):
        rig.tsumugi.start(make(rig.echo))
    assert not any(call.writes for call in rig.store.calls)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"countdown": 1}, "delay"),
        ({"eta": None}, "delay"),
        ({"link": None}, "after="),
        ({"task_id": "a"}, "NodeStatus.task_id"),
        ({"timelimit": 1}, "did you mean 'time_limit'"),
        ({"headers": {"id": 1}}, "Celery's own"),
    ],
)
def test_a_node_takes_no_option_that_fights_the_run(memory_rig, options, cure):
    with pytest.raises(FlowDefinitionError, match=cure):
        memory_rig.flow(name="f")(lambda f: f.node("a", memory_rig.echo, celery_options=options))


def test_a_canvas_may_be_as_deep_as_the_limit_says(memory_rig):
    assert run_locally(deep(memory_rig.echo, 25)).status().state == "COMPLETED"


def test_a_serialized_signature_runs_once_it_is_rebuilt(memory_rig):
    rig = memory_rig
    serialized = json.loads(json.dumps(group(rig.echo.s(1), rig.echo.s(2)) | rig.echo.s()))
    with pytest.raises(InvalidInputError, match=r"app\.signature\(\)"):
        run_locally(serialized)
    assert run_locally(rig.app.signature(serialized)).wait() == [1, 2]


def test_run_of_says_why_it_does_not_find_a_canvas_in_a_flow(memory_rig):
    rig = memory_rig
    run = rig.flow(name="f")(lambda f: f.node("a", rig.echo.s(1) | rig.echo.s())).start()
    rig.drain()
    with pytest.raises(RunNotFoundError, match="a canvas that is a node"):
        rig.tsumugi.run_of(run.node("a:0").task_id)


def test_only_a_canvas_has_an_async_result(memory_rig):
    with pytest.raises(InvalidStateError, match="not a canvas"):
        _ = memory_rig.start(memory_rig.echo).async_result


def test_an_app_that_pickles_keeps_plain_data_whole(memory_rig):
    memory_rig.app.conf.task_serializer = "pickle"
    task = memory_rig.echo
    assert run_locally(task.s() | task.s(), Args({1: (2, {3})})).wait() == {1: (2, {3})}


def test_a_start_leaves_the_signature_as_it_was(memory_rig):
    echo = memory_rig.echo
    canvas = echo.s(1) | chord([echo.s(), echo.s()], echo.s()) | echo.s()
    before = repr(dict(canvas))
    runs = [run_locally(canvas) for _ in range(2)]
    assert [run.async_result.get() for run in runs] == [[1, 1]] * 2
    assert repr(dict(canvas)) == before
    assert runs[0].async_result.id != runs[1].async_result.id


def test_reprs_stand_in_for_the_arguments(memory_rig):
    rig = memory_rig
    secret = rig.echo.s("hunter2").set(argsrepr="(...)")
    named = rig.echo.si(value="hunter2").set(kwargsrepr="{...}")
    run = rig.tsumugi.start(secret | named)
    single = rig.start(rig.echo, "hunter2", celery_options={"argsrepr": "(...)"})
    assert [node.payload for node in run.nodes()] == [None, {"args": "(...)"}, {"kwargs": "{...}"}]
    assert "hunter2" not in repr((run.status(), single.status(), single.node("main")))
