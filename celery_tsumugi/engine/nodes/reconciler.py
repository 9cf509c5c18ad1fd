"""Picks the rule that applies to a node in its present state.

It is called when the node's timer fires, and when another rule wakes the node. It leaves every
unfinished node with a timer, or waiting for something that will wake it.
"""

from celery_tsumugi.engine.canvas import containers, endings, steps
from celery_tsumugi.engine.children import parents, staging, subflows
from celery_tsumugi.engine.cluster import delivery, holders
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import (
    attempts,
    callbacks,
    deadlines,
    declared,
    dispatch,
    history,
    redo,
    sleeps,
    transitions,
)
from celery_tsumugi.engine.world import CallbackError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind
from celery_tsumugi.model.states import NodeState, RunState


def reconcile(draft: Draft, ref: Ref) -> None:
    node = draft.records.locate(ref.owner, ref.part)
    if node:
        deadlines.check_siblings(draft, node)
    if node and node.stale_chunks:
        staging.delete_stale(draft, node)
    elif node is None or node.finished:
        draft.timers.set(ref)
    elif node.discarding:
        redo.discard_piece(draft, node)
    elif node.shows_failure:
        endings.forget_failure(draft, node)
    elif _waits_for_its_run(node):
        draft.timers.set(ref)
    elif node.state is NodeState.RUNNING:
        attempts.reconcile(draft, node)
    elif node.is_ending:
        endings.reconcile(draft, node)
    elif node.pending_state:
        parents.reconcile(draft, node)
    elif node.state is NodeState.WAITING and node.child_run:
        subflows.follow(draft, node)
    elif node.abort and _has_plan(node) and not node.work_done:
        # Each of its tasks has a result that must show the abort.
        containers.begin(draft, node)
    elif node.abort and node.work_done and node.holds_canvas and not node.kept:
        # So must those that a resume was to run again, whose failures are forgotten by now.
        parents.retry_failed(draft, node)
    elif abort := node.abort:
        staging.abandon(draft, node)
        if not node.work_done:
            history.archive(draft, node, "cancelled", Failure(abort.reason), draft.now)
        transitions.stop(draft, node)
    elif node.holder and (review := callbacks.review(draft, node)):
        if isinstance(review, Failure):
            staging.abandon(draft, node)
            transitions.fail(draft, node, review)
    else:
        try:
            _BY_STATE[node.state](draft, node)
        except CallbackError as error:
            transitions.fail(draft, node, error.failure, error.__cause__)


def _has_plan(node: NodeRecord) -> bool:
    """A flow's node that starts over has only its old one, until it is decided again."""
    is_undecided = node.declared and node.run.shape.is_flow and node.state is NodeState.PENDING
    return node.kind in CONTAINERS and bool(node.created_at) and not is_undecided


def _waits_for_its_run(node: NodeRecord) -> bool:
    run = node.run
    if node.is_handler:
        return run.pending_state is None
    return run.state is RunState.SCHEDULED and not run.abort


def _pending(draft: Draft, node: NodeRecord) -> None:
    if (shape := node.declared) and not node.is_main:
        declared.decide(draft, node, shape)
    elif node.role:
        steps.decide(draft, node)
    else:
        dispatch.begin(draft, node)


def _waiting(draft: Draft, node: NodeRecord) -> None:
    if node.kind is Kind.EVENT:
        sleeps.reconcile_event(draft, node)
    elif node.kind is Kind.TASK:
        sleeps.reconcile(draft, node)
    elif node.chunks:
        # The listing of this fan-out's items was cut short.
        holders.release(node)
        staging.abandon(draft, node)
    else:
        holders.release(node)
        _pending(draft, node)


def _queued(draft: Draft, node: NodeRecord) -> None:
    delivery.reconcile(draft, node)
    if node.note and node.window_slot and node.window_slot[0] != node.run.id:
        # Sibling subflows may begin on queues that have a worker.
        places.free_window_slot(draft, node)


_BY_STATE = {
    NodeState.PENDING: _pending,
    NodeState.SCHEDULED: dispatch.reconcile,
    NodeState.QUEUED: _queued,
    NodeState.WAITING: _waiting,
}
