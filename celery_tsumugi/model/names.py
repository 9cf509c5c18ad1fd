"""Checks of the names, durations and numbers that users give us.

They raise ``ValueError``, which callers turn into the error of their own layer.
"""

import math
import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from reprlib import repr as brief
from uuid import UUID

from celery_tsumugi.model import node_ids

Duration = float | timedelta
Id = str | int | UUID

_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_CENTURY = 100 * 365.25 * 86400
_EARLIEST = datetime(1, 1, 2, tzinfo=UTC).timestamp()
_LATEST = datetime(9999, 12, 30, tzinfo=UTC).timestamp()


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def check_id(value: object, what: str) -> str:
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not is_id(value):
        raise ValueError(
            f"{what} must be 1 to 128 ASCII letters, digits, '-' or '_', not {brief(value)}"
        )
    return str.__str__(value)


def check_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise ValueError(
            f"{what} must be 1 to 128 ASCII letters, digits, '.', '-' or '_', not {brief(value)}"
        )
    return value


def check_text(value: object, what: str) -> str:
    """A group, a concurrency key or an event name: any short text."""
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not 0 < len(value) <= 1024:
        raise ValueError(f"{what} must be a string of 1 to 1024 characters, not {brief(value)}")
    return str.__str__(value)


def check_seconds(value: object, what: str, *, zero: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{what} must be seconds or a timedelta, not {brief(value)}")
    if not 0 <= value <= _CENTURY or (value == 0 and not zero):
        least = "zero or more" if zero else "positive"
        raise ValueError(f"{what} must be {least} and at most 100 years, not {value!r} seconds")
    return float(value)


def check_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{what} must be True or False, not {value!r}")
    return value


def check_count(value: object, what: str, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{what} must be a whole number {span}, not {brief(value)}")
    return value


def check_time(value: object, what: str) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ValueError(f"{what} must be a datetime with a time zone, not {value!r}")
    return value.timestamp()


def as_datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def within_calendar(seconds: float) -> datetime:
    """Users' times may lie at the very ends of the calendar, where a change of zone overflows."""
    return datetime.fromtimestamp(min(max(seconds, _EARLIEST), _LATEST), UTC)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    # A task's name is easily typed without its module.
    whole = [each for each in names if each.endswith(f".{name}")]
    if close := whole or get_close_matches(name, names, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; known: {', '.join(names[:20])}" if names else ""


def node_suggestion(node_id: str, declared: Collection[str]) -> str:
    if top := node_ids.declared_above(node_id, declared):
        return f"; {top!r} has not made such a child, or not yet"
    return suggestion(node_id, declared)
