"""Stores a fan-out's items as children, chunk by chunk and under a claim.

The scheduler calls `over` outside any commit, so that a refused commit does not call it again, and
hands each chunk to `stage`. A listing that is cancelled, refused or lost deletes its chunks.

After a resume with a corrected input, the items are listed once more. That makes no children, and
only gives the failed ones their new arguments.
"""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from celery_tsumugi.engine.children import parents, staging
from celery_tsumugi.engine.cluster import holders
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft, Expansion
from celery_tsumugi.engine.nodes import assignments, callbacks, transitions
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.engine.world import CallbackError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind, NodeShape
from celery_tsumugi.model.states import NodeState

_Pairs = Sequence[tuple[NodeRecord, Job]]


def begin(draft: Draft, node: NodeRecord, shape: NodeShape, inputs: Inputs) -> None:
    # A worker of 0.1.0 lists the items anew once the node is due.
    transitions.begin_waiting(draft, node, draft.now + draft.settings.callback_seconds)
    callbacks.claim(draft, node)
    node.note = "its items to be listed"
    draft.effects.expansions.append(
        Expansion(node.ref, node.token or "", node.run.flow, shape, inputs)
    )


def stage(
    draft: Draft, work: Expansion, number: int, chunk: Sequence[Job], count: int, *, last: bool
) -> bool:
    """Tells whether to go on. ``count`` is the number of items so far, with this chunk."""
    if (node := holders.held(draft, work.ref.owner, work.ref.part, work.token)) is None:
        return False
    if node.work_done:
        return _reassign(draft, node, chunk, count, last=last)
    if node.chunks > number:
        # An earlier try has landed, though its reply was lost.
        return True
    if not lifecycle.has_room(draft, node.run, count):
        staging.abandon(draft, node)
        transitions.end_work(
            draft, node, NodeState.FAILED, Failure(lifecycle.too_many_nodes(draft))
        )
        return False
    if chunk:
        staging.stage(draft, node, chunk)
    if last:
        parents.seal(draft, node, count)
        transitions.end_work(draft, node, NodeState.COMPLETED)
    else:
        _renew(draft, node)
    return not last


def _renew(draft: Draft, node: NodeRecord) -> None:
    """Each chunk restarts the time that the callbacks have."""
    holders.renew(draft, node)
    transitions.set_due(node, draft.now + draft.settings.callback_seconds)


def is_outdated(draft: Draft, node: NodeRecord) -> bool:
    cell = keys.outdated(node.run.id, node.id)
    return node.kind is Kind.FAN_OUT and draft.data.peek(cell) is not None


def _find_repeat(
    draft: Draft, node: NodeRecord, pairs: _Pairs, again: _Pairs
) -> tuple[str, str] | None:
    """Finds a failed child that would get what a sibling had, and has done.

    The two may be in any chunks, so each is noted under its arguments. A note counts only for the
    listing whose token it has.
    """
    done = [(child, job) for child, job in pairs if child.work_done]
    old = each([keys.payload(node.run.id, child.id) for child, _ in done], draft.data.peek)
    sides = [
        ("had", child.id, text)
        for (child, job), text in zip(done, old, strict=True)
        if text and text != job.text
    ]
    sides += [("gets", child.id, job.text) for child, job in again]
    digests = (sha256(text.encode(errors="surrogatepass")).hexdigest() for _, _, text in sides)
    cells = [keys.moved(node.run.id, node.id, digest[:32]) for digest in digests]
    draft.data.need(cells)
    for (side, child_id, _), cell in zip(sides, cells, strict=True):
        note: dict[str, Any] = json.loads(draft.data.peek(cell) or "{}")
        note = (note if note.get("token") == node.token else {"token": node.token}) | {
            side: child_id
        }
        if "had" in note and "gets" in note:
            return note["gets"], note["had"]
        draft.data.put(cell, json.dumps(note))
    return None


def _reassign(
    draft: Draft, node: NodeRecord, chunk: Sequence[Job], count: int, *, last: bool
) -> bool:
    run, ids = node.run, [node.child_id(job.key) for job in chunk]
    draft.data.need(keys.node(run.id, child_id) for child_id in ids)
    children = [child for child_id in ids if (child := draft.records.find(run, child_id))]
    if len(children) < len(ids) or (last and count != node.children):
        message = (
            "the corrected input gives this fan-out other items than it has. To run all the new "
            f"ones, resume with that input and from_node={node.id!r}."
        )
        transitions.fail(draft, node, Failure(message))
        return False
    pairs = list(zip(children, chunk, strict=True))
    again = [(child, job) for child, job in pairs if child.is_broken and not child.work_done]
    if repeat := _find_repeat(draft, node, pairs, again):
        message = (
            f"the corrected input has moved this fan-out's items: {repeat[0]!r} would get the "
            f"arguments that {repeat[1]!r} has completed with. Keep each item in its place."
        )
        transitions.fail(draft, node, Failure(message))
        return False
    for child, job in again:
        assignments.assign(draft, child, job)
    if last:
        draft.data.put(keys.outdated(run.id, node.id), None)
        parents.retry_failed(draft, node)
    else:
        _renew(draft, node)
    return not last


def fail(draft: Draft, work: Expansion, error: CallbackError) -> None:
    if node := holders.held(draft, work.ref.owner, work.ref.part, work.token):
        staging.abandon(draft, node)
        transitions.fail(draft, node, error.failure, error.__cause__)


def give_way(draft: Draft, work: Expansion, refusal: str) -> None:
    """Gives up a listing that a full store refuses, since its chunks may be what has filled it."""
    draft.data.transaction.frees_space = True
    if node := holders.held(draft, work.ref.owner, work.ref.part, work.token):
        staging.abandon(draft, node)
        if failure := callbacks.lose(node, f"the store refused the fan-out's items ({refusal})"):
            transitions.fail(draft, node, failure)
        elif not node.stale_chunks:
            draft.timers.set(node.ref, draft.now + draft.settings.fallback_delay)
