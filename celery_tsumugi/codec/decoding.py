"""Decodes stored text to plain data. It never raises, so whatever was stored can be listed."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import Secret, SecretStr

from celery_tsumugi.codec import foreign, sets
from celery_tsumugi.codec.fan_outs import FanOut, Uncollected
from celery_tsumugi.codec.labels import label
from celery_tsumugi.codec.scalars import SCALARS

# Its label without the module, which has changed since 0.1.0.
_FAN_OUT = label(FanOut).rpartition(":")[0]


def decode(text: str | None) -> Any:
    if text is None or text == "null":
        return None
    return (_decode_tagged if '"$"' in text else _decode_plain)(text)[0]


def object_parts(data: list[Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Returns the label, the fields and the details of a stored model or dataclass."""
    pairs = data[1]
    return data[0], dict(zip(pairs[::2], pairs[1::2], strict=True)), data[2] if data[2:] else {}


def is_uncollected(stored_label: str, fields: dict[str, Any], details: dict[str, Any]) -> bool:
    """0.1.0 stored no mark, but a `FanOut` that has children and lists none was not collected."""
    if not stored_label.startswith(_FAN_OUT):
        return False
    is_bare = fields["total"] and not (fields["results"] or fields["errors"])
    return bool(details.get("uncollected") or is_bare)


def counts_in(fields: dict[str, Any]) -> dict[str, int]:
    return {name: fields.get(name, 0) for name in Uncollected.__dataclass_fields__}


def _plain_object(data: list[Any]) -> Any:
    name, fields, details = object_parts(data)
    if is_uncollected(name, fields, details):
        return counts_in(fields)
    fields |= {name: SecretStr(fields[name]) for name in details.get("secret", ())}
    return fields["root"] if details.get("root") else fields


def _if_hashable(make: Callable[[list[Any]], object]) -> Callable[[list[Any]], object]:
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
    "set": _if_hashable(sets.read_set),
    "frozenset": _if_hashable(sets.read_frozenset),
    "registered": lambda data: foreign.read_or(data, foreign.as_plain(data)),
    "anysecret": Secret,
    "enum": lambda data: data[1],
    "object": _plain_object,
    **{tag: read for _, tag, _, read in SCALARS},
}


def _revive(data: dict[str, Any]) -> Any:
    if "$" not in data:
        return data
    tag, content = data["$"]
    try:
        value = READERS[tag](content)
    except (ValueError, ArithmeticError):
        # 0.1.0 stored whatever text a subclass gave for itself.
        value = content
    return foreign.read_or(data["registered"], value) if "registered" in data else value


_decode_plain = json.JSONDecoder().raw_decode
_decode_tagged = json.JSONDecoder(object_hook=_revive).raw_decode
