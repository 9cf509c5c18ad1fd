"""Encodes users' values as JSON, and decodes them. Every input, payload and result passes here.

A type that JSON lacks is written as ``{"$": [tag, data]}``. The text is a stored format that other
releases read, so it must not change. `decoding` returns models, dataclasses and enums as plain
data; `restoring` returns them as objects.
"""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from celery_tsumugi.codec import foreign, sets
from celery_tsumugi.codec.decoding import decode
from celery_tsumugi.codec.fan_outs import FanOut, Uncollected
from celery_tsumugi.codec.hints import is_secret
from celery_tsumugi.codec.labels import label
from celery_tsumugi.codec.numbers import WrittenFloat
from celery_tsumugi.codec.scalars import SCALARS
from celery_tsumugi.codec.secret_fields import secret_fields, wrap_secrets
from celery_tsumugi.codec.sizes import OverLimitError, SizeCounter, too_large
from celery_tsumugi.errors import UnstorableValueError

__all__ = ["Stored", "decode", "dumps", "encode", "encode_exactly", "loads"]

_MAX_DEPTH = 100
_CONTAINERS = list, dict, tuple, set, frozenset
_EXACT = (*_CONTAINERS, sets.StableSet, sets.StableFrozenSet)
_JSON = str, int, float, list, tuple, dict
_SHORT_SCALARS = frozenset({type(None), bool, float})
_TEXT = frozenset({str})
_TOO_DEEP = f"it contains itself, or is nested more than {_MAX_DEPTH} deep"
# What `{"$":["set",]}` adds to its data.
_TAG_SIZE = 13
# Up to this many bytes, looking for repeated parts costs more than it can save.
_SMALL = 16_384
_PARTS_KEPT = 4096
# Encoding goes this far past the limit, so that the error can give the size of a near miss.
_MARGIN = 2**20


@dataclass(frozen=True, slots=True)
class Stored:
    """Encoded text that is passed along as it is, until a reader who knows its type decodes it."""

    text: str | None


def dumps(data: object) -> str:
    """Writes JSON that every store accepts: NUL and lone surrogates are escaped."""
    try:
        return to_json(data).decode()
    except PydanticSerializationError:
        # UTF-8 cannot hold a lone surrogate.
        return json.dumps(data, separators=(",", ":"))


def loads(text: str) -> Any:
    """Reads what `dumps` has written."""
    try:
        return from_json(text)
    except ValueError:
        # It takes no lone surrogate, and no deep nesting.
        return json.loads(text)


def encode(value: object, limit: int, what: str, *, validated: bool = False) -> str:
    """``what`` names the value in errors. If its reader will validate it, it may hold URLs too."""
    return "null" if value is None else _Encoder(limit).text(value, what, validated)


def encode_exactly(value: object, limit: int) -> tuple[str, bool]:
    """Also tells whether all of it comes back with its own type, without an annotation."""
    encoder = _Encoder(limit)
    return encoder.text(value, "it", validated=False), encoder.is_exact


