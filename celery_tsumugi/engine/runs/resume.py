"""Resumes a finished run: chooses the declared nodes that are decided again, and reopens them.

That takes one commit, however large the run. Each node deals with its own children when it runs.
"""

from collections.abc import Sequence

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal, redo, transitions
from celery_tsumugi.engine.runs import events, lifecycle
from celery_tsumugi.errors import InvalidStateError, NodeNotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import suggestion
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import MAIN, Kind
from celery_tsumugi.model.states import FAILED, NodeState, RunState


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


def _undone(draft: Draft, run: RunRecord) -> list[str]:
    """The declared nodes that a resume would go on with, and at or below which clean-ups ran."""
    nodes = draft.records.nodes(run, run.shape.by_id)
    by_id = {node.id: node for node in nodes}
    # An `on_failure` node starts over anyway, as does a `finally` node that has completed.
    chosen = (by_id[n] for n in _choose(run, by_id, set()) if n not in run.shape.handlers)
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


def reopen_run(draft: Draft, run: RunRecord, from_nodes: Sequence[str] = ()) -> None:
    nodes = {node.id: node for node in draft.records.nodes(run, run.shape.by_id)}
    redone = {node_id for first in from_nodes for node_id in run.shape.downstream(first)}
    # A fan-out below another such node gets new items.
    tops = [n for n in from_nodes if redone.isdisjoint(run.shape.by_id[n].after)]
    read_before: list[str] = []
    reopened = _choose(run, nodes, redone)
    draft.data.need(keys.history(run.id, n) for n in reopened if nodes[n].attempt_at is not None)
    for node_id in reopened:
        node, shape = nodes[node_id], run.shape.by_id[node_id]
        completed = node.state is NodeState.COMPLETED
        if node_id in tops and shape.kind is Kind.FAN_OUT and node.failed_children:
            transitions.reopen(draft, node)
            redo.start_failed_children_over(draft, node)
        elif node_id in redone or node.is_handler or (completed and shape.trigger == "finally"):
            transitions.reopen(draft, node)
            read_before += redo.drop(draft, node, new_keys=node_id in redone)
        elif completed:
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
    run.epoch += 1
    run.request = draft.nonce
    run.abort = run.error = run.error_node = run.finished_at = run.due = None
    run.finalizing, run.first_failed, run.is_sparing = False, None, False
    # A body that runs again asks anew.
    run.wants_restart = run.wants_restart and nodes[MAIN].work_done
    lifecycle.reconcile(draft, run.ref)


def _choose(run: RunRecord, nodes: dict[str, NodeRecord], redone: set[str]) -> dict[str, None]:
    """The declared nodes that are decided again, in their order."""
    chosen = redone | {*run.shape.finalizers, *run.shape.handlers}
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
        if shape.trigger == "failure" and not chosen.isdisjoint(shape.after):
            chosen.add(shape.id)
    return dict.fromkeys(node_id for node_id in nodes if node_id in chosen)
