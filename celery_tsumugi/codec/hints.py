"""Reads annotations: which classes they lead to, and whether a value already has their type.

Nothing here runs a user's validator; `validation` does that.
"""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import date
from enum import Enum
from functools import lru_cache, partial
from itertools import repeat
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union

from pydantic import BaseModel, SecretBytes, SecretStr


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Resolves each annotation by itself, and leaves out those that only type checkers can."""
    function = inspect.unwrap(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    hints = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: hint}})
        try:
            hints.update(typing.get_type_hints(holder, names, names, include_extras=True))
        except (NameError, AttributeError, TypeError):
            continue
    return hints


def first_parameter_hint(function: Callable[..., Any]) -> Any:
    """Raises if the annotation does not resolve, because ignoring it would turn validation off."""
    first = next(iter(inspect.signature(function).parameters.values()))
    if first.annotation is first.empty:
        return Any
    try:
        return hints_of(function)[first.name]
    except KeyError:
        raise ValueError(
            f"the annotation {first.annotation!r} cannot be resolved; "
            "define or import its names at the top level of the module"
        ) from None


def return_hint(function: Callable[..., Any]) -> Any:
    if isinstance(function, partial):
        return return_hint(function.func)
    if isinstance(function, type):
        return function
    hint = getattr(function, "__annotations__", {}).get("return", Any)
    return hint if isinstance(hint, type) else hints_of(function).get("return", Any)


def has_class(hint: Any) -> bool:
    """Whether the hint leads to a model, a dataclass, an enum or a named tuple."""
    # Only a class is sure to be hashable, and most hints are one.
    return _cached_has_class(hint) if isinstance(hint, type) else _has_class(hint)


def _has_class(hint: Any) -> bool:
    return next(_named(hint, []), None) is not None


_cached_has_class = lru_cache(maxsize=1024)(_has_class)


def classes_in(hint: Any, *, with_subclasses: bool = True) -> Iterator[type]:
    """The models, dataclasses and enums that a value of this hint may hold, nearest first."""
    seen: list[Any] = []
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


def subclasses(kind: type) -> Iterator[type]:
    """Yields the newest first, since a function may define its class anew in each call."""
    yield kind
    # `kind.__subclasses__()` would fail for `type` itself.
    below: list[type] = type.__subclasses__(kind)
    for subclass in reversed(below):
        yield from subclasses(subclass)


@lru_cache(maxsize=1024)
def field_hints(kind: type) -> dict[str, Any]:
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
        return all(
            has_type(k, arguments[0]) and has_type(v, arguments[-1]) for k, v in value.items()
        )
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
    # A bool is an int and a datetime is a date, but validation would convert them.
    if kind is int or kind is date:
        return type(value) is kind
    try:
        return isinstance(value, kind)
    except TypeError:
        return False
