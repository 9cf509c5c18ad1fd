"""The claim, without which no body starts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes, places
from celery_tsumugi.engine.nodes import attempts, deadlines, dispatch, transitions
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Entry
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.packing import UNREADABLE
from celery_tsumugi.model.records import Hold, Holder, Lane, NodeRecord
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Cell, Range

# Beyond this many, a node's joins are counted down blindly.
_JOINS_FETCHED = 20


class Claimant(NamedTuple):
    holder: Holder
    hostname: str
    # False where the message has something that belongs to its own node alone.
    may_swap: bool = True
    # The seconds that callbacks have taken since the draft's time. They do not count as the body's.
    lag: float = 0


class Claim(NamedTuple):
    node: NodeRecord | None
    # The entry's own node still wants claiming, such as after giving way to a more urgent one.
    displaced: bool = False


def claim(draft: Draft, entry: Entry, claimant: Claimant) -> Claim:
    draft.presume(keys.run(entry.run_id), entry.run_record)
    draft.presume(keys.node(entry.run_id, entry.node_id), entry.node_record)
    node = draft.locate(entry.run_id, entry.node_id)
    if node is None or node.dispatch_id != entry.dispatch_id:
        return Claim(None)
    better = _more_urgent(draft, node) if claimant.may_swap else None
    if better:
        # Another try of this commit may choose otherwise, and only one of them must land.
        node.gave_way = draft.nonce
    return Claim(take(draft, better or node, claimant), displaced=better is not None)


def claim_inline(
    draft: Draft, claimant: Claimant, may_run: Callable[[str, str], bool]
) -> NodeRecord | None:
    """Claims a node that this draft was about to send, if it is `inline` and free of limits."""
    for node, _ in draft.outbox.values():
        wanted = not node.lanes and places.options_of(draft, node).inline
        if wanted and may_run(node.task, node.queue) and not _more_urgent(draft, node):
            return take(draft, node, claimant)
    return None


def _more_urgent(draft: Draft, node: NodeRecord) -> NodeRecord | None:
    urgent = keys.urgent(node.task, node.queue)
    if not node.urgent and draft.has_room(urgent, 1):
        return None
    for name, _ in draft.peek(Range(urgent, 1)):
        _, run_id, node_id = Ref.parse(name)
        # A head that cannot be read here must not hold up the other runs' nodes.
        with suppress(*UNREADABLE):
            head = draft.locate(run_id, node_id)
            if head and head.urgent and _priority(draft, head) > _priority(draft, node):
                return head
    return None


def _priority(draft: Draft, node: NodeRecord) -> int:
    return places.options_of(draft, node).priority


def take(draft: Draft, node: NodeRecord, claimant: Claimant) -> NodeRecord | None:
    deadlines.heed(draft, node)
    lifecycle.heed_runs_above(draft, node.run)
    if node.abort:
        transitions.stop(draft, node)
        return None
    # Only the worker that claims a node is sure to know its performer.
    node.policy = draft.definitions.policy(node.task)
    options = places.options_of(draft, node)
    due = dispatch.end_of_delay(node, options) or draft.now
    if draft.now < due or draft.definitions.late_options(node):
        transitions.leave_attempt_lanes(draft, node)
        transitions.free_window_slot(draft, node)
        transitions.schedule(draft, node, due)
        return None
    if full := _take_places(draft, node, options):
        dispatch.park(draft, node, full)
        return None
    transitions.move(draft, node, NodeState.RUNNING)
    if node.attempt_at is None:
        node.attempts += 1
        node.attempt_at = draft.now
    deadlines.start(draft, node)
    node.started_at = node.started_at or draft.now
    node.token, node.holder, node.worker = draft.mint(), claimant.holder, claimant.hostname
    node.claimed_at = draft.now + claimant.lag
    node.due = options.timeout and node.claimed_at + options.timeout
    attempts.reconcile(draft, node)
    draft.fetch(_needed_later(node))
    return node


def _take_places(draft: Draft, node: NodeRecord, options: Options) -> Lane | None:
    wanted = places.lanes_of(draft, node, options)
    for_life = tuple(lane for lane in wanted if lane.hold is Hold.LIFE)
    for_attempt = wanted[len(for_life) :]
    if lanes.is_paused(draft, node.task):
        transitions.leave_attempt_lanes(draft, node)
        pause = lanes.pause(node.task)
        node.lanes, node.placed = (*for_life, pause, *for_attempt), True
        lanes.park(draft, node.ref, pause, options.priority)
        return pause
    if not (wanted or node.lanes):
        return None
    names = {lane.name for lane in wanted}
    lanes.leave(draft, node.ref, (lane for lane in node.lanes if lane.name not in names))
    node.lanes, node.placed = wanted, True
    return lanes.take(draft, node.ref, for_attempt, options.priority)


def _needed_later(node: NodeRecord) -> Iterator[Cell]:
    """What the body and the commit of its outcome are likely to read."""
    run = node.run
    yield keys.payload(run.id, node.id)
    if not node.is_on_first_pass:
        yield keys.step(run.id, node.id, node.step_generation, 0)
    if node.parent_id:
        return
    if successors := run.shape.successors[node.id]:
        yield keys.run(run.id, "input")
        joins = [successor for successor in successors if len(successor.after) > 1]
        yield from (keys.joined(run.id, join.id) for join in joins[:_JOINS_FETCHED])
    else:
        yield keys.run(run.id, "open")
        yield keys.run(run.id, "failed")
