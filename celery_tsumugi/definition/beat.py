"""Writes the schedules that Celery beat takes as patterns of the same meaning."""

from collections.abc import Collection
from datetime import timedelta, tzinfo
from itertools import groupby

from celery.schedules import crontab


def pattern_of(schedule: object) -> object:
    """Anything else is left for `cron.check`."""
    if isinstance(schedule, timedelta):
        if schedule < timedelta(seconds=1):
            raise ValueError(f"its interval must be at least one second, not {schedule}")
        return f"@every {schedule.total_seconds():f}".rstrip("0").removesuffix(".") + "s"
    if not isinstance(schedule, crontab):
        return schedule
    days, weekdays = _field(schedule.day_of_month, 31), _field(schedule.day_of_week, 7)
    both = "+" * ("*" not in (days, weekdays))
    minutes, hours = _field(schedule.minute, 60), _field(schedule.hour, 24)
    return f"{minutes} {hours} {days} {_field(schedule.month_of_year, 12)} {both}{weekdays}"


def zone_of(schedule: object) -> tzinfo | None:
    """A subclass, such as django-celery-beat's, may have a zone of its own."""
    has_own = isinstance(schedule, crontab) and type(schedule) is not crontab
    return vars(schedule).get("tz") if has_own else None


def _field(numbers: Collection[int], possible: int) -> str:
    if len(numbers) == possible:
        return "*"
    parts = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)
