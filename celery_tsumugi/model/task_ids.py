"""The Celery ids that we give to nodes' tasks.

Each has the form of a UUID. It ends with a digest of its run's id and the second in which that run
was created. So an id from a log leads to its run, and no node has to write an index.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from celery_tsumugi.codec.digests import digest

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Origin(NamedTuple):
    run_digest: str
    second: int


@lru_cache(maxsize=1024)
def origin(run_id: str, created_at: float) -> Origin:
    return Origin(run_digest(run_id), int(created_at) % 2**32)


def run_digest(run_id: str) -> str:
    return digest(run_id)[:6]


@lru_cache(maxsize=256)
def derive(
    run_id: str, created_at: float, nonce: str, node_id: str, generation: str, revocations: int
) -> str:
    h = digest(f"{nonce} {run_id} {node_id} {generation} {revocations}")
    run, second = origin(run_id, created_at)
    return f"{h[:8]}-{h[8:12]}-4{h[12:15]}-a{h[15]}{run[:2]}-{run[2:]}{second:08x}"


def origin_of(text: str) -> Origin | None:
    """Any UUID gives one, so the caller must check it against a run."""
    if not _UUID.fullmatch(text):
        return None
    return Origin(text[21:23] + text[24:28], int(text[28:], 16))
