"""Who holds a node or a schedule, and whether that process is still alive.

A process claims a node before it runs the body or the callbacks, and gets a token. Whatever it
writes afterwards needs that token, so a process that was given up for dead can change nothing.

`held_until` is where a lost worker is noticed: the node's timer fires once in each lease, and the
claim stands only while the worker's lease is fresh and lists the claim's message. The death of a
single pool process is reported sooner, by `deaths`.
"""

from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys
from celery_tsumugi.model.node_fields import Claimable, Holder
from celery_tsumugi.model.records import NodeRecord


def claim(draft: Draft, subject: Claimable, holder: Holder, lag: float = 0) -> str:
    subject.token, subject.holder, subject.claimed_at = draft.new_id(), holder, draft.now + lag
    return subject.token


def renew(draft: Draft, subject: Claimable) -> None:
    subject.claimed_at = draft.now


def release(subject: Claimable, *, is_lost: bool = False) -> None:
    subject.token = subject.holder = subject.claimed_at = subject.note = None
    subject.lost_calls += is_lost


def held(draft: Draft, run_id: str, node_id: str, token: str) -> NodeRecord | None:
    """Gives the node, unless the token is stale."""
    node = draft.records.locate(run_id, node_id)
    return node if node and node.token == token else None


def held_until(draft: Draft, subject: Claimable) -> float | None:
    """When to look again at a claim, on a body or on callbacks. None if its holder is lost."""
    holder, claimed_at, lease = subject.holder, subject.claimed_at or 0, draft.settings.lease
    if holder is None or holder == draft.lost_holder:
        return None
    if draft.now < claimed_at + lease:
        return claimed_at + lease
    if draft.world.confidence is not Confidence.SURE:
        return draft.now + lease / 8
    record = workers.lease_of(draft, holder.boot, exact=False)
    if record and record.expires_at > draft.now:
        too_early_to_tell = record.seen_at < claimed_at + record.lease / 2
        if too_early_to_tell or holder.dispatch_id in record.dispatch_ids:
            return record.expires_at
    draft.data.read(keys.worker(holder.boot))
    return None


def next_look(draft: Draft) -> float:
    """For a timeout that has passed, and that this process may not act on."""
    return draft.now + min(draft.settings.lease / 8, 0.25)


def ask_to_terminate(draft: Draft, node: NodeRecord) -> bool:
    """Asks the node's worker to kill its body and report that. False if nobody runs it."""
    boot = node.holder.boot if node.holder else ""
    record = workers.lease_of(draft, boot, exact=True)
    if record is None or record.expires_at <= draft.now or held_until(draft, node) is None:
        return False
    draft.data.insert(keys.inbox(boot), keys.termination(node.ref, node.token or "").name, 0)
    # The body may not have begun when the worker looks, so it is asked again.
    draft.timers.set(node.ref, draft.now + min(draft.settings.lease / 8, 1))
    return True
