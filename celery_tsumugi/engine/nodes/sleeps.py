"""A node that waits for a time, an event, a message or a child, and holds no process meanwhile.

A workflow's body suspends itself and is sent again when the wait is over; its replay then finds
what it waited for. An event's node has no body, and completes with the event's value.
"""

from celery_tsumugi.engine.children import parents
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import assignments, journal, transitions
from celery_tsumugi.engine.runs import events, lifecycle, mail
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.outcomes import Suspended
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import FAILED, NodeState


def suspend(draft: Draft, node: NodeRecord, outcome: Suspended) -> None:
    if outcome.starts and not lifecycle.has_room(draft, node.run, len(outcome.starts)):
        transitions.end_work(
            draft, node, NodeState.FAILED, Failure(lifecycle.too_many_nodes(draft))
        )
        return
    transitions.move(draft, node, NodeState.WAITING, outcome.until)
    node.has_slept, node.awaits_events = True, tuple(outcome.events)
    node.awaits_topics = tuple(outcome.topics)
    put_off = set()
    for job in () if node.abort else outcome.starts:
        if draft.data.is_full:
            # The next pass, which follows at once, asks for it again.
            transitions.set_due(node, draft.now)
            put_off.add(job.key)
        else:
            _start_child(draft, node, job)
    children = tuple(node.child_id(k) for k in outcome.children if k not in put_off)
    awaits_all = outcome.awaits_all and len(children) > 1 and not put_off
    # A worker that knows nothing of the cell wakes it for that child, which is only sooner.
    node.awaits_children = children[-1:] if awaits_all else children
    if children:
        draft.data.put(keys.awaits_all(node.run.id, node.id), children[-1] if awaits_all else None)
    if awaits_all:
        node.note = f"{len(children):,} children of step.parallel"
    draft.timers.wake(node.ref)


def _start_child(draft: Draft, node: NodeRecord, job: Job) -> None:
    """A child that failed in an earlier attempt goes on in place, as after a resume."""
    child_id = node.child_id(job.key or "")
    draft.data.assume(keys.node(node.run.id, child_id), None)
    child = draft.records.find(node.run, child_id)
    if child is None:
        child = parents.create_child(draft, node, job)
        child.awaited = True
        draft.counters.add(keys.run(node.run.id, "total"), 1)
    elif child.state in FAILED and transitions.may_restart(draft, child):
        transitions.reopen(draft, child)
        assignments.assign(draft, child, job)
        draft.counters.add(keys.open_children(node.run.id, node.id), 1)
    child.started_in = node.attempts
    # The child may complete after an abort; only a replay finds the clean-up for its work.
    journal.expect_clean_ups(draft, node)
    draft.timers.wake(child.ref)


def reconcile(draft: Draft, node: NodeRecord) -> None:
    run = node.run
    draft.data.need(keys.event(run.id, name) for name in node.awaits_events)
    if (
        (node.due is not None and draft.now >= node.due)
        or any(events.received(draft, run.id, name) for name in node.awaits_events)
        or any(mail.has_unread(draft, run.id, topic) for topic in node.awaits_topics)
        or _has_children_ended(draft, node)
    ):
        transitions.schedule(draft, node, draft.now)
        return
    for name in node.awaits_events:
        events.add_waiter(draft, node, name)
    for topic in node.awaits_topics:
        events.join(draft, node, mail.waiters(run.id, topic))
    draft.timers.set(node.ref, node.due)


def _has_children_ended(draft: Draft, node: NodeRecord) -> bool:
    run_id, awaited = node.run.id, node.awaits_children
    if len(awaited) == 1 and node.children > 1:
        marker, counter = keys.awaits_all(run_id, node.id), keys.open_children(run_id, node.id)
        draft.data.need((marker, counter, keys.node(run_id, awaited[0])))
        if draft.data.peek(marker) == awaited[0]:
            return draft.counters.reached_zero(counter, node.ref)
    return any(child.finished for child in draft.records.nodes(node.run, awaited))


def begin_event(draft: Draft, node: NodeRecord, timeout: float | None) -> None:
    transitions.begin_waiting(draft, node, timeout and draft.now + timeout)
    node.awaits_events = (node.id,)
    reconcile_event(draft, node)


def reconcile_event(draft: Draft, node: NodeRecord) -> None:
    if (value := events.received(draft, node.run.id, node.id, node.due)) is not None:
        draft.data.put(keys.result(node.run.id, node.id), value)
        transitions.end_work(draft, node, NodeState.COMPLETED)
    elif node.due is not None and draft.now >= node.due:
        failure = Failure(f"timed out waiting for the event {node.id!r}", "EventTimeoutError")
        transitions.fail(draft, node, failure)
    else:
        events.add_waiter(draft, node, node.id)
        draft.timers.set(node.ref, node.due)
