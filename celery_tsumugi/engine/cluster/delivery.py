"""Watches a queued node until it is claimed, and sends it again if its message is lost.

The node's timer calls `reconcile`. A message is lost if no live worker holds it, and either its
queue is empty or a *probe* that was sent after it, the same way and with the same priority, has
come through. It must look so twice, since workers report late.

A node whose message has not left stays queued with no ``sent_at``, and is sent again by its timer.
"""

import json
from collections.abc import Iterable, Mapping, Sequence

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.cluster import batches, messages, routing, workers
from celery_tsumugi.engine.cluster.messages import SendState
from celery_tsumugi.engine.data import Backlog
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import assignments, transitions
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure, clip
from celery_tsumugi.model.messages import (
    EXPIRED,
    UNKNOWN,
    Declined,
    Deferred,
    Destination,
    Entry,
    Postponed,
    Receipt,
    Result,
    Sent,
)
from celery_tsumugi.model.records import NodeRecord, WorkerLease
from celery_tsumugi.model.states import NodeState

# In leases: the longest wait between two looks, or between two probes.
_SLOWEST = 8
# A broker that keeps no order lets probes overtake, so they are believed only this often.
_RESENDS_BY_PROBE = 3
# In seconds: the pause before an `apply_async` that has declined is asked again.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 60
# An `apply_async` fails its node when it has raised this often in a row, and for a whole lease.
_ERRORS_ALLOWED = 5
_LONGEST_TRANSACTION = 3600


def reconcile(draft: Draft, node: NodeRecord) -> None:
    sending = messages.send_state(draft, node)
    if sending.expires_at is not None and draft.now >= sending.expires_at:
        transitions.fail(draft, node, Failure(EXPIRED))
    elif node.sent_at is None:
        _reconcile_unsent(draft, node, sending)
    elif look_at := _reconcile_sent(draft, node, sending, max(node.sent_at, sending.not_before)):
        draft.timers.set(node.ref, look_at, sending.expires_at)


def _reconcile_sent(
    draft: Draft, node: NodeRecord, sending: SendState, sent_at: float
) -> float | None:
    """Gives the time of the next look, unless the node has moved on."""
    lease, now = draft.settings.lease, draft.now
    destination = _destination(node, sending)
    is_visible = destination.queue or destination.exchange
    # Where nothing can be seen of the queue, only ever longer waits keep copies few.
    delay = lease * (min(2**node.resends, _SLOWEST) if is_visible else 4 ** (node.resends + 1))
    look_at = node.suspected_at + lease / 2 if node.suspected_at else sent_at + delay
    if now < look_at or draft.world.confidence is Confidence.NONE:
        return max(look_at, now + lease / 8)
    live = workers.live(draft)
    if held_until := [w.expires_at for w in live.values() if node.dispatch_id in w.dispatch_ids]:
        node.note = None
        messages.suspect(node, None)
        return max(held_until)
    consumers = {boot: w for boot, w in live.items() if destination.queue in w.queues}
    if _fails_without_worker(draft, node, destination.queue, consumers):
        return None
    backlog = draft.data.peek(Backlog(destination.queue)) if destination.queue else UNKNOWN
    if backlog is None:
        return now + lease / 4
    is_consumed = bool(consumers if destination.queue else live)
    if is_visible and not _seems_lost(draft, node, destination, sent_at, backlog, is_consumed):
        messages.suspect(node, None)
        return now + min(max((now - sent_at) / 2, lease), _SLOWEST * lease)
    if not node.suspected_at:
        messages.suspect(node, now)
        return now + lease / 2
    messages.send_again(draft, node)
    return now + lease


def _destination(node: NodeRecord, sending: SendState) -> Destination:
    if sending.destination is None:
        return Destination(node.queue)
    return Destination.parse(sending.destination)


def _reconcile_unsent(draft: Draft, node: NodeRecord, sending: SendState) -> None:
    if draft.now < sending.ask_at:
        draft.timers.set(node.ref, sending.ask_at)
    elif sending.awaits_commit:
        message = (
            "its task's apply_async waits for a transaction, and no commit was reported within an "
            "hour. If the transaction did commit, resume the run."
        )
        transitions.fail(draft, node, Failure(message))
    elif not sending.waits_for_broker:
        messages.send(draft, node)
    elif draft.data.peek(Backlog(node.queue or draft.settings.scheduler_queue)) is None:
        draft.timers.set(node.ref, draft.now + min(draft.settings.lease / 4, 5))
    else:
        node.note = None
        messages.send(draft, node)


