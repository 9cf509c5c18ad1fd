"""Tells whether a value already has an annotation's type, without running any validator."""

import typing
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from itertools import repeat
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union

from celery_tsumugi.codec.hints import field_hints, is_typed_dict


def fits(value: Any, hint: Any) -> bool:
    """Constraints do not count. The answer is False for an annotation that it cannot read."""
    if hint is Any or (type(value) is hint and not isinstance(value, tuple)):
        return True
    kind, arguments = split(hint)
    if kind is Any:
        return True
    if kind is Union:
        return any(fits(value, member) for member in arguments)
    if kind is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if is_typed_dict(kind):
        declared = field_hints(kind)
        return (
            isinstance(value, dict)
            and kind.__required_keys__ <= value.keys()
            and all(key in declared and fits(item, declared[key]) for key, item in value.items())
        )
    if not _is_instance(value, kind):
        return False
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        kind, arguments = tuple, tuple(field_hints(kind).values())
    if not arguments or not isinstance(value, Collection):
        return True
    if isinstance(value, Mapping):
        return all(fits(k, arguments[0]) and fits(v, arguments[-1]) for k, v in value.items())
    wanted = item_hints(kind, arguments, len(value))
    return wanted is not None and all(map(fits, value, wanted))


def split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """The class, `Union` or `Literal` behind aliases and `Annotated`, and its arguments."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, Required, NotRequired):
        return split(arguments[0])
    if origin is not None:
        return Union if origin is UnionType else origin, arguments
    if meant := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None):
        return split(meant)
    return NoneType if hint is None else hint, ()


def item_hints(kind: Any, arguments: tuple[Any, ...], count: int) -> Iterable[Any] | None:
    """One for each item of a collection; None for a tuple of the wrong length."""
    if kind is tuple and arguments[-1] is not ...:
        return arguments if len(arguments) == count else None
    return repeat(arguments[0], count)


def _is_instance(value: object, kind: Any) -> bool:
    # A bool is an int and a datetime is a date, but validation would convert them.
    if kind is int or kind is date:
        return type(value) is kind
    try:
        return isinstance(value, kind)
    except TypeError:
        return False
