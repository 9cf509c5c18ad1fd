"""The order in which runs join their group: by due time, and then by start call.

Timers fire late and in any order, so whoever joins first lets in those that were due before it.
"""

from contextlib import suppress

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.packing import UNREADABLE
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.transaction import PAGE, Range

_PAGE = PAGE // 4


def lane_of(run: RunRecord) -> Lane:
    return run.group_lane or lanes.group(run.flow, run.group or "", run.group_concurrency)


def expect(draft: Draft, run: RunRecord, due: float) -> None:
    """Lists a run that will join its group at a later time."""
    if run.group is None or run.arrival:
        return
    # Members with one score are in the order of their names.
    last = draft.data.peek(Range(_key(run), 1, until=due, descending=True))
    number = next((int(name.partition("|")[0]) + 1 for name, at in last if at == due), 0)
    run.arrival = f"{number:010}"
    draft.data.insert(_key(run), _member(run), due)


def forget(draft: Draft, run: RunRecord) -> None:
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
