"""The messages that are posted to a run, and that its steps take one by one.

They lie apart from the nodes' data, so that they outlast a restart. A message leaves the store in
the commit that stores the step which has taken it.
"""

import math
from collections.abc import Sequence

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal
from celery_tsumugi.engine.runs import retention
from celery_tsumugi.errors import InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord, RunRecord, StepRecord
from celery_tsumugi.model.transaction import Like, Member, Next, Range

MAX_UNREAD = 10_000
# A run that has restarted may never end, so it forgets the ids of posts after this long.
IDS_KEPT = 7 * 86400


def post(draft: Draft, run: RunRecord, topic: str, value: str, post_id: str | None) -> bool:
    """Gives False if a post has had this id before."""
    posted = keys.posted(run.id)
    # The nonce tells an earlier try of this commit, which got no reply, from another's post.
    names = [draft.nonce, f"id {keys.escaped(post_id)}"] if post_id else [draft.nonce]
    for name in names:
        draft.data.assume(Member(posted, name), None)
    if found := [name for name in names if draft.data.read(Member(posted, name)) is not None]:
        return draft.nonce in found
    if run.finished:
        raise InvalidStateError(f"run {run.id!r} is {run.state}; only a live run takes messages")
    unread, of_topic = keys.unread(run.id), keys.unread(run.id, topic)
    if not draft.data.has_room(unread, MAX_UNREAD):
        raise InvalidStateError(
            f"run {run.id!r} has {MAX_UNREAD:,} unread messages, and takes no more until it "
            "has received some"
        )
    if run.restarts:
        for name, _ in draft.data.peek(Range(posted, 4, until=draft.now - IDS_KEPT)):
            draft.data.remove(posted, name)
    cell = keys.message(run.id, draft.nonce)
    draft.data.put(cell, f"{draft.now!r} [{dumps(topic)},{value}]")
    for name in names:
        draft.data.insert(posted, name, draft.now)
    draft.data.insert(unread, cell.field, Next())
    draft.data.insert(of_topic, cell.field, Like(unread))
    for key in cell.key, posted, unread, of_topic:
        draft.data.insert(keys.owned(run.id), key, retention.OUTLASTS_RESTART)
    draft.timers.soon(Ref("event", run.id, _waiters_name(topic)))
    return True


def take(
    name: str,
    topics: Sequence[str],
    until: float | None,
    number: int,
    draft: Draft,
    node: NodeRecord,
) -> StepRecord | None:
    """Stores the oldest message as the step of this number, unless it came after ``until``."""
    run_id = node.run.id
    if stored := journal.step_at(draft, node, number):
        # An earlier try has got no reply, and this one must not take a second message.
        return stored
    heads = [Range(keys.unread(run_id, topic), 1) for topic in topics]
    draft.data.need(heads)
    found = [(score, head.key, each) for head in heads for each, score in draft.data.peek(head)]
    if not found:
        return None
    score, of_topic, message = min(found)
    draft.data.transaction.guards[Member(of_topic, message)] = score
    text = draft.data.read(keys.message(run_id, message))
    posted_at, _, value = (text or "").partition(" ")
    if text is None or (until is not None and float(posted_at) > until):
        return None
    draft.data.put(keys.message(run_id, message), None)
    draft.data.remove(of_topic, message)
    draft.data.remove(keys.unread(run_id), message)
    record = StepRecord(name, "done", draft.now, value)
    journal.add_step(draft, node, number, record)
    return record


def first_posted_at(draft: Draft, run_id: str, topics: Sequence[str]) -> float:
    """Of the oldest unread message of these topics. Infinite if there is none."""
    heads = [Range(keys.unread(run_id, topic), 1) for topic in topics]
    draft.data.need(heads)
    cells = [keys.message(run_id, each) for head in heads for each, _ in draft.data.peek(head)]
    draft.data.need(cells)
    texts = filter(None, map(draft.data.peek, cells))
    return min((float(text.partition(" ")[0]) for text in texts), default=math.inf)


def has_unread(draft: Draft, run_id: str, topic: str) -> bool:
    return not draft.data.has_room(keys.unread(run_id, topic), 1)


def waiters(run_id: str, topic: str) -> str:
    return keys.event_waiters(run_id, _waiters_name(topic))


def _waiters_name(topic: str) -> str:
    """No event's escaped name has this sign."""
    return f"@{keys.escaped(topic)}"
