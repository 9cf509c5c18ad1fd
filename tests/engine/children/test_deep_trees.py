"""Trees so deep that their nodes get short ids."""

import pytest
from celery import chain, group

from celery_tsumugi import Args, NodeNotFoundError, NonRecoverableError, context
from celery_tsumugi.model import node_ids
from tests.support.cluster import states


@pytest.fixture
def rig(memory_rig):
    return memory_rig


@pytest.fixture
def soon_deep(monkeypatch):
    monkeypatch.setattr(node_ids, "DEEP", 2)


def digger(rig, bottom=None):
    @rig.task
    def dig(depth):
        if depth:
            context().spawn("x", dig, Args(depth - 1))
        elif bottom:
            context().spawn("bottom", bottom)
        return depth

    return dig


def test_a_deep_node_answers_to_its_whole_path(rig):
    run = rig.start(digger(rig), 130)
    rig.drain()
    paths = ["main" + ":x" * level for level in range(131)]
    nodes = list(run.nodes())
    ids = [node.id for node in nodes]
    assert ids[:101] == paths[:101]
    assert max(map(len, ids[101:])) < 50
    assert [node.result for node in nodes] == list(range(130, -1, -1))
    assert [node.parent for node in nodes] == [None, *ids[:-1]]
    assert list(map(run.node, paths)) == list(map(run.node, ids)) == nodes
    assert run.node(ids[110] + ":x:x") == nodes[112]
    assert [node.id for node in run.children(paths[120])] == [ids[121]]
    assert run.children(paths[120], after=paths[121]) == []
    for absent in paths[130] + ":x", paths[110] + ":y:x", "other" + paths[120]:
        with pytest.raises(NodeNotFoundError):
            run.node(absent)


def test_a_deep_failure_is_resumed_and_a_deep_tree_is_redone(rig, soon_deep):
    @rig.task
    def bottom():
        rig.calls.append(context().node_id)
        assert len(rig.calls) > 1

    dig = digger(rig, bottom)
    run = rig.flow(name="flow")(lambda f: f.node("top", dig, input=lambda i, d: Args(6))).start()
    rig.drain()
    assert list(states(run).values()) == ["FAILED"] * 8
    for from_node in None, "top":
        run.resume(from_node)
        rig.drain()
        assert (run.wait(0), run.status().counts) == (6, {"COMPLETED": 8})
    assert rig.calls == [run.node("top" + ":x" * 6 + ":bottom").id] * 3


def test_a_cancel_reaches_the_bottom_and_spares_what_lies_below_a_finally_node(rig, soon_deep):
    @rig.workflow
    def nap(i, step):
        step.wait("nap", 60)

    dig = digger(rig, nap)

    @rig.flow
    def flow(f):
        top = f.node("top", dig, input=lambda i, d: Args(5))
        f.node("last", dig, input=lambda i, d: Args(5), after=[top], trigger="finally")

    run = flow.start()
    rig.drain()
    run.cancel()
    rig.pass_time(100)
    assert list(states(run).values()) == ["CANCELLED"] * 7 + ["COMPLETED"] * 7


@pytest.mark.parametrize("in_subflow", [False, True])
@pytest.mark.parametrize(("error", "calls"), [(NonRecoverableError, 1), (RuntimeError, 3)])
def test_a_retry_far_above_repeats_only_what_may_be(rig, soon_deep, error, calls, in_subflow):
    @rig.task
    def charge():
        rig.calls.append("charge")
        raise error("declined")

    payment = rig.flow(name="payment")(lambda f: f.node("charge", charge))
    dig = digger(rig, payment if in_subflow else charge)

    @rig.workflow(max_attempts=3)
    def flow(i, step):
        step.do("dig", dig, 6)

    run = flow.start()
    rig.pass_time(60)
    assert "declined" in run.status().error
    assert len(rig.calls) == calls


def test_steps_and_canvases_work_at_any_depth(rig, soon_deep):
    @rig.task(bind=True)
    def swap(self, value):
        return self.replace(rig.echo.s(value + 1))

    @rig.workflow
    def bottom(i, step):
        members = group(swap.s(), chain(rig.echo.s(), swap.s(), rig.echo.s()), rig.echo.s())
        first = step.do("task", rig.echo, 1)
        return step.do("canvas", chain(rig.echo.s(first), members, rig.echo.s()))

    run = rig.start(digger(rig, bottom), 3)
    rig.drain()
    path = "main:x:x:x:bottom"
    assert run.node(path).result == [2, 2, 1]
    assert run.node(f"{path}:canvas:1:2").result == 1
    ids = {node.id for node in run.nodes()}
    boxes = run.outline(f"{path}:canvas")
    assert len(boxes) >= 7
    assert {box.id for box in boxes} <= ids
