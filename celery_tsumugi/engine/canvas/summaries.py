"""Gives a chain, a group or a replaced task its result, once all its children have ended.

`parents` calls `conclude` as it closes such a node. The next step then needs only this record.
"""

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.canvas import failures
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import LIST, POINTER
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import BAND, Next, Read, Size


def reads(node: NodeRecord) -> list[Read]:
    """Names what `conclude` reads, so that one round trip fetches it."""
    run_id = node.run.id
    if node.kind is Kind.GROUP:
        return [keys.halted(run_id, node.id), Size(keys.added_members(run_id, node.id))]
    last = [keys.node(run_id, _last_id(node))] if node.kind is Kind.CHAIN else []
    return [keys.halted(run_id, node.id), *last]


def conclude(
    draft: Draft, node: NodeRecord, first_failed: NodeRecord | None = None
) -> tuple[NodeState, Failure | None]:
    witness = _witness(draft, node, first_failed)
    if first_failed:
        failures.pass_on(witness or first_failed, node)
        if abort := node.abort:
            return abort.state, Failure(abort.reason)
        return NodeState.FAILED, first_failed.error
    if witness and witness.is_broken:
        failures.pass_on(witness, node)
        return NodeState.SKIPPED, transitions.note_unreached(node)
    run_id = node.run.id
    if draft.counters.value(keys.halted(run_id, node.id)) or (witness and witness.halts):
        transitions.halt(node)
    if node.kind is Kind.GROUP:
        counts = [node.children, draft.data.size(keys.added_members(run_id, node.id))]
        draft.data.put(keys.result(run_id, node.id), LIST + dumps(counts))
    elif node.kind is Kind.CHAIN and node.children:
        draft.data.put(keys.result(run_id, node.id), POINTER + _last_id(node))
    return NodeState.COMPLETED, None


def _witness(draft: Draft, node: NodeRecord, first_failed: NodeRecord | None) -> NodeRecord | None:
    """Finds the node whose state Celery would show for this one."""
    if node.kind is Kind.CHAIN and node.children:
        return draft.records.node(node.run, _last_id(node))
    if first_failed or node.kind is Kind.TASK:
        return first_failed
    # If the step before it has failed, no member was reached.
    if not (source := node.source and draft.records.node(node.run, node.source)):
        return None
    is_unreached = source.is_broken and node.children
    return draft.records.node(node.run, node.child_id(0)) if is_unreached else source


def _last_id(node: NodeRecord) -> str:
    return node.child_id(node.children - 1)


def add_member(draft: Draft, node: NodeRecord) -> None:
    """Gives what ``add_to_chord`` has added its place in the group's list."""
    if slot := _slot(draft, node):
        key, index = slot
        draft.data.insert(key, node.id, Next(index * BAND))
        draft.data.insert(keys.owned(node.run.id), key, 0)


def remove_member(draft: Draft, node: NodeRecord) -> None:
    if slot := _slot(draft, node):
        draft.data.remove(slot[0], node.id)


def _slot(draft: Draft, node: NodeRecord) -> tuple[str, int] | None:
    """Finds the set of the nearest group above, and the member that the node lies below."""
    member = node if node.role and node.role.is_added else None
    while member and member.parent_id:
        parent = draft.records.peek(node.run, member.parent_id)
        if parent and parent.kind is Kind.GROUP:
            return keys.added_members(node.run.id, parent.id), member.index
        member = parent
    return None
