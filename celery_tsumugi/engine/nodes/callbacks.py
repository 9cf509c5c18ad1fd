"""Decides which process may call the user's callbacks, and notices when such a call is lost.

A callback may hang, or kill its process, so the keeper never calls one. A pool process first
*claims* the callbacks of a node or schedule in one commit, and calls them while it makes the next.
The claim is watched like an attempt: it ends when its process is lost or its time is up. A process
that cannot claim asks a pool process by message; see `handover`.

Two callers need no claim, because their death loses nothing: `start()`, for the run that it is
creating, and a pool process whose outcome is safe with its main process, for that outcome's run.
"""

from celery_tsumugi.engine.children import expansion
from celery_tsumugi.engine.cluster import routing, workers
from celery_tsumugi.engine.draft import Confidence, Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.records import FiringRecord, NodeRecord
from celery_tsumugi.model.shape import Kind

MAX_LOST = 3

Subject = NodeRecord | FiringRecord

_PROCESS_LOST = "the process that called them was lost. One of them may be killing it"


def may_call(draft: Draft, node: NodeRecord, need: routing.Need) -> bool:
    """If not, it sees to it that a pool process with the code in ``need`` will."""
    if _is_permitted(draft, node):
        return True
    if not claim(draft, node, _company(node)):
        node.note = "a pool process to call its callbacks"
        routing.ask(draft, node, need, draft.world.home_queue)
    return False


def _is_permitted(draft: Draft, node: NodeRecord) -> bool:
    world, run = draft.world, node.run
    if node.kind is Kind.FAN_OUT and (world.holder is None or draft.claims):
        # Its items are listed after the commit, under a claim of their own.
        return False
    if node.ref in draft.permitted or run.id == world.trusted_run:
        return True
    # A new run's first callbacks are called by whoever may call those of a run above it.
    above = (ref.owner for ref in draft.permitted if ref.kind == "node")
    own = {draft.started_run, world.trusted_run, *above}
    return run.nonce == draft.nonce and (run.id == draft.started_run or bool(own & {*run.under}))


def _company(node: NodeRecord) -> object:
    """Sibling subflows come by the hundred, so they share a claim until one has been lost."""
    shares = node.kind is Kind.SUBFLOW and node.parent_id and not node.lost_calls
    return (node.run.id, node.parent_id) if shares else None


def claim(draft: Draft, subject: Subject, company: object = None) -> bool:
    """Tells whether this process will call them. It holds one claim at a time."""
    if draft.world.holder is None:
        return False
    if draft.claims and (company is None or company != draft.company):
        draft.later(subject.ref)
    else:
        draft.company = company
        workers.hold(draft, subject)
        subject.sent_at, subject.note = None, "its callbacks to return"
    return True


def is_held(draft: Draft, node: NodeRecord) -> bool:
    """For a node whose callbacks are claimed. False if the node can be reconciled further."""
    found = review(draft, node, is_shared=_company(node) is not None)
    if isinstance(found, Failure):
        expansion.abandon(draft, node)
        transitions.fail(draft, node, found)
    return bool(found)


def review(draft: Draft, subject: Subject, *, is_shared: bool = False) -> bool | Failure:
    """True while the claim stands. Otherwise it is released, and a failure ends all tries."""
    if subject.token in draft.world.claims:
        draft.permitted.add(subject.ref)
        # A fan-out's callbacks are not over until its items are listed.
        if not (isinstance(subject, NodeRecord) and subject.kind is Kind.FAN_OUT):
            subject.lost_calls = 0
        _release(subject)
        return False
    limit = draft.settings.callback_seconds
    give_up_at = (subject.claimed_at or 0) + limit + draft.world.skipped_since(subject.claimed_at)
    if draft.now >= give_up_at and draft.world.confidence >= Confidence.STEADY:
        too_slow = f"they did not return within {limit:g} s (tsumugi_callback_timeout)"
        if is_shared:
            # It may only have waited for a sibling's.
            return lose(subject, too_slow) or False
        _release(subject)
        return Failure(f"its callbacks were given up, since {too_slow}. Do slow work in a node.")
    if (check_at := workers.held_until(draft, subject)) is None:
        return lose(subject, _PROCESS_LOST) or False
    draft.set_timer(subject.ref, check_at, max(give_up_at, workers.next_look(draft)))
    return True


def lose(subject: Subject, why: str = _PROCESS_LOST) -> Failure | None:
    """Counts a lost try. Gives the failure if that was the last."""
    _release(subject)
    subject.lost_calls += 1
    if subject.lost_calls < MAX_LOST:
        return None
    return Failure(f"its callbacks were cut short {MAX_LOST} times; the last time, {why}.")


def _release(subject: Subject) -> None:
    subject.token = subject.holder = subject.claimed_at = subject.note = None
