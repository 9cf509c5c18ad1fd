"""`Run.preview_resume` names the tasks that a resume runs."""

import pytest
from celery import chain, chord, group

from celery_tsumugi import context
from tests.engine.canvas.conftest import equip


@pytest.fixture
def rig(memory_rig):
    return equip(memory_rig)


def planned(run, *args, **options):
    return [(node.id, node.task, node.work) for node in run.preview_resume(*args, **options)]


def test_it_lists_just_the_tasks_of_a_canvas_that_then_run(rig):
    part, rig.failing = rig.part, {"c"}
    members = part("b"), part("c") | part("d")
    run = rig.tsumugi.start(
        chain(part("a"), chord(members, part("e")), group(part("f"), part("g")))
    )
    rig.drain()
    main, header, *tasks = run.preview_resume()
    assert (main.id, main.task) == ("main", None)
    assert main.description == "goes on from main:1"
    assert (header.id, header.description) == ("main:1", "runs 1 of its 2 members again")
    assert tasks[0].description == "runs again"
    assert [(node.task, node.work) for node in tasks] == [
        ("part", "retry"),
        *[("part", "decide")] * 4,
    ]
    names = [run.node(node.id).payload["name"] for node in tasks]
    rig.calls.clear()
    rig.failing.clear()
    run.resume()
    rig.drain()
    assert names == sorted(rig.calls) == list("cdefg")


def test_the_steps_after_a_marked_task_still_run_and_a_redo_runs_all(rig):
    run = rig.tsumugi.start(rig.echo.s(1) | rig.boom.s() | rig.echo.s())
    rig.drain()
    assert planned(run, complete={"main:1": 2}) == [
        ("main:1", "boom", "complete"),
        ("main", None, "retry children"),
        ("main:2", "echo", "decide"),
    ]
    assert run.preview_resume(complete={"main:1": 2})[1].description == "goes on from main:2"
    assert planned(run, "main")[1:] == [
        (f"main:{index}", task, "redo") for index, task in enumerate(["echo", "boom", "echo"])
    ]


def test_it_names_the_tasks_of_a_flow_its_canvases_and_its_spawned_children(rig):
    @rig.task
    def parent():
        context().spawn("kid", rig.boom)

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.boom, over=[1, 2])
        f.node("pair", rig.echo.si(1) | rig.boom.s())
        f.node("parent", parent)

    run = flow.start()
    rig.drain()
    assert planned(run) == [
        ("each", "boom", "retry children"),
        ("pair", None, "retry children"),
        ("pair:1", "boom", "retry"),
        ("parent", "parent", "retry children"),
        ("parent:kid", "boom", "retry"),
    ]


def test_only_a_workflow_is_said_to_keep_steps(rig):
    @rig.workflow
    def work(i, step):
        step.do("first", lambda: 1)
        raise ValueError

    run = work.start()
    rig.drain()
    [main] = run.preview_resume()
    assert main.description == "runs again, and keeps the steps that have finished"


def test_a_large_canvas_is_read_and_listed_in_part_and_says_so(rig):
    def preview(size):
        run = rig.tsumugi.start(chord([rig.boom.si() for _ in range(size)], rig.echo.s()))
        rig.drain()
        rig.store.calls.clear()
        return run.preview_resume(), sum(len(call.reads) for call in rig.store.calls)

    (_, few), (plan, many) = preview(30), preview(90)
    assert many <= few
    assert [node.task for node in plan] == [None, None, *["boom"] * 10, "echo"]
    assert plan[1].description.startswith("runs 90 of its 90 members again")
    assert plan[1].description.endswith("not all are listed")
