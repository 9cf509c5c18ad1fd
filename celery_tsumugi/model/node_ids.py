"""The ids of children, which stay short however deep a tree grows.

A child's id is its parent's, a colon and its own key. Every commit writes a node's id several
times, so a chain of spawns would cost the square of its length. Hence a node at `DEEP` levels or
more gives its children *short* ids, in which its own level and a digest stand for its id:

    <declared node>:~<level>.<digest>:<key>

Either form begins with the declared node and ends with the key. Only the parent cannot be told
from a short id, so the record of a deep node names it.
"""

import re
from collections.abc import Container

from celery_tsumugi.codec.digests import digest

# Part of the stored format. A declared node has level 0.
DEEP = 100

_SHORT = re.compile(r"[^:]+:~([0-9]{1,12})\.[0-9a-f]{32}:")


def is_short(node_id: str) -> bool:
    return _SHORT.match(node_id) is not None


def level(node_id: str) -> int:
    short = _SHORT.match(node_id)
    return node_id.count(":") + (int(short[1]) - 1 if short else 0)


def child(parent_id: str, key: str | int) -> str:
    """Only for a parent that release 0.1.0 cannot have made; see `NodeRecord.child_id`."""
    if (above := level(parent_id)) < DEEP:
        return f"{parent_id}:{key}"
    return f"{parent_id.partition(':')[0]}:~{above}.{digest(parent_id)}:{key}"


def declared_above(node_id: str, declared: Container[str]) -> str | None:
    """Gives the declared node below which a child of this id would lie."""
    top, colon, _ = node_id.partition(":")
    return top if colon and top in declared else None


def sibling(node_id: str, key: str | int) -> str:
    return f"{node_id.rpartition(':')[0]}:{key}"
