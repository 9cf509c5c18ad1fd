"""The value codec: JSON in which the types that JSON lacks stand as ``{"$": [tag, data]}``.

Models, dataclasses and enums are stored as their plain data, and `hints` rebuilds them.
No class name is stored, so reading a value never imports anything.
"""

import base64
import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_jsonable_python

from celery_tsumugi.errors import UnstorableValueError, ValueTooLargeError

R_co = TypeVar("R_co", covariant=True)

_MAX_DEPTH = 100
_encode_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":")
).encode


@dataclass(frozen=True)
class FanOut(Generic[R_co]):
    """A finished fan-out. ``results`` and ``errors`` are filled with ``collect=True``."""

    total: int
    succeeded: int
    failed: int
    results: Mapping[str, R_co] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)


def dumps(data: object) -> str:
    """JSON that every store accepts: NUL and lone surrogates are escaped."""
    text = _encode_json(data)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def encode(value: object, limit: int, what: str, *, validated: bool = False) -> str:
    """A ``validated`` value may hold whatever pydantic can restore from JSON."""
    try:
        text = dumps(_plain(value, 0, validated))
    except TypeError as error:
        raise UnstorableValueError(f"{what} cannot be stored: {error}") from None
    size = len(text) if text.isascii() else len(text.encode())
    if size > limit:
        raise ValueTooLargeError(
            f"{what} is too large: {size:,} bytes, and tsumugi_max_value_size is {limit:,}. "
            "Store the data elsewhere and pass a reference, or raise the setting."
        )
    return text


def decode(text: str | None) -> Any:
    return None if text is None else _decode_json(text)


def _plain(value: Any, depth: int, validated: bool) -> Any:
    kind = type(value)
    if value is None or kind is str or kind is bool or kind is float:
        return value
    if kind is int:
        # Python refuses to print or parse very long decimal numbers.
        return value if value.bit_length() < 2000 else {"$": ["int", hex(value)]}
    if depth > _MAX_DEPTH:
        raise TypeError(f"it contains itself, or is nested more than {_MAX_DEPTH} deep")
    depth += 1
    if isinstance(value, list):
        return [_plain(item, depth, validated) for item in value]
    if isinstance(value, dict):
        if "$" not in value and all(type(key) is str for key in value):
            return {key: _plain(item, depth, validated) for key, item in value.items()}
        pairs = [[_key(k, depth, validated), _plain(v, depth, validated)] for k, v in value.items()]
        return {"$": ["dict", pairs]}
    if isinstance(value, tuple):
        return {"$": ["tuple", [_plain(item, depth, validated) for item in value]]}
    if isinstance(value, set | frozenset):
        tag = "set" if isinstance(value, set) else "frozenset"
        return {"$": [tag, [_key(item, depth, validated) for item in value]]}
    return _plain_object(value, depth, validated)


def _key(value: object, depth: int, validated: bool) -> Any:
    plain = _plain(value, depth, validated)
    if not isinstance(plain, str | int | float):
        try:
            hash(decode(dumps(plain)))
        except TypeError:
            raise TypeError(
                f"a {type(value).__name__} is a dict's key or a set's member; use a list"
            ) from None
    return plain


def _plain_object(value: Any, depth: int, validated: bool) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value, depth, validated)
    for kind, tag, write, _ in _SCALARS:
        if isinstance(value, kind):
            return {"$": [tag, write(value)]}
    if isinstance(value, BaseModel):
        return _plain(_model_data(value), depth, True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        data = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return _plain(data, depth, validated)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return _plain(value.real, depth, validated)
    if validated:
        # URLs, addresses and the like: validation restores them.
        try:
            return _plain(to_jsonable_python(value), depth, False)
        except PydanticSerializationError:
            pass
    raise TypeError(
        f"it holds a value of type {type(value).__qualname__}. Use JSON's types, dates, "
        "Decimal, UUID, Path, bytes, sets, tuples, dataclasses, enums or pydantic models."
    )


def _model_data(model: BaseModel) -> Any:
    try:
        data = model.model_dump(round_trip=True, by_alias=False, warnings=False)
    except ValueError as error:
        raise TypeError(f"{type(model).__name__} cannot be dumped: {error}") from None
    for name, info in type(model).model_fields.items():
        if info.exclude:
            data[name] = getattr(model, name)
    return data


def _write_datetime(value: datetime) -> list[str | None]:
    return [value.isoformat(), value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None]


def _read_datetime(data: list[str]) -> datetime:
    moment = datetime.fromisoformat(data[0])
    return moment.astimezone(ZoneInfo(data[1])) if data[1] else moment


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


_SCALARS: list[tuple[Any, str, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (datetime, "datetime", _write_datetime, _read_datetime),
    (date, "date", date.isoformat, date.fromisoformat),
    (time, "time", time.isoformat, time.fromisoformat),
    (
        timedelta,
        "timedelta",
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda d: timedelta(*d),
    ),
    (Decimal, "decimal", str, Decimal),
    (UUID, "uuid", str, UUID),
    (PurePath, "path", str, Path),
    (bytes | bytearray, "bytes", _base64, base64.b64decode),
    (Secret, "anysecret", lambda v: _plain(v.get_secret_value(), 0, True), Secret),
    (SecretStr, "secret", SecretStr.get_secret_value, SecretStr),
    (
        SecretBytes,
        "secretbytes",
        lambda v: _base64(v.get_secret_value()),
        lambda d: SecretBytes(base64.b64decode(d)),
    ),
]

_READERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda data: int(data, 16),
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    **{tag: read for _, tag, _, read in _SCALARS},
}


def _revive(data: dict[str, Any]) -> Any:
    if "$" not in data:
        return data
    tag, content = data["$"]
    return _READERS[tag](content)


_decode_json = json.JSONDecoder(object_hook=_revive).decode
