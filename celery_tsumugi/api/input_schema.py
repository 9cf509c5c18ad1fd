"""Makes the JSON Schema of a flow's input, which the admin, REST and the command line show.

Every secret in it is marked ``writeOnly``, and no default in it holds a secret.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from celery_tsumugi.codec import hints, typed_dicts
from celery_tsumugi.codec.secret_fields import secret_fields


def describe(hint: Any) -> dict[str, Any]:
    typed_dicts.prepare(hint)
    try:
        return TypeAdapter(hint).json_schema(schema_generator=_WithoutSecrets)
    except PydanticUserError:
        # JSON cannot describe the type, but a form must still know to conceal what is typed.
        has_secret = hints.is_secret(hint) or any(map(secret_fields, hints.classes_in(hint)))
        return {"writeOnly": True} if has_secret else {}


class _WithoutSecrets(GenerateJsonSchema):
    """It looks at pydantic's core schema, since a JSON Schema does not show every secret."""

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        self._by_ref = {each["ref"]: each for each in schema.get("definitions", ())}
        return super().generate(schema, mode)

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        described = super().generate_inner(schema)
        return {**described, "writeOnly": True} if _is_secret(schema) else described

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """pydantic does not convert defaults, so one may hold a secret as plain text."""
        if any(map(_is_secret, self._parts(schema, set()))):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def _parts(self, part: Any, seen: set[int]) -> Iterator[Any]:
        """Yields every part of a core schema, including the parts of its default."""
        if id(part) in seen:
            return
        seen.add(id(part))
        yield part
        inner: list[Any] = []
        if isinstance(part, dict):
            inner = list(part.values())
            if part.get("type") == "definition-ref":
                inner.append(self._by_ref.get(part["schema_ref"]))
        elif isinstance(part, list | tuple | set | frozenset):
            inner = list(part)
        elif _is_object(part):
            kind: type = type(part)
            inner = [getattr(part, name, None) for name in hints.field_hints(kind)]
        for each in inner:
            yield from self._parts(each, seen)


def _is_secret(part: Any) -> bool:
    """Whether this is the core schema of a secret type, or an object with a secret field."""
    if not isinstance(part, dict):
        kind: type = type(part)
        return _is_object(part) and bool(secret_fields(kind))
    # Only its own functions tell the schema of a `Secret[T]`. An annotation may replace either.
    match part:
        case {"type": "lax-or-strict", "lax_schema": inner}:
            return _is_secret(inner)
        case {"serialization": {"function": function}} if _handles_secrets(function):
            return True
        case {"python_schema": {"function": {"function": function}}}:
            return _handles_secrets(function)
    return False


def _handles_secrets(function: object) -> bool:
    is_pydantics = getattr(function, "__module__", None) == "pydantic.types"
    return is_pydantics and "secret" in getattr(function, "__name__", "")


def _is_object(value: object) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))
