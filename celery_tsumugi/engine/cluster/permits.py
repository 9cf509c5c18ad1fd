"""Remembers that a task's ``apply_async`` override has let a node's message through.

Such an override often takes a lock, which a hook releases when the body has ended. Until then the
lock is the node's own, however many messages the node needs: after a lost message, a lost worker, a
retry or a sleep. A *permit* is stored from the moment that the override agrees until those hooks
have run, so that the node is not made to wait for itself.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.cluster import delivery, workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import history
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Entry
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState


@dataclass
class Permit:
    task_id: str
    # A digest of the arguments that the override was given.
    arguments: str
    # What marks the lock as this node's, where that can be read.
    lock: str | None = None
    # What the override made of the arguments and options. None if that cannot be stored.
    call: str | None = None
    retries: int = 0
    # While a body runs under it: the attempt's token, worker boot, ticket and start.
    body: Mapping[str, Any] = field(default_factory=dict)


def standing(draft: Draft, entry: Entry) -> tuple[NodeRecord | None, Permit | None]:
    """The node if it still waits for this entry, and its permit if no body is using that."""
    draft.need((keys.permit(entry.run_id, entry.node_id), keys.node(entry.run_id, entry.node_id)))
    for node in delivery.queued(draft, [entry]):
        permit = _read(draft, entry.run_id, entry.node_id)
        return node, permit if permit and _is_unused(draft, node, permit) else None
    return None, None


def grant(draft: Draft, entry: Entry, permit: Permit) -> bool:
    """False if the node no longer waits for this entry."""
    for node in delivery.queued(draft, [entry]):
        node.note = None
        _write(draft, node, permit)
        return True
    return False


def begin(draft: Draft, claimed: NodeRecord, fallback: Permit) -> None:
    """The sender stores no permit if it cannot reach the store, and neither did version 0.1.0."""
    draft.need(cell(claimed.run.id, claimed.id) for cell in (keys.node, keys.permit))
    node = draft.locate(claimed.run.id, claimed.id)
    if node is None or node.token != claimed.token:
        return
    permit = _read(draft, node.run.id, node.id) or fallback
    boot, ticket = node.holder[:2] if node.holder else ("", "")
    permit.body = {"token": node.token, "boot": boot, "ticket": ticket, "since": draft.now}
    _write(draft, node, permit)


def end(draft: Draft, run_id: str, node_id: str, token: str, *, hooks_ran: bool) -> None:
    """Also counts for an attempt that was given up, since its hooks run all the same."""
    permit = _read(draft, run_id, node_id)
    if permit and permit.body.get("token") == token:
        permit.body = {}
        draft.put(keys.permit(run_id, node_id), None if hooks_ran else dumps(asdict(permit)))


def take_abandoned(draft: Draft, run_id: str, node_id: str) -> tuple[Permit, str] | None:
    """Deletes the permit of a node that has ended without its hooks. Gives it, and the payload."""
    if (permit := _read(draft, run_id, node_id)) is None:
        return None
    node = draft.locate(run_id, node_id)
    # A stalled node's body may be running on a worker that is only cut off.
    if not node or not node.finished or node.state is NodeState.STALLED:
        return None
    if not _is_unused(draft, node, permit):
        return None
    draft.put(keys.permit(run_id, node_id), None)
    return permit, draft.peek(keys.payload(run_id, node_id))


def _is_unused(draft: Draft, node: NodeRecord, permit: Permit) -> bool:
    """No body is running under it, and no hook has released its lock."""
    if not (body := permit.body):
        return True
    for last in history.parse(draft.peek(keys.history(node.run.id, node.id)))[-1:]:
        if last.outcome == "lost":
            return True
        # At a hard time limit, Celery's main process calls the hooks.
        if (last.error or "").startswith("TimeLimitExceeded"):
            return False
    pulse = workers.pulse_of(draft, body["boot"], exact=False)
    if pulse is None or pulse.expires_at <= draft.now:
        return True
    return pulse.seen_at > body["since"] + pulse.lease / 2 and body["ticket"] not in pulse.tickets


def _read(draft: Draft, run_id: str, node_id: str) -> Permit | None:
    if (text := draft.read(keys.permit(run_id, node_id))) is None:
        return None
    stored = json.loads(text)
    return Permit(**{each.name: stored[each.name] for each in fields(Permit)})


def _write(draft: Draft, node: NodeRecord, permit: Permit) -> None:
    draft.put(keys.permit(node.run.id, node.id), dumps(asdict(permit)))
