"""Lists the simple types that JSON lacks, each with its tag, its writer and its reader.

A subclass may give its methods and fields another meaning, so a writer uses those of the base.
"""

import base64
import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import SecretBytes, SecretStr

_PARTS = timedelta.days, timedelta.seconds, timedelta.microseconds


def _check_fits(value: Any) -> None:
    """pandas has subclasses with values that their base cannot hold."""
    if value != value:
        raise TypeError(f"it holds {value!r}, which is no time. Use None for a missing value.")
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        raise TypeError(f"it holds {value!r}, which has nanoseconds. Round it to microseconds.")


def _write_zoned(value: datetime | time) -> list[str | None]:
    if type(value) not in (datetime, time):
        _check_fits(value)
    text = datetime.isoformat(value) if isinstance(value, datetime) else time.isoformat(value)
    return [text, value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None]


def _zone(name: str | None) -> ZoneInfo | None:
    """If this machine lacks the zone, a time keeps its offset."""
    try:
        return ZoneInfo(name) if name else None
    except (ZoneInfoNotFoundError, ValueError):
        return None


def _read_datetime(data: list[str]) -> datetime | None:
    if data[0] == "NaT":
        # 0.1.0 stored pandas' missing value.
        return None
    moment = datetime.fromisoformat(data[0])
    if not (zone := _zone(data[1])):
        return moment
    # By the wall clock, since converting would overflow at the ends of the calendar.
    zoned = moment.replace(tzinfo=zone)
    return zoned if zoned.utcoffset() == moment.utcoffset() else zoned.replace(fold=1)


def _read_time(data: list[str]) -> time:
    moment = time.fromisoformat(data[0])
    return moment.replace(tzinfo=zone) if (zone := _zone(data[1])) else moment


def _write_timedelta(value: timedelta) -> list[int]:
    parts = [part.__get__(value) for part in _PARTS]
    if type(value) is not timedelta:
        _check_fits(value)
        # Between two of pendulum's times, which it has as `start` and `end`, months have a length.
        if any(getattr(value, n, 0) for n in ("months", "years")) and not hasattr(value, "start"):
            raise TypeError(
                f"it holds {value!r}, and months have no fixed length. Give it in days."
            )
        if not math.isclose(timedelta(*parts).total_seconds(), value.total_seconds(), abs_tol=1e-6):
            # The subclass keeps its length elsewhere.
            if abs(seconds := value.total_seconds()) >= timedelta.max.total_seconds():
                raise TypeError(f"it holds {value!r}, which is too long for a timedelta")
            return _write_timedelta(timedelta(seconds=seconds))
    return parts


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


SCALARS: list[tuple[Any, str, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (datetime, "datetime", _write_zoned, _read_datetime),
    (date, "date", date.isoformat, date.fromisoformat),
    (time, "time", _write_zoned, _read_time),
    (timedelta, "timedelta", _write_timedelta, lambda data: timedelta(*data)),
    (Decimal, "decimal", Decimal.__str__, Decimal),
    (UUID, "uuid", UUID.__str__, UUID),
    (PurePath, "path", str, Path),
    (bytes | bytearray, "bytes", _base64, base64.b64decode),
    (SecretStr, "secret", SecretStr.get_secret_value, SecretStr),
    (
        SecretBytes,
        "secretbytes",
        lambda value: _base64(value.get_secret_value()),
        lambda data: SecretBytes(base64.b64decode(data)),
    ),
]
