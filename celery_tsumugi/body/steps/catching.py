"""Decides which failures of steps become history, and which a retry runs again.

A failure that the code has *caught*, and has gone on from, is stored as "raised": every replay
raises it, since the later steps depend on that. Code that runs side by side, in threads or
coroutines, goes on whether or not anybody has seen the failure. There it is stored as "uncaught".
Replays raise that too, until an attempt fails with it. Then the next attempt runs the step again.
"""

import asyncio
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from celery.exceptions import Ignore, Reject, Retry

from celery_tsumugi import compat
from celery_tsumugi.body.attempt import Attempt, Scope
from celery_tsumugi.body.coroutines import current_branch
from celery_tsumugi.body.steps import caught
from celery_tsumugi.model.records import StepRecord

# They are no failures to remember: the step runs again if the task does.
_CELERYS = Retry, Ignore, Reject


class _Replay(Protocol):
    """What is needed of the `Replay` that owns this."""

    attempt: Attempt
    stored: dict[str, StepRecord]

    @property
    def scope(self) -> Scope: ...
    def leave(self, name: str) -> None: ...
    def store(
        self, name: str, kind: str, value: str | None = None, *, at: float | None = None
    ) -> StepRecord: ...


@dataclass(slots=True)
class _Failure:
    name: str
    error: Exception
    # The code that it was raised to has taken another step since, so it may have caught it.
    is_passed: bool = False


class Catching:
    def __init__(self, replay: _Replay) -> None:
        self._replay = replay
        # By name, those that are stored as uncaught.
        self._uncaught: dict[str, _Failure] = {}

    def note(self, name: str, error: Exception, *, is_alone: bool = True) -> None:
        """A step raises to this thread or coroutine."""
        record = self._replay.stored.get(name)
        if isinstance(error, _CELERYS) or (record and not _may_change(record)):
            return
        scope, branch, failure = self._replay.scope, current_branch(), _Failure(name, error)
        with self._replay.attempt.lock:
            scope.failures.setdefault(branch, []).append(failure)
            if branch is not scope.branch or not is_alone or (record and record.kind == "uncaught"):
                self._store_uncaught(failure)

    def take_over(self, inner: Scope) -> list[tuple[str, Exception]]:
        """For ``step.parallel``, which raises its threads' failures to its caller."""
        failures = [failure for each in inner.failures.values() for failure in each]
        self._replay.scope.failures.setdefault(current_branch(), []).extend(failures)
        return [(failure.name, failure.error) for failure in failures]

    def before_step(self) -> None:
        scope = self._replay.scope
        if not scope.failures:
            return
        me, handled = current_branch(), {id(error) for error in _within(sys.exception())}
        for branch in list(scope.failures) if handled or me is scope.branch else [me]:
            has_seen = _has_seen(me, branch, scope)
            for failure in scope.failures.pop(branch, ()):
                if has_seen or id(failure.error) in handled:
                    self._store_caught(failure)
                else:
                    failure.is_passed |= me is branch or me is scope.branch
                    scope.failures.setdefault(branch, []).append(failure)
        # Other branches must not get ahead of a failure that a replay would not know of.
        for failure in scope.failures.get(scope.branch, ()):
            if failure.name not in self._uncaught:
                self._store_uncaught(failure)
                self._replay.leave(failure.name)

    def release(self, error: BaseException) -> None:
        """The attempt fails with this error, so the next runs the uncaught steps again."""
        replay, causes = self._replay, {id(each) for each in _within(error)}
        before = (replay.attempt.node.attempt_at or 0) - 0.001
        for name, failure in self._uncaught.items():
            is_open = id(failure.error) in causes or not failure.is_passed
            # The thread of a cancelled step may have ended since.
            if is_open and replay.stored[name].kind == "uncaught":
                replay.store(name, "failed", replay.stored[name].value, at=before)

    def _store_caught(self, failure: _Failure) -> None:
        replay, name = self._replay, failure.name
        record = replay.stored.get(name)
        self._uncaught.pop(name, None)
        if record and record.kind == "timed out":
            replay.store(name, record.kind, at=record.at)
        else:
            replay.store(name, "raised", caught.dump(failure.error))
        # The code has had it already.
        replay.leave(name)

    def _store_uncaught(self, failure: _Failure) -> None:
        replay, name = self._replay, failure.name
        kind = record.kind if (record := replay.stored.get(name)) else None
        if kind in ("timed out", "done"):
            return
        if kind != "uncaught":
            replay.store(name, "uncaught", caught.dump(failure.error))
        self._uncaught[name] = failure


def _may_change(record: StepRecord) -> bool:
    """History stands. A timeout that has been caught has no value."""
    if record.kind == "timed out":
        return record.value is not None
    return record.kind != "raised"


def _has_seen(me: object, branch: object, scope: Scope) -> bool:
    """Whether this branch goes on after the failures of that one. A pool may reuse a thread."""
    if not isinstance(branch, asyncio.Task):
        return me is branch and me is scope.branch
    return me is branch or (me is scope.branch and compat.is_retrieved(branch))


def _within(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and all that have led to it."""
    seen, todo = set(), [error]
    while todo:
        if (each := todo.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            todo += [each.__cause__, each.__context__]
            todo += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
