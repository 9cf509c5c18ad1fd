"""Notes the messages that a commit sends, and builds them once it has landed.

Nothing is published before the commit. A message that then fails to leave is made up for by the
timer that was set with it.
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, fields
from itertools import islice
from typing import Any

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Definitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.messages import Entry, Message
from celery_tsumugi.model.node_fields import Claimable
from celery_tsumugi.model.records import NodeRecord


def send(draft: Draft, node: NodeRecord) -> None:
    node.sent_at, node.suspected_at = draft.now, None
    draft.effects.outbox[node.ref] = node, values.payload_of(draft, node)
    draft.timers.set(node.ref, draft.now + draft.settings.lease)


def send_again(draft: Draft, node: NodeRecord) -> None:
    """Replaces a message that was lost."""
    node.resends += 1
    send(draft, node)


def send_advance(draft: Draft, subject: Claimable, queue: str, *, again: bool = False) -> None:
    subject.advance_sent, subject.sent_at = True, draft.now
    subject.resends += again
    draft.effects.advances[subject.ref] = queue


def set_sent(subject: Claimable, time: float | None) -> None:
    """None says that no message is on its way."""
    subject.sent_at = time


def suspect(node: NodeRecord, since: float | None) -> None:
    node.suspected_at = since


def of(draft: Draft) -> Iterator[Message]:
    """Builds the messages of a sealed draft. The children of one batch share one."""
    batches: dict[object, list[tuple[NodeRecord, str]]] = {}
    for ref, (node, payload) in draft.effects.outbox.items():
        fan_out = node.fan_out
        together = (node.run.id, fan_out.id, node.queue) if fan_out and fan_out.batch > 1 else ref
        batches.setdefault(together, []).append((node, payload))
    for queued in batches.values():
        first = queued[0][0]
        size = first.fan_out.batch if first.fan_out else 1
        remaining = iter(queued)
        while batch := list(islice(remaining, size)):
            entries = [_entry(draft, node) for node, _ in batch]
            # Signal handlers and tasks may change them.
            headers = first.run.headers and deepcopy(first.run.headers)
            node, payload = batch[0]
            options = celery_options(draft.definitions, node)
            expires_in = _expires_in(draft, node, options.get("expires"))
            parts = [(each.message_id, text) for each, text in batch] if batch[1:] else ()
            head = first.task, first.queue, payload, headers, entries
            yield Message(*head, expires_in, node.message_id, options or None, parts)


def celery_options(definitions: Definitions, node: NodeRecord) -> dict[str, Any]:
    """Merges those of the performer, of the flow's node and of this node alone."""
    policy = definitions.policy(node.task) if node.policy is None else node.policy
    declared = node.declared or node.fan_out
    merged: dict[str, Any] = {}
    for options in policy, declared and declared.options, node.options:
        if options and "celery_options" in options:
            merged |= options["celery_options"]
    return merged


def _entry(draft: Draft, node: NodeRecord) -> Entry:
    run_id = node.run.id
    records = (
        draft.records.text_of(keys.run(run_id)),
        draft.records.text_of(keys.node(run_id, node.id)),
    )
    return Entry(run_id, node.id, node.dispatch_id or "", *records)


@dataclass
class SendState:
    """What is known of a queued node's message beyond its record. An ordinary node has none."""

    # What was stored for another dispatch id no longer counts.
    dispatch_id: str | None
    # The name of the `Destination` that the message took, unless that is simply the node's queue.
    destination: str | None = None
    not_before: float = 0
    expires_at: float | None = None
    # While the task's `apply_async` holds the message back.
    declined_since: float | None = None
    ask_at: float = 0
    errors: int = 0
    failing_since: float | None = None
    awaits_commit: bool = False


def send_state(draft: Draft, node: NodeRecord) -> SendState:
    return _parse_state(node, draft.data.peek(keys.send_state(node.run.id, node.id)))


def _expires_in(draft: Draft, node: NodeRecord, expires: object) -> float | None:
    """Costs no read. A rule that sends a message again has read it; a first sending has none."""
    if node.role and isinstance(expires, int | float):
        # As in Celery, it counts from the call, through a countdown and through retries.
        return max((node.created_at or 0) + expires - draft.now, 0)
    text = draft.data.known.get(keys.send_state(node.run.id, node.id))
    expires_at = _parse_state(node, text).expires_at if text else None
    return max(expires_at - draft.now, 0) if expires_at else None


def set_send_state(draft: Draft, node: NodeRecord, sending: SendState) -> None:
    draft.data.put(keys.send_state(node.run.id, node.id), dumps(asdict(sending)))


def _parse_state(node: NodeRecord, text: str | None) -> SendState:
    stored = json.loads(text) if text else {}
    if not stored or stored["dispatch_id"] != node.dispatch_id:
        return SendState(node.dispatch_id)
    return SendState(**{each.name: stored[each.name] for each in fields(SendState)})
