"""Walks the indexes of runs, in bounded reads.

A run has one *position* in all of them: the number of its start call. Positions follow creation
times closely, so a time is found by a search over them, which also serves for runs of 0.1.0. The
few runs that stand far from their time are listed apart, by `engine.runs.late_starts`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import late_starts
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.transaction import Exists, Member, Range
from celery_tsumugi.runtime import Runtime

Entry = tuple[str, float]

_PROBES = 8
_NEAR = 16
# Room for a late start that nobody has noted, as with 0.1.0.
_OVERTAKEN = 100


class Span(NamedTuple):
    """The positions with ``low < position <= high``, and the late starts above them."""

    low: float = -math.inf
    high: float = math.inf


@dataclass
class Walk:
    """The caller tests each run, since a late start is listed whichever index it is in."""

    runtime: Runtime
    indexes: Sequence[str]
    span: Span = Span()
    oldest_first: bool = False
    # Runs to list as if the indexes had them.
    extra: Sequence[Entry] = ()
    is_over: bool = field(default=False, init=False)
    # What it has not passed by yet.
    _low: float = field(default=-math.inf, init=False)
    _high: float = field(default=math.inf, init=False)

    def take(self, count: int) -> list[Entry]:
        found = self.runtime.read(partial(self._read, count + 1))
        found += (entry for entry in self.extra if self._low < entry[1] <= self._high)
        entries = sorted(dict(found).items(), key=lambda e: e[1], reverse=not self.oldest_first)
        self.is_over = len(entries) <= count
        if not self.is_over:
            # A run that 0.1.0 has deleted may share its position, and a page must not part them.
            entries = [e for e in entries[:count] if e[1] != entries[count][1]] or entries[:count]
        if entries:
            self.pass_by(entries[-1][1])
        return entries

    def pass_by(self, position: float) -> None:
        if self.oldest_first:
            self._low = max(self._low, position)
        else:
            self._high = min(self._high, position - 1)

    def _read(self, count: int, draft: Draft) -> list[Entry]:
        low, high = max(self._low, self.span.low), min(self._high, self.span.high)
        parts = [(index, low, high) for index in self.indexes if low < high]
        if high < self._high and draft.data.peek(Exists(keys.LATE_STARTS)):
            parts.append((keys.LATE_STARTS, max(low, high), self._high))
        pages = [Range(key, count, a, b, not self.oldest_first) for key, a, b in parts]
        return [entry for page in each(pages, draft.data.peek) for entry in page]


def records(draft: Draft, run_ids: Iterable[str]) -> list[RunRecord]:
    """Of those that exist. Unguarded, since some run of a page is nearly always changing."""

    def read(run_id: str) -> RunRecord | None:
        text = draft.data.peek(keys.run(run_id))
        return draft.records.parse_run(run_id, text) if text else None

    return [run for run in each(run_ids, read) if run and not run.deleting]


def span(runtime: Runtime, since: float, until: float) -> Span:
    """Gives where the runs that were created between the times lie."""
    low, high = since, until
    if since > -math.inf:
        low = _last_older(runtime, since - late_starts.LATE) - _OVERTAKEN
    if until < math.inf:
        high = _first_newer(runtime, until + late_starts.LATE) + _OVERTAKEN
    return Span(low, high)


def _last_older(runtime: Runtime, time: float) -> float:
    """Gives a position after which lies a run that is older than the time, and was not late."""

    def is_older(draft: Draft, point: float) -> bool:
        runs = _probe(draft, point)
        late = each([Member(keys.LATE_STARTS, run.id) for run in runs], draft.data.peek)
        times = (run.created_at for run, at in zip(runs, late, strict=True) if at is None)
        return max(times, default=math.inf) < time

    return _narrow(runtime, is_older)[0]


def _first_newer(runtime: Runtime, time: float) -> float:
    """Gives a position after which the next runs are not older than the time."""

    def is_older(draft: Draft, point: float) -> bool:
        return min((run.created_at for run in _probe(draft, point)), default=math.inf) < time

    return _narrow(runtime, is_older)[1]


def _probe(draft: Draft, point: float) -> list[RunRecord]:
    """Two runs, since one may have been overtaken by far."""
    return records(draft, dict(draft.data.peek(Range(keys.index(), 2, point))))


def _narrow(runtime: Runtime, test: Callable[[Draft, float], bool]) -> tuple[float, float]:
    """Gives two close positions. The test holds at the first only, unless one is an end."""

    def first_failure(points: Sequence[float], draft: Draft) -> int:
        return [*each(points, partial(test, draft)), False].index(False)

    ends = [Range(keys.index(), 1), Range(keys.index(), 1, descending=True)]
    first, last = runtime.read(lambda draft: each(ends, draft.data.peek))
    low, high = (first[0][1] - 1, last[0][1]) if first and last else (0, 0)
    while high - low > _NEAR:
        bounds = [low + (high - low) * number // _PROBES for number in range(_PROBES + 1)]
        passed = runtime.read(partial(first_failure, bounds[1:-1]))
        low, high = bounds[passed], bounds[passed + 1]
    return low, high
