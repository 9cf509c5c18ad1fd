"""Lanes: the one mechanism behind groups, keys, caps, rates, ``max_parallel`` and pauses.

A lane is three sets. *Taken* holds the members that use a place. *Waiting* holds those that are
parked, in order. *Promised* holds nodes whose message is on its way: a promise keeps others from
being sent in vain, but only the claim takes a place, and a promise lapses after a lease, so that
a message which nobody consumes blocks no lane.

Members enter their lanes in one fixed order, and keep promises only in lanes before the one
that they wait in. Hence no two wait for each other.
"""

import json
from collections.abc import Iterable, Sequence

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Hold, Lane
from celery_tsumugi.model.transaction import BAND, Member, Next, Range, Size

# Begins the name of a lane that bounds the messages of a fan-out on one queue.
WINDOW = "window:"

_FOREVER = float(2**53)
_PAGE = 50


def group(flow: str, name: str, limit: int) -> Lane:
    return Lane(f"group:{flow}:{keys.escaped(name)}", limit, Hold.LIFE, f"group {name!r} of {flow}")


def concurrency(task: str, limit: int) -> Lane:
    return Lane(f"task:{keys.escaped(task)}", limit, Hold.ATTEMPT, f"concurrency of {task}")


def rate(task: str, limit: int, period: float) -> Lane:
    return Lane(f"rate:{keys.escaped(task)}", limit, Hold.PERIOD, f"rate of {task}", period)


def namespace(limit: int) -> Lane:
    return Lane("all", limit, Hold.ATTEMPT, "tsumugi_concurrency")


def pause(task: str) -> Lane:
    return Lane(f"pause:{keys.escaped(task)}", 0, Hold.NEVER, f"the pause of {task}")


def is_paused(draft: Draft, task: str) -> bool:
    return draft.data.expect(keys.paused(task), None) is not None


def enter(draft: Draft, ref: Ref, lanes: Sequence[Lane], priority: int = 0) -> Lane | None:
    """Gets a place or a promise in each lane. If one is full, it parks there and gives it."""
    draft.data.need(question for lane in lanes for question in _occupancy(lane))
    for lane in lanes:
        if not _is_free(draft, lane):
            park(draft, ref, lane, priority)
            return lane
        _admit(draft, ref.name, lane)
    return None


def take(draft: Draft, ref: Ref, lanes: Sequence[Lane], priority: int) -> Lane | None:
    """At the claim: takes a place in all the lanes, or parks in the first full one."""
    for position, lane in enumerate(lanes):
        if not draft.data.has_room(keys.lane(lane.name, "taken"), lane.limit):
            leave(draft, ref, lanes[position:])
            park(draft, ref, lane, priority)
            return lane
    for lane in lanes:
        draft.data.remove(keys.lane(lane.name, "promised"), ref.name)
        if lane.hold is Hold.PERIOD:
            draft.data.insert(keys.lane(lane.name, "taken"), draft.nonce, draft.now + lane.period)
            draft.timers.soon(Ref("lane", lane.name))
        else:
            draft.data.insert(keys.lane(lane.name, "taken"), ref.name, _FOREVER)
    return None


def park(draft: Draft, ref: Ref, lane: Lane, priority: int) -> None:
    band = 0 if lane.hold is Hold.LIFE else -priority * BAND
    draft.data.insert(keys.lane(lane.name, "waiting"), ref.name, Next(band))
    draft.data.insert(keys.LANES, lane.name, 0)
    draft.data.put(keys.lane_limit(lane.name), dumps(lane))
    draft.timers.soon(Ref("lane", lane.name))


def is_parked(draft: Draft, ref: Ref, lane_name: str) -> bool:
    member = Member(keys.lane(lane_name, "waiting"), ref.name)
    if member in draft.data.transaction.members:
        return draft.data.transaction.members[member] is not None
    return draft.data.read(member) is not None


def leave(draft: Draft, ref: Ref, lanes: Iterable[Lane]) -> None:
    for lane in lanes:
        for part in "taken", "promised", "waiting":
            draft.data.remove(keys.lane(lane.name, part), ref.name)
        draft.timers.soon(Ref("lane", lane.name))


