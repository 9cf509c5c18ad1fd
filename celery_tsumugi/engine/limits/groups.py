"""Who gets a group's places: the order of runs, and the work below a holder.

Runs join their group by due time, and then by start call. Timers fire late and in any order, so
whoever joins first lets in those that were due before it.

A workflow keeps its place while it waits for a step. If the step is in the same group and queued
behind it, neither could ever go on. So such steps, children and subflows take turns in a lane of
their own, which stands for the place of the nearest holder above them.
"""

from collections.abc import Iterator
from contextlib import suppress

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.packing import UNREADABLE
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.transaction import PAGE, Range

_PAGE = PAGE // 4


def lane_of(run: RunRecord) -> Lane:
    return run.group_lane or lanes.group(run.flow, run.group or "", run.group_concurrency)


def expect_arrival(draft: Draft, run: RunRecord, due: float) -> None:
    """Lists a run that will join its group at a later time."""
    if run.group is None or run.arrival:
        return
    # Members with one score are in the order of their names.
    last = draft.data.peek(Range(_key(run), 1, until=due, descending=True))
    number = next((int(name.partition("|")[0]) + 1 for name, at in last if at == due), 0)
    run.arrival = f"{number:010}"
    draft.data.insert(_key(run), _member(run), due)


def forget_arrival(draft: Draft, run: RunRecord) -> None:
    if run.arrival:
        draft.data.remove(_key(run), _member(run))
        run.arrival = None


def ahead_of(draft: Draft, run: RunRecord) -> tuple[list[RunRecord], bool]:
    """Gives the runs that must join before this one, and whether there may be more."""
    if run.group is None or run.parked or (not run.arrival and draft.data.has_room(_key(run), 1)):
        return [], False
    members = [name for name, _ in draft.data.peek(Range(_key(run), _PAGE, until=draft.now))]
    if run.arrival and _member(run) in members:
        del members[members.index(_member(run)) :]
    run_ids = [member.partition("|")[2] for member in members]
    draft.data.need(map(keys.run, run_ids))
    ahead = []
    for member, run_id in zip(members, run_ids, strict=True):
        draft.data.remove(_key(run), member)
        # One that cannot be read here must not hold up the others. It has a timer of its own.
        with suppress(*UNREADABLE):
            if (other := draft.records.run(run_id)) and _member(other) == member:
                ahead.append(other)
    return ahead, len(members) == _PAGE


def _key(run: RunRecord) -> str:
    return keys.lane(lane_of(run).name, "due")


def _member(run: RunRecord) -> str:
    return f"{run.arrival}|{run.id}"


def lent_lane(draft: Draft, node: NodeRecord, wanted: Lane) -> Lane | None:
    """Gives the lane for the node or its subflow, or None if nothing above holds a place."""
    group = _group_of(wanted)
    for holder, lane in _held_above(draft, node):
        if _group_of(lane) == group:
            return wanted._replace(name=f"{group}|{digest(holder.name)}", limit=1)
    return None


def _group_of(lane: Lane) -> str:
    return lane.name.partition("|")[0]


def _held_above(draft: Draft, node: NodeRecord) -> Iterator[tuple[Ref, Lane]]:
    """Yields the places that the node's ancestors hold, the nearest first."""
    run, node_id = node.run, node.parent_id
    while True:
        while node_id and (above := draft.records.peek(run, node_id)):
            if above.group_lane:
                yield above.ref, above.group_lane
            node_id = above.parent_id
        if run.group is not None:
            yield run.ref, lane_of(run)
        if not run.parent or (parent := draft.records.run(run.parent[0])) is None:
            return
        node_id = run.parent[1]
        run = parent
