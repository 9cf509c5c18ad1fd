"""Gives a value the subclass of a built-in type that its annotation names, such as `Counter`.

Such a value is stored as the built-in type, so only the annotation can bring its class back.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Literal, Union
from uuid import UUID

from celery_tsumugi.codec import hints
from celery_tsumugi.codec.hints import field_hints, has_fields, has_type, item_hints, split

_DAY = "year", "month", "day"
_TIME = "hour", "minute", "second", "microsecond", "tzinfo", "fold"
# The keywords of the types that are not made from one argument.
_KEYWORDS: dict[type, tuple[str, ...]] = {
    datetime: _DAY + _TIME,
    date: _DAY,
    time: _TIME,
    timedelta: ("days", "seconds", "microseconds"),
    UUID: ("int",),
}
_COLLECTIONS = list, tuple, set, frozenset
BUILT_IN = (dict, *_COLLECTIONS, str, bytes, int, float)
_BASES = (*BUILT_IN, Decimal, *_KEYWORDS)


def names_subclass(hint: Any) -> bool:
    try:
        return _cached_names_subclass(hint)
    except TypeError:
        # A hint need not be hashable.
        return _names_subclass(hint, [])


@lru_cache(maxsize=1024)
def _cached_names_subclass(hint: Any) -> bool:
    return _names_subclass(hint, [])


def _names_subclass(hint: Any, seen: list[Any]) -> bool:
    if any(hint is other for other in seen):
        return False
    seen.append(hint)
    kind, arguments = split(hint)
    if kind is Literal:
        return False
    inner = field_hints(kind).values() if has_fields(kind) else ()
    return bool(_base_of(kind)) or any(_names_subclass(h, seen) for h in (*arguments, *inner))


@lru_cache(maxsize=1024)
def fields_to_recast(kind: type) -> dict[str, Any]:
    return {name: hint for name, hint in field_hints(kind).items() if names_subclass(hint)}


def recast(value: Any, hint: Any) -> Any:
    """A value that is not of the subclass's built-in type stays as it is."""
    return _recast(value, hint) if hint is not Any and names_subclass(hint) else value


def _recast(value: Any, hint: Any) -> Any:
    if has_type(value, hint):
        return value
    kind, arguments = split(hint)
    if kind is Union:
        tried = [_recast(value, member) for member in arguments]
        # One that fits no member yet may do so once it is validated.
        changed = (each for each in tried if each is not value)
        return next((each for each in tried if has_type(each, hint)), next(changed, value))
    base = _base_of(kind)
    if base is None or isinstance(value, kind):
        is_plain = type(value) in (dict, *_COLLECTIONS)
        return _with_items(value, kind, arguments) if is_plain else value
    if not isinstance(value, base):
        return value
    return _make(kind, base, _with_items(value, kind, arguments), arguments)


def _with_items(value: Any, kind: Any, arguments: tuple[Any, ...]) -> Any:
    if isinstance(value, dict) and has_fields(kind):
        declared = fields_to_recast(kind)
        return {key: _recast(item, declared.get(key, Any)) for key, item in value.items()}
    if isinstance(value, dict) and arguments:
        of_keys, of_items = (*arguments, Any)[:2]
        return {_recast(key, of_keys): _recast(item, of_items) for key, item in value.items()}
    if isinstance(value, tuple) and has_fields(kind):
        kind, arguments = tuple, tuple(field_hints(kind).values())
    if isinstance(value, _COLLECTIONS) and arguments:
        wanted = item_hints(kind, arguments, len(value))
        return type(value)(map(_recast, value, wanted)) if wanted else value
    return value


def _base_of(kind: Any) -> type | None:
    """The stored type of a subclass's values. Enums and named tuples have their own ways."""
    if not isinstance(kind, type) or kind in (bool, *_BASES):
        return None
    if issubclass(kind, Enum) or hints.has_fields(kind):
        return None
    return bytes if kind is bytearray else next((b for b in _BASES if issubclass(kind, b)), None)


def _make(kind: Any, base: Any, value: Any, arguments: tuple[Any, ...]) -> Any:
    if kind is defaultdict:
        return defaultdict(_default_factory(value, arguments), value)
    with suppress(Exception):
        if base is datetime and value.tzinfo and hasattr(kind, "instance"):
            # pendulum calculates only with zones of its own, which this gives it.
            return kind.instance(value)
        if base in _KEYWORDS:
            return kind(**{name: getattr(value, name) for name in _KEYWORDS[base]})
        # Its constructor may take something else, or change the value a second time.
        if (made := kind(value)) == value:
            return made
    with suppress(Exception):
        return assemble(kind, base, value)
    return value


def assemble(kind: Any, base: Any, value: Any) -> Any:
    """Makes an instance of a subclass without calling its constructor."""
    if base not in (dict, list, set):
        return base.__new__(kind, value)
    made = base.__new__(kind)
    (OrderedDict if issubclass(kind, OrderedDict) else base).__init__(made, value)
    return made


def _default_factory(value: dict[Any, Any], arguments: tuple[Any, ...]) -> Callable[[], Any] | None:
    """A function cannot be stored, so the type of the items stands in for it."""
    hint = arguments[-1] if arguments else type(next(iter(value.values()), None))
    kind, inner = split(hint)
    if kind is defaultdict:
        return lambda: defaultdict(_default_factory({}, inner))
    return kind if isinstance(kind, type) and kind not in (Any, type(None)) else None
