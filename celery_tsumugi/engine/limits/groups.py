"""Lets work take the place in a group that something above it holds.

A workflow keeps its place while it waits for a step. If the step is in the same group and queued
behind it, neither could ever go on. So such steps, children and subflows take turns in a lane of
their own, which stands for the place of the nearest holder above them.
"""

from collections.abc import Iterator

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import arrivals
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.records import NodeRecord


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
            yield run.ref, arrivals.lane_of(run)
        if not run.parent or (parent := draft.records.run(run.parent[0])) is None:
            return
        node_id = run.parent[1]
        run = parent
