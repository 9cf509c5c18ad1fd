"""Lists the runs that were stored long after their `created_at`.

The indexes have runs in the order of their commits, but a run's time is taken before its commit.
All runs but those listed here were stored within `LATE` of it, so a time leads to a position.
"""

from collections.abc import Sequence

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Like, Member, Next, Range

LATE = 1.0
_CHECKED = 10


def of_commit(draft: Draft, now: float) -> list[str]:
    """``now`` is a time after the commit."""
    if now - draft.now <= LATE:
        return []
    members = draft.data.transaction.members.items()
    return [m.name for m, score in members if m.key == keys.index() and isinstance(score, Next)]


def note(draft: Draft, run_ids: Sequence[str]) -> None:
    """Also drops the oldest entries if 0.1.0, which does not know them, has deleted their runs."""
    oldest = dict(draft.data.peek(Range(keys.LATE_STARTS, _CHECKED)))
    members = [Member(keys.index(), run_id) for run_id in (*oldest, *run_ids)]
    draft.data.need(members)
    for member in members:
        if draft.data.read(member) is None:
            draft.data.remove(keys.LATE_STARTS, member.name)
        elif member.name in run_ids:
            draft.data.insert(keys.LATE_STARTS, member.name, Like(keys.index()))
