"""Reads and writes a node's step records for one pass through its function.

The function runs again from the top after each sleep, retry or lost worker, and the steps ask here
which are already stored. No new step may start once the attempt is lost or the run aborted.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import NoReturn

from celery_tsumugi.body.attempt import Attempt, Halt, Scope, current_scope
from celery_tsumugi.body.steps import journals
from celery_tsumugi.body.steps.catching import Catching
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal
from celery_tsumugi.errors import InvalidInputError, NonRecoverableError, StoreRefusedError
from celery_tsumugi.model.outcomes import Outcome, Stopped
from celery_tsumugi.model.records import NodeRecord, StepRecord

# Steps that follow each other at once learn of an abort from the commit between them.
_FRESH_ENOUGH = 0.001
_MAX_NAME = 1024
# Without a bound, skipping the steps of an endless loop would never end.
_MAX_SKIPPED = 100

# Set once this thread or coroutine has come to a step that no earlier pass has got beyond.
_is_ahead: ContextVar[bool] = ContextVar("tsumugi_is_ahead", default=False)


class Replay:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        # While true, stored steps are replayed only to find the clean-ups.
        self.searching = attempt.node.undoing
        self.catching = Catching(self)
        # The children of steps, as they were when this pass first asked.
        self.children: dict[str, NodeRecord | None] | None = None
        self._skipped = 0
        # How often each name has been used.
        self._used: dict[str, int] = {}
        with attempt.lock:
            self._journal = journals.load(attempt)
        self.stored = self._journal.latest
        self._first_new_number = self._journal.count

    @classmethod
    def of(cls, attempt: Attempt) -> "Replay":
        with attempt.lock:
            if attempt.replay is None:
                attempt.replay = cls(attempt)
            replay: Replay = attempt.replay
        return replay

    @property
    def scope(self) -> Scope:
        return current_scope.get() or self.attempt.scope

    @property
    def is_cleaning_up(self) -> bool:
        return self.attempt.node.undoing and not self.searching

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier pass has run the code that is asking, which lies between steps."""
        if self.scope.name:
            return False
        return self.searching or (bool(self._unreached) and not _is_ahead.get())

    @cached_property
    def _unreached(self) -> set[str]:
        return {name for name in self.stored if not self._is_inside_ended(name)}

    @cached_property
    def awaited(self) -> OrderedDict[str, int]:
        """The steps that have ended but not returned in this pass, in the order of their ends."""
        ended = self._journal.ended
        return OrderedDict((name, ended[name]) for name in ended if name in self._unreached)

    @property
    def is_catching_up(self) -> bool:
        """Whether a step that ended in an earlier pass has yet to return in this one."""
        with self.attempt.lock:
            return next(iter(self.awaited.values()), math.inf) < self._first_new_number

    def has_results(self, name: str) -> bool:
        """Whether the step has ended, or an earlier pass has stored steps inside it."""
        return name in self._journal.ended or name in self._outer_names

    @cached_property
    def _outer_names(self) -> set[str]:
        with self.attempt.lock:
            return {outer for name in self.stored for outer in outer_names(name)}

    def _is_inside_ended(self, name: str) -> bool:
        return any(outer in self._journal.ended for outer in outer_names(name))

    def enter(self, name: object, *, may_wait_again: bool = False) -> str:
        """Begins a step, and gives its full name."""
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
            raise InvalidInputError(f"a step's name must be 1 to {_MAX_NAME} characters of text")
        scope = self.scope
        scope.raise_halt()
        if self.attempt.fatal:
            self.fail(self.attempt.fatal)
        first = full = f"{scope.name}|{name}" if scope.name else name
        with self.attempt.lock:
            if (count := self._used.get(first, 0)) and may_wait_again:
                last = self.stored.get(_numbered(first, count))
                if last and last.kind == "timed out":
                    full, self._used[first] = _numbered(first, count + 1), count + 1
            if full in self._used:
                raise NonRecoverableError(
                    f"the step name {full!r} is used twice in one pass; give each step its own, "
                    "for instance with the loop's index"
                )
            self._used[full] = 1
            record = self.stored.get(full)
            if full not in self.awaited and not (record and record.kind == "clean-up"):
                _is_ahead.set(True)
            self.catching.before_step()
        return full

    def leave(self, name: str) -> None:
        """The step has given the code its result, or never will in this pass."""
        with self.attempt.lock:
            self.awaited.pop(name, None)
            self._unreached.discard(name)

    def missing_clean_ups(self) -> list[str]:
        waiting = (name for name, step in self.stored.items() if step.kind == "clean-up")
        return [name for name in waiting if name not in self.attempt.clean_ups]

    def skips(self, record: StepRecord | None) -> bool:
        """A step that a deploy has added or renamed must not hide the clean-ups below it."""
        may = self.searching and not record and self._skipped < _MAX_SKIPPED
        self.scope.skipped = skips = may and bool(self.missing_clean_ups())
        self._skipped += skips
        return skips

    def halt(self, outcome: Outcome) -> NoReturn:
        self.scope.halt = halt = Halt(outcome)
        raise halt

    def fail(self, error: Exception) -> NoReturn:
        """Our own trouble is not the step's error. It fails the node past any ``except``."""
        if self.is_cleaning_up:
            raise error
        self.attempt.fatal = self.attempt.fatal or error
        self.halt(Stopped(str(error)))

    def halt_unless_running(self, *, may_ask: bool = True) -> None:
        """Steps call this before they begin anything that is not stored yet."""
        if may_ask and not self.searching and self.attempt.is_stale(_FRESH_ENOUGH):
            self.attempt.commit(lambda draft, node: None)
        self._require_lease()
        if self.searching or self.attempt.aborted:
            abort = self.attempt.node.own_abort or self.attempt.node.run.abort
            self.halt(Stopped(abort.reason if abort else ""))

    def store(
        self,
        name: str,
        kind: str,
        value: str | None = None,
        *,
        at: float | None = None,
        also: Callable[[Draft, NodeRecord], None] | None = None,
    ) -> StepRecord:
        record = StepRecord(name, kind, self.attempt.now if at is None else at, value)

        def change(number: int, draft: Draft, node: NodeRecord) -> StepRecord:
            journal.add_step(draft, node, number, record)
            if also:
                also(draft, node)
            return record

        self.store_from(name, change)
        return record

    def store_from(
        self, name: str, change: Callable[[int, Draft, NodeRecord], StepRecord | None]
    ) -> StepRecord | None:
        """``change`` may add a record under the number that it is given, and then returns that."""
        with self.attempt.lock:
            if name not in self.stored and len(self.stored) >= journal.MAX_STEPS:
                too_many = (
                    f"a node may have at most {journal.MAX_STEPS:,} steps; use a fan-out, or "
                    "go on with step.restart()"
                )
                self.fail(NonRecoverableError(too_many))
            number, awaited = self._journal.count, self.awaited
            try:
                record = self.attempt.commit(lambda draft, node: change(number, draft, node))
            except StoreRefusedError as error:
                self.fail(error)
            if record:
                is_new = name not in self._journal.ended
                self._journal.add(record)
                if is_new and record.kind in journals.ENDED and name in self._used:
                    awaited[name] = number
            self._require_lease()
        return record

    def keep_for_next_pass(self) -> None:
        journals.keep(self.attempt, self._journal)

    def _require_lease(self) -> None:
        if self.attempt.lost or self.attempt.is_late:
            self.halt(Stopped("the attempt has lost its lease"))


def outer_names(name: str) -> Iterator[str]:
    """Gives the names of the steps that this one is inside."""
    while name := name.rpartition("|")[0]:
        yield name


def _numbered(name: str, count: int) -> str:
    return name if count == 1 else f"{name} (wait {count})"
