"""A resume that marks nodes as completed or corrects the input, and its preview."""

from typing import Annotated

import pytest
from celery import group
from pydantic import AfterValidator, BaseModel, SecretStr

from celery_tsumugi import (
    Args,
    FlowBuilder,
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    context,
)
from celery_tsumugi.model.outcomes import Lost
from celery_tsumugi.plain import MASK, plain


class Receipt(BaseModel):
    id: int


class Order(BaseModel):
    number: int
    card: SecretStr = SecretStr("hunter2")


def plan(run, *args, **options):
    return {node.id: node.work for node in run.preview_resume(*args, **options)}


@pytest.fixture
def positive(rig):
    @rig.task
    def positive(number) -> int:
        rig.calls.append(number)
        if number <= 0:
            raise ValueError(number)
        return number

    return positive


def test_a_stalled_node_takes_a_checked_result_and_does_not_run(rig):
    @rig.task
    def charge() -> Receipt:
        raise AssertionError

    @rig.flow
    def flow(f):
        paid = f.node("charge", charge)
        f.node("alert", rig.echo, after=[paid], trigger="failure", input=Args("alert"))
        f.node("tidy", rig.echo, after=[paid], trigger="finally", input=Args("tidy"))
        return f.node("ship", rig.echo, after=[paid], input=Args(paid.result.id))

    run = flow.start()
    rig.claim().report(Lost("lost"))
    rig.drain()
    before = run.status(), list(run.nodes())
    with pytest.raises(InvalidInputError, match="id: Input should be a valid integer"):
        run.resume(complete={"charge": {"id": "x"}})
    with pytest.raises(NodeNotFoundError, match="did you mean 'charge'"):
        run.resume(complete={"chrage": None})
    with pytest.raises(InvalidStateError, match="is SKIPPED"):
        run.resume(complete={"charge": {"id": 1}, "ship": 1})
    with pytest.raises(InvalidStateError, match="starts 'charge' over"):
        run.resume("charge", complete={"charge": {"id": 1}})
    assert plan(run) == {"charge": "retry", "alert": "if needed", "tidy": "redo", "ship": "decide"}
    marked = {"charge": {"id": "17"}}
    assert plan(run, complete=marked) == {"charge": "complete", "tidy": "redo", "ship": "decide"}
    assert (run.status(), list(run.nodes())) == before

    run.resume(complete=marked)
    node = run.node("charge")
    assert (node.state, node.result, node.is_marked) == ("COMPLETED", Receipt(id=17), True)
    assert [(a.outcome, a.stands) for a in node.history] == [("lost", False)]
    rig.drain()
    assert (run.wait(0), rig.calls) == (17, ["alert", "tidy", "tidy", 17])
    assert run.status().counts == {"COMPLETED": 4}
    run.resume("charge")
    assert not run.node("charge").is_marked


def test_a_marked_finally_node_and_an_event_stand(rig):
    @rig.flow
    def flow(f):
        answer = f.wait_for_event("answer", timeout=1)
        f.node("tidy", rig.boom, after=[answer], trigger="finally")
        return answer

    run = flow.start()
    rig.pass_time(2)
    run.resume(complete={"answer": 42, "tidy": None})
    assert (run.wait(0), rig.calls) == (42, ["boom"])


def test_children_of_each_kind_can_be_marked(rig, positive):
    @rig.task
    def spawner():
        context().spawn("kid", positive, Args(-1))

    @rig.workflow
    def steps(i, step):
        return step.do("pay", positive, -2)

    @rig.flow
    def inner(f):
        return f.node("pay", positive, input=Args(-3))

    @rig.flow
    def flow(f):
        f.node("spawner", spawner)
        parts = [
            f.fan_out("each", positive, over=[1, -4], collect=True, max_failures=0),
            f.node("steps", steps),
            f.subflow("sub", inner),
            f.subflow("whole", inner),
        ]
        gather = lambda i, d: Args([d[parts[0]].results, *(d[p] for p in parts[1:])])  # noqa: E731
        return f.node("all", rig.echo, after=parts, input=gather)

    run = flow.start()
    rig.drain()
    rig.calls.clear()
    for parent in "each", "spawner":
        with pytest.raises(InvalidStateError, match="comes from its children"):
            run.resume(complete={parent: None})
    run.resume(complete={"spawner:kid": 1, "steps:pay": 2, "sub/pay": 3, "each:1": 4, "whole": 5})
    rig.drain()
    assert rig.calls == [run.wait(0)] == [[{"0": 1, "1": 4}, 2, 3, 5]]
    assert run.status().failed_children == 0


