"""Finds the past times at which a schedule should have a run."""

import math
from collections.abc import Iterator
from functools import partial

from celery_tsumugi.api import run_index
from celery_tsumugi.engine.runs import cron, schedules
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import ScheduleRecord
from celery_tsumugi.runtime import Runtime

_IDS_PER_READ = 1000


def times(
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
