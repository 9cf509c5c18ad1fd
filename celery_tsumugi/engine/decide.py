"""The engine's entrance. The scheduler calls `decide` for each try of a commit."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from celery_tsumugi.engine.canvas import links, plans
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.data import Missing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.engine.nodes import deadlines, reconciler
from celery_tsumugi.engine.runs import events, lifecycle, retention, schedules, tags
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.packing import unknown
from celery_tsumugi.model.transaction import PAGE

T = TypeVar("T")

_RECONCILE: dict[str, Callable[[Draft, Ref], None]] = {
    "node": reconciler.reconcile,
    "deadline": deadlines.reconcile,
    "run": lifecycle.reconcile,
    "event": events.reconcile,
    "links": links.reconcile,
    "plan": plans.reconcile,
    "lane": lanes.reconcile,
    "schedule": schedules.reconcile,
    "firing": schedules.reconcile_firing,
    "worker": workers.reconcile,
    "tags": tags.reconcile,
    "shape": retention.reconcile_shape,
}

# What does not fit into one commit gets a timer and a commit of its own.
_RECONCILES_PER_COMMIT = 2 * PAGE + 50


def decide(draft: Draft, rule: Callable[[Draft], T]) -> T:
    """Runs the rule, and then reconciles all that it woke, as far as one commit has room."""
    value = rule(draft)
    reconcile_woken(draft)
    return value


def reconcile(draft: Draft, ref: Ref) -> None:
    if (rule := _RECONCILE.get(ref.kind)) is None:
        raise unknown(f"a timer of the kind {ref.kind!r}")
    rule(draft, ref)


def reconcile_woken(draft: Draft) -> None:
    woken = draft.timers.woken
    for _ in range(_RECONCILES_PER_COMMIT):
        if not woken or draft.data.is_full:
            break
        ref = next(iter(woken))
        del woken[ref]
        if ref in draft.set_aside:
            draft.timers.soon(ref)
            continue
        draft.reconciling = ref
        try:
            reconcile(draft, ref)
        except Missing as missing:
            _gather(draft, missing)
            raise
        draft.reconciling = None
    for ref in woken:
        draft.timers.soon(ref)
    woken.clear()


def _gather(draft: Draft, missing: Missing) -> None:
    """Adds what the other woken items lack to this read, to save a round trip for each.

    The draft is half-changed and will be thrown away, so its errors mean nothing.
    """
    for ref in list(draft.timers.woken)[:_RECONCILES_PER_COMMIT]:
        try:
            with suppress(Exception):
                reconcile(draft, ref)
        except Missing as more:
            missing.questions += more.questions
