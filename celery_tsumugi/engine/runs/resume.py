"""Resuming: declared nodes are reopened at once, and each sees to its own children when it runs."""

from collections.abc import Sequence

from celery_tsumugi.engine.draft import PAGE, Draft
from celery_tsumugi.engine.nodes import history, journal, transitions
from celery_tsumugi.engine.runs import events, lifecycle
from celery_tsumugi.errors import InvalidStateError, NodeNotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import suggestion
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import FAILED, NodeState, RunState
from celery_tsumugi.model.transaction import Range


def resume(draft: Draft, run: RunRecord, from_node: str | None) -> None:
    if run.parent:
        raise InvalidStateError(
            f"run {run.id!r} is a subflow of {run.parent[0]!r}; resume it through its root run"
        )
    if run.state is not RunState.FAILED and not (from_node and run.state is RunState.COMPLETED):
        raise InvalidStateError(
            f"run {run.id!r} is {run.state}; only a FAILED run can be resumed, "
            "or with from_node a COMPLETED one"
        )
    if from_node is not None and from_node not in run.shape.by_id:
        raise NodeNotFoundError(
            f"from_node must be a declared node of {run.id!r}, and {from_node!r} is none"
            + suggestion(from_node, run.shape.by_id)
        )
    undone = _undone(draft, run)
    if undone and from_node is None:
        raise InvalidStateError(
            f"clean-ups have undone steps at node {undone[0]!r} of run {run.id!r}, so it cannot go "
            f"on as if they stood. Start that node over with resume(from_node={undone[0]!r})."
        )
    reopen_run(draft, run, [from_node, *undone] if from_node else ())


def note_clean_ups(draft: Draft, node: NodeRecord) -> None:
    """After its clean-ups, neither a retry nor a resume may go on from a node's steps."""
    if not journal.has_clean_ups(draft, node):
        return
    transitions.forbid_restart(draft, node.run, node.id)
    run, node_id = node.run, node.id
    while run.parent and (parent := draft.run(run.parent[0])):
        node_id = run.parent[1]
        run = parent
    draft.put(keys.undone(run.id, node_id.partition(":")[0]), "1")


def _undone(draft: Draft, run: RunRecord) -> list[str]:
    """The declared nodes that a resume would go on with, and at or below which clean-ups ran."""
    nodes = draft.nodes(run, run.shape.by_id)
    by_id = {node.id: node for node in nodes}
    # A `finally` node that has completed starts over anyway.
    chosen = (by_id[node_id] for node_id in _choose(run, by_id, set()))
    again = [n for n in chosen if n.state is not NodeState.COMPLETED or n.failed_children]
    draft.need(keys.undone(run.id, node.id) for node in again)

    def is_undone(node: NodeRecord) -> bool:
        # Runs that 0.1.0 has ended have no mark.
        was_stopped = run.abort and node.attempts and not (node.work_done or node.has_undo)
        marked = draft.peek(keys.undone(run.id, node.id))
        return bool(
            marked
            or (was_stopped and lifecycle.was_stopped(node) and journal.has_clean_ups(draft, node))
        )

    return [node.id for node in again if is_undone(node)]


def reopen_run(draft: Draft, run: RunRecord, from_nodes: Sequence[str] = ()) -> None:
    nodes = {node.id: node for node in draft.nodes(run, run.shape.by_id)}
    redone = {node_id for first in from_nodes for node_id in run.shape.downstream(first)}
    # A fan-out below another such node gets new items.
    tops = [n for n in from_nodes if redone.isdisjoint(run.shape.by_id[n].after)]
    read_before: list[str] = []
    reopened = _choose(run, nodes, redone)
    draft.need(keys.history(run.id, n) for n in reopened if nodes[n].attempt_at is not None)
    for node_id in reopened:
        node, shape = nodes[node_id], run.shape.by_id[node_id]
        completed = node.state is NodeState.COMPLETED
        if node_id in tops and shape.kind is Kind.FAN_OUT and node.failed_children:
            reopen(draft, node)
            node.redo_failed = True
            draft.put(keys.undone(run.id, node_id), None)
        elif node_id in redone or (completed and shape.trigger == "finally"):
            reopen(draft, node)
            read_before += _drop(draft, node, new_keys=node_id in redone)
        elif completed:
            transitions.move(draft, node, NodeState.PENDING)
            node.kept = True
        else:
            reopen(draft, node)
        if len(shape.after) > 1:
            draft.put(keys.joined(run.id, node_id), str(len(reopened.keys() & shape.after)))
    events.forget(draft, run, read_before, None)
    lifecycle.count_open(draft, run, list(reopened))
    draft.put(keys.run(run.id, "failed"), None)
    draft.put(keys.run(run.id, "aborted"), None)
    lifecycle.set_state(draft, run, RunState.SCHEDULED)
    run.epoch += 1
    run.request = draft.nonce
    run.abort = run.error = run.error_node = run.finished_at = run.due = None
    run.finalizing = False
    lifecycle.reconcile(draft, run.ref)


