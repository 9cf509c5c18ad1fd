"""Gives a failed node the result that an operator says it had, for the resume that follows.

A node of a subflow is named by a path, such as ``sub/charge``. Its run goes on when the resume
reaches the node above it.
"""

from collections.abc import Iterator, Sequence

from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.errors import InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind
from celery_tsumugi.model.states import FAILED, NodeState


def check(draft: Draft, node: NodeRecord, name: str) -> None:
    if why := _refusal(draft, node):
        raise InvalidStateError(f"node {name!r} cannot be marked as completed: {why}")


def _refusal(draft: Draft, node: NodeRecord) -> str | None:
    if node.state not in FAILED:
        return f"it is {node.state}, and has not failed or stalled"
    if node.work_done or node.kind is Kind.FAN_OUT or node.kind in CONTAINERS:
        return "its result comes from its children. Name those that failed"
    if node.is_aside or node.declared_id in node.run.shape.handlers:
        return "it is a link, an errback or an on_failure node, from which a resume does not go on"
    for other in above(draft, node):
        is_tolerant = other.kind is Kind.FAN_OUT and not other.run.parent
        if other.state not in FAILED and not is_tolerant:
            return f"{other.id!r} above it is {other.state}, so nothing waits for its result"
    return None


def above(draft: Draft, node: NodeRecord) -> Iterator[NodeRecord]:
    """Yields its ancestors, through subflows, up to a declared node of the root run."""
    while node.parent_id or node.run.parent:
        run_id, node_id = (node.run.id, node.parent_id) if node.parent_id else node.run.parent or ()
        if (parent := draft.records.locate(run_id, node_id)) is None:
            return
        yield (node := parent)


def complete(draft: Draft, node: NodeRecord, result: str) -> None:
    run = node.run
    draft.data.put(keys.result(run.id, node.id), result)
    draft.data.put(keys.marked(run.id, node.id), str(run.epoch))
    if node.is_canvas_task:
        # Celery's result backend must first forget the failure, and then learn the result. So
        # the node ends when the resume reaches it, and finds its work done.
        transitions.note_work_done(node)
        return
    if node.parent_id and not node.awaited:
        failed.remove(draft, node, node.parent_id)
    transitions.complete_by_hand(draft, node)


def left_to_run(draft: Draft, marked: Sequence[NodeRecord], parent: NodeRecord) -> int | None:
    """Counts the failed and cancelled children that these marks leave. None if it lists none."""
    both, _ = failed.sizes(parent.run.id, parent.id)
    if not (count := draft.data.peek(both)):
        return None
    reached = {
        node.ref: node
        for mark in marked
        for node in (mark, *above(draft, mark))
        if (node.run.id, node.parent_id) == (parent.run.id, parent.id) and not node.awaited
    }
    refs = {mark.ref for mark in marked}

    def is_settled(child: NodeRecord) -> bool:
        return child.ref in refs or (child.work_done and left_to_run(draft, marked, child) == 0)

    return max(0, int(count) - sum(each(reached.values(), is_settled)))


def stands(draft: Draft, node: NodeRecord) -> bool:
    """Tells whether it was marked for the resume that is about to reopen its run."""
    is_completed = node.state is NodeState.COMPLETED
    cell = keys.marked(node.run.id, node.id)
    return is_completed and draft.data.peek(cell) == str(node.run.epoch)
