"""Reads and writes a node's step records for one pass through its function.

The function runs again from the top after each sleep, retry or lost worker, and `Step` asks here
which steps are already stored. No new step may start once the attempt is lost or the run aborted.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NoReturn

from celery_tsumugi.body.attempt import Attempt, Halt, Scope, current_scope
from celery_tsumugi.body.steps import caught
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal
from celery_tsumugi.errors import InvalidInputError, NonRecoverableError
from celery_tsumugi.model.outcomes import Outcome, Stopped
from celery_tsumugi.model.records import NodeRecord, StepRecord

# Steps that follow each other at once learn of an abort from the commit between them.
_FRESH_ENOUGH = 0.001
_MAX_NAME = 1024
# Without a bound, skipping the steps of an endless loop would never end.
_MAX_SKIPPED = 100


class Replay:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        # While true, stored steps are replayed only to find the clean-ups.
        self.searching = attempt.node.undoing
        self._skipped = 0
        self._used: set[str] = set()
        self._count = 0

    @property
    def scope(self) -> Scope:
        return current_scope.get() or self.attempt.scope

    @property
    def is_cleaning_up(self) -> bool:
        return self.attempt.node.undoing and not self.searching

    @cached_property
    def stored(self) -> dict[str, StepRecord]:
        """The latest record of each name."""
        found: dict[str, StepRecord] = {}
        attempt = self.attempt
        if attempt.node.is_on_first_pass:
            return found
        with attempt.lock:
            read = partial(journal.steps_page, node=attempt.node)
            while page := attempt.session.view(partial(read, first=self._count)):
                found |= {step.name: step for step in page}
                self._count += len(page)
        return found

    def enter(self, name: object) -> tuple[str, StepRecord | None]:
        """Gives the step's full name and its record."""
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
            raise InvalidInputError(f"a step's name must be 1 to {_MAX_NAME} characters of text")
        scope = self.scope
        scope.raise_halt()
        full = f"{scope.name}|{name}" if scope.name else name
        with self.attempt.lock:
            record = self.stored.get(full)
            if full in self._used:
                raise NonRecoverableError(
                    f"the step name {full!r} is used twice in one pass; give each step its own, "
                    "for instance with the loop's index"
                )
            self._used.add(full)
        self.store_caught()
        return full, record

    def missing_clean_ups(self) -> list[str]:
        waiting = (name for name, step in self.stored.items() if step.kind == "clean-up")
        return [name for name in waiting if name not in self.attempt.clean_ups]

    def skips(self, record: StepRecord | None) -> bool:
        """A step that a deploy has added or renamed must not hide the clean-ups below it."""
        may = self.searching and not record and self._skipped < _MAX_SKIPPED
        self.scope.skipped = skips = may and bool(self.missing_clean_ups())
        self._skipped += skips
        return skips

    def store_caught(self) -> None:
        raised = self.scope.raised
        while raised:
            name, error = raised.pop(0)
            if (record := self.stored.get(name)) and record.kind == "timed out":
                self.store(name, record.kind, at=record.at)
            else:
                self.store(name, "raised", caught.dump(error))

    def halt(self, outcome: Outcome) -> NoReturn:
        self.scope.halt = halt = Halt(outcome)
        raise halt

    def halt_unless_running(self) -> None:
        """Steps call this before they begin anything that is not stored yet."""
        if not self.searching and self.attempt.is_stale(_FRESH_ENOUGH):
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

        def change(draft: Draft, node: NodeRecord) -> None:
            journal.add_step(draft, node, self._count, record)
            if also:
                also(draft, node)

        with self.attempt.lock:
            if name not in self.stored and len(self.stored) >= journal.MAX_STEPS:
                raise NonRecoverableError(
                    f"a node may have at most {journal.MAX_STEPS:,} steps; use a fan-out, or "
                    "go on in a new run"
                )
            self.attempt.commit(change)
            self._require_lease()
            self.stored[name] = record
            self._count += 1
        return record

    def _require_lease(self) -> None:
        if self.attempt.lost or self.attempt.is_late:
            self.halt(Stopped("the attempt has lost its lease"))
