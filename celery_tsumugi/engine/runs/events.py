"""Values sent to a run, and the nodes that wait for them."""

from collections.abc import Sequence

from celery_tsumugi.engine.draft import PAGE, Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.errors import InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Range


def send(draft: Draft, run: RunRecord, name: str, value: str) -> None:
    cell = keys.event(run.id, name)
    if run.finished:
        raise InvalidStateError(f"run {run.id!r} is {run.state}; only a live run takes events")
    if draft.read(cell) is not None:
        raise InvalidStateError(f"run {run.id!r} already has a value for the event {name!r}")
    draft.put(cell, f"{draft.nonce} {draft.now!r} {value}")
    draft.later(Ref("event", run.id, keys.escaped(name)))


def received(draft: Draft, run_id: str, name: str, until: float | None = None) -> str | None:
    """A value sent after ``until`` came too late, however late the waiter itself looks."""
    if (text := draft.read(keys.event(run_id, name))) is None:
        return None
    _, sent_at, value = text.split(" ", 2)
    return value if until is None or float(sent_at) <= until else None


def note_read(name: str, draft: Draft, node: NodeRecord) -> None:
    """A step of the node has stored the event's value."""
    node.events = (*dict.fromkeys((*node.events, name)),)
    if node.parent_id:
        readers = keys.event_readers(node.run.id, name)
        draft.insert(readers, node.id, 0)
        draft.insert(keys.owned(node.run.id), readers, 0)


def unread(draft: Draft, node: NodeRecord) -> Sequence[str]:
    """For a node that loses its steps. Gives the events that those had read."""
    names, node.events = node.events, ()
    for name in names if node.parent_id else ():
        draft.remove(keys.event_readers(node.run.id, name), node.id)
    return names


def forget(draft: Draft, run: RunRecord, names: Sequence[str], redone_at: float | None) -> None:
    """Has a redo wait for these events anew, except those that a node outside it reads too.

    A value that was sent after the redo began is meant for it, and stays.
    """
    names = [name for name in names if received(draft, run.id, name, redone_at) is not None]
    if not names:
        return
    declared = draft.nodes(run, run.shape.by_id)
    redone = {n.id for n in declared if n.discarding or n.step_generation == draft.nonce}
    kept = {name for node in declared for name in node.events}
    kept |= {n.id for n in declared if n.kind is Kind.EVENT and n.id not in redone}
    pages = {
        name: Range(keys.event_readers(run.id, name), PAGE) for name in names if name not in kept
    }
    draft.need(pages.values())
    for name, page in pages.items():
        left = (i for i, _ in draft.peek(page) if not draft.has_removed(page.key, i))
        if all(child_id.partition(":")[0] in redone for child_id in left):
            draft.put(keys.event(run.id, name), None)


def enlist(draft: Draft, node: NodeRecord, name: str) -> None:
    """The caller has read that the event has not come."""
    waiters = keys.event_waiters(node.run.id, keys.escaped(name))
    draft.insert(waiters, node.id, 0)
    draft.insert(keys.owned(node.run.id), waiters, 0)


def reconcile(draft: Draft, ref: Ref) -> None:
    """Wakes the waiters of an event that has come."""
    waiters = keys.event_waiters(ref.owner, ref.part)
    page = draft.peek(Range(waiters, PAGE))
    for node_id, _ in page:
        draft.remove(waiters, node_id)
        draft.wake(Ref("node", ref.owner, node_id))
    if len(page) == PAGE:
        draft.later(ref)
    else:
        draft.set_timer(ref)


def begin(draft: Draft, node: NodeRecord, timeout: float | None) -> None:
    transitions.move(draft, node, NodeState.WAITING)
    node.created_at = node.started_at = draft.now
    node.due, node.awaits_events = timeout and draft.now + timeout, (node.id,)
    reconcile_node(draft, node)


def reconcile_node(draft: Draft, node: NodeRecord) -> None:
    if (value := received(draft, node.run.id, node.id, node.due)) is not None:
        draft.put(keys.result(node.run.id, node.id), value)
        node.work_done = True
        transitions.finish(draft, node, NodeState.COMPLETED)
    elif node.due is not None and draft.now >= node.due:
        failure = Failure(f"timed out waiting for the event {node.id!r}", "EventTimeoutError")
        transitions.fail(draft, node, failure)
    else:
        enlist(draft, node, node.id)
        draft.set_timer(node.ref, node.due)
