"""Walks the indexes of runs, in bounded reads.

A run has one *position* in all of them: the number of its start call. Positions follow creation
times closely, so a time is found by a search over them, which also serves for runs of 0.1.0.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.transaction import Range
from celery_tsumugi.runtime import Runtime

Entry = tuple[str, float]

_PROBES = 8
_NEAR = 16
# A run's time is taken before its commit, which so many later starts may overtake.
_OVERTAKEN = 100


@dataclass
class Walk:
    """Over the positions with ``low < position <= high``."""

    runtime: Runtime
    indexes: Sequence[str]
    low: float = -math.inf
    high: float = math.inf
    oldest_first: bool = False
    # Runs to list as if the indexes had them.
    extra: Sequence[Entry] = ()
    is_over: bool = field(default=False, init=False)

    def take(self, count: int) -> list[Entry]:
        pages = [
            Range(index, count + 1, self.low, self.high, not self.oldest_first)
            for index in self.indexes
        ]
        found = [e for page in self.runtime.read(lambda d: each(pages, d.data.peek)) for e in page]
        found += (entry for entry in self.extra if self.low < entry[1] <= self.high)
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
            self.low = max(self.low, position)
        else:
            self.high = min(self.high, position - 1)


def records(draft: Draft, run_ids: Iterable[str]) -> list[RunRecord]:
    """Of those that exist. Unguarded, since some run of a page is nearly always changing."""

    def read(run_id: str) -> RunRecord | None:
        text = draft.data.peek(keys.run(run_id))
        return draft.records.parse_run(run_id, text) if text else None

    return [run for run in each(run_ids, read) if run and not run.deleting]


def span(runtime: Runtime, since: float, until: float) -> tuple[float, float]:
    """Gives the ``low`` and ``high`` of a walk that meets all runs created between the times."""
    low = since if since == -math.inf else _near(runtime, since, max)[0] - _OVERTAKEN
    return low, until if until == math.inf else _near(runtime, until, min)[1] + _OVERTAKEN


def _near(runtime: Runtime, time: float, pick: Callable[..., float]) -> tuple[float, float]:
    """Gives two close positions around the time.

    Each probe reads two runs, since one may have been overtaken by far. With ``max`` the answer
    errs towards older runs, and with ``min`` towards newer ones.
    """

    def is_older(draft: Draft, point: float) -> bool:
        runs = records(draft, dict(draft.data.peek(Range(keys.index(), 2, point))))
        return pick((round(run.created_at, 6) for run in runs), default=math.inf) < time

    def count_older(points: Sequence[float], draft: Draft) -> int:
        return sum(each(points, partial(is_older, draft)))

    ends = [Range(keys.index(), 1), Range(keys.index(), 1, descending=True)]
    first, last = runtime.read(lambda draft: each(ends, draft.data.peek))
    low, high = (first[0][1] - 1, last[0][1]) if first and last else (0, 0)
    while high - low > _NEAR:
        bounds = [low + (high - low) * number // _PROBES for number in range(_PROBES + 1)]
        older = runtime.read(partial(count_older, bounds[1:-1]))
        low, high = bounds[older], bounds[older + 1]
    return low, high
