"""Reads the annotations of any callable: a function, a method, a partial, a class or an object."""

import collections.abc
import inspect
import operator
import typing
from collections.abc import Callable
from functools import partial, reduce
from types import FunctionType, UnionType
from typing import Any, Self, Union

from celery_tsumugi.codec.hints import hints_of

_AWAITED = collections.abc.Awaitable, collections.abc.Coroutine


def call_hints(target: Callable[..., Any]) -> dict[str, Any]:
    """The hints of its parameters, and of what a call gives once it has been awaited."""
    function, owner = _function_of(target)
    # A class's own name is not in its module if a function defines it.
    found = hints_of(function, {kind.__name__: kind for kind in owner.__mro__} if owner else None)
    if owner:
        found = {name: _with_self(hint, owner) for name, hint in found.items()}
    returns = found.get("return")
    if typing.get_origin(returns) in _AWAITED and typing.get_args(returns):
        found["return"] = typing.get_args(returns)[-1]
    return found


def return_hint(target: Callable[..., Any]) -> Any:
    if type(target) is FunctionType:
        hint = target.__annotations__.get("return", Any)
        if isinstance(hint, type):
            return hint
    if isinstance(target, partial):
        return return_hint(target.func)
    if isinstance(typing.get_origin(target) or target, type):
        return target
    return call_hints(target).get("return", Any)


def _function_of(target: Any) -> tuple[Any, type | None]:
    """Also gives the class that `Self` stands for."""
    if isinstance(target, partial):
        return _function_of(target.func)
    if inspect.ismethod(target):
        owner = target.__self__
        return _function_of(target.__func__)[0], owner if isinstance(owner, type) else type(owner)
    if inspect.isroutine(target) or "__wrapped__" in getattr(target, "__dict__", ()):
        inner = inspect.unwrap(target)
        return (target, None) if inner is target else _function_of(inner)
    if isinstance(target, type):
        return inspect.getattr_static(target, "__init__"), target
    return _function_of(target.__call__) if callable(target) else (target, None)


def _with_self(hint: Any, owner: type) -> Any:
    if hint is Self:
        return owner
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    replaced = tuple(_with_self(argument, owner) for argument in arguments)
    if all(map(operator.is_, replaced, arguments)):
        return hint
    if origin in (Union, UnionType):
        return reduce(operator.or_, replaced)
    generic: Any = origin
    return generic[replaced]
