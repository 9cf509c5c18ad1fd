"""What is known of a queued node's message beyond its record. An ordinary node has none of it."""

import json
from dataclasses import asdict, dataclass, fields

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord


@dataclass
class Posting:
    # What was stored for another ticket no longer counts.
    ticket: str | None
    # The name of the `Track` that the message took, unless that is simply the node's queue.
    track: str | None = None
    not_before: float = 0
    expires_at: float | None = None
    # While the task's `apply_async` holds the message back.
    declined_since: float | None = None
    ask_at: float = 0
    errors: int = 0
    failing_since: float | None = None
    awaits_commit: bool = False


def read(draft: Draft, node: NodeRecord) -> Posting:
    return _parse(node, draft.peek(keys.posting(node.run.id, node.id)))


def if_known(draft: Draft, node: NodeRecord) -> Posting | None:
    """Costs no read. A rule that sends a message again has read it, and a new ticket has none."""
    text = draft.known.get(keys.posting(node.run.id, node.id))
    return _parse(node, text) if text else None


def write(draft: Draft, node: NodeRecord, posting: Posting) -> None:
    draft.put(keys.posting(node.run.id, node.id), dumps(asdict(posting)))


def _parse(node: NodeRecord, text: str | None) -> Posting:
    stored = json.loads(text) if text else {}
    if not stored or stored["ticket"] != node.ticket:
        return Posting(node.ticket)
    return Posting(**{each.name: stored[each.name] for each in fields(Posting)})
