"""`Run.outline` gives a canvas as its tasks and their edges, and `graphs` draws that."""

from xml.etree import ElementTree

import pytest
from celery import chain, chord, group
from celery.exceptions import Ignore

from celery_tsumugi import Args, NodeNotFoundError, context
from celery_tsumugi.graphs import to_dot, to_mermaid, to_svg


@pytest.fixture
def rig(memory_rig):
    rig = memory_rig

    @rig.task
    def ignore(*_):
        raise Ignore

    @rig.task(bind=True)
    def swap(self, *_):
        return self.replace(rig.echo.si(1) | rig.echo.s())

    @rig.task(bind=True)
    def add(self):
        self.add_to_chord(rig.echo.si("added"))

    @rig.task(bind=True)
    def stop(self, *_):
        self.request.chain = None

    rig.ignore, rig.swap, rig.add, rig.stop = ignore, swap, add, stop
    return rig


def finished(rig, sig):
    run = rig.tsumugi.start(sig)
    rig.pass_time(1)
    assert run.status().finished_at
    return run


def edges(run):
    """Each box as "sources > [role] id", without the "main:" of ids."""
    lines = (f"{' '.join(b.after)} > {b.role or ''} {b.id}" for b in run.outline())
    return [" ".join(line.replace("main:", "").split()) for line in lines]


def folds(run, **options):
    return {box.id: (box.state, box.counts) for box in run.outline(**options) if box.counts}


def test_a_canvas_has_the_same_graph_before_its_groups_begin_and_after(rig):
    e = rig.echo
    run = rig.tsumugi.start(e.si(1) | chord([e.s(), e.s() | e.s()], e.s()))
    wanted = ["> 0", "0 > 1:0", "0 > 1:1:0", "1:1:0 > 1:1:1", "1:0 1:1:1 > 2"]
    assert edges(run) == wanted
    assert [box.is_planned for box in run.outline()] == [False, True, True, True, False]
    rig.drain()
    assert edges(run) == wanted
    assert {(b.task, b.state, b.is_planned) for b in run.outline()} == {
        ("echo", "COMPLETED", False)
    }
    assert [(box.id, box.after) for box in run.outline("main:1:1")] == [
        ("main:1:1:0", ()),
        ("main:1:1:1", ("main:1:1:0",)),
    ]
    with pytest.raises(NodeNotFoundError):
        run.outline("main:9")


def test_a_wide_group_is_one_box_with_its_counts(rig):
    members = [*(rig.echo.si(n) for n in range(20)), rig.boom.si(), rig.ignore.si(), rig.add.si()]
    run = finished(rig, chord(members, rig.echo.s()))
    assert edges(run) == ["> 0", "0 > 1"]
    assert folds(run) == {"main:0": ("FAILED", {"completed": 21, "skipped": 1, "failed": 1})}
    label = "main:0<br>group of 23: echo…<br>FAILED · 21/23 · 1 failed · 1 skipped · 1 added"
    assert label in to_mermaid(run.outline())


@pytest.mark.parametrize("first", ["boom", "ignore"])
def test_a_group_that_is_not_reached_is_skipped(rig, first):
    run = finished(rig, getattr(rig, first).si() | group(rig.echo.s() for _ in range(9)))
    assert folds(run) == {"main:1": ("SKIPPED", {"skipped": 9})}


@pytest.mark.parametrize("count", [9, 300])
def test_a_wide_group_that_has_not_begun_has_its_size(rig, count):
    run = rig.tsumugi.start(rig.echo.si() | group(rig.echo.s() for _ in range(count)))
    assert folds(run) == {"main:1": ("PENDING", {"unfinished": count})}


@pytest.mark.parametrize(("task", "completed"), [("boom", 50), ("ignore", 50), ("stop", 51)])
def test_a_long_chain_shows_its_ends_and_where_it_stands(rig, task, completed):
    steps = [rig.echo.si(n) for n in range(100)]
    steps[50] = getattr(rig, task).si()
    run = rig.tsumugi.start(chain(steps))
    assert folds(run) == {"main:8..97": ("PENDING", {"unfinished": 90})}
    rig.pass_time(1)
    first, rest = completed - 2, completed + 6
    assert folds(run) == {
        f"main:2..{first - 1}": ("COMPLETED", {"completed": first - 2}),
        f"main:{rest}..97": ("SKIPPED", {"skipped": 98 - rest}),
    }
    boxes = run.outline()
    assert [box.after for box in boxes[1:]] == [(box.id,) for box in boxes[:-1]]
    assert run.node("main").skipped_children == 49 + (task == "ignore")
    assert "main:2" in [box.id for box in run.outline(after=boxes[2].page_after)]


def test_the_fold_of_a_cancelled_chain(rig):
    run = rig.tsumugi.start(chain(rig.echo.si(n) for n in range(30)))
    run.cancel()
    rig.pass_time(1)
    assert "20 steps\\nCANCELLED · 0/20 · 20 cancelled" in to_dot(run.outline())


def test_replacements_lead_to_the_next_step(rig):
    assert edges(finished(rig, rig.swap.si() | rig.swap.s())) == [
        "> 0",
        "0 > replacement 0:replacement.0:0",
        "0:replacement.0:0 > 0:replacement.0:1",
        "0:replacement.0:1 > 1",
        "1 > replacement 2",
        "2 > 3",
    ]


