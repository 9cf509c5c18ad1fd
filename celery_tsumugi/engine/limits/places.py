"""Which lanes a node belongs in, and its way through them.

`dispatch` calls `enter` before it sends the node, and `claims` calls `take` before the body runs.
"""

from collections.abc import Sequence

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Hold, Lane
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind


def enter(draft: Draft, node: NodeRecord, options: Options) -> Lane | None:
    """Before a node is sent: gets a place or a promise in each lane. Gives the one that is full."""
    ahead = node.lanes if node.parked else _lanes_of(draft, node, options, to_send=True)
    if not ahead:
        return None
    node.lanes = tuple(lane for lane in ahead if lane.hold is not Hold.NEVER)
    if node.parked:
        # The lane that it waited in has let it in.
        ahead = ahead[[lane.name for lane in ahead].index(node.parked) + 1 :]
    ahead = tuple(lane for lane in ahead if not (node.placed and lane.hold is Hold.LIFE))
    full = lanes.enter(draft, node.ref, ahead, options.priority)
    node.placed = full is None or full.hold is not Hold.LIFE
    node.parked = full.name if full else None
    return full


def take(draft: Draft, node: NodeRecord, options: Options) -> Lane | None:
    """At the claim: turns its promises into places. Gives the lane that is full, or the pause."""
    wanted = _lanes_of(draft, node, options)
    is_paused = lanes.is_paused(draft, node.task)
    if not (wanted or node.lanes or is_paused):
        return None
    for_life = tuple(lane for lane in wanted if lane.hold is Hold.LIFE)
    for_attempt = wanted[len(for_life) :]
    if is_paused:
        leave_after_attempt(draft, node)
        pause = lanes.pause(node.task)
        node.lanes, node.placed, node.parked = (*for_life, pause, *for_attempt), True, pause.name
        lanes.park(draft, node.ref, pause, options.priority)
        return pause
    names = {lane.name for lane in wanted}
    lanes.leave(draft, node.ref, (lane for lane in node.lanes if lane.name not in names))
    full = lanes.take(draft, node.ref, for_attempt, options.priority)
    node.lanes, node.placed, node.parked = wanted, True, full.name if full else None
    return full


def leave_after_attempt(draft: Draft, node: NodeRecord) -> None:
    if node.lanes:
        lanes.leave(draft, node.ref, (lane for lane in node.lanes if lane.hold is not Hold.LIFE))
        node.lanes = tuple(lane for lane in node.lanes if lane.hold is Hold.LIFE)
        if node.placed:
            node.parked = None


def join_window(node: NodeRecord, parent: NodeRecord, size: int) -> None:
    """Makes the child wait for room in the lane that is the window of its queue."""
    name = f"{lanes.WINDOW}{digest(parent.ref.name)}:{keys.escaped(node.queue)}"
    label = f"room on queue {node.queue!r} for children of {parent.id}"
    node.lanes = (Lane(name, size, Hold.ATTEMPT, label),) if node.queue else ()


def take_window_slot(node: NodeRecord, slot: Sequence[str]) -> None:
    node.window_slot = slot


def free_window_slot(draft: Draft, node: NodeRecord) -> None:
    if node.window_slot:
        draft.counters.add(
            keys.window_slots(*node.window_slot), -1, alarm=Ref("node", *node.window_slot)
        )
        node.window_slot = None


def _lanes_of(
    draft: Draft, node: NodeRecord, options: Options, *, to_send: bool = False
) -> tuple[Lane, ...]:
    """Lanes that are held for life come first, and the rest from the narrowest to the widest."""
    found = []
    if (fan_out := node.fan_out) and fan_out.max_parallel:
        name = f"parallel:{node.run.id}|{fan_out.id}"
        found.append(Lane(name, fan_out.max_parallel, Hold.LIFE, f"max_parallel of {fan_out.id}"))
    if node.group_lane:
        found.append(node.group_lane)
    if node.kind is not Kind.TASK or node.work_done:
        return tuple(found)
    if to_send and node.lanes:
        # Its promise is the child's place in the window, so the claim leaves it.
        found += (lane for lane in node.lanes if lane.name.startswith(lanes.WINDOW))
    if (key := options.concurrency_key) is not None:
        name = f"key:{keys.escaped(node.task)}:{keys.escaped(key)}"
        label = f"concurrency_key {key!r} of {node.task}"
        found.append(Lane(name, options.key_concurrency, Hold.ATTEMPT, label))
    if options.concurrency:
        found.append(lanes.concurrency(node.task, options.concurrency))
    if options.rate:
        found.append(lanes.rate(node.task, *options.rate))
    if draft.settings.concurrency:
        found.append(lanes.namespace(draft.settings.concurrency))
    return tuple(found)
