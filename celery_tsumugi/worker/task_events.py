"""Celery's task events for nodes that ride on another's message, by `inline` or `batch`."""

from typing import Any

from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.model.outcomes import Outcome, Raised, Retried, TimedOut


def started(attempt: Attempt, hostname: str) -> None:
    _send(attempt, hostname, "received", name=attempt.task.name, retries=attempt.node.retries)
    _send(attempt, hostname, "started")


def ended(attempt: Attempt, hostname: str, outcome: Outcome) -> None:
    if isinstance(outcome, Raised | Retried | TimedOut):
        kind, failure = "retried" if isinstance(outcome, Retried) else "failed", outcome.failure
        _send(attempt, hostname, kind, exception=failure.summary, traceback=failure.traceback)
    else:
        _send(attempt, hostname, "succeeded", runtime=attempt.now - (attempt.node.claimed_at or 0))


def _send(attempt: Attempt, hostname: str, kind: str, **fields: Any) -> None:
    if attempt.task.send_events:
        publisher = attempt.session.scheduler.publisher
        publisher.send_event(f"task-{kind}", hostname, {"uuid": attempt.task_id, **fields})
