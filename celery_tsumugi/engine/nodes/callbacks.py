"""Decides which process may call the user's callbacks, and notices when such a call is lost.

A callback may hang or kill its process, so the keeper never calls one. A pool process first
*claims* the callbacks of a node or a schedule in one commit, and calls them while it makes the
next. The claim ends when its process is lost or its time is up. A process that cannot claim sends a
message to one that can; see `routing`.

Two callers need no claim, because their death loses nothing. One is `start()`, for the run that it
is creating. The other is a pool process that has left its body's result with the main process, for
that body's run.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from celery_tsumugi.engine.cluster import holders, messages, routing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import CallbackError, Confidence
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Claimable
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind

T = TypeVar("T")

MAX_LOST = 3


_PROCESS_LOST = "the process that called them was lost. One of them may be killing it"


def may_call(draft: Draft, node: NodeRecord, need: routing.Need | None = None) -> bool:
    """Tells whether they may be called now. If not, it arranges for a pool process to do it."""
    if _is_permitted(draft, node):
        return True
    if not claim(draft, node):
        node.note = "a pool process to call its callbacks"
        routing.ask(draft, node, need or routing.flow_node(node), draft.world.home_queue)
    return False


def call(draft: Draft, subject: Ref, callback: Callable[..., T], *given: object) -> T:
    """Calls the user's code, and remembers the answer while the rule is run again for more reads.

    Otherwise a callback that gives a random key would need the reads of another lane each time.
    """
    earlier = draft.calls.answers.get((subject, callback))
    if earlier is None or earlier[0] != given:
        try:
            earlier = given, draft.world.supervise(subject, partial(callback, *given))
        except CallbackError as error:
            earlier = given, error
        draft.calls.answers[subject, callback] = earlier
    answer: T | CallbackError = earlier[1]
    if isinstance(answer, CallbackError):
        raise answer
    return answer


def _is_permitted(draft: Draft, node: NodeRecord) -> bool:
    world, run = draft.world, node.run
    if node.kind is Kind.FAN_OUT and (world.holder is None or draft.calls.claims):
        # Its items are listed after the commit, under a claim of their own.
        return False
    if node.ref in draft.calls.permitted or run.id == world.trusted_run:
        return True
    # A new run's first callbacks are called by whoever may call those of a run above it.
    above = (ref.owner for ref in draft.calls.permitted if ref.kind == "node")
    own = {draft.calls.started_run, world.trusted_run, *above}
    return run.nonce == draft.nonce and (
        run.id == draft.calls.started_run or bool(own & {*run.under})
    )


def _siblings(node: Claimable) -> object:
    """Sibling subflows come by the hundred, so they share a claim until one has been lost."""
    if isinstance(node, NodeRecord) and node.kind is Kind.SUBFLOW and not node.lost_calls:
        return node.parent_id and (node.run.id, node.parent_id)
    return None


def claim(draft: Draft, subject: Claimable) -> bool:
    """Tells whether this process will call the callbacks. It holds one claim at a time."""
    if draft.world.holder is None:
        return False
    siblings, settings = _siblings(subject), draft.settings
    if draft.calls.claims and (siblings is None or siblings != draft.calls.shared_by):
        draft.timers.soon(subject.ref)
        return True
    draft.calls.shared_by = siblings
    draft.calls.claims[subject.ref] = holders.claim(draft, subject, draft.world.holder)
    draft.timers.set(subject.ref, draft.now + min(settings.lease, settings.callback_seconds))
    messages.set_sent(subject, None)
    subject.note = "its callbacks to return"
    return True


def review(draft: Draft, subject: Claimable) -> bool | Failure:
    """Looks at a claim on callbacks. Gives True while another process holds it.

    Otherwise the claim is released. That gives False if the subject may go on, and else its
    failure.
    """
    if subject.token in draft.world.claims:
        draft.calls.permitted.add(subject.ref)
        # A fan-out's callbacks are not over until its items are listed.
        if not (isinstance(subject, NodeRecord) and subject.kind is Kind.FAN_OUT):
            subject.forget({"lost_calls"})
        holders.release(subject)
        return False
    if (check_at := holders.held_until(draft, subject)) is None:
        return lose(subject, _PROCESS_LOST) or False
    limit = draft.settings.callback_seconds
    give_up_at = (subject.claimed_at or 0) + limit + draft.world.skipped_since(subject.claimed_at)
    # With less confidence, a lost process cannot be told from a slow one.
    if draft.now >= give_up_at and draft.world.confidence is Confidence.SURE:
        too_slow = f"they did not return within {limit:g} s (tsumugi_callback_timeout)"
        if _siblings(subject):
            # It may only have waited for a sibling's.
            return lose(subject, too_slow) or False
        holders.release(subject)
        return Failure(f"its callbacks were given up, since {too_slow}. Do slow work in a node.")
    draft.timers.set(subject.ref, check_at, max(give_up_at, holders.next_look(draft)))
    return True


def lose(subject: Claimable, why: str = _PROCESS_LOST) -> Failure | None:
    """Counts a lost try. Gives the failure if that was the last."""
    holders.release(subject, is_lost=True)
    if subject.lost_calls < MAX_LOST:
        return None
    return Failure(f"its callbacks were cut short {MAX_LOST} times; the last time, {why}.")
