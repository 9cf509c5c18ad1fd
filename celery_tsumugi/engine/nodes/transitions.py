"""Changes a node's state. No other module does, so the run's counters always add up.

A node ends in up to three stages. `end_work` says that its own work is over. Once its children have
ended too, `finish_or_undo` lets an abort run the clean-ups of its steps. `finish` then gives it its
last state, and wakes its parent or its successors. A task that shows in Celery's result backend
passes `canvas.endings` before that.
"""

from typing import NamedTuple

from celery_tsumugi.engine.children import failed, tolerance
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes, places
from celery_tsumugi.engine.nodes import history
from celery_tsumugi.engine.runs import aborts
from celery_tsumugi.model import keys, node_ids
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import EXPIRED
from celery_tsumugi.model.packing import Until
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind
from celery_tsumugi.model.states import FAILED, NODE_TRANSITIONS, NodeState, RunState

# A node keeps its slot in a fan-out's window while it is, or is about to be, in the broker.
_IN_WINDOW = frozenset({NodeState.PENDING, NodeState.SCHEDULED, NodeState.QUEUED})

_UNTIL_NEXT_STATE = NodeRecord.lasting(Until.NEXT_STATE)
_UNTIL_FINISHED = NodeRecord.lasting(Until.FINISHED)


class Skip(NamedTuple):
    reason: str
    upstream_failed: bool = False


def move(draft: Draft, node: NodeRecord, state: NodeState, due: float | None = None) -> None:
    if state not in NODE_TRANSITIONS[node.state]:
        raise ValueError(f"node {node.id!r} cannot go from {node.state} to {state}")
    draft.counters.shift(keys.count(node.run.id, node.state), keys.count(node.run.id, state))
    if node.state is NodeState.QUEUED:
        draft.effects.outbox.pop(node.ref, None)
        if node.urgent:
            draft.data.remove(keys.urgent(node.task, node.queue), node.ref.name)
    node.forget(_UNTIL_NEXT_STATE)
    node.state, node.due = state, due
    # A canvas's task may wait to end though it never ran. A resume then keeps its countdown.
    if state is NodeState.RUNNING or (state is NodeState.WAITING and not node.is_canvas_task):
        node.started_at = node.started_at or draft.now
    if node.window_slot and state not in _IN_WINDOW:
        places.free_window_slot(draft, node)


def schedule(draft: Draft, node: NodeRecord, due: float | None) -> None:
    """Has the node sent at ``due``. With None, its backoff function gives the time."""
    move(draft, node, NodeState.SCHEDULED, due)
    draft.timers.wake(node.ref)


def begin_waiting(draft: Draft, node: NodeRecord, due: float | None) -> None:
    """Starts a node that has no body: a fan-out, or the wait for an event."""
    move(draft, node, NodeState.WAITING, due)
    node.created_at = node.started_at = draft.now
    if node.run.epoch:
        draft.counters.reset(keys.idle(node.run.id, node.id), None)


def stamp(draft: Draft, node: NodeRecord) -> None:
    """Notes that the node has got its job. Its `delay` counts from here."""
    node.created_at = draft.now


def set_due(node: NodeRecord, due: float | None) -> None:
    node.due = due


def end_work(
    draft: Draft, node: NodeRecord, state: NodeState, error: Failure | None = None
) -> None:
    places.leave_after_attempt(draft, node)
    if state is NodeState.COMPLETED:
        node.work_done = True
    if node.children or node.chunks or (node.work_done and node.kind in CONTAINERS):
        move(draft, node, NodeState.WAITING)
        node.pending_state, node.error = state, error
        draft.timers.wake(node.ref)
    else:
        finish_or_undo(draft, node, state, error)


def fail(
    draft: Draft,
    node: NodeRecord,
    failure: Failure,
    cause: BaseException | None = None,
    state: NodeState = NodeState.FAILED,
) -> None:
    """Ends a node's work for a reason that its body has not raised, and logs that."""
    node.kept = False
    draft.effects.log(node.run, f"node {node.id!r}", failure, cause)
    end_work(draft, node, state, failure)


