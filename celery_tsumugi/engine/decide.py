"""The engine's one entrance: run a rule, and then tend all that it woke."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import PAGE, Draft, Missing
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.engine.nodes import deadlines, reconciler
from celery_tsumugi.engine.runs import events, lifecycle, retention, schedules
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.packing import unknown

T = TypeVar("T")

_TEND: dict[str, Callable[[Draft, Ref], None]] = {
    "node": reconciler.tend,
    "deadline": deadlines.tend,
    "run": lifecycle.tend,
    "event": events.tend,
    "lane": lanes.tend,
    "schedule": schedules.tend,
    "worker": workers.tend,
    "shape": retention.tend_shape,
}

# What does not fit into one commit gets a timer and a commit of its own.
_TENDS_PER_COMMIT = 2 * PAGE + 50


def decide(draft: Draft, rule: Callable[[Draft], T]) -> T:
    value = rule(draft)
    work_off(draft)
    return value


def tend(draft: Draft, ref: Ref) -> None:
    if (rule := _TEND.get(ref.kind)) is None:
        raise unknown(f"a timer of the kind {ref.kind!r}")
    rule(draft, ref)


def work_off(draft: Draft) -> None:
    agenda = draft.agenda
    for _ in range(_TENDS_PER_COMMIT):
        if not agenda or draft.is_full:
            break
        ref = next(iter(agenda))
        del agenda[ref]
        if ref in draft.set_aside:
            draft.later(ref)
            continue
        draft.tending = ref
        try:
            tend(draft, ref)
        except Missing as missing:
            _gather(draft, missing)
            raise
        draft.tending = None
    for ref in agenda:
        draft.later(ref)
    agenda.clear()


def _gather(draft: Draft, missing: Missing) -> None:
    """Adds what the rest of the agenda lacks, to spare a round trip for each item.

    The draft is half-changed and will be thrown away, so its errors mean nothing.
    """
    for ref in list(draft.agenda)[:_TENDS_PER_COMMIT]:
        try:
            with suppress(Exception):
                tend(draft, ref)
        except Missing as more:
            missing.questions += more.questions
