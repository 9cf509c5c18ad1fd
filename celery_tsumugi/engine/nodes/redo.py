"""Starting a node over, for a resume that must not build on what the node did before.

Its result and its steps go at once. Its descendants may be many, so `discard_piece` deletes them
over several commits, before the node is decided again.
"""

from collections.abc import Sequence

from celery_tsumugi.engine.canvas import stale, summaries
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal, transitions
from celery_tsumugi.engine.runs import events
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import FAILED, RunState
from celery_tsumugi.model.transaction import PAGE, Range

_CELLS = keys.payload, keys.result, keys.history, keys.progress, keys.log, keys.halted, keys.task_id


def start_over(draft: Draft, node: NodeRecord, *, new_keys: bool) -> None:
    """Drops the result, the steps, the children and the subflow of a reopened node."""
    events.forget(draft, node.run, drop(draft, node, new_keys=new_keys), None)


def drop(draft: Draft, node: NodeRecord, *, new_keys: bool) -> Sequence[str]:
    """Does the same, but only gives the events that the node had read."""
    node.step_generation = draft.nonce
    if new_keys:
        node.idempotency_salt = draft.nonce
    used_up = node.kind is Kind.EVENT and node.work_done and new_keys
    read = (node.id,) if used_up else journal.forget_events(draft, node)
    draft.data.put(keys.result(node.run.id, node.id), None)
    _forget_notes(draft, node)
    if node.kind is Kind.FAN_OUT:
        draft.data.put(keys.outdated(node.run.id, node.id), None)
    if node.declared:
        draft.data.put(keys.undone(node.run.id, node.id), None)
    if node.children:
        draft.data.put(keys.halted(node.run.id, node.id), None)
    node.forget({"work_done", "has_undo", "child_run", "failed_children", "started_at"})
    node.forget({"halts", "is_replaced", "skipped_children", "shows_failure"})
    if node.created_at:
        transitions.stamp(draft, node)
    node.discarding = node.id if node.children else None
    return read


def _forget_notes(draft: Draft, node: NodeRecord) -> None:
    """Drops what only statuses read."""
    if node.started_at:
        draft.counters.reset(keys.idle(node.run.id, node.id), None)
    if node.work_done:
        draft.data.put(keys.marked(node.run.id, node.id), None)
    if node.work_done and node.child_run:
        failed.count_subflow(draft, node, None)


def start_failed_children_over(draft: Draft, node: NodeRecord) -> None:
    node.redo_failed = True
    draft.data.put(keys.undone(node.run.id, node.id), None)


def discard_piece(draft: Draft, node: NodeRecord) -> None:
    """Deletes some of the descendants, depth first."""
    run = node.run
    current = draft.records.node(run, node.discarding or node.id)
    page = draft.data.peek(Range(keys.children(run.id, current.id), PAGE))
    draft.data.need(keys.node(run.id, child_id) for child_id, _ in page)
    draft.timers.soon(node.ref)
    for child_id, _ in page:
        child = draft.records.find(run, child_id)
        if child and child.children:
            node.discarding = child_id
            return
        if child:
            _delete(draft, child, current)
            events.forget(draft, run, journal.forget_events(draft, child), node.created_at)
    if len(page) < PAGE:
        current.forget({"children"})
        node.discarding = None if current is node else current.parent_id
    if run.state is RunState.SCHEDULED and not node.discarding:
        draft.timers.soon(run.ref)


def _delete(draft: Draft, node: NodeRecord, parent: NodeRecord) -> None:
    run_id = node.run.id
    draft.records.delete_node(node)
    summaries.remove_member(draft, node)
    stale.note_discarded(draft, node)
    _forget_notes(draft, node)
    for cell in _CELLS:
        draft.data.put(cell(run_id, node.id), None)
    draft.data.remove(keys.children(run_id, parent.id), node.id)
    draft.counters.add(keys.count(run_id, node.state), -1)
    draft.counters.add(keys.run(run_id, "total"), -1)
    if node.state in FAILED and not node.awaited:
        failed.remove(draft, node, parent.id)


def note_clean_ups(draft: Draft, node: NodeRecord) -> None:
    """After its clean-ups, neither a retry nor a resume may go on from a node's steps."""
    if not journal.has_clean_ups(draft, node):
        return
    transitions.forbid_restart(draft, node.run, node.id)
    run, node_id = node.run, node.id
    while run.parent and (parent := draft.records.run(run.parent[0])):
        node_id = run.parent[1]
        run = parent
    draft.data.put(keys.undone(run.id, node_id.partition(":")[0]), "1")
