"""Tells a pool process which task ids may be revoked. Celery keeps them in the main process alone.

Each id marks one byte of shared memory. Two ids may share a byte, so a mark only sends a node
through the broker, where Celery's own check decides.
"""

import mmap
from collections.abc import Iterable
from functools import cache
from zlib import crc32

from celery_tsumugi import compat

_SIZE = 2**20
# The byte after those, which the first id marks. Most workers never revoke.
_ANY = _SIZE
# Celery forgets old ids, so after this many the marks are made anew.
_MOST_MARKS = 100_000

_marks: mmap.mmap | None = None
_count = 0


@cache
def share() -> None:
    """Is called before the pool starts."""
    global _marks
    _marks = mmap.mmap(-1, _SIZE + 1)
    _mark(compat.revoked_ids())
    compat.after_revoking(_mark)


def are_any() -> bool:
    return _marks is not None and _marks[_ANY] == 1


def may_be_revoked(task_id: str) -> bool:
    return _marks is not None and _marks[_place(task_id)] == 1


def _mark(task_ids: Iterable[object]) -> None:
    global _count
    assert _marks is not None
    for task_id in task_ids:
        _marks[_place(task_id)] = _marks[_ANY] = 1
        _count += 1
    if _count > _MOST_MARKS:
        fresh = bytearray(_SIZE)
        for task_id in compat.revoked_ids():
            fresh[_place(task_id)] = 1
        _marks[:_SIZE], _count = fresh, 0


def _place(task_id: object) -> int:
    return crc32(str(task_id).encode(errors="replace")) % _SIZE
