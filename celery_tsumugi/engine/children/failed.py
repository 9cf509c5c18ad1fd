"""Keeps the lists and the counts of children that have failed or were cancelled.

Both kinds stand in one set, which decides their parent's state and which a resume runs again. The
cancelled ones stand in a second set too, so that readers can count them apart.
"""

from typing import NamedTuple

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Cell, Range, Size

_IDS_PER_READ, _MOST_IDS_PER_READ = 1000, 64_000


class Counts(NamedTuple):
    failed: int
    cancelled: int

    @classmethod
    def split(cls, both: int, cancelled: int) -> "Counts":
        # A worker of 0.1.0 keeps only the first number.
        cancelled = max(0, min(cancelled, both))
        return cls(both - cancelled, cancelled)


def add(draft: Draft, child: NodeRecord, parent_id: str) -> None:
    for key in _sets_of(child, parent_id):
        draft.data.insert(key, child.id, child.index)
        draft.data.insert(keys.owned(child.run.id), key, 0)
    if child.fan_out:
        count_in_run(draft, child, 1)


def remove(draft: Draft, child: NodeRecord, parent_id: str) -> None:
    for key in _sets_of(child, parent_id):
        draft.data.remove(key, child.id)
    if child.fan_out or child.is_detached:
        count_in_run(draft, child, -1)


def note_mended(fan_out: NodeRecord) -> None:
    """A child was marked as completed after its fan-out had ended."""
    fan_out.failed_children = max(0, fan_out.failed_children - 1)


def _sets_of(child: NodeRecord, parent_id: str) -> list[str]:
    sets = [keys.failed_children(child.run.id, parent_id)]
    if child.state is NodeState.CANCELLED:
        sets.append(keys.cancelled_children(child.run.id, parent_id))
    return sets


def count_in_run(draft: Draft, child: NodeRecord, amount: int) -> None:
    both, cancelled = run_counters(child.run.id)
    draft.counters.add(both, amount)
    if child.state is NodeState.CANCELLED:
        draft.counters.add(cancelled, amount)


def count_subflow(draft: Draft, node: NodeRecord, child_run: str | None) -> None:
    """Has a completed subflow's failed children count in the node's run. None takes that back."""
    cell, below = keys.failed_below(node.run.id, node.id), run_counters(child_run or "")
    for each in (cell, *below) if child_run else (cell,):
        draft.data.assume(each, None)
    before = _parse(draft.data.read(cell))
    now = [draft.counters.value(counter) for counter in below] if child_run else [0, 0]
    if now != before:
        draft.data.put(cell, " ".join(map(str, now)) if any(now) else None)
        for counter, new, old in zip(run_counters(node.run.id), now, before, strict=True):
            draft.counters.add(counter, new - old)


def in_subflow(draft: Draft, node: NodeRecord) -> Counts:
    return Counts.split(*_parse(draft.data.peek(keys.failed_below(node.run.id, node.id))))


def _parse(text: str | None) -> list[int]:
    return [int(number) for number in (text or "0 0").split()]


def run_counters(run_id: str) -> tuple[Cell, Cell]:
    return keys.run(run_id, "failed children"), keys.run(run_id, "cancelled children")


def sizes(run_id: str, parent_id: str) -> tuple[Size, Size]:
    """What `counts` reads."""
    both, cancelled = keys.failed_children, keys.cancelled_children
    return Size(both(run_id, parent_id)), Size(cancelled(run_id, parent_id))


def counts(draft: Draft, run_id: str, parent_id: str) -> Counts:
    draft.data.need(questions := sizes(run_id, parent_id))
    return Counts.split(*map(draft.data.peek, questions))


def split(draft: Draft, parent: NodeRecord, both: int) -> Counts:
    """For a parent whose children have all ended. It reads under a guard."""
    key = keys.cancelled_children(parent.run.id, parent.id)
    return Counts.split(both, both and draft.data.size(key))


def page(
    draft: Draft, run_id: str, parent_id: str, after: float, limit: int, *, cancelled: bool = False
) -> list[str]:
    """Gives the ids of the children that failed, or of the cancelled ones, after that index."""
    sets = [size.key for size in sizes(run_id, parent_id)]
    first = Range(sets[0], limit, after)
    draft.data.need((first, *sizes(run_id, parent_id)))
    known = counts(draft, run_id, parent_id)
    wanted = known.cancelled if cancelled else known.failed
    if wanted == sum(known):
        return list(dict(draft.data.peek(first)))
    found: list[str] = []
    size = _IDS_PER_READ
    while len(found) < min(limit, wanted):
        draft.data.need(pages := [Range(key, size, after) for key in sets])
        # A worker of 0.1.0 takes a child out of the first set alone.
        members, marked = (dict(draft.data.peek(each)) for each in pages)
        found += (child_id for child_id in members if (child_id in marked) is cancelled)
        if len(members) < size:
            break
        # Each read makes the rule start again, so there must be few.
        after, size = max(members.values()), min(2 * size, _MOST_IDS_PER_READ)
    return found[:limit]