def _choose(run: RunRecord, nodes: dict[str, NodeRecord], redone: set[str]) -> dict[str, None]:
    """The declared nodes that are decided again, in their order."""
    chosen = redone | set(run.shape.finalizers)
    chosen |= {node.id for node in nodes.values() if node.state is not NodeState.COMPLETED}
    for shape in run.shape.nodes:
        successors = run.shape.successors[shape.id]
        summary_used = any(s.id not in chosen and s.trigger != "failure" for s in successors)
        if nodes[shape.id].failed_children and not summary_used:
            chosen.add(shape.id)
        if shape.trigger == "failure" and not chosen.isdisjoint(shape.after):
            chosen.add(shape.id)
    return dict.fromkeys(node_id for node_id in nodes if node_id in chosen)


def reopen(draft: Draft, node: NodeRecord) -> None:
    """Gives a finished node a new budget. What it has produced stays."""
    if node.state is not NodeState.PENDING:
        transitions.move(draft, node, NodeState.PENDING)
    history.archive(draft, node, "completed", None, node.finished_at)
    node.finished_at = node.error = None
    node.tainted = node.kept = False


def start_over(draft: Draft, node: NodeRecord, *, new_keys: bool) -> None:
    """Drops the result, the steps, the children and the subflow of a reopened node."""
    events.forget(draft, node.run, _drop(draft, node, new_keys=new_keys), None)


def _drop(draft: Draft, node: NodeRecord, *, new_keys: bool) -> Sequence[str]:
    """Gives the events that it had read. One that was sent early and never read is kept."""
    node.step_generation = draft.nonce
    if new_keys:
        node.idempotency_salt = draft.nonce
    used_up = node.kind is Kind.EVENT and node.work_done and new_keys
    read = (node.id,) if used_up else events.unread(draft, node)
    draft.put(keys.result(node.run.id, node.id), None)
    if node.declared:
        draft.put(keys.undone(node.run.id, node.id), None)
    node.work_done = node.has_undo = False
    node.child_run, node.failed_children = None, 0
    # Its `delay` counts anew.
    node.started_at, node.created_at = None, node.created_at and draft.now
    node.discarding = node.id if node.children else None
    return read


def discard_piece(draft: Draft, node: NodeRecord) -> None:
    """Deletes some of the descendants, depth first."""
    run = node.run
    current = draft.node(run, node.discarding or node.id)
    page = draft.peek(Range(keys.children(run.id, current.id), PAGE))
    draft.need(keys.node(run.id, child_id) for child_id, _ in page)
    draft.later(node.ref)
    for child_id, _ in page:
        child = draft.find(run, child_id)
        if child and child.children:
            node.discarding = child_id
            return
        if child:
            _delete(draft, child, current)
            events.forget(draft, run, events.unread(draft, child), node.created_at)
    if len(page) < PAGE:
        current.children = 0
        node.discarding = None if current is node else current.parent_id


def _delete(draft: Draft, node: NodeRecord, parent: NodeRecord) -> None:
    run_id = node.run.id
    draft.delete_node(node)
    for cell in keys.payload, keys.result, keys.history, keys.progress, keys.log:
        draft.put(cell(run_id, node.id), None)
    draft.remove(keys.children(run_id, parent.id), node.id)
    draft.add(keys.count(run_id, node.state), -1)
    draft.add(keys.run(run_id, "total"), -1)
    if node.state in FAILED and not node.awaited:
        forgive(draft, node, parent)


def forgive(draft: Draft, child: NodeRecord, parent: NodeRecord) -> None:
    """Takes a child off the lists of failures."""
    draft.remove(keys.failed_children(child.run.id, parent.id), child.id)
    if child.fan_out:
        draft.add(keys.run(child.run.id, "failed children"), -1)
