"""The value codec: JSON in which the types that JSON lacks stand as ``{"$": [tag, data]}``.

`decode` gives models, dataclasses and enums as plain data; `restoring` gives them back as such.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, RootModel, Secret, SecretStr
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from celery_tsumugi.errors import UnstorableValueError, ValueTooLargeError
from celery_tsumugi.model.hints import is_secret
from celery_tsumugi.model.labels import label
from celery_tsumugi.model.numbers import WrittenFloat
from celery_tsumugi.model.scalars import SCALARS

R_co = TypeVar("R_co", covariant=True)

_MAX_DEPTH = 100
_CONTAINERS = list, dict, tuple, set, frozenset
_JSON_SCALARS = frozenset({type(None), str, bool, float})


@dataclass(frozen=True)
class FanOut(Generic[R_co]):
    """A finished fan-out. ``results`` and ``errors`` are filled with ``collect=True``."""

    total: int
    succeeded: int
    failed: int
    results: Mapping[str, R_co] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Stored:
    """A value that is decoded only by whoever reads it, and knows its type."""

    text: str | None


def dumps(data: object) -> str:
    """JSON that every store accepts: NUL and lone surrogates are escaped."""
    try:
        return to_json(data).decode()
    except PydanticSerializationError:
        # UTF-8 cannot hold a lone surrogate.
        return json.dumps(data, separators=(",", ":"))


def encode(value: object, limit: int, what: str, *, validated: bool = False) -> str:
    """A ``validated`` value may hold whatever pydantic can restore from JSON."""
    if value is None:
        return "null"
    try:
        text = dumps(_Encoder().data(value, 0, validated))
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
    return None if text is None else _decode_json(text)[0]


class _Encoder:
    def __init__(self) -> None:
        # How many values so far will come back as another type, unless they are validated.
        self._losses = 0

    def data(self, value: Any, depth: int, validated: bool) -> Any:
        kind: Any = type(value)
        if kind in _JSON_SCALARS:
            return value
        if kind is int:
            # Python refuses to print or parse very long decimal numbers.
            return value if value.bit_length() < 2000 else {"$": ["int", hex(value)]}
        if depth > _MAX_DEPTH:
            raise TypeError(f"it contains itself, or is nested more than {_MAX_DEPTH} deep")
        if kind is list or kind is dict:
            return self._container(value, depth + 1, validated) if value else value
        if isinstance(value, Enum):
            return {"$": ["enum", [label(kind), self.data(value.value, depth + 1, validated)]]}
        if isinstance(value, _CONTAINERS):
            self._losses += kind.__module__ != "builtins"
            return self._container(value, depth + 1, validated)
        return self._other(value, depth + 1, validated)

    def _container(self, value: Any, depth: int, validated: bool) -> Any:
        data = self.data
        if isinstance(value, dict):
            if "$" not in value and all(type(key) is str for key in value):
                return {key: data(item, depth, validated) for key, item in value.items()}
            pairs = value.items()
            tag, items = (
                "dict",
                [[data(k, depth, validated), data(v, depth, validated)] for k, v in pairs],
            )
        else:
            items = [data(item, depth, validated) for item in value]
            if isinstance(value, list):
                return items
            tag = next(k.__name__ for k in (tuple, set, frozenset) if isinstance(value, k))
        return {"$": [tag, items]}

    def _other(self, value: Any, depth: int, validated: bool) -> Any:
        for kind, tag, write, _ in SCALARS:
            if isinstance(value, kind):
                return {"$": [tag, write(value)]}
        if isinstance(value, BaseModel):
            return self._model(value, depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._dataclass(value, depth, validated)
        if isinstance(value, WrittenFloat):
            return float(value)
        self._losses += 1
        if isinstance(value, Secret):
            return {"$": ["anysecret", self.data(value.get_secret_value(), depth, True)]}
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return self.data(int(value) if isinstance(value, int) else float(value), depth, False)
        if validated:
            # URLs, addresses and the like.
            with suppress(PydanticSerializationError):
                return self.data(to_jsonable_python(value), depth, False)
        raise TypeError(
            f"it holds a value of type {type(value).__qualname__}. Use JSON's types, dates, "
            "Decimal, UUID, Path, bytes, sets, tuples, dataclasses, enums or pydantic models."
        )

    def _model(self, model: BaseModel, depth: int) -> Any:
        declared = type(model).model_fields
        try:
            details = {
                # True where the default would not give the same value again.
                "unset": {
                    name: info.default_factory is not None or _differs(model, name, info.default)
                    for name, info in declared.items()
                    if name not in model.model_fields_set
                },
                "private": self.data(model.__pydantic_private__, depth, False),
                "root": isinstance(model, RootModel),
                "secret": [
                    name
                    for name, info in declared.items()
                    if type(vars(model).get(name)) is str and is_secret(info.annotation)
                ],
            }
            fields = {name: item for name, item in vars(model).items() if name in declared}
            return self._object(model, fields | (model.model_extra or {}), details, depth, True)
        except TypeError:
            # The model's own serializers may know more types. Validation then rebuilds it.
            self._losses += 1
            try:
                dumped = model.model_dump(round_trip=True, by_alias=False, warnings=False)
            except ValueError as error:
                raise TypeError(f"{type(model).__name__} cannot be dumped: {error}") from None
            return self.data(dumped, depth, True)

    def _dataclass(self, value: Any, depth: int, validated: bool) -> Any:
        fields = {}
        for declared in dataclasses.fields(value):
            # One that `__init__` does not take may be a lock or a connection.
            with suppress(*() if declared.init else (AttributeError, TypeError)):
                item = getattr(value, declared.name)
                if not declared.init:
                    _Encoder().data(item, depth, validated)
                fields[declared.name] = item
        return self._object(value, fields, {}, depth, validated)

    def _object(
        self,
        value: object,
        fields: dict[str, Any],
        details: dict[str, Any],
        depth: int,
        validated: bool,
    ) -> Any:
        pairs, lossy = [], []
        for name, item in fields.items():
            before = self._losses
            pairs += [name, self.data(item, depth, validated)]
            if self._losses > before:
                lossy.append(name)
            # Rebuilding this object makes up for them.
            self._losses = before
        details = {key: detail for key, detail in {**details, "lossy": lossy}.items() if detail}
        kind: Any = type(value)
        return {"$": ["object", [label(kind), pairs, *([details] if details else [])]]}


def _differs(model: BaseModel, name: str, default: object) -> bool:
    """A default may have been changed in place."""
    return repr(vars(model).get(name)) != repr(default)


def object_parts(data: list[Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The label, the fields and the details of a stored model or dataclass."""
    pairs = data[1]
    return data[0], dict(zip(pairs[::2], pairs[1::2], strict=True)), data[2] if data[2:] else {}


def _plain_object(data: list[Any]) -> Any:
    _, fields, details = object_parts(data)
    fields |= {name: SecretStr(fields[name]) for name in details.get("secret", ())}
    return fields["root"] if details.get("root") else fields


def _if_hashable(make: Callable[[Iterable[Any]], object]) -> Callable[[list[Any]], object]:
    """As plain data, objects can be neither members nor keys."""

    def read(items: list[Any]) -> object:
        try:
            return make(items)
        except TypeError:
            return items

    return read


READERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda data: int(data, 16),
    "tuple": tuple,
    "dict": _if_hashable(dict),
    "set": _if_hashable(set),
    "frozenset": _if_hashable(frozenset),
    "anysecret": Secret,
    "enum": lambda data: data[1],
    "object": _plain_object,
    **{tag: read for _, tag, _, read in SCALARS},
}


def _revive(data: dict[str, Any]) -> Any:
    if "$" not in data:
        return data
    tag, content = data["$"]
    return READERS[tag](content)


_decode_json = json.JSONDecoder(object_hook=_revive).raw_decode
