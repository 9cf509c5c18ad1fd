"""Resumes a finished run: chooses the declared nodes that are decided again, and reopens them.

That takes one commit, however large the run. Each node deals with its own children when it runs.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal, marks, redo, transitions
from celery_tsumugi.engine.runs import corrections, events, lifecycle
from celery_tsumugi.errors import InvalidStateError, NodeNotFoundError
from celery_tsumugi.model import keys, node_ids
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.names import suggestion
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import MAIN, Kind
from celery_tsumugi.model.states import FAILED, NodeState, RunState

# With these triggers a node may run again though it has completed.
_ANYWAY = "finally", "failure"

Work = Literal[
    "complete",
    "retry",
    "retry children",
    "retry as is",
    "redo",
    "redo children",
    "decide",
    "if needed",
]


def resume(
    draft: Draft,
    run: RunRecord,
    from_node: str | None,
    marked: Sequence[tuple[str, NodeRecord, str]] = (),
    corrected: Launch | None = None,
) -> dict[str, Work]:
    """Gives what becomes of each node. ``marked`` has names, their nodes and encoded results."""
    check(run, from_node, has_marks=bool(marked))
    for name, node, _ in marked:
        marks.check(draft, node, name)
    for _, node, result in marked:
        marks.complete(draft, node, result)
    undone = _undone(draft, run)
    if undone and from_node is None:
        raise InvalidStateError(
            f"clean-ups have undone steps at node {undone[0]!r} of run {run.id!r}, so it cannot go "
            f"on as if they stood. Start that node over with resume(from_node={undone[0]!r})."
        )
    plan = _plan(draft, run, [from_node, *undone] if from_node else (), corrected is not None)
    for name, node, _ in marked:
        _check_mark_counts(draft, name, node, plan)
    if corrected:
        _note_unreached(draft, run, plan, corrected)
        corrections.correct(draft, run, corrected)
    _reopen(draft, run, plan)
    return {**{name: "complete" for name, _, _ in marked}, **plan.work}


def check(run: RunRecord, from_node: str | None, *, has_marks: bool) -> None:
    if run.parent:
        raise InvalidStateError(
            f"run {run.id!r} is a subflow of {run.parent[0]!r}; resume it through its root run"
        )
    may_be_completed = from_node or has_marks
    if run.state is not RunState.FAILED and not (
        may_be_completed and run.state is RunState.COMPLETED
    ):
        raise InvalidStateError(
            f"run {run.id!r} is {run.state}; only a FAILED run can be resumed, "
            "or with from_node a COMPLETED one"
        )
    if from_node is not None and from_node not in run.shape.by_id:
        hint = suggestion(from_node, run.shape.by_id)
        if top := node_ids.declared_above(from_node, run.shape.by_id):
            hint = f". Leave it out to go on from the failed nodes; {top!r} would redo all below it"
        raise NodeNotFoundError(
            f"from_node must be a declared node of {run.id!r}, and {from_node!r} is none{hint}"
        )


def _check_mark_counts(draft: Draft, name: str, node: NodeRecord, plan: "_Plan") -> None:
    """Refuses a mark that this resume would erase, or would not reach."""
    chain = [node, *marks.above(draft, node)]
    top, work = chain[-1], plan.work.get(chain[-1].id)
    is_own_child = len(chain) == 2 and node.fan_out is not None
    if work == "redo" or (work == "redo children" and not is_own_child):
        why = f"this resume starts {top.id!r} over"
    elif work is None and node is not top and not is_own_child:
        why = f"the run has gone on from {top.id!r} without it"
    else:
        if node.fan_out and not node.is_canvas_task:
            failed.note_mended(chain[1])
        return
    raise InvalidStateError(f"node {name!r} cannot be marked as completed: {why}")


def _note_unreached(draft: Draft, run: RunRecord, plan: "_Plan", corrected: Launch) -> None:
    """A body that has returned and a canvas that has begun do not make their children again."""
    for node in draft.records.nodes(run, run.shape.by_id):
        kind = run.shape.by_id[node.id].child_kind if node.kind is Kind.FAN_OUT else node.kind
        makes_own = kind is Kind.CHAIN or node.kind is Kind.TASK
        if plan.work.get(node.id) == "retry children" and makes_own:
            plan.work[node.id] = "retry as is"
    if run.shape.is_flow or plan.work.get(MAIN) != "retry as is":
        return
    if not corrected.input or corrected.input != draft.data.peek(keys.run(run.id, "input")):
        raise InvalidStateError(
            f"a new input would reach nothing in run {run.id!r}: its body has returned, and the "
            f"children that it has spawned keep their arguments. Add from_node={MAIN!r} to start "
            "it over, or give them results with complete=."
        )


def _undone(draft: Draft, run: RunRecord) -> list[str]:
    """The declared nodes that a resume would go on with, and at or below which clean-ups ran."""
    nodes = draft.records.nodes(run, run.shape.by_id)
    by_id = {node.id: node for node in nodes}
    # An `on_failure` node starts over anyway, as does a `finally` node that has completed.
    chosen = (by_id[n] for n in _choose(draft, run, by_id, set()) if n not in run.shape.handlers)
    again = [n for n in chosen if n.state is not NodeState.COMPLETED or n.failed_children]
    draft.data.need(keys.undone(run.id, node.id) for node in again)

    def is_undone(node: NodeRecord) -> bool:
        # Runs that 0.1.0 has ended have no mark.
        was_stopped = run.abort and node.attempts and not (node.work_done or node.has_undo)
        marked = draft.data.peek(keys.undone(run.id, node.id))
        return bool(
            marked
            or (was_stopped and lifecycle.was_stopped(node) and journal.has_clean_ups(draft, node))
        )

    return [node.id for node in again if is_undone(node)]


class _Plan(NamedTuple):
    # For the declared nodes that are decided again, in their order.
    work: dict[str, Work]
    # Those that get new idempotency keys.
    redone: set[str]


def reopen_run(draft: Draft, run: RunRecord) -> None:
    _reopen(draft, run, _plan(draft, run, (), has_new_input=False))


def _plan(draft: Draft, run: RunRecord, from_nodes: Sequence[str], has_new_input: bool) -> _Plan:
    nodes = {node.id: node for node in draft.records.nodes(run, run.shape.by_id)}
    redone = {node_id for first in from_nodes for node_id in run.shape.downstream(first)}
    # A fan-out gets new items below another such node, and with a new input.
    tops = [n for n in from_nodes if redone.isdisjoint(run.shape.by_id[n].after)]
    work: dict[str, Work] = {}
    for node_id in _choose(draft, run, nodes, redone):
        node, is_top = nodes[node_id], node_id in tops and not has_new_input
        completed = node.state is NodeState.COMPLETED
        if is_top and node.kind is Kind.FAN_OUT and node.failed_children:
            work[node_id] = "redo children"
        elif node.is_handler or (completed and not node.failed_children and node_id not in redone):
            work[node_id] = "redo" if node_id in run.shape.finalizers else "if needed"
        elif node_id in redone or (completed and node_id in run.shape.finalizers):
            work[node_id] = "redo"
        elif node.work_done:
            work[node_id] = "retry children"
        else:
            work[node_id] = "retry" if node.state in FAILED else "decide"
    return _Plan(work, redone)


def _reopen(draft: Draft, run: RunRecord, plan: _Plan) -> None:
    nodes = {node.id: node for node in draft.records.nodes(run, run.shape.by_id)}
    read_before: list[str] = []
    reopened = plan.work
    draft.data.need(keys.history(run.id, n) for n in reopened if nodes[n].attempt_at is not None)
    for node_id, work in reopened.items():
        node, shape = nodes[node_id], run.shape.by_id[node_id]
        if work == "redo children":
            transitions.reopen(draft, node)
            redo.start_failed_children_over(draft, node)
        elif work == "redo" or node.is_handler:
            transitions.reopen(draft, node)
            read_before += redo.drop(draft, node, new_keys=node_id in plan.redone)
        elif node.state is NodeState.COMPLETED:
            transitions.reconsider(draft, node)
        else:
            transitions.reopen(draft, node)
        if len(shape.after) > 1:
            draft.counters.reset(keys.joined(run.id, node_id), len(reopened.keys() & shape.after))
    events.forget(draft, run, read_before, None)
    lifecycle.count_open(draft, run, list(reopened))
    draft.counters.reset(keys.run(run.id, "failed"), None)
    draft.data.put(keys.run(run.id, "aborted"), None)
    lifecycle.set_state(draft, run, RunState.SCHEDULED)
    draft.data.put(keys.run(run.id, "resumed"), repr(draft.now))
    if run.started_at and run.finished_at:
        idle = max(0, int(1000 * (draft.now - run.finished_at)))
        draft.counters.add(keys.run(run.id, "idle"), idle)
    run.epoch += 1
    run.request = draft.nonce
    run.abort = run.error = run.error_node = run.finished_at = run.due = None
    run.finalizing, run.first_failed, run.is_sparing = False, None, False
    # A body that runs again asks anew.
    run.wants_restart = run.wants_restart and nodes[MAIN].work_done
    lifecycle.reconcile(draft, run.ref)


def _choose(
    draft: Draft, run: RunRecord, nodes: dict[str, NodeRecord], redone: set[str]
) -> dict[str, None]:
    """The declared nodes that are decided again, in their order."""
    anyway = [n for n, node in nodes.items() if node.declared and node.declared.trigger in _ANYWAY]
    draft.data.need(keys.marked(run.id, node_id) for node_id in anyway)
    marked = {node_id for node_id in anyway if marks.stands(draft, nodes[node_id])}
    chosen = redone | {*run.shape.finalizers, *run.shape.handlers} - marked
    # A task that has raised `Ignore` has run to its end.
    chosen |= {
        node.id
        for node in nodes.values()
        if node.state in FAILED or not (node.state is NodeState.COMPLETED or node.halts)
    }
    for shape in run.shape.nodes:
        successors = run.shape.successors[shape.id]
        summary_used = any(s.id not in chosen and s.trigger != "failure" for s in successors)
        if nodes[shape.id].failed_children and not summary_used:
            chosen.add(shape.id)
        is_handler = shape.trigger == "failure" and shape.id not in marked
        if is_handler and not chosen.isdisjoint(shape.after):
            chosen.add(shape.id)
    return dict.fromkeys(node_id for node_id in nodes if node_id in chosen)
