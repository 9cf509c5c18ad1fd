"""Reads the values that flow through a canvas.

No value is copied. A chain's result points to its last step, a group's says how many members it
has, and a task names the node whose value it takes.

A rule holds all that it has read, which for a list is many times the size of its values. So `whole`
reads a long list with one rule for each page of its members.
"""

import heapq
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys, node_ids
from celery_tsumugi.model.canvas import LIST, POINTER, Tree, is_canvas_payload
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.transaction import BAND, PAGE, Range

# A commit may send hundreds of tasks, so it holds no larger value for each.
_SENT_ALONG = 2**16
_MEMBERS_PER_READ = 1000
# A list of up to this many members is read along with the list that it is in.
_SHORT_LIST = 20

# Runs a rule, and keeps nothing of what that has read.
Reader = Callable[[Callable[[Draft], Any]], Any]


class _List(NamedTuple):
    group_id: str
    members: int
    added: int


def payload_of(draft: Draft, node: NodeRecord) -> str:
    """Gives the payload, with a second line if the task takes the previous step's value.

    That line holds the value if it is small, and otherwise only says where `complete` finds it.
    """
    cell = keys.payload(node.run.id, node.id)
    if not (node.role and node.role.takes_previous and node.source):
        payload: str = draft.data.peek(cell)
        return payload
    source = keys.result(node.run.id, node.source)
    draft.data.need((cell, source))
    text = draft.data.peek(source)
    is_at_hand = text is None or (text[0] not in (POINTER, LIST) and len(text) <= _SENT_ALONG)
    return f"{draft.data.peek(cell)}\n{dumps(text) if is_at_hand else POINTER + node.source}"


def is_complete(payload: str) -> bool:
    return not (is_canvas_payload(payload) and f"\n{POINTER}" in payload)


def complete(draft: Draft, run_id: str, payload: str, most: int = sys.maxsize) -> str:
    if is_complete(payload):
        return payload
    own, _, source = payload.partition(f"\n{POINTER}")
    return f"{own}\n{dumps(tree(draft, run_id, source, most))}"


def whole_payload(draft: Draft, node: NodeRecord, most: int = sys.maxsize) -> str:
    return complete(draft, node.run.id, payload_of(draft, node), most)


def tree(draft: Draft, run_id: str, node_id: str, most: int = sys.maxsize) -> Tree:
    """Gives a finished node's value. A list ends after ``most`` items, with a note of the rest."""
    if not isinstance(found := _follow(draft, run_id, node_id), _List):
        return found
    added = _added(draft, run_id, found.group_id, min(found.added, most))
    members = list(islice(_members(found, added), most))
    draft.data.need(keys.result(run_id, member_id) for member_id in members)
    # Lists within a list share its bound, or nesting would multiply it.
    share = most if most == sys.maxsize else max(most // max(len(members), 1), 1)
    values = each(members, lambda member: tree(draft, run_id, member, share))
    if rest := found.members + found.added - len(members):
        values.append(dumps(f"({rest:,} more)"))
    return values


def whole(read: Reader, run_id: str, payload: str, view: Reader | None = None) -> str:
    """Works like `complete`, but holds little more than the values themselves.

    ``view`` makes the first read, for a caller that has some of that at hand.
    """
    if is_complete(payload):
        return payload
    own, _, source = payload.partition(f"\n{POINTER}")
    [outline] = (view or read)(partial(_outlines, run_id=run_id, members=[source]))
    return f"{own}\n{dumps(_fill(read, run_id, outline))}"


def _outlines(draft: Draft, run_id: str, members: list[str]) -> list[Any]:
    """Gives the nodes' trees, with a `_List` in place of each long list."""

    def outline(node_id: str) -> Any:
        found = _follow(draft, run_id, node_id)
        if not isinstance(found, _List) or found.members + found.added > _SHORT_LIST:
            return found
        added = _added(draft, run_id, found.group_id, found.added)
        return _outlines(draft, run_id, list(_members(found, added)))

    draft.data.need(keys.result(run_id, member_id) for member_id in members)
    return each(members, outline)


def _fill(read: Reader, run_id: str, outline: Any) -> Tree:
    if isinstance(outline, list):
        return [_fill(read, run_id, part) for part in outline]
    if not isinstance(outline, _List):
        text: str | None = outline
        return text
    find_added = partial(_added, run_id=run_id, group_id=outline.group_id, count=outline.added)
    members = _members(outline, read(find_added) if outline.added else [])
    values: list[Tree] = []
    while page := list(islice(members, _MEMBERS_PER_READ)):
        parts = read(partial(_outlines, run_id=run_id, members=page))
        values += (_fill(read, run_id, part) for part in parts)
    return values


def _follow(draft: Draft, run_id: str, node_id: str) -> str | _List | None:
    text: str | None = draft.data.peek(keys.result(run_id, node_id))
    while text and text[0] == POINTER:
        node_id = text[1:]
        text = draft.data.peek(keys.result(run_id, node_id))
    return _List(node_id, *json.loads(text[1:])) if text and text[0] == LIST else text


def _members(group: _List, added: list[tuple[int, str]]) -> Iterator[str]:
    own = ((index * BAND, node_ids.child(group.group_id, index)) for index in range(group.members))
    return (member_id for _, member_id in heapq.merge(own, added))


def _added(draft: Draft, run_id: str, group_id: str, count: int) -> list[tuple[int, str]]:
    """Lists what ``add_to_chord`` has added. The scores put each after the member that added it."""
    query = Range(keys.added_members(run_id, group_id), PAGE)
    pages: list[list[tuple[str, float]]] = []
    while len(pages) * PAGE < count and (page := draft.data.peek(query)):
        pages.append(page)
        query = query._replace(after=page[-1][1])
    return [(int(score), member_id) for page in pages for member_id, score in page]
