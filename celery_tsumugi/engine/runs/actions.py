"""Notes what operators have done, in the commit that does it.

A run keeps its own actions, so they go with it, and a later run of its id has none of them. What
no run can keep, such as a deletion or a pause, stands in one ring for the namespace.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys

MAX_OF_RUN = 100
MAX_IN_RING = 1000


class Action(NamedTuple):
    name: str
    subject: str
    by: str | None
    details: Mapping[str, Any]
    at: float = 0


def note_in_run(draft: Draft, action: Action) -> None:
    cell = keys.run(action.subject, "actions")
    draft.data.assume(cell, None)
    entries = [*json.loads(draft.data.read(cell) or "[]"), _entry(draft, action)]
    draft.data.put(cell, dumps(entries[-MAX_OF_RUN:]))


def of_run(draft: Draft, run_id: str) -> list[Action]:
    entries = json.loads(draft.data.peek(keys.run(run_id, "actions")) or "[]")
    return [Action(*entry[1:]) for entry in entries]


def note_in_ring(draft: Draft, action: Action) -> None:
    count = int(draft.data.read(keys.action()) or 0)
    draft.data.put(keys.action(count % MAX_IN_RING), dumps(_entry(draft, action)))
    draft.data.put(keys.action(), str(count + 1))


def latest_in_ring(draft: Draft, limit: int) -> list[Action]:
    count = int(draft.data.peek(keys.action()) or 0)
    cells = [keys.action(number % MAX_IN_RING) for number in range(count)[::-1][:limit]]
    draft.data.need(cells)
    return [Action(*json.loads(draft.data.peek(cell))[1:]) for cell in cells]


def _entry(draft: Draft, action: Action) -> list[Any]:
    """With the nonce, a commit whose reply was lost is not noted twice."""
    return [draft.nonce, *action._replace(at=draft.now)]