def stop(draft: Draft, node: NodeRecord, details: str = "") -> None:
    """Ends the work of a node that an abort applies to."""
    if node.kept:
        finish(draft, node, NodeState.COMPLETED)
    elif abort := node.own_abort or node.run.abort:
        end_work(draft, node, abort.state, Failure(abort.reason, traceback=details))


def finish_or_undo(draft: Draft, node: NodeRecord, state: NodeState, error: Failure | None) -> None:
    if node.has_undo and not node.work_done and node.abort and node.run.state is RunState.RUNNING:
        node.undoing, node.pending_state, node.error = True, None, None
        node.forget({"stalls", "failures"})
        schedule(draft, node, draft.now)
    elif _has_ending(node, state):
        if node.state is not NodeState.PENDING:
            move(draft, node, NodeState.WAITING)
        node.pending_state, node.error, node.is_ending = state, error, True
        draft.timers.wake(node.ref)
    else:
        finish(draft, node, state, error)


def _has_ending(node: NodeRecord, state: NodeState) -> bool:
    if state in FAILED or node.upstream_failed:
        return node.is_shown
    # For a task that has raised `Ignore`, Celery stores nothing.
    return state is NodeState.COMPLETED and node.owes_state


def halt(node: NodeRecord) -> None:
    node.halts = True


def note_unreached(node: NodeRecord) -> Failure:
    node.upstream_failed = True
    return Failure("an earlier step has failed")


def was_revoked(state: NodeState, error: Failure | None) -> bool:
    return state is NodeState.CANCELLED or (error is not None and error[:2] == (EXPIRED, ""))


def finish(draft: Draft, node: NodeRecord, state: NodeState, error: Failure | None = None) -> None:
    # With no abort, it is cancelled because someone has cancelled its subflow or revoked its task.
    is_aborted = node.run.abort or (node.own_abort and node.own_abort.state is state)
    if state is NodeState.STALLED or (state is NodeState.CANCELLED and not is_aborted):
        forbid_restart(draft, node.run, node.id)
    if node.deep_below and node_ids.is_short(node.id):
        _pass_up_ban(draft, node, node.deep_below)
    if node.lanes:
        lanes.leave(draft, node.ref, node.lanes)
    move(draft, node, state)
    if node.deadline_at is not None:
        draft.timers.set(node.deadline_ref)
    node.forget(_UNTIL_FINISHED)
    if node.stale_chunks:
        draft.timers.soon(node.ref)
    else:
        draft.timers.set(node.ref)
    if node.kept:
        node.kept = False
    else:
        node.finished_at, node.error = draft.now, error
        text = error.text if error else None
        draft.effects.signal(
            "node_finished", node.run, node_id=node.id, task=node.task, state=state, error=text
        )
    if node.is_detached:
        _tell_run(draft, node)
    elif parent_id := node.parent_id:
        _tell_parent(draft, node, parent_id)
    else:
        _tell_successors(draft, node)


def skip(draft: Draft, node: NodeRecord, why: Skip) -> None:
    if node.kept:
        finish(draft, node, NodeState.COMPLETED)
    else:
        node.upstream_failed = why.upstream_failed
        finish(draft, node, NodeState.SKIPPED, Failure(why.reason))


def reopen(draft: Draft, node: NodeRecord) -> None:
    """Gives a finished node a new budget of attempts. What it has produced stays."""
    if node.kind is Kind.TASK and was_revoked(node.state, node.error):
        node.revocations += 1
    if node.state is not NodeState.PENDING:
        move(draft, node, NodeState.PENDING)
    if node.blame and node.kind is Kind.TASK and not (node.work_done or node.is_runs_own_task):
        node.shows_failure = True
    node.forget({"blame"} if node.work_done else {"blame", "halts"})
    history.archive(draft, node, "completed", None, node.finished_at)
    if node.started_at and node.finished_at:
        idle = max(0, int(1000 * (draft.now - node.finished_at)))
        draft.counters.add(keys.idle(node.run.id, node.id), idle)
    node.finished_at = node.error = None
    node.upstream_failed = node.kept = False


