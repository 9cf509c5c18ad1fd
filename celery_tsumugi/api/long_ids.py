"""Finds a deep node by the id that spells out its path, though it is stored under a short one."""

from bisect import bisect_left
from functools import reduce

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys, node_ids


def stored_id(draft: Draft, run_id: str, given: str) -> str:
    """Also takes a short id with more keys after it. The node need not exist."""
    if node_ids.level(given) <= node_ids.DEEP or not given.isprintable():
        return given
    parts = given.split(":")

    def is_missing(count: int) -> bool:
        return draft.data.peek(keys.node(run_id, ":".join(parts[:count]))) is None

    kept = 3 if node_ids.is_short(given) else node_ids.DEEP + 1
    if not node_ids.is_short(given) and not is_missing(kept + 1):
        # Release 0.1.0 has stored long ids, down to some level.
        kept += bisect_left(range(kept + 1, len(parts) + 1), True, key=is_missing)
    return reduce(node_ids.child, parts[kept:], ":".join(parts[:kept]))
