"""Finds the past times at which a schedule should have a run, and starts those that it lacks."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from celery_tsumugi.api import acting, run_index, starting
from celery_tsumugi.api.run import Run
from celery_tsumugi.api.status import Progress
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.runs import cron, schedules
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import check_time
from celery_tsumugi.model.records import ScheduleRecord
from celery_tsumugi.runtime import Runtime

_MAX_OCCURRENCES = 1000
_PIECE = 100
_SECONDS_PER_PIECE = 2.0
_IDS_PER_READ = 1000


@dataclass
class Backfill:
    runtime: Runtime
    flow: str
    id: str
    start: datetime
    end: datetime

    def whole(self) -> list[Run[Any]]:
        return [run for run in map(self._fire, self._begin(None)) if run.created]

    def piece(self, cursor: str | None) -> Progress:
        """A cursor is the second of the next occurrence."""
        times = self._begin(cursor)
        started: list[str] = []
        stop_at = time.monotonic() + _SECONDS_PER_PIECE
        for number, due in enumerate(times):
            if number == _PIECE or (number and time.monotonic() > stop_at):
                return Progress(started, {}, str(math.floor(due)))
            if (run := self._fire(due)).created:
                started.append(run.id)
        return Progress(started, {}, None)

    def _begin(self, cursor: str | None) -> list[float]:
        """Gives the times that are left, and logs the backfill with its first piece."""
        runtime, flow, id = self.runtime, self.flow, self.id
        schedule = runtime.read(lambda draft: schedules.existing(draft, flow, id))
        with refusing(InvalidInputError, f"cannot backfill {id!r} of {flow!r}"):
            first, last = check_time(self.start, "start"), check_time(self.end, "end")
            if not 0 <= first <= last:
                raise ValueError("start must be in 1970 or later, and not after end")
            if cursor is not None:
                if not (isinstance(cursor, str) and re.fullmatch("[0-9]{1,12}", cursor)):
                    raise ValueError(f"cursor must be the `next` of a piece, not {cursor!r}")
                first = max(first, int(cursor))
            found = _times(runtime, flow, id, schedule, first, last)
            if len(times := list(islice(found, _MAX_OCCURRENCES + 1))) > _MAX_OCCURRENCES:
                raise ValueError(
                    f"that range has more than {_MAX_OCCURRENCES:,} occurrences; take it in parts"
                )
        if times and cursor is None:
            span = {"start": self.start.isoformat(), "end": self.end.isoformat()}
            acting.change(
                runtime, acting.action("backfill", f"{flow}:{id}", **span), lambda _: None
            )
        return times

    def _fire(self, due: float) -> Run[Any]:
        fire = partial(schedules.fire_late, flow=self.flow, schedule_id=self.id, due=due)
        return starting.create(self.runtime, fire, acting.action("backfill", "", schedule=self.id))


def _times(
    runtime: Runtime, flow: str, id: str, schedule: ScheduleRecord, start: float, end: float
) -> Iterator[float]:
    """Oldest first. For a pattern they include those that have a run, which its id will tell."""
    end = min(end, runtime.scheduler.now())
    if start > end:
        return iter(())
    if (seconds := cron.interval(schedule.cron)) is None:
        return cron.times_between(schedule.cron, schedule.tz, start, end)
    # Read in the order in which an occurrence moves on, so that none slips between the reads.
    taken = {schedule.next_run_at} if schedule.next_run_at else set()
    taken.update(runtime.read(partial(schedules.waiting_times, flow=flow, schedule_id=id)))
    taken.update(_times_of_runs(runtime, flow, id, start - seconds))
    # A worker that returns makes up for an overdue one, at a time that we cannot know.
    end = min(end, schedule.next_run_at or end)
    return cron.gaps(seconds, sorted(set(map(math.floor, taken))), start, end)


def _times_of_runs(runtime: Runtime, flow: str, id: str, since: float) -> Iterator[float]:
    walk = run_index.Walk(runtime, [keys.index(flow)], run_index.span(runtime, since, math.inf))
    while not walk.is_over:
        for run_id, _ in walk.take(_IDS_PER_READ):
            if (due := schedules.time_in_id(flow, id, run_id)) is not None:
                yield due
