"""Notes the messages that a commit sends, and builds them once it has landed.

Nothing is published before the commit. A message that then fails to leave is made up for by the
timer that was set with it.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import islice
from typing import Any

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.draft import Draft, Outgoing
from celery_tsumugi.engine.world import Definitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.messages import Entry, Message
from celery_tsumugi.model.node_fields import Claimable
from celery_tsumugi.model.records import NodeRecord

_FOR_A_WHOLE_MESSAGE = "priority", "time_limit", "soft_time_limit"


def send(draft: Draft, node: NodeRecord, batch: int | None = None) -> None:
    """By default it shares a message only if its fan-out has a `batch`."""
    node.sent_at, node.suspected_at = draft.now, None
    batch = batch or (node.fan_out.batch if node.fan_out else 1)
    draft.effects.outbox[node.ref] = Outgoing(node, values.payload_of(draft, node), batch)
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
    alike: dict[object, list[Outgoing]] = {}
    for ref, each in draft.effects.outbox.items():
        may_share = each.batch > 1 and not draft.effects.made.get(ref)
        alike.setdefault(_likeness(draft, each.node) if may_share else ref, []).append(each)
    for queued in alike.values():
        remaining = iter(queued)
        for first in remaining:
            yield _shared_by(draft, [first, *islice(remaining, first.batch - 1)])


def _shared_by(draft: Draft, batch: Sequence[Outgoing]) -> Message:
    node, payload, _ = batch[0]
    message = for_node(draft.definitions, node, payload)
    return message._replace(
        entries=[_entry(draft, each.node) for each in batch],
        expires_in=_expires_in(draft, node, (message.options or {}).get("expires")),
        split=(lambda: [_shared_by(draft, [each]) for each in batch]) if batch[1:] else None,
        call=draft.effects.made.get(node.ref),
    )


def for_node(definitions: Definitions, node: NodeRecord, payload: str) -> Message:
    """Its entry lacks the records, which only a message that leaves the process needs."""
    entries = [Entry(node.run.id, node.id, node.dispatch_id or "", "", "")]
    options = celery_options(definitions, node) or None
    head = node.task, node.queue, payload, node.run.headers, entries
    return Message(*head, task_id=node.message_id, options=options, under=node.run.under)


def _likeness(draft: Draft, node: NodeRecord) -> object:
    """What is the same for all the nodes of a message."""
    if node.fan_out:
        return node.run.id, node.fan_out.id, node.queue
    options = celery_options(draft.definitions, node)
    return node.run.id, node.task, node.queue, *map(options.get, _FOR_A_WHOLE_MESSAGE)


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

    @property
    def waits_for_broker(self) -> bool:
        """Whether an outage has kept the message back. One that was postponed has no `ask_at`."""
        return bool(self.ask_at) and self.declined_since is None and not self.awaits_commit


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
