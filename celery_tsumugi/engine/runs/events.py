"""Stores the values that are sent to a run, and wakes the nodes that wait for them."""

import json
import math
from collections.abc import Sequence

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.transaction import PAGE, Range


def send(draft: Draft, run: RunRecord, name: str, value: str) -> None:
    cell = keys.event(run.id, name)
    if run.finished:
        raise InvalidStateError(f"run {run.id!r} is {run.state}; only a live run takes events")
    text = f"{draft.nonce} {draft.now!r} {value}"
    early = _early(draft, run) if run.is_restarting else None
    if draft.data.read(cell) is not None if early is None else name in early:
        raise InvalidStateError(f"run {run.id!r} already has a value for the event {name!r}")
    if early is not None:
        # The cells of its events are being deleted.
        draft.data.put(keys.run(run.id, "early events"), dumps(early | {name: text}))
        return
    draft.data.put(cell, text)
    draft.timers.soon(Ref("event", run.id, keys.escaped(name)))


def deliver_early(draft: Draft, run: RunRecord) -> None:
    """Gives a fresh run the events that were sent while it restarted."""
    for name, text in _early(draft, run).items():
        draft.data.put(keys.event(run.id, name), text)
    draft.data.put(keys.run(run.id, "early events"), None)


def _early(draft: Draft, run: RunRecord) -> dict[str, str]:
    return dict(json.loads(draft.data.read(keys.run(run.id, "early events")) or "{}"))


def received(draft: Draft, run_id: str, name: str, until: float | None = None) -> str | None:
    """Gives the event's value, unless it has not come or was sent after ``until``."""
    if (text := draft.data.read(keys.event(run_id, name))) is None:
        return None
    _, sent_at, value = text.split(" ", 2)
    return value if until is None or float(sent_at) <= until else None


def sent_at(draft: Draft, run_id: str, name: str) -> float:
    """Infinite if it has not come."""
    text = draft.data.peek(keys.event(run_id, name))
    return math.inf if text is None else float(text.split(" ", 2)[1])


def forget(draft: Draft, run: RunRecord, names: Sequence[str], redone_at: float | None) -> None:
    """Has a redo wait for these events anew, except those that a node outside it reads too.

    A value that was sent after the redo began is meant for it, and stays.
    """
    names = [name for name in names if received(draft, run.id, name, redone_at) is not None]
    if not names:
        return
    declared = draft.records.nodes(run, run.shape.by_id)
    redone = {n.id for n in declared if n.discarding or n.step_generation == draft.nonce}
    kept = {name for node in declared for name in node.events}
    kept |= {n.id for n in declared if n.kind is Kind.EVENT and n.id not in redone}
    pages = {
        name: Range(keys.event_readers(run.id, name), PAGE) for name in names if name not in kept
    }
    draft.data.need(pages.values())
    for name, page in pages.items():
        left = (i for i, _ in draft.data.peek(page) if not draft.data.has_removed(page.key, i))
        if all(child_id.partition(":")[0] in redone for child_id in left):
            draft.data.put(keys.event(run.id, name), None)


def add_waiter(draft: Draft, node: NodeRecord, name: str) -> None:
    """The caller must have read that the event has not come."""
    join(draft, node, keys.event_waiters(node.run.id, keys.escaped(name)))


def join(draft: Draft, node: NodeRecord, waiters: str) -> None:
    draft.data.insert(waiters, node.id, 0)
    draft.data.insert(keys.owned(node.run.id), waiters, 0)


def reconcile(draft: Draft, ref: Ref) -> None:
    """Wakes the waiters of an event that has come, or of a topic that has a message."""
    waiters = keys.event_waiters(ref.owner, ref.part)
    draft.data.need((keys.timer(ref), Range(waiters, PAGE)))
    # A later post sets the timer anew, for waiters that this page may lack.
    draft.data.read(keys.timer(ref))
    page = draft.data.peek(Range(waiters, PAGE))
    for node_id, _ in page:
        draft.data.remove(waiters, node_id)
        draft.timers.wake(Ref("node", ref.owner, node_id))
    if len(page) == PAGE:
        draft.timers.soon(ref)
    else:
        draft.timers.set(ref)
