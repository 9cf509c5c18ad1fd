"""Records as compact JSON: short keys, and no field that has its default."""

import json
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from enum import EnumType
from typing import Any, ClassVar, Self, TypeVar

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.errors import StoreFormatError

FORMAT = 1

# What reading a spoilt record, or one of a newer format, may raise.
UNREADABLE = StoreFormatError, LookupError, TypeError, ValueError

# A commit mostly reads what the one before it read or wrote. Records of one text share their
# fields' values through this, so those are replaced, never changed.
_recent: dict[tuple[type, str], dict[str, Any]] = {}
_TEXTS_KEPT = 256

_parse = json.JSONDecoder().raw_decode

T = TypeVar("T")


def stored(key: str, default: T, parse: Callable[[Any], Any] | None = None) -> T:
    """A record's field. Its default is part of the stored format, and must be immutable."""
    return field(default=default, metadata={"key": key, "parse": parse})


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    key: str
    default: Any
    parse: Callable[[Any], Any] | None
    # The encoder is slow on subclasses: enums and named tuples.
    simplify: Callable[[Any], Any] | None


class Record:
    """Instances hold only the fields that were set; the rest fall back on the class."""

    # Whether the record carries the format version, for itself and all that it owns.
    versioned: ClassVar[bool] = False
    # Only its owner writes it, so others may pass over what they do not know of it.
    informs_only: ClassVar[bool] = False
    _by_name: ClassVar[dict[str, _Entry]]
    _by_key: ClassVar[dict[str, _Entry]]

    def __init__(self, **values: Any) -> None:
        self.__dict__.update(values)

    def pack(self) -> str:
        known = self._by_name
        data: dict[str, Any] = {"v": FORMAT} if self.versioned else {}
        for name, value in self.__dict__.items():
            if (entry := known.get(name)) and value != entry.default:
                data[entry.key] = value if entry.simplify is None else entry.simplify(value)
        text = dumps(data)
        _keep(type(self), text, self.__dict__.copy())
        return text

    @classmethod
    def unpack(cls, text: str) -> Self:
        record = cls.__new__(cls)
        if (values := _recent.get((cls, text))) is None:
            _keep(cls, text, values := _values(cls, text))
        record.__dict__ = values.copy()
        return record


def _keep(cls: type, text: str, values: dict[str, Any]) -> None:
    _recent[cls, text] = values
    if len(_recent) > _TEXTS_KEPT:
        _recent.clear()


def unknown(what: str) -> StoreFormatError:
    return StoreFormatError(
        f"a newer celery-tsumugi has stored {what} that this one does not know. "
        "Upgrade celery-tsumugi here."
    )


def _values(cls: type[Record], text: str) -> dict[str, Any]:
    data, _ = _parse(text)
    if cls.versioned and (version := data.pop("v")) > FORMAT and not cls.informs_only:
        raise StoreFormatError(
            f"this was stored in format {version} by a newer celery-tsumugi, and this one "
            f"reads formats up to {FORMAT}. Upgrade celery-tsumugi here."
        )
    known = cls._by_key
    values = {}
    for key, value in data.items():
        try:
            entry = known[key]
            values[entry.name] = value if entry.parse is None else entry.parse(value)
        except (KeyError, TypeError, ValueError):
            if not cls.informs_only:
                raise unknown(f"a field, or a value of the field {key!r},") from None
    return values


R = TypeVar("R", bound=type[Record])


def packed(cls: R) -> R:
    """Indexes the `stored` fields of a dataclass."""
    entries = [_entry(f) for f in fields(cls) if f.metadata]  # type: ignore[arg-type]
    cls._by_name = {entry.name: entry for entry in entries}
    cls._by_key = {entry.key: entry for entry in entries}
    if len(cls._by_key) < len(entries):
        raise TypeError(f"two fields of {cls.__name__} share a key")
    return cls


def _entry(declared: Field[Any]) -> _Entry:
    key, parse = declared.metadata["key"], declared.metadata["parse"]
    simplify: Callable[[Any], Any] | None = None if parse is None else tuple
    if type(parse) is EnumType:
        parse, simplify = {m.value: m for m in declared.metadata["parse"]}.__getitem__, str
    return _Entry(declared.name, key, declared.default, parse, simplify)
