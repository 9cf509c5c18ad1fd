"""Says where in a given value each of its problems lies, for the forms and the REST API.

pydantic's own places do not serve. They hold the members of unions, as in ``id.str``, they may
spell a field by its name where its alias was given, and a key may itself hold a dot.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_MISSING = "Field required", "Missing required"


class Problem(NamedTuple):
    # Keys and indexes, from the outside in. It is empty for the value as a whole.
    path: tuple[str, ...]
    message: str


def located(problems: list[tuple[str, str]], given: Any, hint: Any = None) -> list[Problem]:
    """``hint`` is the type that refused ``given``."""
    aliases = aliases_of(hint)
    found = (Problem(tuple(_walk(place, text, given, aliases)), text) for place, text in problems)
    return list(dict.fromkeys(found))


def aliases_of(hint: Any) -> dict[str, str]:
    """Maps each spelling of a field to the one that its JSON Schema has."""
    members = hint, *getattr(hint, "__args__", ())
    fields = {n: f for each in members for n, f in getattr(each, "__pydantic_fields__", {}).items()}
    aliases = {
        name: field.validation_alias if isinstance(field.validation_alias, str) else name
        for name, field in fields.items()
    }
    return aliases | {alias: alias for alias in aliases.values()}


def _walk(place: str, message: str, value: Any, aliases: Mapping[str, str]) -> Iterator[str]:
    parts, is_missing = place.split(".") if place else [], message.startswith(_MISSING)
    while parts:
        inner = _members(value)
        for size in range(len(parts), 0, -1):
            key = ".".join(parts[:size])
            if key in inner or key in aliases:
                key = key if key in inner else aliases[key]
                yield key
                parts, value, aliases = parts[size:], inner.get(key), {}
                break
        else:
            if is_missing and len(parts) == 1:
                yield parts[0]
            # Otherwise it names a member of a union.
            del parts[0]


def _members(value: Any) -> Mapping[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, Mapping) else {}
