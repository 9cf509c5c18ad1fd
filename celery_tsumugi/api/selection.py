"""`Selection`: counts, cancels, resumes or deletes all runs that match, a piece for each call.

It keeps nothing between calls but a time and a cursor, so a web process can do one piece for each
request. Only runs that have not changed since that time are touched. So a piece that is sent twice
does nothing the second time. Only `waiting` and `stalled` can come to match without such a change.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from celery_tsumugi.api import acting
from celery_tsumugi.api.filters import Filters
from celery_tsumugi.api.finding import RECORDS_PER_PAGE, Finder
from celery_tsumugi.api.run import Run, check_cancel
from celery_tsumugi.api.run_reader import MAX_PAGE
from celery_tsumugi.api.status import Progress, RunCount
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import actions, revisions
from celery_tsumugi.errors import InvalidInputError, TsumugiError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import (
    Duration,
    Id,
    check_count,
    check_time,
    within_calendar,
)
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.states import RunState
from celery_tsumugi.model.transaction import Size, Transaction
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.store import OUTAGES

_COUNTED_PER_PIECE = 10_000
_PIECE = 100
_SECONDS_PER_PIECE = 2.0
# What each action takes unless the filters name a state. Others would refuse, or be redone.
_STATES_TAKEN = {
    "cancel": frozenset({RunState.SCHEDULED, RunState.RUNNING}),
    "resume": frozenset({RunState.FAILED}),
    "delete": frozenset({RunState.COMPLETED, RunState.FAILED, RunState.CANCELLED}),
}


class Selection:
    """Subflows are left out, since each goes with its root run."""

    def __init__(self, runtime: Runtime, given: Mapping[str, Any], as_of: datetime | None) -> None:
        self._runtime, self._filters = runtime, Filters.check(given)
        for name in "search", "tags":
            if given.get(name) is not None and not getattr(self._filters, name):
                raise InvalidInputError(f"{name} is empty; leave it out if you mean all runs")
        if as_of is None:
            runtime.scheduler.transact(Transaction())
            as_of = within_calendar(runtime.scheduler.now())
        with refusing(InvalidInputError):
            self._time = check_time(as_of, "as_of")
        self.as_of = as_of

    def count(self, action: str | None = None, *, cursor: str | None = None) -> RunCount:
        """With "cancel", "resume" or "delete", it counts only the runs which that would take."""
        size = _COUNTED_PER_PIECE
        filters = self._filters if action is None else self._filters_for(action)
        finder = Finder(self._runtime, filters, size, size, also=partial(self._is_as_seen, filters))
        subflows = sum(run.parent is not None for run, _ in finder.find(cursor).found)
        count = at_most = len(finder.found) - subflows
        if cursor or finder.next:
            sizes = self._runtime.read(
                lambda draft: each(map(Size, filters.indexes(draft)), draft.data.peek)
            )
            at_most = sum(sizes)
        return RunCount(count, finder.next, at_most, subflows)

    def cancel(
        self,
        grace: Duration | None = None,
        *,
        terminate: bool = False,
        cursor: str | None = None,
        limit: int = _PIECE,
    ) -> Progress:
        """Newest first, so that no run takes the place in a group that an older one leaves."""
        how: dict[str, Any] = {"grace": check_cancel(grace, terminate), "terminate": terminate}
        return self._act("cancel", partial(Run.cancel, **how), cursor, limit, **how)

    def resume(
        self, from_node: Id | None = None, *, cursor: str | None = None, limit: int = _PIECE
    ) -> Progress:
        """Oldest first, so that each group keeps its order."""
        node_id = None if from_node is None else str(from_node)
        act = partial(Run.resume, from_node=node_id)
        return self._act("resume", act, cursor, limit, from_node=node_id)

    def delete(self, *, cursor: str | None = None, limit: int = _PIECE) -> Progress:
        return self._act("delete", partial(Run.delete, wait=False), cursor, limit)

    def _act(
        self, name: str, act: Callable[..., None], cursor: str | None, limit: int, **options: Any
    ) -> Progress:
        with refusing(InvalidInputError):
            check_count(limit, "limit", most=MAX_PAGE)
        filters = self._filters_for(name)
        finder = Finder(
            self._runtime,
            filters,
            limit,
            RECORDS_PER_PAGE + limit,
            oldest_first=name == "resume",
            also=lambda draft, run: not run.parent and self._is_as_seen(filters, draft, run),
        ).find(cursor)
        action = acting.action(name, "runs", **self._filters.described, **options)
        if cursor is None and (finder.found or finder.next):
            acting.change(self._runtime, action, lambda draft: None)
        done, refused = [], {}
        stop_at = time.monotonic() + _SECONDS_PER_PIECE
        for record, after in finder.found:
            try:
                with acting.one_of_many():
                    act(Run(self._runtime, record), if_revision=revisions.revision(record))
                done.append(record.id)
            except OUTAGES:
                raise
            except TsumugiError as error:
                refused[record.id] = str(error)
            if time.monotonic() > stop_at:
                return Progress(done, refused, after)
        return Progress(done, refused, finder.next)

    def _filters_for(self, action: str) -> Filters:
        if not isinstance(action, str) or action not in _STATES_TAKEN:
            raise InvalidInputError(f"no action {action!r}; there are {', '.join(_STATES_TAKEN)}")
        return replace(self._filters, default_states=_STATES_TAKEN[action])

    def _is_as_seen(self, filters: Filters, draft: Draft, run: RunRecord) -> bool:
        times = [run.created_at, run.finished_at]
        if filters.states == [RunState.RUNNING]:
            # A restart sets it anew.
            times.append(None if run.restarts else run.started_at)
        if run.epoch:
            times.append(float(draft.data.peek(keys.run(run.id, "resumed")) or 0))
        if run.is_cancelled:
            done = actions.of_run(draft, run.id)
            times += (action.at for action in done if action.name == "cancel")
        return all(round(at or 0, 6) <= self._time for at in times)
