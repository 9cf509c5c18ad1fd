"""The test helpers, where a node, a child or a step is a signature."""

from functools import partial

import pytest
from celery import chord, group

from celery_tsumugi import Args, context
from celery_tsumugi.testing import fake_context, simulate_flow


@pytest.fixture
def mixed(memory_rig):
    rig = memory_rig
    pair = rig.echo.s() | rig.echo.s()

    @rig.flow
    def mixed(f):
        first = f.node("first", pair, input=lambda i, d: Args(i))
        each = f.fan_out("each", pair, after=[first], over=lambda i, d: d[first], collect=True)
        return f.node("last", group(rig.echo.si()), after=[each])

    return mixed


def test_a_simulated_canvas_takes_its_result_like_any_node(memory_rig, mixed):
    results = {"first": [5, 6], "each": lambda payload: payload["args"][0] * 2, "last": "end"}
    done = simulate_flow(mixed, 1, results=results)
    assert [(node.id, node.kind, node.task, node.payload) for node in done.nodes] == [
        ("first", "chain", None, {"args": [1]}),
        ("each:0", "chain", None, {"args": [5]}),
        ("each:1", "chain", None, {"args": [6]}),
        ("each", "fan_out", None, None),
        ("last", "chain", None, {}),
    ]
    assert (done.result, done.nodes[2].result, memory_rig.calls) == ("end", 12, [])


def test_a_simulated_canvas_fails_when_told_to_or_when_celery_refuses_its_call(memory_rig, mixed):
    assert [node.state for node in simulate_flow(mixed, fails="first").nodes][:2] == [
        "FAILED",
        "SKIPPED",
    ]

    @memory_rig.flow
    def wrong(f):
        f.node("only", memory_rig.echo.s(), input=lambda i, d: Args(1, 2))

    assert "Celery refuses the call" in simulate_flow(wrong).nodes[0].error


def test_a_fake_step_runs_a_canvas_at_once_and_a_fake_spawn_notes_it(memory_rig):
    echo = memory_rig.echo
    pair = echo.s() | echo.s()
    with fake_context() as fake:
        step = context().step
        assert step.do("chord", chord([echo.s(1), echo.s(2)], echo.s())) == [1, 2]
        steps = {"a": partial(pair, 3), "b": group(echo.s(4), echo.s(5)), "c": echo.s(6)}
        assert step.parallel(steps) == {"a": 3, "b": [4, 5], "c": 6}
        with pytest.raises(RuntimeError, match="boom"):
            step.do("fails", memory_rig.boom.si() | echo.si("never"))
        context().spawn("later", pair, Args("never"))
    assert [(child.id, child.task) for child in fake.spawned] == [("later", pair)]
    assert "never" not in memory_rig.calls
