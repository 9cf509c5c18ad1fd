"""Pausing and unpausing a task. Both tell whether they changed anything.

A pause's score in the set of pauses is its revision, which tells it from a later pause of the task.
"""

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys


def pause(draft: Draft, task: str) -> bool:
    # Small enough for every store to keep it exactly.
    own = int(digest(draft.nonce)[:10], 16)
    if (score := draft.data.read(keys.paused(task))) is not None:
        # An earlier try of this commit may have got no reply.
        return bool(score == own)
    lanes.set_paused(draft, task, True)
    draft.data.insert(*keys.paused(task), own)
    return True


def unpause(draft: Draft, task: str, if_revision: str | None) -> bool:
    if (score := draft.data.read(keys.paused(task))) is None:
        return draft.in_doubt
    if if_revision not in (None, revision(score)):
        return False
    lanes.set_paused(draft, task, False)
    return True


def revision(score: float) -> str:
    return f"{int(score):x}"
