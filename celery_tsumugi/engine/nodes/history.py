"""Counts a node's attempts, and keeps a list of those that did not succeed."""

import json

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.records import Attempt, NodeRecord
from celery_tsumugi.model.transaction import Cell

# The first attempt and the latest ones.
MAX_HISTORY = 50


def parse(text: str | None) -> list[Attempt]:
    return list(map(Attempt._make, json.loads(text))) if text else []


def begin(draft: Draft, node: NodeRecord, hostname: str) -> None:
    """Counts a new attempt, unless the node goes on with one, as it does after a sleep."""
    node.worker = hostname
    if node.attempt_at is None:
        node.attempts += 1
        node.attempt_at = draft.now
        if node.run.epoch:
            draft.data.put(epoch_cell(node, node.attempts), str(node.run.epoch))


def epoch_cell(node: NodeRecord, number: int) -> Cell:
    """Says in which epoch an attempt began, if not in the first. 0.1.0 can read no longer entry."""
    return keys.attempt_epoch(node.run.id, node.id, 0 if number == 1 else 1 + number % MAX_HISTORY)


def archive(
    draft: Draft, node: NodeRecord, outcome: str, failure: Failure | None, ended_at: float | None
) -> None:
    """Moves the present attempt from the node's record into its history."""
    if node.attempt_at is None:
        return
    cell = keys.history(node.run.id, node.id)
    if node.attempts == 1:
        draft.data.assume(cell, None)
    attempts = parse(draft.data.read(cell))
    error = failure.text if failure else None
    attempts.append(Attempt(node.attempts, outcome, node.worker, node.attempt_at, ended_at, error))
    del attempts[1 : max(1, len(attempts) - MAX_HISTORY + 1)]
    draft.data.put(cell, dumps(attempts))
    node.attempt_at = None
