"""Opens a chain or a group: turns the parts in its payload into children.

From there on, `parents` releases them and waits for them, as for a fan-out. A replacement is a
chain too. It becomes the child of the task that it replaces, or, if that task is the last step of a
chain, more steps of that chain. So a task that keeps replacing itself nests no deeper. Steps that
a task adds to ``request.chain`` go the same way.
"""

import json
from typing import Any

from celery_tsumugi.engine.children import parents, staging
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import assignments, deadlines, transitions
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import POINTER, REPLACEMENT
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState

# Reading a value follows a pointer, or recurses into a list, at each level.
MAX_LEVELS = 500
TOO_DEEP = (
    f"replacements are nested more than {MAX_LEVELS // 2} deep. A task may replace itself any "
    "number of times, as long as it is the last step of its replacement."
)


def begin(draft: Draft, node: NodeRecord) -> None:
    # Its first message counts against the window of the group above, as a task's would.
    slot = node.window_slot
    node.forget({"window_slot"})
    _stage(draft, node, json.loads(draft.data.peek(keys.payload(node.run.id, node.id))))
    transitions.end_work(draft, node, NodeState.COMPLETED)
    del draft.timers.woken[node.ref]
    parents.reconcile(draft, node)
    if slot:
        first = draft.records.find(node.run, node.child_id(0)) if node.children else None
        if first and not first.window_slot:
            places.take_window_slot(first, slot)
        else:
            places.take_window_slot(node, slot)
            places.free_window_slot(draft, node)


def is_last_step(draft: Draft, node: NodeRecord) -> bool:
    if not (node.role and node.parent_id) or node.role.has_next:
        return False
    parent = draft.records.peek(node.run, node.parent_id)
    return parent is not None and parent.kind is Kind.CHAIN


def replace(draft: Draft, node: NodeRecord, replacement: Job, inserts: bool) -> list[Job]:
    """Gives the job that must become the node's child, if the chain above does not take it."""
    # If the task has emptied its chain, further steps would be skipped.
    is_last = is_last_step(draft, node) and not node.halts
    assignments.note_replaced(node, has_next=is_last)
    if not inserts or node.is_stored:
        # The replacement's last task has its id, and stores its state.
        node.forget({"has_state"})
    if not is_last:
        # Until `endings` has stored the task's own result, that stays where it is.
        if not node.has_state:
            point_to_replacement(draft, node)
        return [replacement]
    chain = draft.records.node(node.run, node.parent_id or "")
    _stage(draft, chain, replacement.parts)
    deadlines.stop_growth(draft, chain)
    draft.timers.wake(chain.ref)
    return []


def point_to_replacement(draft: Draft, node: NodeRecord) -> None:
    draft.data.put(keys.result(node.run.id, node.id), POINTER + node.child_id(REPLACEMENT))


def _stage(draft: Draft, node: NodeRecord, parts: Any) -> None:
    if "pages" in parts:
        staging.stage_pages(draft, node, parts)
    else:
        for chunk in staging.chunks(map(Job.parse, parts["jobs"])):
            staging.stage(draft, node, chunk)
    # With no room the run is aborted. The tasks still get nodes, so that their results end too.
    lifecycle.has_room(draft, node.run, parts["count"])
    parents.seal(draft, node, parts["count"])