@pytest.mark.parametrize("from_node", [None, "each"])
def test_a_tolerated_child_can_be_marked_and_its_siblings_are_kept(rig, positive, from_node):
    @rig.flow
    def flow(f):
        each = f.fan_out("each", positive, over=[1, -1], max_failures=None)
        return f.node("count", rig.echo, after=[each], input=Args(each.result.succeeded))

    run = flow.start()
    rig.drain()
    rig.calls.clear()
    run.resume(from_node, complete={"each:1": 5})
    rig.drain()
    assert (run.wait(0), rig.calls) == ((2, [2]) if from_node else (1, []))
    assert (run.status().failed_children, run.node("each").result.failed) == (0, 0)


def test_a_corrected_input_reaches_all_that_has_not_completed(rig, positive):
    @rig.flow(tags=lambda i: {"inner": i})
    def inner(f: FlowBuilder[int]):
        return f.node("pay", positive, input=Args(f.input))

    @rig.workflow
    def steps(number: int, step):
        return step.do("task", positive, number), step.do("flow", inner, number)

    @rig.flow(tags=lambda i: {"order": i.number})
    def flow(f: FlowBuilder[Order]):
        f.node("kept", rig.echo, input=Args(f.input.number))
        f.node("task", positive, input=Args(f.input.number))
        f.node("steps", steps, input=f.input.number)
        f.subflow("sub", inner, input=f.input.number)
        for name, target, wrap in ("each", positive, Args), ("subs", inner, int):
            value = lambda n, i, d, wrap=wrap: wrap(n + i.number)  # noqa: E731
            f.fan_out(name, target, over=[0, 100], input=value, max_failures=0)

    run = flow.start({"number": -1}, id="x", tags={"shop": "eu"})
    rig.drain()
    with pytest.raises(InvalidInputError, match="number"):
        run.resume(input={"number": "x"})
    run.resume(input={"number": 5})
    rig.drain()
    run.wait(0)
    results = {"kept": -1, "task": 5, "steps": (5, 5), "sub": 5}
    results |= {"each:0": 5, "each:1": 99, "subs:0": 5, "subs:1": 99}
    assert {name: run.node(name).result for name in results} == results
    status = run.status()
    assert (status.input.number, status.tags) == (5, {"order": "5", "shop": "eu"})
    assert plain(status.earlier_inputs) == [
        {"replaced_in": 1, "input": {"number": -1, "card": MASK}}
    ]
    assert rig.tsumugi.run("inner:x-sub").status().tags == {**status.tags, "inner": "5"}
    assert [s.id for s in rig.tsumugi.runs(tags={"order": -1})] == ["inner:x-subs:1"]


def test_a_fan_out_that_would_get_other_items_fails_until_it_is_redone(rig, positive):
    @rig.flow
    def flow(f: FlowBuilder[list[int]]):
        f.fan_out("each", positive, over=f.input, max_failures=0)

    run = flow.start([1, -1])
    rig.drain()
    for items in [1], [1, 2, 3]:
        run.resume(input=items)
        rig.drain()
        assert "other items" in run.status().error
    assert plan(run, "each", input=[7]) == {"each": "redo"}
    run.resume("each", input=[7])
    rig.drain()
    assert (run.status().state, rig.calls) == ("COMPLETED", [1, -1, 7])


def test_a_workflow_keeps_its_steps_and_a_task_takes_new_arguments(rig, positive):
    @rig.workflow
    def job(number: int | None, step):
        return step.do("first", lambda: number), step.do("second", lambda: 1 / (number is None))

    flow, task = job.start(0), rig.start(positive, 0, max_attempts=1)
    rig.drain()
    flow.resume(input=None)
    for number in range(-12, 0):
        task.resume(input=[number])
        rig.drain()
    task.resume(input={"number": 3})
    rig.drain()
    assert (flow.wait(0), task.wait(0)) == ((0, 1), 3)
    assert [each.input for each in flow.status().earlier_inputs] == [0]
    assert [each.input["number"] for each in task.status().earlier_inputs] == [0, *range(-9, 0)]


