"""Decides a node of a canvas once the step before it, its *source*, has finished.

All steps of a chain are released at once, and each waits for its source, which wakes it. The
members of a group have the group's source. A group opens whatever has become of that, since each
of its tasks has a result of its own to end.
"""

from celery_tsumugi.engine.canvas import failures
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import dispatch, transitions
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState


def decide(draft: Draft, node: NodeRecord) -> None:
    source = draft.records.node(node.run, node.source) if node.source else None
    depends = node.kind is Kind.TASK and not node.work_done
    if source and not source.finished:
        draft.timers.set(node.ref)
    elif source and depends and source.is_broken:
        failures.pass_forward(draft, source, node)
        transitions.end_work(draft, node, NodeState.SKIPPED, transitions.note_unreached(node))
    elif source and depends and source.halts:
        transitions.halt(node)
        transitions.skip(draft, node, transitions.Skip("an earlier step has ended the chain"))
    else:
        transitions.stamp(draft, node)
        dispatch.begin(draft, node)
