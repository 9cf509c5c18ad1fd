"""Packs records as compact JSON, with short keys and without fields that have their default."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, EnumType
from functools import lru_cache
from typing import Any, ClassVar, Self, TypeVar, cast

from celery_tsumugi.codec.values import dumps, loads
from celery_tsumugi.errors import StoreFormatError

# The latest. Only some shapes need it, so older workers can share in the runs of all others.
FORMAT = 2

# What reading a spoilt record, or one of a newer format, may raise.
UNREADABLE = StoreFormatError, LookupError, TypeError, ValueError


T = TypeVar("T")


class Until(Enum):
    """How long a node's field keeps its value, if not for good."""

    NEXT_STATE = "next state"
    FINISHED = "finished"


@dataclass(frozen=True, slots=True)
class _Field:
    key: str
    default: Any
    parse: Callable[[Any], Any] | None
    # The JSON encoder is slow on enums and named tuples, so they are made plain first.
    simplify: Callable[[Any], Any] | None
    until: Until | None


def stored(key: str, default: T, parse: Any = None, until: Until | None = None) -> T:
    """Declares a record's field. Its default is part of the stored format, and is immutable."""
    if type(parse) is EnumType:
        members = {member.value: member for member in cast(Any, parse)}
        return cast(T, _Field(key, default, members.__getitem__, str, until))
    return cast(T, _Field(key, default, parse, parse and tuple, until))


class Record:
    """An instance holds only the fields that were set. The others fall back on the class."""

    # The record carries the format version, for itself and all that it owns.
    versioned: ClassVar[bool] = False
    # Only its owner writes it, so other readers may skip the fields that they do not know.
    informs_only: ClassVar[bool] = False
    fields: ClassVar[dict[str, _Field]] = {}
    # By key: the field's name, and what parses its value.
    _readers: ClassVar[dict[str, tuple[str, Callable[[Any], Any] | None]]]
    # By name: the field's key, its default, and what makes its value plain.
    _writers: ClassVar[dict[str, tuple[str, Any, Callable[[Any], Any] | None]]]

    def __init_subclass__(cls) -> None:
        own = {name: each for name, each in vars(cls).items() if isinstance(each, _Field)}
        for name, each in own.items():
            setattr(cls, name, each.default)
        bases = (base.fields for base in cls.__bases__ if issubclass(base, Record))
        cls.fields = dict(ChainMap(own, *bases))
        cls._readers = {each.key: (name, each.parse) for name, each in cls.fields.items()}
        cls._writers = {name: (f.key, f.default, f.simplify) for name, f in cls.fields.items()}
        if len(cls._readers) < len(cls.fields):
            raise TypeError(f"two fields of {cls.__name__} share a key")

    def __init__(self, **values: Any) -> None:
        self.__dict__ = values

    @classmethod
    def lasting(cls, until: Until) -> frozenset[str]:
        return frozenset(name for name, each in cls.fields.items() if each.until is until)

    @property
    def format(self) -> int:
        return 1

    def forget(self, names: set[str] | frozenset[str]) -> None:
        """Puts these fields back to their defaults."""
        values = self.__dict__
        for name in names.intersection(values):
            del values[name]

    def pack(self) -> str:
        writers = self._writers
        data: dict[str, Any] = {"v": self.format} if self.versioned else {}
        for name, value in self.__dict__.items():
            key, default, simplify = writers[name]
            if value != default:
                data[key] = value if simplify is None else simplify(value)
        return dumps(data)

    @classmethod
    def unpack(cls, text: str) -> Self:
        return cls(**cls.parse(text))

    @classmethod
    @lru_cache(maxsize=16)
    def parse(cls, text: str) -> Mapping[str, Any]:
        """Gives the fields that are set. Rules replace values and never change one in place.

        So they can be shared, as by the many commits that read one run's record.
        """
        data = loads(text)
        if cls.versioned and (version := data.pop("v")) > FORMAT and not cls.informs_only:
            raise StoreFormatError(
                f"this was stored in format {version} by a newer celery-tsumugi, and this one "
                f"reads formats up to {FORMAT}. Upgrade celery-tsumugi here."
            )
        values, readers = {}, cls._readers
        for key, value in data.items():
            try:
                name, parse = readers[key]
                values[name] = parse(value) if parse else value
            except (KeyError, TypeError, ValueError):
                if not cls.informs_only:
                    raise unknown(f"a field, or a value of the field {key!r},") from None
        return values


def unknown(what: str) -> StoreFormatError:
    return StoreFormatError(
        f"a newer celery-tsumugi has stored {what} that this one does not know. "
        "Upgrade celery-tsumugi here."
    )
