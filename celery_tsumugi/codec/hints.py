"""Reads annotations: which classes they lead to, and whether a value already has their type.

Nothing here runs a user's validator; `validation` does that.
"""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import date, datetime
from enum import Enum
from functools import lru_cache
from itertools import repeat
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union

from pydantic import (
    BaseModel,
    FutureDate,
    FutureDatetime,
    PastDate,
    PastDatetime,
    SecretBytes,
    SecretStr,
)

# At run time these are classes of which no value is an instance.
_BY_THE_CLOCK: dict[Any, type] = {
    FutureDate: date,
    PastDate: date,
    FutureDatetime: datetime,
    PastDatetime: datetime,
}


def hints_of(function: Callable[..., Any], more: dict[str, Any] | None = None) -> dict[str, Any]:
    """Resolves each annotation by itself, and leaves out those that only type checkers can."""
    function = inspect.unwrap(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    names = more | names if more else names
    hints = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: hint}})
        try:
            hints.update(typing.get_type_hints(holder, names, names, include_extras=True))
        except (NameError, AttributeError, TypeError, SyntaxError):
            continue
    return hints


def has_class(hint: Any) -> bool:
    """Whether the hint leads to a model, a dataclass, an enum or a named tuple."""
    # Only a class is sure to be hashable, and most hints are one.
    return _cached_has_class(hint) if isinstance(hint, type) else _has_class(hint)


def _has_class(hint: Any) -> bool:
    return next(_named(hint, []), None) is not None


_cached_has_class = lru_cache(maxsize=1024)(_has_class)


def classes_in(hint: Any, *, with_subclasses: bool = True) -> Iterator[type]:
    """The models, dataclasses and enums that a value of this hint may hold, nearest first."""
    return _classes_in(hint, [], with_subclasses)


def parts_of(hint: Any) -> list[Any]:
    """The hint and all those inside it, the fields of its classes included."""
    seen: list[Any] = []
    list(_classes_in(hint, seen, with_subclasses=False))
    return seen


def _classes_in(hint: Any, seen: list[Any], with_subclasses: bool) -> Iterator[type]:
    pending = list(_named(hint, seen))
    for kind in pending:
        if not issubclass(kind, tuple) or issubclass(kind, Enum):
            yield kind
        below: list[type] = type.__subclasses__(kind) if with_subclasses else []
        for inner in (*below, *field_hints(kind).values()):
            pending += _named(inner, seen)


def is_secret(hint: Any) -> bool:
    """Whether the hint names `SecretStr` or `SecretBytes`, at any depth."""
    return hint in (SecretStr, SecretBytes) or any(map(is_secret, typing.get_args(hint)))


def is_typed_dict(kind: Any) -> bool:
    """``typing.is_typeddict`` does not know those of ``typing_extensions``."""
    return isinstance(kind, type) and hasattr(kind, "__required_keys__")


def has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, BaseModel)
        or dataclasses.is_dataclass(kind)
        or is_typed_dict(kind)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


@lru_cache(maxsize=1024)
def field_hints(kind: type) -> dict[str, Any]:
    """Not for use at import, since it would remember that a later class is missing."""
    if issubclass(kind, BaseModel) and not kind.__pydantic_complete__:
        # Pydantic does this at the first validation, which a process that only reads never makes.
        kind.model_rebuild(raise_errors=False)
    return _resolved_fields(kind)


def fields_so_far(kind: type) -> dict[str, Any]:
    """Every field, with `Any` where its annotation cannot be resolved yet."""
    bases = () if issubclass(kind, BaseModel) else kind.__mro__
    names = (name for base in bases for name in getattr(base, "__annotations__", ()))
    return dict.fromkeys(names, Any) | _resolved_fields(kind)


def _resolved_fields(kind: type) -> dict[str, Any]:
    if issubclass(kind, BaseModel):
        return {name: info.annotation for name, info in kind.model_fields.items()}
    return {name: hint for base in reversed(kind.__mro__) for name, hint in hints_of(base).items()}


def _named(hint: Any, seen: list[Any]) -> Iterator[type]:
    """The classes that a hint names. Hints may contain themselves."""
    if hint is None or any(hint is other for other in seen):
        return
    seen.append(hint)
    inner: list[Any] = []
    if isinstance(hint, Enum):
        inner = [type(hint)]
    elif not isinstance(hint, type):
        inner = [typing.get_origin(hint), getattr(hint, "__value__", None), *typing.get_args(hint)]
    elif is_typed_dict(hint):
        inner = list(field_hints(hint).values())
    elif has_fields(hint) or issubclass(hint, Enum):
        yield hint
    elif issubclass(hint, list | dict | set | frozenset | tuple):
        # As in `class Basket(list[Item])`.
        inner = list(getattr(hint, "__orig_bases__", ()))
    for part in inner:
        yield from _named(part, seen)


def has_type(value: Any, hint: Any) -> bool:
    """Ignores constraints such as ``Field(gt=0)``. An unknown annotation gives False."""
    if hint is Any or (type(value) is hint and not isinstance(value, tuple)):
        return True
    kind, arguments = split(hint)
    if kind is Any:
        return True
    if kind is Union:
        return any(has_type(value, member) for member in arguments)
    if kind is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if is_typed_dict(kind):
        declared = field_hints(kind)
        return (
            isinstance(value, dict)
            and kind.__required_keys__ <= value.keys()
            and all(
                key in declared and has_type(item, declared[key]) for key, item in value.items()
            )
        )
    if not _is_instance(value, kind):
        return False
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        kind, arguments = tuple, tuple(field_hints(kind).values())
    if not arguments or not isinstance(value, Collection):
        return True
    if isinstance(value, Mapping):
        # `Counter` takes only the type of its keys.
        of_keys, of_items = (*arguments, Any)[:2]
        return all(has_type(k, of_keys) and has_type(v, of_items) for k, v in value.items())
    wanted = item_hints(kind, arguments, len(value))
    return wanted is not None and all(map(has_type, value, wanted))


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
    """Returns a hint for each item of a collection, or None for a tuple of the wrong length."""
    if kind is tuple and arguments[-1] is not ...:
        return arguments if len(arguments) == count else None
    return repeat(arguments[0], count)


def _is_instance(value: object, kind: Any) -> bool:
    kind = _BY_THE_CLOCK.get(kind, kind) if type(kind) is type else kind
    # A bool is an int and a datetime is a date, but validation would convert them.
    if kind is int or kind is date:
        return type(value) is kind
    try:
        return isinstance(value, kind)
    except TypeError:
        return False
