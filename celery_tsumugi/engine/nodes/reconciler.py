"""Reconciling a node: which rule applies in which state."""

from celery_tsumugi.engine.children import expansion, parents, subflows
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import (
    attempts,
    callbacks,
    declared,
    dispatch,
    history,
    sleeps,
    transitions,
)
from celery_tsumugi.engine.runs import events, resume
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState, RunState


def reconcile(draft: Draft, ref: Ref) -> None:
    node = draft.locate(ref.owner, ref.part)
    if node and node.leftovers:
        expansion.delete_leftovers(draft, node)
    elif node is None or node.finished:
        draft.set_timer(ref)
    elif node.discarding:
        resume.discard_piece(draft, node)
    elif node.run.state is RunState.SCHEDULED and not node.run.abort:
        draft.set_timer(ref)
    elif node.state is NodeState.RUNNING:
        attempts.reconcile(draft, node)
    elif node.pending_state:
        parents.reconcile(draft, node)
    elif node.state is NodeState.WAITING and node.child_run:
        subflows.follow(draft, node)
    elif abort := node.abort:
        expansion.abandon(draft, node)
        if not node.work_done:
            history.archive(draft, node, "cancelled", Failure(abort.reason), draft.now)
        transitions.stop(draft, node)
    elif not (node.holder and callbacks.is_held(draft, node)):
        _BY_STATE[node.state](draft, node)


def _pending(draft: Draft, node: NodeRecord) -> None:
    if (shape := node.declared) and node.run.shape.is_flow:
        declared.decide(draft, node, shape)
    else:
        dispatch.begin(draft, node)


def _waiting(draft: Draft, node: NodeRecord) -> None:
    if node.kind is Kind.EVENT:
        events.reconcile_node(draft, node)
    elif node.kind is Kind.TASK:
        sleeps.reconcile(draft, node)
    elif node.chunks:
        # The listing of this fan-out's items was cut short.
        node.token = None
        expansion.abandon(draft, node)
    else:
        node.token = None
        _pending(draft, node)


def _queued(draft: Draft, node: NodeRecord) -> None:
    delivery.reconcile(draft, node)
    if node.note and node.window_slot and node.window_slot[0] != node.run.id:
        # Sibling subflows may begin on queues that have a worker.
        transitions.free_window_slot(draft, node)


_BY_STATE = {
    NodeState.PENDING: _pending,
    NodeState.SCHEDULED: dispatch.reconcile,
    NodeState.QUEUED: _queued,
    NodeState.WAITING: _waiting,
}
