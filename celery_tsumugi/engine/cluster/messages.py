"""Puts a queued node in the draft's outbox, and turns the outbox into messages."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

from celery_tsumugi.engine.cluster import send_states
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Entry, Message
from celery_tsumugi.model.records import NodeRecord


def send(draft: Draft, node: NodeRecord) -> None:
    node.sent_at, node.suspected_at = draft.now, None
    draft.outbox[node.ref] = node, draft.peek(keys.payload(node.run.id, node.id))
    draft.set_timer(node.ref, draft.now + draft.settings.lease)


def of(draft: Draft) -> Iterator[Message]:
    """Of a sealed draft."""
    batches: dict[object, list[tuple[NodeRecord, str]]] = {}
    for ref, (node, payload) in draft.outbox.items():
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
            expires_in = _expires_in(draft, batch[0][0])
            yield Message(first.task, first.queue, batch[0][1], headers, entries, expires_in)


def _expires_in(draft: Draft, node: NodeRecord) -> float | None:
    send_state = send_states.if_known(draft, node)
    return (
        max(send_state.expires_at - draft.now, 0) if send_state and send_state.expires_at else None
    )


def _entry(draft: Draft, node: NodeRecord) -> Entry:
    run_id = node.run.id
    records = draft.text_of(keys.run(run_id)), draft.text_of(keys.node(run_id, node.id))
    return Entry(run_id, node.id, node.dispatch_id or "", *records)
