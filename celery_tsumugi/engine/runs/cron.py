"""Works out when a cron pattern is due."""

from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile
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


def check(pattern: object, zone: str, now: float) -> None:
    try:
        ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise ValueError(f"unknown time zone {zone!r}; use a name like 'Europe/Paris'") from None
    try:
        if not isinstance(pattern, str):
            raise CronSimError("It must be text, such as '30 7 * * 1'")
        if len(pattern) > 1000:
            raise CronSimError("It is too long")
        if next_time(pattern, zone, now) is None:
            raise CronSimError("It never matches")
    except CronSimError as error:
        raise ValueError(
            f"bad cron pattern {pattern!r}: {str(error).lower()}. Give five fields, or six with "
            f"seconds first, or one of {', '.join(_NICKNAMES)}"
        ) from None


def next_time(pattern: str, zone: str, after: float) -> float | None:
    return next((time for time in _times(pattern, zone, after) if time > after), None)


def latest_time(pattern: str, zone: str, due: float, now: float) -> float:
    """Gives the last occurrence from ``due`` until ``now``, without going through them all."""
    span = 1
    while True:
        since = max(now - span, due)
        passed = takewhile(lambda time: time <= now, _times(pattern, zone, since))
        if (latest := max(passed, default=None)) is not None or since == due:
            return max(latest or due, due)
        span *= 4


def _times(pattern: str, zone: str, after: float) -> Iterator[float]:
    fields = _NICKNAMES.get(pattern.strip().lower(), pattern).split()
    # cronsim fires a fixed time once across daylight saving only for five fields.
    seconds = fields.pop(0) if len(fields) == 6 else "0"
    if len(fields) != 5:
        raise CronSimError("Wrong number of fields")
    this_minute = datetime.fromtimestamp(after - after % 60 - 1, ZoneInfo(zone))
    offsets = sorted(CronSim(f"{seconds} * * * * *", this_minute).seconds)
    for minute in CronSim(" ".join(fields), this_minute):
        yield from (minute.timestamp() + offset for offset in offsets)
