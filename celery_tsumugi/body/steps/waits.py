"""The steps that wait: for a time, for an event, and for a message.

Each gives its result if the wait is over, and otherwise suspends the workflow. Its arguments count
only when it is first stored, since a replay may compute others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery_tsumugi import telemetry
from celery_tsumugi.body.steps.functions import not_run
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.codec import restoring
from celery_tsumugi.codec.values import Stored, decode
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal
from celery_tsumugi.engine.runs import events, mail
from celery_tsumugi.errors import EventTimeoutError, InvalidInputError
from celery_tsumugi.model.names import check_seconds, check_text, check_time
from celery_tsumugi.model.outcomes import Suspended
from celery_tsumugi.model.records import StepRecord

_MAX_TOPICS = 100


@dataclass(frozen=True)
class Message:
    """What ``run.post(topic, value)`` has posted."""

    topic: str
    value: Any


def sleep_for(replay: Replay, name: str, duration: object) -> None:
    now = replay.attempt.now
    _sleep(replay, name, lambda: now + check_seconds(duration, "the duration", zero=True))


def sleep_until(replay: Replay, name: str, when: object) -> None:
    _sleep(replay, name, lambda: check_time(when, "the time"))


def _sleep(replay: Replay, name: str, time_of: Callable[[], float]) -> None:
    record = replay.stored.get(name)
    if replay.skips(record) or (record and record.kind == "done"):
        return
    with refusing(InvalidInputError, f"step {name!r}"):
        wake_at = record.at if record else time_of()
    replay.halt_unless_running()
    if replay.attempt.now >= wake_at:
        replay.store(name, "done")
        _trace_wait(record, replay.attempt.now)
        return
    if record is None:
        replay.store(name, "sleeping", repr(replay.attempt.now), at=wake_at)
    replay.halt(Suspended(wake_at))


def event(replay: Replay, name: str, event_name: str, timeout: object) -> Any:
    def take(until: float | None) -> StepRecord | None:
        received = replay.attempt.commit(
            lambda draft, node: events.received(draft, node.run.id, event_name, until)
        )
        if received is None:
            return None
        return replay.store(name, "done", received, also=partial(journal.note_event, event_name))

    what = f"the event {event_name!r}"
    return _wait(replay, name, timeout, what, take, partial(Suspended, events=[event_name]))


def message(replay: Replay, name: str, given: Sequence[object], timeout: object) -> Any:
    topics: list[str] = []

    def take(until: float | None) -> StepRecord | None:
        with refusing(InvalidInputError, f"step {name!r}"):
            if not 0 < len(given) <= _MAX_TOPICS:
                raise ValueError(f"receive takes 1 to {_MAX_TOPICS} topics after the step's name")
            topics.extend(dict.fromkeys(check_text(topic, "a topic") for topic in given))
        return replay.store_from(name, partial(mail.take, name, topics, until))

    what = f"a message of {' or '.join(map(repr, given))}"
    found = _wait(replay, name, timeout, what, take, partial(Suspended, topics=topics))
    return Message(*found) if type(found) is list else found


def _wait(
    replay: Replay,
    name: str,
    timeout: object,
    what: str,
    take: Callable[[float | None], StepRecord | None],
    suspension: Callable[[float | None], Suspended],
) -> Any:
    """``take`` stores the step if what it waits for has come, by the time that it is given."""
    attempt, record = replay.attempt, replay.stored.get(name)
    if replay.skips(record):
        return not_run(name)
    epoch = str(attempt.node.run.epoch)
    if record and record.kind == "timed out" and record.value not in (None, epoch):
        # No step has followed the timeout, so a resume waits anew.
        record = None
    if record is None or record.kind == "waiting":
        with refusing(InvalidInputError, f"step {name!r}"):
            due = record.at if record else attempt.now + _seconds(timeout)
        replay.halt_unless_running()
        # Only a look that begins after the time shows that nothing has come by then.
        is_over = attempt.now >= due
        waiting, record = record, take(record.at if record else None)
        if record is None and not is_over:
            if waiting is None:
                replay.store(name, "waiting", repr(attempt.now), at=due)
            replay.halt(suspension(None if due == math.inf else due))
        _trace_wait(waiting, attempt.now)
        record = record or replay.store(name, "timed out", epoch)
    if record.kind == "timed out":
        raise EventTimeoutError(f"timed out waiting for {what}")
    try:
        return restoring.restore(Stored(record.value), Any)
    except Exception as error:
        replay.fail(error)


def event_came_at(replay: Replay, name: str) -> float:
    run_id = replay.attempt.node.run.id
    return _ask(replay, lambda draft: events.sent_at(draft, run_id, name))


def message_came_at(replay: Replay, topics: Sequence[object]) -> float:
    run_id, names = replay.attempt.node.run.id, list(map(str, topics[:_MAX_TOPICS]))
    return _ask(replay, lambda draft: mail.first_posted_at(draft, run_id, names))


def _ask(replay: Replay, when: Callable[[Draft], float]) -> float:
    time = replay.attempt.commit(lambda draft, _: when(draft))
    return math.inf if time is None else time


def _seconds(timeout: object) -> float:
    return math.inf if timeout is None else check_seconds(timeout, "timeout", zero=True)


def _trace_wait(record: StepRecord | None, now: float) -> None:
    """While a step waits, its value is the time at which it began."""
    if record and (tracing := telemetry.tracing()):
        tracing.slept(record.name, decode(record.value), now)