def _fails_without_worker(
    draft: Draft, node: NodeRecord, queue: str, consumers: Mapping[str, WorkerLease]
) -> bool:
    """Says in the node's status why nobody claims it, and in the end fails an unknown task."""
    need = routing.task(node.task)
    if not queue:
        # Nobody can tell who consumes it, so only `discarded` shows that the task is unknown.
        node.note = None
        return False
    able = any(map(need.is_met_by, workers.capabilities_of(draft, consumers).values()))
    if able:
        node.note = None
    else:
        node.note = (
            f"a worker: nobody claims it on queue {queue!r}, because no live worker "
            f"with Tsumugi(app) and {need.what} consumes that queue"
        )
    return routing.give_up_on(draft, node, need, is_lacking=bool(consumers) and not able)


def _seems_lost(
    draft: Draft,
    node: NodeRecord,
    destination: Destination,
    sent_at: float,
    backlog: int,
    is_consumed: bool,
) -> bool:
    if backlog == 0 or not is_consumed:
        return backlog == 0
    if node.resends >= _RESENDS_BY_PROBE:
        # A queue of unknown length is never seen empty, so there probes go on counting, slowly.
        long_after = sent_at + draft.settings.lease * 4**node.resends
        if backlog != UNKNOWN or draft.now < long_after:
            return False
    cell = keys.probe(destination.name)
    marked_at, passed_at = json.loads(draft.data.peek(cell) or "[0, 0]")
    if passed_at > sent_at:
        return True
    if draft.now > marked_at + draft.settings.lease * (1 if passed_at >= marked_at else _SLOWEST):
        draft.data.read(cell)
        draft.data.put(cell, dumps([draft.now, passed_at]))
        draft.effects.probes.append(destination.name)
    return False


def probe_passed(draft: Draft, queue: str, sent_at: float) -> None:
    """``queue`` may be the name of any `Destination`."""
    marked_at, passed_at = json.loads(draft.data.read(keys.probe(queue)) or "[0, 0]")
    draft.data.put(keys.probe(queue), dumps([marked_at, max(passed_at, sent_at)]))


def queued(draft: Draft, entries: Iterable[Entry]) -> list[NodeRecord]:
    """The nodes that still wait for these entries."""
    entries = list(entries)
    draft.data.need(
        c for e in entries for c in (keys.run(e.run_id), keys.node(e.run_id, e.node_id))
    )
    found = (
        (draft.records.locate(entry.run_id, entry.node_id), entry.dispatch_id) for entry in entries
    )
    return [node for node, dispatch_id in found if node and node.dispatch_id == dispatch_id]


def after_send(draft: Draft, receipts: Sequence[Receipt]) -> None:
    """Stores what the publisher has found out."""
    entries = [entry for receipt in receipts for entry in receipt.message.entries]
    draft.data.need(
        cell
        for run_id, node_id, *_ in entries
        for cell in (keys.run(run_id), keys.node(run_id, node_id), keys.send_state(run_id, node_id))
    )
    for message, result in receipts:
        for node in queued(draft, message.entries):
            _note_result(draft, node, result)


def _note_result(draft: Draft, node: NodeRecord, result: Result) -> None:
    sending = messages.send_state(draft, node)
    sending.awaits_commit = isinstance(result, Deferred)
    if isinstance(result, Failure):
        transitions.fail(draft, node, result)
    elif isinstance(result, Sent):
        _note_sent(draft, node, result, sending.expires_at)
    elif isinstance(result, Declined):
        _note_declined(draft, node, result, sending)
    elif isinstance(result, Deferred):
        what = f"a transaction to commit: the apply_async of {node.task!r} waits"
        _hold(draft, node, sending, _LONGEST_TRANSACTION, what)
    elif isinstance(result, Postponed):
        messages.set_sent(node, None)
        draft.timers.set(node.ref, draft.now)
    else:
        _hold(draft, node, sending, min(draft.settings.lease / 2, 1), "the broker to come back")