def complete_by_hand(draft: Draft, node: NodeRecord) -> None:
    """For a failed node of a finished run. It wakes nothing, since the resume counts anew."""
    reopen(draft, node)
    move(draft, node, NodeState.COMPLETED)
    node.forget({"child_run", "shows_failure"})
    node.work_done, node.finished_at = True, draft.now
    draft.effects.signal(
        "node_finished", node.run, node_id=node.id, task=node.task, state=node.state, error=None
    )


def note_work_done(node: NodeRecord) -> None:
    """For a canvas's failed task, whose success no tracer will store."""
    node.work_done = node.is_marked = True


def reconsider(draft: Draft, node: NodeRecord) -> None:
    """Has a completed node decided again. If it is not wanted then, it stays as it was."""
    move(draft, node, NodeState.PENDING)
    node.kept = True


def forbid_restart(draft: Draft, run: RunRecord, node_id: str) -> None:
    """Keeps a retry of any step above the node from running it again. A resume still may."""
    while ":" in node_id:
        draft.data.put(keys.unrepeatable(run.id, node_id), str(run.epoch))
        if node_ids.is_short(node_id):
            # `_pass_up_ban` goes on from here.
            return
        node_id = node_id.rpartition(":")[0]
    if run.parent and (parent := draft.records.run(run.parent[0])):
        forbid_restart(draft, parent, run.parent[1])


def _pass_up_ban(draft: Draft, node: NodeRecord, parent_id: str) -> None:
    """A short id names no ancestors, so a ban on restarts climbs one level as each node ends.

    That is in time, since a step is restarted only after it has ended.
    """
    draft.data.assume(keys.unrepeatable(node.run.id, node.id), None)
    if not may_restart(draft, node):
        forbid_restart(draft, node.run, parent_id)


def may_restart(draft: Draft, child: NodeRecord) -> bool:
    return bool(draft.data.read(keys.unrepeatable(child.run.id, child.id)) != str(child.run.epoch))


def _tell_run(draft: Draft, link: NodeRecord) -> None:
    run = link.run
    draft.data.remove(keys.links(run.id), link.id)
    draft.counters.count_down(keys.run(run.id, "open"), run.ref)
    if link.state in FAILED:
        failed.count_in_run(draft, link, 1)


def _tell_parent(draft: Draft, node: NodeRecord, parent_id: str) -> None:
    run_id = node.run.id
    parent = Ref("node", run_id, parent_id)
    draft.counters.count_down(keys.open_children(run_id, parent_id), parent)
    if node.role and node.role.has_next:
        draft.timers.wake(Ref("node", run_id, node.next_id))
    if node.halts and (node.role or (node.fan_out and node.state is NodeState.SKIPPED)):
        draft.counters.add(keys.halted(run_id, parent_id), node.state not in FAILED)
    if node.awaited:
        draft.timers.wake(parent)
    elif node.state in FAILED:
        failed.add(draft, node, parent_id)
        tolerance.note_failure(draft, node)


def _tell_successors(draft: Draft, node: NodeRecord) -> None:
    run = node.run
    if run.shape.fail_fast and node.state in FAILED and not (run.abort or node.is_handler):
        aborts.fail_fast(draft, node)
    for successor in run.shape.successors[node.id]:
        ref = Ref("node", run.id, successor.id)
        if len(successor.after) > 1:
            draft.counters.count_down(keys.joined(run.id, successor.id), ref, len(successor.after))
        else:
            draft.timers.wake(ref)
        if not run.epoch and not run.abort:
            draft.data.assume(keys.node(run.id, successor.id), None)
    if node.state in FAILED:
        draft.counters.add(keys.run(run.id, "failed"), 1)
    draft.counters.count_down(keys.run(run.id, "open"), run.ref)
    if run.shape.finalizers and node.id in run.shape.work:
        draft.counters.count_down(keys.run(run.id, "work"), run.ref)
