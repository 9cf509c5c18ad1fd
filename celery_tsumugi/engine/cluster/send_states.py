"""What is known of a queued node's message beyond its record. An ordinary node has none of it."""

import json
from dataclasses import asdict, dataclass, fields

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord


@dataclass
class SendState:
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


def read(draft: Draft, node: NodeRecord) -> SendState:
    return _parse(node, draft.data.peek(keys.send_state(node.run.id, node.id)))


def expires_in(draft: Draft, node: NodeRecord) -> float | None:
    """Costs no read. A rule that sends a message again has read it; a first sending has none."""
    text = draft.data.known.get(keys.send_state(node.run.id, node.id))
    expires_at = _parse(node, text).expires_at if text else None
    return max(expires_at - draft.now, 0) if expires_at else None


def write(draft: Draft, node: NodeRecord, sending: SendState) -> None:
    draft.data.put(keys.send_state(node.run.id, node.id), dumps(asdict(sending)))


def _parse(node: NodeRecord, text: str | None) -> SendState:
    stored = json.loads(text) if text else {}
    if not stored or stored["dispatch_id"] != node.dispatch_id:
        return SendState(node.dispatch_id)
    return SendState(**{each.name: stored[each.name] for each in fields(SendState)})
