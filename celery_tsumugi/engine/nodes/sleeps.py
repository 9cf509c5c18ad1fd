"""A body that has suspended itself, until a time, an event or the end of a child."""

from celery_tsumugi.engine.children import parents
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.engine.runs import events, lifecycle, resume
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job, Suspended
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import FAILED, NodeState


def suspend(draft: Draft, node: NodeRecord, outcome: Suspended) -> None:
    if outcome.starts and not lifecycle.has_room(draft, node.run, len(outcome.starts)):
        transitions.conclude(
            draft, node, NodeState.FAILED, Failure(lifecycle.too_many_nodes(draft))
        )
        return
    transitions.move(draft, node, NodeState.WAITING)
    # It got this far, so earlier losses of its worker were not its fault.
    node.stalls, node.has_slept = 0, True
    node.due, node.awaits_events = outcome.until, tuple(outcome.events)
    put_off = set()
    for job in () if node.abort else outcome.starts:
        if draft.is_full:
            # The next pass, which follows at once, asks for it again.
            node.due = draft.now
            put_off.add(job.key)
        else:
            _start_child(draft, node, job)
    node.awaits_children = tuple(f"{node.id}:{k}" for k in outcome.children if k not in put_off)
    draft.wake(node.ref)


def _start_child(draft: Draft, node: NodeRecord, job: Job) -> None:
    """A child that failed in an earlier attempt goes on in place, as after a resume."""
    child_id = f"{node.id}:{job.key}"
    draft.presume(keys.node(node.run.id, child_id), None)
    child = draft.find(node.run, child_id)
    if child is None:
        child = parents.create(draft, node, job)
        child.awaited = True
        draft.add(keys.run(node.run.id, "total"), 1)
    elif child.state in FAILED and transitions.may_restart(draft, child):
        resume.reopen(draft, child)
        transitions.assign(draft, child, job)
        draft.add(keys.open_children(node.run.id, node.id), 1)
    child.started_in = node.attempts
    # The child may complete after an abort; only a replay finds the clean-up for its work.
    node.has_undo = True
    draft.wake(child.ref)


def reconcile(draft: Draft, node: NodeRecord) -> None:
    run = node.run
    draft.need(keys.event(run.id, name) for name in node.awaits_events)
    if (
        (node.due is not None and draft.now >= node.due)
        or any(events.received(draft, run.id, name) for name in node.awaits_events)
        or any(child.finished for child in draft.nodes(run, node.awaits_children))
    ):
        transitions.schedule(draft, node, draft.now)
        return
    for name in node.awaits_events:
        events.enlist(draft, node, name)
    draft.set_timer(node.ref, node.due)