class _Encoder:
    """Converts a value to JSON data, and stops once the text is sure to exceed the limit."""

    __slots__ = ("_left", "_limit", "_losses", "_open", "_recent")

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit + _MARGIN
        # How many values so far will come back as another type, unless they are validated.
        self._losses = 0
        # The ids of the objects that the current value is inside.
        self._open: tuple[int, ...] = ()
        self._recent: dict[tuple[int, int, bool], tuple[object, Any, int, int]] = {}

    @property
    def is_exact(self) -> bool:
        return not self._losses

    def text(self, value: object, what: str, validated: bool) -> str:
        limit = self._limit - _MARGIN
        try:
            text = dumps(self.data(value, 0, validated))
        except TypeError as error:
            raise UnstorableValueError(f"{what} cannot be stored: {error}") from None
        except OverLimitError:
            raise too_large(what, limit) from None
        size = len(text) if text.isascii() else len(text.encode())
        if size > limit:
            raise too_large(what, limit, size)
        return text

    def data(self, value: Any, depth: int, validated: bool) -> Any:
        kind: Any = type(value)
        if kind is str:
            self._left -= len(value) + 1
            if self._left < 0:
                raise OverLimitError
            return value
        if kind in _SHORT_SCALARS:
            return value
        if kind is int:
            if (bits := value.bit_length()) > 64:
                self._spend(bits // 4 - 1)
            # Python refuses to print or parse very long decimal numbers.
            return value if bits < 2000 else {"$": ["int", hex(value)]}
        if depth > _MAX_DEPTH:
            raise TypeError(_TOO_DEEP)
        is_plain = kind is list or kind is dict
        if is_plain and not value:
            return value
        if is_plain:
            convert = self._container
        elif issubclass(kind, Enum | BaseModel) or hasattr(kind, "__dataclass_fields__"):
            convert = self._instance
        else:
            convert = self._by_type
        if self._limit - self._left > _SMALL:
            return self._once(convert, value, depth + 1, validated)
        return convert(value, depth + 1, validated)

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise OverLimitError

    def _once(self, convert: Callable[..., Any], value: Any, depth: int, validated: bool) -> Any:
        """A part that a large value repeats is counted again, but is not copied again."""
        key = id(value), depth, validated
        if known := self._recent.get(key):
            _, data, size, losses = known
            self._spend(size)
            self._losses += losses
            return data
        left, losses = self._left, self._losses
        data = convert(value, depth, validated)
        if len(self._recent) > _PARTS_KEPT:
            self._recent.clear()
        # The value is kept so that no other object can get its id.
        self._recent[key] = value, data, left - self._left, self._losses - losses
        return data

    def _container(self, value: Any, depth: int, validated: bool) -> Any:
        data = self.data
        # Each item has a comma or a bracket, and one character that is not counted with it.
        self._spend(2 * len(value))
        if isinstance(value, dict):
            if "$" not in value and _TEXT.issuperset(map(type, value)):
                self._spend(sum(map(len, value)))
                return {key: data(item, depth, validated) for key, item in value.items()}
            self._spend(4 * len(value))
            tag = "dict"
            items = [[data(part, depth, validated) for part in pair] for pair in value.items()]
        else:
            items = [data(item, depth, validated) for item in value]
            if isinstance(value, list):
                return items
            tag = next(k.__name__ for k in (tuple, set, frozenset) if isinstance(value, k))
        self._spend(_TAG_SIZE)
        return {"$": [tag, items]}

    def _instance(self, value: Any, depth: int, validated: bool) -> Any:
        """If it is a registered type too, it has both forms. 0.1.0 reads only ours."""
        try:
            if isinstance(value, Enum):
                self._spend(_TAG_SIZE)
                ours = {
                    "$": ["enum", [label(type(value)), self.data(value.value, depth, validated)]]
                }
            else:
                ours = self._by_type(value, depth, validated)
        except TypeError:
            if (written := foreign.written(value)) is foreign.UNKNOWN:
                raise
            return self._foreign(written, depth)
        # kombu asks its encoders only about what is none of JSON's types.
        if type(ours) is dict and "$" in ours and not isinstance(value, _JSON):
            with suppress(TypeError):
                if theirs := foreign.marked(foreign.written(value)):
                    return ours | {"registered": self.data(theirs, depth, False)}
        return ours

    def _foreign(self, written: object, depth: int) -> Any:
        if marked := foreign.marked(written):
            self._spend(_TAG_SIZE)
            return {"$": ["registered", self.data(marked, depth, False)]}
        self._losses += 1
        return self.data(written, depth, False)

    def _by_type(self, value: Any, depth: int, validated: bool) -> Any:
        if isinstance(value, _CONTAINERS):
            self._losses += type(value) not in _EXACT
            return self._container(value, depth, validated)
        for kind, tag, write, _ in SCALARS:
            if isinstance(value, kind):
                if isinstance(value, bytes | bytearray | SecretBytes) and len(value) > self._left:
                    raise OverLimitError
                written = write(value)
                self._spend(_TAG_SIZE + len(written))
                return {"$": [tag, written]}
        if isinstance(value, BaseModel):
            return self._model(value, depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._dataclass(value, depth, validated)
        if isinstance(value, WrittenFloat):
            return float(value)
        self._losses += 1
        if isinstance(value, Secret):
            self._spend(_TAG_SIZE)
            return {"$": ["anysecret", self.data(value.get_secret_value(), depth, True)]}
        if isinstance(value, str):
            self._spend(len(value))
            return str.__str__(value)
        if isinstance(value, int | float):
            return self.data(
                int.__int__(value) if isinstance(value, int) else float.__float__(value),
                depth,
                False,
            )
        if validated and type(value).__module__ == "ipaddress":
            # pydantic 2.11 cannot write these without their annotation.
            return self.data(str(value), depth, False)
        if validated:
            # URLs and the like.
            SizeCounter(self._left).add(value)
            with suppress(ValueError, PydanticSerializationError):
                return self.data(to_jsonable_python(value), depth, False)
        if (written := foreign.written(value)) is not foreign.UNKNOWN:
            self._losses -= 1
            return self._foreign(written, depth)
        raise TypeError(
            f"it holds a value of type {type(value).__qualname__}. Use JSON's types, dates, "
            "Decimal, UUID, Path, bytes, sets, tuples, dataclasses, enums or pydantic models, "
            "or give the type to kombu.utils.json.register_type."
        )

    def _model(self, model: BaseModel, depth: int) -> Any:
        declared, left = type(model).model_fields, self._left
        fields = {name: item for name, item in vars(model).items() if name in declared}
        try:
            pairs, lossy = self._fields(model, fields | (model.model_extra or {}), depth, True)
            private = self.data(model.__pydantic_private__, depth, False)
        except TypeError:
            # The model's own serializers may know more types. Validation then rebuilds it.
            self._left = left
            self._losses += 1
            SizeCounter(left).add(
                [item for name, item in fields.items() if not declared[name].exclude]
            )
            try:
                dumped = model.model_dump(round_trip=True, by_alias=False, warnings=False)
            except (ValueError, PydanticSerializationError) as error:
                raise TypeError(f"{type(model).__name__} cannot be dumped: {error}") from None
            return self.data(wrap_secrets(dumped, type(model)), depth, True)
        details = {
            # True where the default would not give the same value again.
            "unset": {
                name: info.default_factory is not None or _differs(model, name, info.default)
                for name, info in declared.items()
                if name not in model.model_fields_set
            },
            "private": private,
            "root": isinstance(model, RootModel),
            # Fields such as `str | SecretStr` that hold plain text. Plain readers mask them.
            "secret": [
                name
                for name, item in zip(pairs[::2], pairs[1::2], strict=True)
                if type(item) is str and name in declared and is_secret(declared[name].annotation)
            ],
            "lossy": lossy,
        }
        return self._object(type(model), pairs, details)

    def _dataclass(self, value: Any, depth: int, validated: bool) -> Any:
        kind, declared = type(value), dataclasses.fields(value)
        try:
            fields = {f.name: getattr(value, f.name) for f in declared if f.init}
        except AttributeError as error:
            raise TypeError(error) from None
        if uncollected := isinstance(value, Uncollected):
            # The form that 0.1.0 reads.
            kind, fields = FanOut, fields | {"results": {}, "errors": {}}
        pairs, lossy = self._fields(value, fields, depth, validated)
        for name in (f.name for f in declared if not f.init):
            # Such a field may be a lock, a connection or a parent, which is left out.
            left, losses = self._left, self._losses
            try:
                more = self._fields(value, {name: getattr(value, name)}, depth, validated)
            except (AttributeError, TypeError):
                self._left, self._losses = left, losses
            else:
                pairs, lossy = pairs + more[0], lossy + more[1]
        return self._object(kind, pairs, {"lossy": lossy, "uncollected": uncollected})

    def _fields(
        self, owner: Any, fields: dict[str, Any], depth: int, validated: bool
    ) -> tuple[list[Any], list[str]]:
        """Returns ``[name, data, name, data, ...]``, and the fields that will need validating."""
        if id(owner) in (outer := self._open):
            raise TypeError(_TOO_DEEP)
        self._open = *outer, id(owner)
        kind: Any = type(owner)
        pairs, lossy, secret = [], [], secret_fields(kind)
        try:
            for name, item in fields.items():
                before = self._losses
                self._spend(len(name) + 4)
                if name in secret and isinstance(item, _CONTAINERS):
                    # Wrapping walks the whole value, and cannot stop at the limit.
                    SizeCounter(self._left).add(item)
                kept = wrap_secrets(item, secret[name]) if name in secret else item
                pairs += [name, self.data(kept, depth, validated)]
                if self._losses > before:
                    lossy.append(name)
                # This object validates its own lossy fields, so its owner need not.
                self._losses = before
        finally:
            self._open = outer
        return pairs, lossy

    def _object(self, kind: Any, pairs: list[Any], details: dict[str, Any]) -> Any:
        details = {key: detail for key, detail in details.items() if detail}
        self._spend(_TAG_SIZE + len(name := label(kind)))
        return {"$": ["object", [name, pairs, *([details] if details else [])]]}


def _differs(model: BaseModel, name: str, default: object) -> bool:
    """A default may have been changed in place."""
    return repr(vars(model).get(name)) != repr(default)
