"""A node's changes of state, with the bookkeeping that each one brings."""

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import Hold, NodeRecord, RunRecord
from celery_tsumugi.model.states import FAILED, NODE_MOVES, NodeState, RunState

# A node keeps its window slot in a fan-out's window while it is, or is about to be, in the broker.
_IN_WINDOW = frozenset({NodeState.PENDING, NodeState.SCHEDULED, NodeState.QUEUED})

# Fields that mean something in one state only.
_PASSING = frozenset({
    "note", "due", "dispatch_id", "sent_at", "resends", "suspected_at", "urgent", "token", "holder",
    "claimed_at", "deferred", "orphaned_at", "awaits_events", "awaits_children", "gave_way",
})  # fmt: skip
# Fields that a finished node, and so a resumed one, does without.
_UNTIL_FINISHED = frozenset({
    "policy", "failures", "stalls", "retries", "lanes", "parked", "placed", "pending_state",
    "chunks", "built", "scan", "cursor", "window", "undoing", "redo_failed", "deadline_at",
    "own_abort", "lost_calls",
})  # fmt: skip


def forget(node: NodeRecord, names: frozenset[str]) -> None:
    values = node.__dict__
    for name in names.intersection(values):
        del values[name]


def move(draft: Draft, node: NodeRecord, state: NodeState) -> None:
    if state not in NODE_MOVES[node.state]:
        raise ValueError(f"node {node.id!r} cannot go from {node.state} to {state}")
    run_id = node.run.id
    draft.add(keys.count(run_id, node.state), -1)
    draft.add(keys.count(run_id, state), 1)
    if node.state is NodeState.QUEUED:
        draft.outbox.pop(node.ref, None)
        if node.urgent:
            draft.remove(keys.urgent(node.task, node.queue), node.ref.name)
    forget(node, _PASSING)
    node.state = state
    if node.window_slot and state not in _IN_WINDOW:
        free_window_slot(draft, node)


def free_window_slot(draft: Draft, node: NodeRecord) -> None:
    if node.window_slot:
        draft.add(keys.window_slots(*node.window_slot), -1, alarm=Ref("node", *node.window_slot))
        node.window_slot = None


def assign(draft: Draft, node: NodeRecord, job: Job) -> None:
    draft.put(keys.payload(node.run.id, node.id), job.payload)
    node.queue, node.options, node.group_lane = job.queue, job.options, job.group_lane
    node.created_at = draft.now


def schedule(draft: Draft, node: NodeRecord, due: float | None) -> None:
    """Has the node sent at ``due``; None leaves that to its backoff function."""
    move(draft, node, NodeState.SCHEDULED)
    node.due = due
    draft.wake(node.ref)


def leave_attempt_lanes(draft: Draft, node: NodeRecord) -> None:
    if node.lanes:
        lanes.leave(draft, node.ref, (lane for lane in node.lanes if lane.hold is not Hold.LIFE))
        node.lanes = tuple(lane for lane in node.lanes if lane.hold is Hold.LIFE)


def conclude(
    draft: Draft, node: NodeRecord, state: NodeState, error: Failure | None = None
) -> None:
    """The node's own work is over. It finishes once its children have."""
    leave_attempt_lanes(draft, node)
    if node.placed:
        node.parked = None
    if node.children or node.chunks:
        move(draft, node, NodeState.WAITING)
        node.pending_state, node.error = state, error
        draft.wake(node.ref)
    else:
        close(draft, node, state, error)


def fail(
    draft: Draft,
    node: NodeRecord,
    failure: Failure,
    cause: BaseException | None = None,
    state: NodeState = NodeState.FAILED,
) -> None:
    """Concludes a node for a reason other than what its body raised, and logs that."""
    node.kept = False
    draft.complain(node.run, f"node {node.id!r}", failure, cause)
    conclude(draft, node, state, failure)


def stop(draft: Draft, node: NodeRecord, details: str = "") -> None:
    """Concludes a node that an abort applies to."""
    if node.kept:
        finish(draft, node, NodeState.COMPLETED)
    elif abort := node.own_abort or node.run.abort:
        conclude(draft, node, abort.state, Failure(abort.reason, traceback=details))


def close(draft: Draft, node: NodeRecord, state: NodeState, error: Failure | None) -> None:
    """Finishes the node, unless its steps have clean-ups that an abort calls for."""
    if node.has_undo and not node.work_done and node.abort and node.run.state is RunState.RUNNING:
        node.undoing, node.pending_state, node.error = True, None, None
        node.stalls = node.failures = 0
        schedule(draft, node, draft.now)
    else:
        finish(draft, node, state, error)


def finish(draft: Draft, node: NodeRecord, state: NodeState, error: Failure | None = None) -> None:
    # With no abort, it is cancelled because someone has cancelled its subflow or revoked its task.
    if state is NodeState.STALLED or (state is NodeState.CANCELLED and not node.run.abort):
        forbid_restart(draft, node.run, node.id)
    lanes.leave(draft, node.ref, node.lanes)
    move(draft, node, state)
    if node.deadline_at is not None:
        draft.set_timer(node.deadline_ref)
    forget(node, _UNTIL_FINISHED)
    if node.leftovers:
        draft.later(node.ref)
    else:
        draft.set_timer(node.ref)
    if node.kept:
        node.kept = False
    else:
        node.finished_at, node.error = draft.now, error
        text = error.text if error else None
        draft.notice(
            "node_finished", node.run, node_id=node.id, task=node.task, state=state, error=text
        )
    if parent_id := node.parent_id:
        _tell_parent(draft, node, parent_id)
    else:
        _tell_successors(draft, node)


def forbid_restart(draft: Draft, run: RunRecord, node_id: str) -> None:
    """Only a resume may run the node again, which a retry of any step above it would do."""
    while ":" in node_id:
        draft.put(keys.unrepeatable(run.id, node_id), str(run.epoch))
        node_id = node_id.rpartition(":")[0]
    if run.parent and (parent := draft.run(run.parent[0])):
        forbid_restart(draft, parent, run.parent[1])


def may_restart(draft: Draft, child: NodeRecord) -> bool:
    return bool(draft.read(keys.unrepeatable(child.run.id, child.id)) != str(child.run.epoch))


def _tell_parent(draft: Draft, node: NodeRecord, parent_id: str) -> None:
    run_id = node.run.id
    parent = Ref("node", run_id, parent_id)
    draft.count_down(keys.open_children(run_id, parent_id), parent)
    if node.awaited:
        draft.wake(parent)
    elif node.state in FAILED:
        failed = keys.failed_children(run_id, parent_id)
        draft.insert(failed, node.id, node.index)
        draft.insert(keys.owned(run_id), failed, 0)
        if node.fan_out:
            draft.add(keys.run(run_id, "failed children"), 1)


def _tell_successors(draft: Draft, node: NodeRecord) -> None:
    run = node.run
    for successor in run.shape.successors[node.id]:
        ref = Ref("node", run.id, successor.id)
        if len(successor.after) > 1:
            draft.count_down(keys.joined(run.id, successor.id), ref, len(successor.after))
        else:
            draft.wake(ref)
        if not run.epoch and not run.abort:
            draft.presume(keys.node(run.id, successor.id), None)
    if node.state in FAILED:
        draft.add(keys.run(run.id, "failed"), 1)
    draft.count_down(keys.run(run.id, "open"), run.ref)
    if run.shape.finalizers and node.id not in run.shape.finalizers:
        draft.count_down(keys.run(run.id, "work"), run.ref)
