"""Remembers that a task's ``apply_async`` override has let a node's message through.

Such an override often takes a lock, which a hook releases when the body has ended. Until then the
lock is the node's own, however many messages the node needs: after a lost message, a lost worker, a
retry or a sleep. An *approval* is stored from the moment that the override agrees until those hooks
have run, so that the node is not made to wait for itself.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.cluster import delivery, workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import history
from celery_tsumugi.model import keys
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState


@dataclass
class Approval:
    task_id: str
    # A digest of the arguments that the override was given.
    arguments: str
    # What marks the lock as this node's, where that can be read.
    lock: str | None = None
    # What the override made of the arguments and options. None if that cannot be stored.
    call: str | None = None
    retries: int = 0
    # While a body runs under it: the attempt's token, worker boot, dispatch id and start.
    body: Mapping[str, Any] = field(default_factory=dict)


def standing(draft: Draft, entry: Entry) -> tuple[NodeRecord | None, Approval | None]:
    """Gives the node if it still waits for this entry, and its approval if that is unused."""
    draft.data.need(
        (keys.approval(entry.run_id, entry.node_id), keys.node(entry.run_id, entry.node_id))
    )
    for node in delivery.queued(draft, [entry]):
        approval = _read(draft, entry.run_id, entry.node_id)
        return node, approval if approval and _is_unused(draft, node, approval) else None
    return None, None


def grant(draft: Draft, entry: Entry, approval: Approval) -> bool:
    """Stores the approval. Gives False if the node no longer waits for this entry."""
    for node in delivery.queued(draft, [entry]):
        node.note = None
        _write(draft, node, approval)
        return True
    return False


def begin(draft: Draft, claimed: NodeRecord, fallback: Approval) -> None:
    """Marks the approval as in use. The sender may have stored none, and then ``fallback`` is."""
    draft.data.need(cell(claimed.run.id, claimed.id) for cell in (keys.node, keys.approval))
    node = draft.records.locate(claimed.run.id, claimed.id)
    if node is None or node.token != claimed.token:
        return
    approval = _read(draft, node.run.id, node.id) or fallback
    boot, dispatch_id = node.holder[:2] if node.holder else ("", "")
    approval.body = {
        "token": node.token,
        "boot": boot,
        "dispatch_id": dispatch_id,
        "since": draft.now,
    }
    _write(draft, node, approval)


def end(draft: Draft, run_id: str, node_id: str, token: str, *, hooks_ran: bool) -> None:
    """Ends the use of the approval, even by an attempt that was given up: its hooks have run."""
    approval = _read(draft, run_id, node_id)
    if approval and approval.body.get("token") == token:
        approval.body = {}
        draft.data.put(
            keys.approval(run_id, node_id), None if hooks_ran else dumps(asdict(approval))
        )


def take_abandoned(draft: Draft, run_id: str, node_id: str) -> tuple[Approval, str] | None:
    """Deletes the approval of a node that has ended without its hooks. Gives it and the payload."""
    if (approval := _read(draft, run_id, node_id)) is None:
        return None
    node = draft.records.locate(run_id, node_id)
    # A stalled node's body may be running on a worker that is only cut off.
    if not node or not node.finished or node.state is NodeState.STALLED:
        return None
    if not _is_unused(draft, node, approval):
        return None
    draft.data.put(keys.approval(run_id, node_id), None)
    return approval, values.whole_payload(draft, node)


def _is_unused(draft: Draft, node: NodeRecord, approval: Approval) -> bool:
    """Tells whether no body runs under the approval, and no hook has released its lock."""
    if not (body := approval.body):
        return True
    for last in history.parse(draft.data.peek(keys.history(node.run.id, node.id)))[-1:]:
        if last.outcome == "lost":
            return True
        # At a hard time limit, Celery's main process calls the hooks.
        if (last.error or "").startswith("TimeLimitExceeded"):
            return False
    record = workers.lease_of(draft, body["boot"], exact=False)
    if record is None or record.expires_at <= draft.now:
        return True
    return (
        record.seen_at > body["since"] + record.lease / 2
        and body["dispatch_id"] not in record.dispatch_ids
    )


def _read(draft: Draft, run_id: str, node_id: str) -> Approval | None:
    if (text := draft.data.read(keys.approval(run_id, node_id))) is None:
        return None
    stored = json.loads(text)
    return Approval(**{each.name: stored[each.name] for each in fields(Approval)})


def _write(draft: Draft, node: NodeRecord, approval: Approval) -> None:
    draft.data.put(keys.approval(node.run.id, node.id), dumps(asdict(approval)))
