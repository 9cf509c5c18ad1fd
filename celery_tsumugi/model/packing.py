"""Records as compact JSON: short field codes, and no field that has its default."""

import json
from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, ClassVar, Self, TypeVar

from celery_tsumugi.errors import StoreFormatError
from celery_tsumugi.model.values import dumps

FORMAT = 1

_parse = json.JSONDecoder().raw_decode

T = TypeVar("T")


def stored(code: str, default: T, parse: Callable[[Any], Any] | None = None) -> T:
    """A record's field. Its default is part of the stored format, and must be immutable."""
    return field(default=default, metadata={"code": code, "parse": parse})


class Record:
    """Instances hold only the fields that were set; the rest fall back on the class."""

    # Whether the record carries the format version, for itself and all that it owns.
    versioned: ClassVar[bool] = False
    _by_name: ClassVar[dict[str, tuple[str, Any]]]
    _by_code: ClassVar[dict[str, tuple[str, Callable[[Any], Any] | None]]]

    def __init__(self, **values: Any) -> None:
        self.__dict__.update(values)

    def pack(self) -> str:
        known = self._by_name
        data: dict[str, Any] = {"v": FORMAT} if self.versioned else {}
        for name, value in self.__dict__.items():
            if (entry := known.get(name)) and value != entry[1]:
                data[entry[0]] = value
        return dumps(data)

    @classmethod
    def unpack(cls, text: str) -> Self:
        data, _ = _parse(text)
        if cls.versioned and (version := data.pop("v")) > FORMAT:
            raise StoreFormatError(
                f"this was stored in format {version} by a newer celery-tsumugi, and this one "
                f"reads formats up to {FORMAT}. Upgrade celery-tsumugi here."
            )
        record = cls.__new__(cls)
        values = record.__dict__
        for code, value in data.items():
            name, parse = cls._by_code[code]
            values[name] = parse(value) if parse else value
        return record


R = TypeVar("R", bound=type[Record])


def packed(cls: R) -> R:
    """Indexes the `stored` fields of a dataclass."""
    coded = [f for f in fields(cls) if f.metadata]  # type: ignore[arg-type]
    cls._by_name = {f.name: (f.metadata["code"], f.default) for f in coded}
    cls._by_code = {f.metadata["code"]: (f.name, f.metadata["parse"]) for f in coded}
    if len(cls._by_code) < len(coded):
        raise TypeError(f"two fields of {cls.__name__} share a code")
    return cls
