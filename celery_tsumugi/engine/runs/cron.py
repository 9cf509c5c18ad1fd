"""Works out when a schedule's pattern is due.

Two forms stand for what Celery beat takes and cron cannot say. A ``+`` before the weekdays asks for
both kinds of day to match, and ``@every 90s`` is an interval.
"""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import count, pairwise, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_INTERVAL = re.compile(r"\s*@every\s+([0-9]{1,10}(?:\.[0-9]{1,6})?)s\s*", re.IGNORECASE)


def check(pattern: object, zone: str, now: float) -> None:
    try:
        ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise ValueError(f"unknown time zone {zone!r}; use a name like 'Europe/Paris'") from None
    try:
        if not isinstance(pattern, str):
            raise CronSimError("It must be a crontab, a timedelta or text, such as '30 7 * * 1'")
        if len(pattern) > 1000:
            raise CronSimError("It is too long")
        if (seconds := interval(pattern)) is not None and seconds < 1:
            raise CronSimError("It is more often than once a second")
        if next_time(pattern, zone, now) is None:
            raise CronSimError("It never matches")
    except CronSimError as error:
        raise ValueError(
            f"bad cron pattern {pattern!r}: {str(error).lower()}. Give five fields, or six with "
            f"seconds first, or one of {', '.join(_NICKNAMES)}"
        ) from None


def next_time(pattern: str, zone: str, after: float, last: float | None = None) -> float | None:
    """``last`` is the occurrence that has just fired, from which an interval counts."""
    if (seconds := interval(pattern)) is not None:
        return (math.ceil(after) if last is None else last) + seconds
    return next((time for time in _times(pattern, zone, after) if time > after), None)


def latest_time(pattern: str, zone: str, due: float, now: float) -> float:
    """Gives the last occurrence from ``due`` until ``now``, without going through them all."""
    if (seconds := interval(pattern)) is not None:
        # As in beat, a run that makes up for missed ones begins the count anew.
        return due if now < due + seconds else now
    span = 1
    while True:
        since = max(now - span, due)
        passed = takewhile(lambda time: time <= now, _times(pattern, zone, since))
        if (latest := max(passed, default=None)) is not None or since == due:
            return max(latest or due, due)
        span *= 4


def times_between(pattern: str, zone: str, start: float, end: float) -> Iterator[float]:
    """Both ends count."""
    until_end = takewhile(lambda time: time <= end, _times(pattern, zone, start))
    return (time for time in until_end if time >= start)


def gaps(seconds: float, taken: Sequence[float], start: float, end: float) -> Iterator[float]:
    """Gives the times that an interval has missed, none of them nearer than that to another.

    They count on from each of the sorted times that are ``taken``, and back from the first.
    """
    first = taken[0] if taken else math.ceil(start)
    before_start = first - seconds * max(1, math.ceil((first - start) / seconds) + 1)
    for last, following in pairwise((before_start, *taken, math.inf)):
        for number in count(max(1, math.ceil((start - last) / seconds))):
            # Rounded, since a fraction of a second must not push it over a bound.
            time = round(last + number * seconds, 5)
            if time > min(end, round(following - seconds, 5)):
                break
            yield time


def interval(pattern: str) -> float | None:
    return float(found[1]) if (found := _INTERVAL.fullmatch(pattern)) else None


def _times(pattern: str, zone: str, after: float) -> Iterator[float]:
    fields = _NICKNAMES.get(pattern.strip().lower(), pattern).split()
    # cronsim fires a fixed time once across daylight saving only for five fields.
    seconds = fields.pop(0) if len(fields) == 6 else "0"
    if len(fields) != 5:
        raise CronSimError("Wrong number of fields")
    this_minute = datetime.fromtimestamp(after - after % 60 - 1, ZoneInfo(zone))
    offsets = sorted(CronSim(f"{seconds} * * * * *", this_minute).seconds)
    for minute in _minutes(fields, this_minute):
        yield from (minute.timestamp() + offset for offset in offsets)


def _minutes(fields: list[str], after: datetime) -> Iterator[datetime]:
    *others, weekdays = fields
    times = CronSim(" ".join((*others, weekdays.removeprefix("+"))), after)
    times.day_and |= weekdays.startswith("+")
    return times