def _note_sent(draft: Draft, node: NodeRecord, sent: Sent, expires_at: float | None) -> None:
    now = draft.now
    if expires_at is None and sent.expires_in is not None:
        expires_at = now + sent.expires_in
    sending = SendState(
        node.dispatch_id, sent.destination.name, sent.due_in and now + sent.due_in, expires_at
    )
    messages.set_send_state(draft, node, sending)
    node.note, sent_at = None, node.sent_at or now
    messages.set_sent(node, sent_at)
    draft.timers.set(node.ref, sent_at + draft.settings.lease, expires_at)


def _note_declined(draft: Draft, node: NodeRecord, declined: Declined, sending: SendState) -> None:
    now = draft.now
    sending.declined_since = sending.declined_since or now
    if declined.error:
        sending.errors += 1
        sending.failing_since = sending.failing_since or now
        has_lasted = now >= sending.failing_since + draft.settings.lease
        if has_lasted and sending.errors >= _ERRORS_ALLOWED:
            transitions.fail(draft, node, declined.error)
            return
    else:
        sending.errors, sending.failing_since = 0, None
    pause = min(max((now - sending.declined_since) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
    # Nodes that wait for one lock must not all ask at the same moment.
    what = f"the apply_async of {node.task!r}, which {clip(declined.reason, 300)}"
    _hold(draft, node, sending, pause * (1 + draft.chance(node.id) / 2), what)
    # Its siblings may have other keys.
    places.free_window_slot(draft, node)


def _hold(
    draft: Draft, node: NodeRecord, sending: SendState, seconds: float, waiting_for: str
) -> None:
    """Notes that the message has not left, and when to look at it again."""
    node.note, sending.ask_at = waiting_for, draft.now + seconds
    messages.set_sent(node, None)
    messages.set_send_state(draft, node, sending)
    draft.timers.set(node.ref, sending.ask_at)


def send_again(draft: Draft, entries: Iterable[Entry]) -> None:
    """For a worker that has received their message, and will run none of them."""
    for node in _with_payloads(draft, queued(draft, entries)):
        messages.send(draft, node)


def hand_back(
    draft: Draft, entries: Sequence[Entry], *, are_short: bool = False, may_share: bool = True
) -> None:
    """Sends what a process has held and will not run. It and its main process may both ask."""
    held = {entry.dispatch_id: NodeRecord.unpack(entry.node_record).sent_at for entry in entries}
    nodes = [n for n in queued(draft, entries) if n.sent_at == held[n.dispatch_id or ""]]
    for node in _with_payloads(draft, nodes):
        options = assignments.options_of(draft, node)
        batch = batches.size(draft, node, options) if are_short else None
        messages.send(draft, node, batch if may_share else 1)


def to_hand_back(entry: Entry) -> Entry:
    """Cuts an entry down to what `hand_back` needs."""
    sent = NodeRecord(sent_at=NodeRecord.parse(entry.node_record).get("sent_at"))
    return Entry(*entry[:3], run_record="", node_record=sent.pack())


def _with_payloads(draft: Draft, nodes: Sequence[NodeRecord]) -> Sequence[NodeRecord]:
    draft.data.need(cell(n.run.id, n.id) for n in nodes for cell in (keys.payload, keys.send_state))
    return nodes


def discarded(draft: Draft, entries: Sequence[Entry]) -> None:
    """A worker lacked the message's task. If all on its queue do, the node fails in the end."""
    if not (nodes := queued(draft, entries)):
        return
    need = routing.task(nodes[0].task)
    queue = _destination(nodes[0], messages.send_state(draft, nodes[0])).queue
    is_lacking = not routing.is_live(draft, need, queue)
    for node in nodes:
        routing.give_up_on(draft, node, need, is_lacking=is_lacking)
    if not is_lacking:
        send_again(draft, entries)


def refused(draft: Draft, entries: Iterable[Entry], state: NodeState, failure: Failure) -> None:
    """Ends nodes whose message cannot be sent, or was thrown away by Celery on purpose."""
    for node in queued(draft, entries):
        transitions.fail(draft, node, failure, state=state)
