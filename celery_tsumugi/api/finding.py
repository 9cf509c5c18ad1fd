"""Finds the runs that match some filters, a bounded piece at a time.

The smallest index that applies is walked, and each of its runs is tested. A search goes in two
passes: first the runs that an index leads to, however old, and then a scan of the others. A
*cursor* names the pass and the position that it has reached.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from celery_tsumugi.api import run_index, searching
from celery_tsumugi.api.filters import Filters
from celery_tsumugi.api.readers import Detail, run_status
from celery_tsumugi.api.run_index import Entry, Walk
from celery_tsumugi.api.run_reader import MAX_PAGE, check_run_id
from celery_tsumugi.api.status import RunPage, RunStatus
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import tags
from celery_tsumugi.errors import InvalidInputError, RunNotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import as_datetime, check_count
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.transaction import PAGE, Member
from celery_tsumugi.runtime import Runtime

# How many records of runs or nodes a page may read. An id alone costs a tenth of one.
RECORDS_PER_PAGE = 1000
_ID_COST = 0.1
_IDS_PER_READ = 1000
_EXACT, _SCAN = "exact", "at"
_CURSOR = re.compile(f"({_EXACT}|{_SCAN})-([0-9]{{1,15}})")

Test = Callable[[Draft, RunRecord], bool]


@dataclass
class Finder:
    """Finds one piece."""

    runtime: Runtime
    filters: Filters
    wanted: int
    budget: float = RECORDS_PER_PAGE
    oldest_first: bool = False
    also: Test = lambda draft, run: True

    # Each with the cursor that goes on after it.
    found: list[tuple[RunRecord, str]] = field(default_factory=list)
    next: str | None = None
    scanned: int = 0
    # The run at which the budget was spent.
    stopped_at: str | None = None
    partly_scanned: list[str] = field(default_factory=list)

    def find(self, cursor: str | None) -> "Finder":
        stage, position = self._parse(cursor)
        runtime, filters, text = self.runtime, self.filters, self.filters.search
        span = run_index.span(runtime, filters.since, filters.until)
        new_walk = partial(Walk, runtime, span=span, oldest_first=self.oldest_first)
        scan = new_walk(runtime.read(filters.indexes))
        if not text:
            self._walk(_SCAN, scan, position, lambda draft, run: True)
            return self
        of_task = searching.by_task_id(runtime, text)
        named = dict([*searching.by_id(runtime, text), *of_task])

        def is_exact(draft: Draft, run: RunRecord) -> bool:
            return run.id in named or text in tags.peek(draft, run).values()

        if cursor and stage is None:
            last = runtime.read(partial(self._read, [(cursor, 0)], is_exact))
            stage = _EXACT if last[cursor] else _SCAN
        if stage != _SCAN:
            exact = new_walk([keys.tag_index("", text)], extra=list(named.items()))
            self._walk(_EXACT, exact, position, is_exact)
            position = None
        if self.next is None and not of_task:
            self._walk(_SCAN, scan, position, lambda draft, run: not is_exact(draft, run), text)
        return self

    def _parse(self, cursor: str | None) -> tuple[str | None, float | None]:
        if cursor is None:
            return None, None
        if isinstance(cursor, str) and (parts := _CURSOR.fullmatch(cursor)):
            return parts[1], int(parts[2])
        member = Member(keys.index(), check_run_id(cursor))
        if (position := self.runtime.read(lambda draft: draft.data.peek(member))) is None:
            raise RunNotFoundError(f"no run {cursor!r} to list the runs before; it may be deleted")
        return None, position

    def _walk(
        self, stage: str, walk: Walk, position: float | None, test: Test, text: str = ""
    ) -> None:
        """With ``text``, a run must also have that in its id, or as the id of a task."""
        if position is not None:
            walk.pass_by(position)
        in_nodes = searching.may_be_task_id(text)
        in_ids = bool(text) and not in_nodes
        size = _IDS_PER_READ if in_ids else min(self.wanted + 1, PAGE)
        while not walk.is_over:
            entries = walk.take(size if in_ids else max(1, int(min(size, self.budget))))
            likely = [e for e in entries if not in_ids or text.casefold() in e[0].casefold()]
            # A page that is nearly full must not read the records of a thousand.
            step = min(self.wanted + 1, PAGE) if in_ids else size
            runs: dict[str, RunRecord | None] = {}
            likely_ids, number = dict(likely), 0
            for entry in entries:
                run_id, cursor = entry[0], f"{stage}-{int(entry[1])}"
                if run_id in likely_ids and run_id not in runs:
                    runs = self.runtime.read(partial(self._read, likely[number:][:step], test))
                    number += step
                run = runs.get(run_id)
                if run and (not in_nodes or self._has_task(run, text)):
                    if len(self.found) == self.wanted:
                        self.next = self.found[-1][1]
                        return
                    self.found.append((run, cursor))
                self.scanned += 1
                self.budget -= 1 if run_id in likely_ids else _ID_COST
                if self.budget < _ID_COST / 2 and not (walk.is_over and entry is entries[-1]):
                    self.next, self.stopped_at = cursor, run_id
                    return
            size = max(size, PAGE)

    def _read(
        self, entries: Sequence[Entry], test: Test, draft: Draft
    ) -> dict[str, RunRecord | None]:
        """None stands for a run that does not match."""
        runs = run_index.records(draft, dict(entries))
        tests = self.filters.admits, test, self.also
        verdicts = each(runs, lambda run: all(each_test(draft, run) for each_test in tests))
        matches = {run.id: run for run, is_match in zip(runs, verdicts, strict=True) if is_match}
        return {run_id: matches.get(run_id) for run_id, _ in entries}

    def _has_task(self, run: RunRecord, text: str) -> bool:
        if text.casefold() in run.id.casefold():
            return True
        is_found, count = searching.has_task(self.runtime, run, text)
        self.budget -= count
        if count >= searching.NODES_OF_A_RUN and not is_found:
            self.partly_scanned.append(run.id)
        return is_found


def page(
    runtime: Runtime,
    given: dict[str, Any],
    limit: int,
    before: str | None,
    detail: Detail,
    budget: float | None = None,
) -> RunPage:
    with refusing(InvalidInputError):
        check_count(limit, "limit", most=MAX_PAGE)
    filters = Filters.check(given)
    finder = Finder(runtime, filters, limit, budget or max(RECORDS_PER_PAGE, limit + 1))
    runs = [run for run, _ in finder.find(before).found]
    statuses = []
    for first in range(0, len(runs), PAGE):
        statuses += runtime.read(partial(_statuses, runtime, runs[first : first + PAGE], detail))
    cursor, scanned_to = finder.next, None
    if finder.stopped_at:
        oldest = runtime.read(partial(run_index.records, run_ids=[finder.stopped_at]))
        scanned_to = as_datetime(oldest[0].created_at) if oldest else None
    elif cursor and not filters.search:
        cursor = runs[-1].id
    return RunPage(statuses, cursor, finder.scanned, scanned_to, finder.partly_scanned)


def _statuses(
    runtime: Runtime, runs: Sequence[RunRecord], detail: Detail, draft: Draft
) -> list[RunStatus]:
    return each(runs, partial(run_status, draft, runtime.registry, detail=detail, is_row=True))