def test_an_added_member_leads_to_the_body(rig):
    run = finished(rig, chord([rig.add.si(), rig.echo.si()], rig.echo.s()))
    assert edges(run) == [
        "> 0:0",
        "0:0 > added 0:0:added.0:0",
        "> 0:1",
        "0:0 0:0:added.0:0 0:1 > 1",
    ]
    assert folds(run) == {}


def test_links_and_errbacks_are_told_apart_also_after_a_resume(rig):
    @rig.task
    def flaky():
        if not rig.calls:
            raise RuntimeError

    sig = flaky.si().set(link=rig.boom.si(), link_error=rig.echo.si("told"))
    run = finished(rig, sig | rig.echo.s())
    assert edges(run) == ["> 0", "0 > errback 0:link.0:0:0", "0 > 1"]
    run.resume()
    rig.pass_time(1)
    assert edges(run) == ["> 0", "0 > errback 0:link.0:0:0", "0 > link 0:link.1:0", "0 > 1"]
    # The failed link is no child that has completed.
    assert folds(run) == {}
    boxes = run.outline()
    assert "n0 -.->|errback| n1" in to_mermaid(boxes)
    assert '"main:0" -> "main:0:link.1:0" [style=dotted, label="link"]' in to_dot(boxes)
    texts = list(ElementTree.fromstring(to_svg(boxes)).itertext())
    assert {"errback: echo", "link: boom", "FAILED"} <= set(texts)


def test_canvases_in_a_flow_as_a_node_a_fan_out_a_child_and_a_step(rig):
    pair = rig.echo.si(1) | rig.echo.s()

    @rig.task
    def parent():
        context().spawn("plain", rig.echo)
        context().spawn("pair", pair)

    @rig.workflow
    def stepping(i, step):
        return step.do("pair", pair)

    @rig.flow
    def mixed(f):
        first = f.node("a", group(rig.echo.si(1), rig.echo.si(2)))
        each = f.fan_out("b", pair, after=[first], over=lambda i, d: [1])
        f.node("c", parent, after=[each])
        f.node("d", stepping)

    static = to_mermaid(mixed.shape.nodes)
    assert '"a<br>canvas"' in static
    assert '"b<br>each: canvas"' in static
    run = mixed.start()
    rig.pass_time(1)
    assert edges(run) == [
        "> a:0:0",
        "> a:0:1",
        "a:0:0 a:0:1 > b",
        "b > child b:0:0",
        "b:0:0 > b:0:1",
        "b > c",
        "c > child c:pair:0",
        "c:pair:0 > c:pair:1",
        "> d",
        "d > child d:pair:0",
        "d:pair:0 > d:pair:1",
    ]


def test_ignored_children_of_a_fan_out_have_neither_failed_nor_completed(rig):
    @rig.task
    def pick(number):
        return [rig.echo, rig.ignore, rig.ignore, rig.boom][number].run()

    @rig.flow
    def picking(f):
        f.fan_out("each", pick, over=lambda i, d: range(4), max_failures=None)

    run = picking.start()
    rig.drain()
    for drawn in to_dot(run.outline()), to_dot(run.graph, run.children()):
        assert "COMPLETED · 1/4 · 1 failed · 2 skipped" in drawn


def test_a_canvas_that_branches_at_each_level_is_folded_further_down(rig):
    def tree(depth):
        if not depth:
            return rig.echo.si()
        return group(rig.echo.si() | tree(depth - 1) for _ in range(5))

    run = finished(rig, tree(3) | rig.echo.si())
    boxes = run.outline()
    assert len(boxes) <= 200 < sum(run.status().counts.values())
    seen = set()
    for box in boxes:
        assert set(box.after) <= seen
        seen.add(box.id)


def test_lists_within_a_list_share_the_bound_of_an_own_result(rig):
    inner = rig.echo.si() | group(rig.echo.si(n) for n in range(60))
    run = finished(rig, group(inner.clone(), inner.clone()))
    assert run.status(detail="own").result == [[*range(50), "(10 more)"]] * 2
    assert run.status().result == [list(range(60))] * 2


def test_argsrepr_hides_the_input_of_a_workflow_and_of_a_task(rig):
    @rig.workflow
    def greet(name, step):
        return None

    hidden = {"celery_options": {"argsrepr": "(hidden)", "kwargsrepr": "{hidden}"}}
    start = rig.tsumugi.start
    runs = start(greet, "secret", **hidden), start(rig.echo, Args(value="secret"), **hidden)
    for run in runs:
        assert run.status().input == {"args": "(hidden)", "kwargs": "{hidden}"}
    assert start(greet, "shown").status().input == "shown"


def test_the_errbacks_of_a_body_whose_header_has_failed(rig):
    body = rig.echo.s().set(link_error=rig.echo.si("told"))
    run = finished(rig, chord([rig.boom.si()], body))
    assert [(box.task, box.role) for box in run.outline()] == [
        ("boom", None),
        ("echo", None),
        ("tsumugi.errbacks", "errback"),
        ("echo", "errback"),
    ]
