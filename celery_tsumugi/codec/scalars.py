"""Lists the simple types that JSON lacks, each with its tag, its writer and its reader."""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import SecretBytes, SecretStr


def _write_zoned(value: datetime | time) -> list[str | None]:
    return [value.isoformat(), value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None]


def _read_datetime(data: list[str]) -> datetime:
    moment = datetime.fromisoformat(data[0])
    if not data[1]:
        return moment
    # By the wall clock, since converting would overflow at the ends of the calendar.
    zoned = moment.replace(tzinfo=ZoneInfo(data[1]))
    return zoned if zoned.utcoffset() == moment.utcoffset() else zoned.replace(fold=1)


def _read_time(data: list[str]) -> time:
    moment = time.fromisoformat(data[0])
    return moment.replace(tzinfo=ZoneInfo(data[1])) if data[1] else moment


def _write_timedelta(value: timedelta) -> list[int]:
    return [value.days, value.seconds, value.microseconds]


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


SCALARS: list[tuple[Any, str, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (datetime, "datetime", _write_zoned, _read_datetime),
    (date, "date", date.isoformat, date.fromisoformat),
    (time, "time", _write_zoned, _read_time),
    (timedelta, "timedelta", _write_timedelta, lambda data: timedelta(*data)),
    (Decimal, "decimal", str, Decimal),
    (UUID, "uuid", str, UUID),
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