def reconcile(draft: Draft, ref: Ref) -> None:
    """Drops what has lapsed, and lets as many waiters go as there are places."""
    name = ref.owner
    held = [keys.lane(name, "taken"), keys.lane(name, "promised")]
    waiting = keys.lane(name, "waiting")
    heads = [Range(key, _PAGE) for key in (*held, waiting)]
    draft.data.need((keys.lane_limit(name), Size(waiting, 0, _PAGE + 1), *map(Size, held), *heads))
    text = draft.data.read(keys.lane_limit(name))
    lane = Lane.parse(json.loads(text)) if text else None
    waiters = draft.data.size(waiting, _PAGE + 1)
    used, next_lapse = _drop_lapsed(draft, held)

    room = max(0, lane.limit - used) if lane else _PAGE + 1
    if lane and name.startswith(WINDOW) and room < min(_PAGE, lane.limit // 2):
        # Children that leave together can share their messages.
        room = 0
    admitted = draft.data.peek(heads[-1])[:room]
    for member, score in admitted:
        draft.data.transaction.guards[Member(waiting, member)] = score
        draft.data.remove(waiting, member)
        if lane:
            _admit(draft, member, lane)
        draft.timers.wake(Ref.parse(member))

    if waiters == len(admitted):
        draft.data.remove(keys.LANES, name)
        if lane and lane.hold is not Hold.NEVER:
            draft.data.put(keys.lane_limit(name), None)
    if min(room, waiters) > len(admitted):
        draft.timers.soon(ref)
    else:
        promised = lane and lane.hold is not Hold.LIFE and waiters > len(admitted) > 0
        draft.timers.set(ref, next_lapse, draft.now + draft.settings.lease if promised else None)


def _drop_lapsed(draft: Draft, sets: Sequence[str]) -> tuple[int, float | None]:
    """Gives the number of places in use, and when to look again."""
    used = 0
    lapses = []
    for key in sets:
        used += draft.data.size(key)
        head = draft.data.peek(Range(key, _PAGE))
        for member, until in head:
            if until > draft.now:
                lapses.append(until)
                break
            draft.data.transaction.guards[Member(key, member)] = until
            draft.data.remove(key, member)
            used -= 1
        else:
            if len(head) == _PAGE:
                lapses.append(draft.now)
    return used, min((time for time in lapses if time < _FOREVER), default=None)


def _occupancy(lane: Lane) -> list[Size]:
    if lane.hold is Hold.LIFE:
        return []
    held = [Size(keys.lane(lane.name, part), 0, lane.limit) for part in ("taken", "promised")]
    return [*held, Size(keys.lane(lane.name, "waiting"), 0, 1)]


def _is_free(draft: Draft, lane: Lane) -> bool:
    waiting, taken = keys.lane(lane.name, "waiting"), keys.lane(lane.name, "taken")
    if lane.hold is Hold.LIFE:
        return draft.data.has_room(waiting, 1) and draft.data.has_room(taken, lane.limit)
    # No guard: the claim checks again, and parking has the lane reconciled.
    used, promised, waiters = (
        draft.data.size(q.key, q.most, exact=False) for q in _occupancy(lane)
    )
    return not waiters and used + promised < lane.limit


def _admit(draft: Draft, member: str, lane: Lane) -> None:
    if lane.hold is Hold.LIFE:
        draft.data.insert(keys.lane(lane.name, "taken"), member, _FOREVER)
    else:
        draft.data.insert(
            keys.lane(lane.name, "promised"), member, draft.now + draft.settings.lease
        )


def begin_pause(draft: Draft, task: str) -> bool:
    """Gives False if the task was paused already."""
    # Small enough for every store to keep it exactly.
    own = int(digest(draft.nonce)[:10], 16)
    if (score := draft.data.read(keys.paused(task))) is not None:
        # An earlier try of this commit may have got no reply.
        return bool(score == own)
    draft.data.put(keys.lane_limit(pause(task).name), dumps(pause(task)))
    draft.data.insert(*keys.paused(task), own)
    return True


def end_pause(draft: Draft, task: str, if_revision: str | None) -> bool:
    if (score := draft.data.read(keys.paused(task))) is None:
        return draft.in_doubt
    if if_revision not in (None, pause_revision(score)):
        return False
    draft.data.remove(*keys.paused(task))
    # A lane with no limit lets all its waiters go.
    draft.data.put(keys.lane_limit(pause(task).name), None)
    draft.timers.soon(Ref("lane", pause(task).name))
    return True


def pause_revision(score: float) -> str:
    """A pause's score in the set of pauses tells it from a later pause of the task."""
    return f"{int(score):x}"
