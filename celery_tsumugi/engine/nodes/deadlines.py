"""The deadline of a workflow that is a node or a step of another run.

It stops that node and all below it, as a run's deadline stops the run. The rest goes on.
A `fail_fast` fan-out and `tsumugi_max_nodes` stop a single node in the same way.
"""

from celery_tsumugi.engine.children import tolerance
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import aborts, lifecycle
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Abort
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState

EXCEEDED = "workflow deadline exceeded"


def start(draft: Draft, node: NodeRecord) -> None:
    """Called when the node is sent, and again at the claim, since the sender may lack the code."""
    if node.deadline_at is not None or not (seconds := draft.definitions.deadline(node.task)):
        return
    # A workflow that is started by itself has the deadline on its run.
    if not node.is_main:
        node.deadline_at = draft.now + seconds
        draft.timers.set(node.deadline_ref, node.deadline_at)


def check(draft: Draft, node: NodeRecord) -> None:
    """Aborts the node or its run if the deadline of either has passed."""
    if node.run.due is not None:
        lifecycle.check_deadline(draft, node.run)
    is_due = node.deadline_at is not None and draft.now >= node.deadline_at
    if is_due and not (node.abort or node.undoing):
        node.own_abort = Abort(NodeState.FAILED, EXCEEDED, aborts.grace_until(draft))
        draft.effects.log(node.run, f"node {node.id!r}", Failure(EXCEEDED))
        draft.timers.wake(node.ref)


def check_siblings(draft: Draft, node: NodeRecord) -> None:
    if node.fan_out and node.fan_out.fail_fast and (abort := tolerance.abort_for(draft, node)):
        node.own_abort = abort


def stop_growth(draft: Draft, node: NodeRecord) -> None:
    """Stops an exempt node that has grown past the limit, since its run's abort does not."""
    if node.is_exempt and not lifecycle.has_room(draft, node.run, 0) and not node.abort:
        reason = lifecycle.too_many_nodes(draft)
        node.own_abort = Abort(NodeState.FAILED, reason, aborts.grace_until(draft))


def pass_down(parent: NodeRecord, child: NodeRecord) -> None:
    if not child.finished:
        child.own_abort = parent.own_abort


def reconcile(draft: Draft, ref: Ref) -> None:
    node = draft.records.locate(ref.owner, ref.part)
    due = node.deadline_at if node else None
    draft.timers.set(ref, due if due and due > draft.now else None)
    if node:
        check(draft, node)