def test_what_a_corrected_input_cannot_reach_is_named_or_refused(memory_rig, caplog):
    rig = memory_rig

    @rig.task
    def spawner(message):
        context().spawn("kid", rig.boom, Args(message))

    @rig.flow
    def flow(f: FlowBuilder[str]):
        f.node("spawner", spawner, input=Args(f.input))
        f.node("canvas", rig.echo.s() | rig.boom.s(), input=Args(f.input))
        f.fan_out("canvases", rig.echo.s() | rig.boom.s(), over=[1], max_failures=0)
        f.fan_out("each", rig.boom, over=[1], max_failures=0)

    run, task = flow.start("old"), rig.start(spawner, "old")
    rig.drain()
    unreached = dict.fromkeys(("spawner", "canvas", "canvases"), "retry as is")
    below = dict.fromkeys(("spawner:kid", "canvas:1", "canvases:0:1"), "retry")
    assert plan(run, input="new") == {**unreached, **below, "each": "retry children"}
    run.resume(input="new")
    assert caplog.text.count("with their old arguments") == 3
    with pytest.raises(InvalidStateError, match="would reach nothing"):
        task.resume(input=["new"])
    task.resume("main", input=["new"])
    rig.drain()
    assert rig.calls.count("new") == 1


def test_a_corrected_input_does_not_wind_back_a_subflow_that_has_restarted(memory_rig):
    rig, broken = memory_rig, {2}

    @rig.workflow
    def pages(page: int, step):
        assert page not in broken
        step.do("send", lambda: rig.calls.append(page))
        if page < 3:
            step.restart(page + 1)

    @rig.flow
    def flow(f: FlowBuilder[str]):
        f.subflow("sub", pages, input=0)

    run = flow.start("old")
    rig.drain()
    broken.clear()
    run.resume(input="new")
    rig.drain()
    assert (run.status().state, rig.calls) == ("COMPLETED", [0, 1, 2, 3])


def test_a_corrected_list_whose_items_have_moved_runs_none_twice(memory_rig):
    rig = memory_rig

    @rig.task
    def pay(name):
        rig.calls.append(name)
        assert name != "bad"

    @rig.flow
    def flow(f: FlowBuilder[list[str]]):
        f.fan_out("each", pay, over=f.input, max_failures=0)

    run = flow.start(["ann", "bad", "cy"])
    rig.drain()
    run.resume(input=["ann", "cy", "di"])
    rig.drain()
    assert rig.calls == ["ann", "bad", "cy"]
    assert "'each:2' has completed with" in run.status().error
    # One that is meant twice has not moved.
    run.resume(input=["ann", "cy", "cy"])
    rig.drain()
    assert (run.status().state, rig.calls[3:]) == ("COMPLETED", ["cy"])


@pytest.mark.parametrize(("bad", "done"), [(0, 200), (200, 0)])
def test_an_item_that_has_moved_to_another_chunk_does_not_run_twice(memory_rig, bad, done):
    rig = memory_rig

    @rig.task
    def pay(number):
        rig.calls.append(number)
        assert number != bad

    @rig.flow
    def flow(f: FlowBuilder[list[int]]):
        f.fan_out("each", pay, over=f.input)

    def resume(changes):
        rig.calls.clear()
        run.resume(input=[changes.get(n, n) for n in range(201)])
        rig.drain()

    run = flow.start(list(range(201)))
    rig.drain()
    resume({bad: done, done: -1})
    assert rig.calls == []
    assert f"'each:{bad}' would get the arguments that 'each:{done}'" in run.status().error
    # What the refused listing has noted does not count for the next.
    resume({bad: done})
    assert (run.status().state, rig.calls) == ("COMPLETED", [done])


def test_a_preview_counts_the_children_that_will_run(memory_rig):
    rig = memory_rig

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.boom, over=[1, 2, 3])

    def said(run, *marked):
        return run.preview_resume(complete=dict.fromkeys(marked))[len(marked)].description

    run = flow.start()
    canvas = rig.tsumugi.start(rig.echo.s(1) | group(rig.boom.s(), rig.boom.s()))
    rig.drain()
    assert said(run).startswith("runs 3 of its children again")
    assert said(run, "each:1").startswith("runs 2 of its children again")
    assert said(run, "each:0", "each:1", "each:2").startswith("runs no child")
    assert said(canvas, "main:1:0") == "goes on from main:1"
    assert said(canvas, "main:1:0", "main:1:1").startswith("runs no task")


def test_a_stalled_node_names_both_ways_on(memory_rig):
    run = memory_rig.start(memory_rig.echo)
    memory_rig.claim()
    memory_rig.dispatch_ids.clear()
    memory_rig.pass_time(120)
    assert "resume the run" in run.status().error and "complete=" in run.status().error


def test_whatever_a_validator_raises_is_a_refusal(memory_rig):
    @memory_rig.workflow
    def job(i: dict[str, Annotated[int, AfterValidator(lambda n: {}[n])]], step):
        pass

    with pytest.raises(InvalidInputError, match=r"a validator raised KeyError$"):
        job.start({"a": 1})
    with pytest.raises(InvalidInputError) as refused:
        job.start({"x.y": "text"})
    assert refused.value.paths == [("x.y",)]
