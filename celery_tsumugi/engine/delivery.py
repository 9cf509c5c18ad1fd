"""Queued nodes that nobody claims: telling a lost message from a waiting one.

A message is lost if no live worker holds it, and either its queue is empty or a *marker* that
was sent after it has come through. It must look so twice, since workers report late.
"""

import json
from collections.abc import Iterable, Mapping, Sequence

from celery_tsumugi.engine import handover, messages, moves, workers
from celery_tsumugi.engine.draft import Backlog, Draft, Sight
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Entry, Receipt
from celery_tsumugi.model.records import NodeRecord, Pulse
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.values import dumps

# In leases: the longest wait between two looks, or between two markers.
_SLOWEST = 8
# Broker priorities can let a marker overtake, so it is believed only this often for one node.
_RESENDS_BY_MARKER = 3


def tend(draft: Draft, node: NodeRecord) -> None:
    lease, now = draft.settings.lease, draft.now
    if node.sent_at is None:
        _send_after_outage(draft, node)
        return
    # Where nothing can be seen of the queue, only ever longer waits keep copies few.
    patience = lease * (min(2**node.resends, _SLOWEST) if node.queue else 4 ** (node.resends + 1))
    look_at = node.suspected_at + lease / 2 if node.suspected_at else node.sent_at + patience
    if now < look_at or draft.world.sight is Sight.NONE:
        draft.set_timer(node.ref, max(look_at, now + lease / 8))
        return
    draft.set_timer(node.ref, now + min(max((now - node.sent_at) / 2, lease), _SLOWEST * lease))
    live = workers.live(draft)
    if held_until := [pulse.expires_at for pulse in live.values() if node.ticket in pulse.tickets]:
        node.suspected_at = node.note = None
        draft.set_timer(node.ref, max(held_until))
        return
    consumers = {boot: pulse for boot, pulse in live.items() if node.queue in pulse.queues}
    if _is_hopeless(draft, node, consumers):
        return
    if node.queue and draft.peek(Backlog(node.queue)) is None:
        draft.set_timer(node.ref, now + lease / 4)
    elif not _seems_lost(draft, node, node.sent_at, bool(consumers)):
        node.suspected_at = None
    elif node.suspected_at:
        node.resends += 1
        messages.send(draft, node)
    else:
        node.suspected_at = now
        draft.set_timer(node.ref, now + lease / 2)


def _send_after_outage(draft: Draft, node: NodeRecord) -> None:
    if draft.peek(Backlog(node.queue or draft.settings.scheduler_queue)) is None:
        draft.set_timer(node.ref, draft.now + min(draft.settings.lease / 4, 5))
    else:
        node.note = None
        messages.send(draft, node)


def _is_hopeless(draft: Draft, node: NodeRecord, consumers: Mapping[str, Pulse]) -> bool:
    """Says in the node's status why nobody claims it, and in the end fails an unknown task."""
    need = handover.task(node.task)
    able = any(map(need.is_met_by, workers.adverts(draft, consumers).values()))
    if able or not node.queue:
        node.note = None
    else:
        node.note = (
            f"a worker: nobody claims it on queue {node.queue!r}, because no live worker "
            f"with Tsumugi(app) and {need.what} consumes that queue"
        )
    return handover.give_up_on(draft, node, need, lacking=bool(consumers) and not able)


def _seems_lost(draft: Draft, node: NodeRecord, sent_at: float, consumed: bool) -> bool:
    if not node.queue:
        return True
    cell = keys.marker(node.queue)
    draft.need((Backlog(node.queue), cell))
    backlog = draft.peek(Backlog(node.queue))
    if not backlog or not consumed or node.resends >= _RESENDS_BY_MARKER:
        return bool(backlog == 0)
    marked_at, passed_at = json.loads(draft.peek(cell) or "[0, 0]")
    if passed_at > sent_at:
        return True
    if draft.now > marked_at + draft.settings.lease * (1 if passed_at >= marked_at else _SLOWEST):
        draft.read(cell)
        draft.put(cell, dumps([draft.now, passed_at]))
        draft.markers.append(node.queue)
    return False


def marker_passed(draft: Draft, queue: str, sent_at: float) -> None:
    marked_at, passed_at = json.loads(draft.read(keys.marker(queue)) or "[0, 0]")
    draft.put(keys.marker(queue), dumps([marked_at, max(passed_at, sent_at)]))


def queued(draft: Draft, entries: Iterable[Entry]) -> list[NodeRecord]:
    """The nodes that still wait for these entries."""
    entries = list(entries)
    draft.need(c for e in entries for c in (keys.run(e.run_id), keys.node(e.run_id, e.node_id)))
    found = ((draft.locate(entry.run_id, entry.node_id), entry.ticket) for entry in entries)
    return [node for node, ticket in found if node and node.ticket == ticket]


def after_send(draft: Draft, receipts: Sequence[Receipt]) -> None:
    """Stores what the publisher has found out."""
    for message, failure in receipts:
        if failure:
            refused(draft, message.entries, NodeState.FAILED, failure)
    _unsent(draft, [e for message, failure in receipts if not failure for e in message.entries])


def _unsent(draft: Draft, entries: Iterable[Entry]) -> None:
    """The broker was out of reach."""
    for node in queued(draft, entries):
        node.sent_at, node.note = None, "the broker to come back"
        draft.set_timer(node.ref, draft.now + min(draft.settings.lease / 2, 1))


def send_again(draft: Draft, entries: Iterable[Entry]) -> None:
    """For a worker that hands back what it has received and will not run."""
    nodes = queued(draft, entries)
    draft.need(keys.payload(node.run.id, node.id) for node in nodes)
    for node in nodes:
        messages.send(draft, node)


def refused(draft: Draft, entries: Iterable[Entry], state: NodeState, failure: Failure) -> None:
    """The message cannot be sent, or Celery has thrown it away on purpose."""
    for node in queued(draft, entries):
        moves.conclude(draft, node, state, failure)
