"""Finds the parameters that a decorated task really takes.

`inspect.signature` looks through ``functools.wraps`` and gives those of the inner function. That is
wrong where the wrapper keeps an argument for itself, such as ``self``, or adds one, such as a
session. A wrapper of ``(*args, **kwargs)`` shows this only in its source, so we read its call of
the inner function there. Without the source, it is taken to pass everything on.
"""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature
from itertools import takewhile
from textwrap import dedent
from typing import Any


def signature_of(function: Callable[..., Any]) -> Signature:
    if inspect.ismethod(function):
        return _without_first(1, signature_of(function.__func__))
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None or not inspect.isfunction(function) or hasattr(function, "__signature__"):
        return inspect.signature(function)
    inner = signature_of(wrapped)
    own = positional(inspect.signature(function, follow_wrapped=False))
    # The source may be missing, and the two lists of parameters may not make a valid one.
    with suppress(OSError, SyntaxError, ValueError):
        counts = _count_passed(function, wrapped)
        if len(counts) == 1 and (count := counts.pop()) != len(own):
            rest = _without_first(count, inner).parameters.values()
            names = {parameter.name for parameter in own}
            return inner.replace(parameters=own + [p for p in rest if p.name not in names])
    return inner


def positional(signature: Signature) -> list[Parameter]:
    return [p for p in signature.parameters.values() if p.kind < Parameter.VAR_POSITIONAL]


def _without_first(count: int, signature: Signature) -> Signature:
    taken = len(positional(signature)[:count])
    return signature.replace(parameters=list(signature.parameters.values())[taken:])


def _count_passed(wrapper: Any, wrapped: object) -> set[int]:
    """For each call of ``wrapped``, the number of positional arguments before any ``*args``."""
    closure = inspect.getclosurevars(wrapper).nonlocals
    return {
        len(list(takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args)))
        for call in ast.walk(ast.parse(dedent(inspect.getsource(wrapper.__code__))))
        if isinstance(call, ast.Call) and closure.get(getattr(call.func, "id", "")) is wrapped
    }
