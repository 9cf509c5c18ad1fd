"""Reads a Celery task's signature, to check, name and convert the arguments of its nodes.

`inspect.signature` looks through ``functools.wraps`` and gives the inner function's parameters.
That is wrong where the wrapper keeps an argument for itself, such as ``self``, or adds one, such as
a session. A wrapper of ``(*args, **kwargs)`` shows this only in its source, so we read its call of
the inner function there. Without the source, it is taken to pass everything on.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter, Signature
from itertools import takewhile
from textwrap import dedent
from types import GenericAlias
from typing import Any

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.codec import callables, hints, recasting, restoring, sizes, validation
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.labels import type_digest
from celery_tsumugi.codec.values import decode, encode
from celery_tsumugi.errors import (
    FlowDefinitionError,
    InvalidInputError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.model.args import Args, decode_payload
from celery_tsumugi.model.canvas import is_canvas_payload

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class TaskSignature:
    def __init__(self, task: Task) -> None:
        self._task = task
        function = compat.inner_run(task)
        self._signature = signature_of(function)
        annotations = callables.call_hints(function)
        parameters = self._signature.parameters.values()
        self.positional = [p.name for p in positional(self._signature)]
        self._variadic = {p.kind: p.name for p in parameters if p.kind in _VARIADIC}
        self.returns = annotations.pop("return", Any)
        self._annotations = annotations
        self._hints = {name: hint for name, hint in annotations.items() if hints.has_class(hint)}
        self._all_hints = GenericAlias(tuple, tuple(self._hints.values()))
        self._hints |= {
            n: hint for n, hint in annotations.items() if recasting.names_subclass(hint)
        }

    def check(self, arguments: Args[...]) -> None:
        """Checks the call as Celery would, unless the task has ``typing=False``."""
        if header := compat.argument_checker(self._task):
            try:
                header(*arguments.args, **arguments.kwargs)
            except TypeError as error:
                message = f"task {self._task.name!r} refuses its arguments: {error}"
                raise InvalidInputError(message, self._mismatches(arguments)) from error

    @cached_property
    def digest(self) -> str:
        """Differs between two versions of a task that may refuse each other's arguments."""
        parameters = self._signature.parameters.values()
        described = [(p.name, int(p.kind), p.default is p.empty) for p in parameters]
        return digest(f"{described} {type_digest(self._all_hints, self._task.__module__)}")[:8]

    def is_for_more_parameters(self, payload: str) -> bool:
        """Whether the payload was checked against a version of the task that takes more."""
        if is_canvas_payload(payload):
            return False
        args, kwargs, names = decode(payload)
        try:
            self._signature.bind_partial(*args, **kwargs)
        except TypeError:
            return bool(names)
        return False

    def _mismatches(self, arguments: Args[...]) -> list[tuple[str, str]]:
        """Lists missing and unknown arguments with pydantic's messages, as for a flow's input."""
        named = {n: p for n, p in self._signature.parameters.items() if p.kind not in _VARIADIC}
        given = {*self.positional[: len(arguments.args)], *arguments.kwargs}
        missing = [n for n, p in named.items() if p.default is p.empty and n not in given]
        unknown = [] if Parameter.VAR_KEYWORD in self._variadic else sorted(given - named.keys())
        return [
            *((name, "Field required") for name in missing),
            *((name, "Unexpected keyword argument") for name in unknown),
        ]

    def convert(self, arguments: Args[...], limit: int) -> Args[...]:
        """Validates arguments that came as JSON, by the annotations that pydantic can check."""
        problems: list[tuple[str, str]] = []

        def one(place: str, name: str, value: object) -> object:
            try:
                return self._convert(name, value, limit)
            except ValueTooLargeError:
                raise
            except InvalidInputError as error:
                problems.extend((f"{place}.{at}".rstrip("."), why) for at, why in error.problems)
                return value

        names = self._names_of(arguments.args)
        places = [n if n in self.positional else str(at) for at, n in enumerate(names)]
        args = list(map(one, places, names, arguments.args))
        kwargs = {key: one(key, self._name_of(key), v) for key, v in arguments.kwargs.items()}
        if problems:
            raise validation.refusal(f"the input of task {self._task.name!r}", problems)
        return Args(*args, **kwargs)

    def _convert(self, name: str, value: object, limit: int) -> object:
        # A default need not have the annotated type, as in `count: int = None`.
        if name not in self._checkable or value is self._signature.parameters[name].default:
            return value
        what = f"argument {name!r} of task {self._task.name!r}"
        value = sizes.check_size(value, limit, what)
        try:
            converted = validation.validate(value, self._annotations[name], what)
            encode(converted, limit, what)
        except (UnstorableValueError, FlowDefinitionError):
            # A URL, for one, is checked here and travels as text.
            return value
        except Exception as error:
            if self._validates_itself(name, error):
                return value
            raise
        return converted

    def _validates_itself(self, name: str, error: Exception) -> bool:
        """With ``pydantic=True`` Celery validates on the worker, with a context that we lack."""
        if not compat.is_pydantic(self._task) or name not in self._hints:
            return False
        return compat.has_pydantic_context(self._task) or not isinstance(error, InvalidInputError)

    @cached_property
    def _checkable(self) -> set[str]:
        annotated = self._annotations.keys() & self._signature.parameters.keys()
        return {name for name in annotated if validation.is_checkable(self._annotations[name])}

    def by_name(self, arguments: Args[...]) -> dict[str, Any]:
        bound = self._signature.bind_partial(*arguments.args, **arguments.kwargs)
        bound.apply_defaults()
        return bound.arguments

    def arguments(self, payload: str) -> tuple[list[Any], dict[str, Any]]:
        if not self._hints:
            return decode_payload(payload)
        args, kwargs = decode_payload(payload, self._all_hints)
        return (
            list(map(self._rebuild, self._names_of(args), args)),
            {key: self._rebuild(self._name_of(key), value) for key, value in kwargs.items()},
        )

    def _names_of(self, args: Sequence[object]) -> list[str]:
        """Returns the name of the parameter that takes each positional argument."""
        more = [self._variadic.get(Parameter.VAR_POSITIONAL, "")] * len(args)
        return (self.positional + more)[: len(args)]

    def _name_of(self, keyword: str) -> str:
        is_named = keyword in self._signature.parameters
        return keyword if is_named else self._variadic.get(Parameter.VAR_KEYWORD, "")

    def _rebuild(self, name: str, value: object) -> Any:
        what = f"argument {name!r} of task {self._task.name!r}"
        try:
            return restoring.rebuild(value, self._hints.get(name, Any), what)
        except Exception:
            if not compat.is_pydantic(self._task):
                raise
            # With `pydantic=True` Celery validates next, with the task's own context.
            return value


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


def first_parameter_hint(function: Callable[..., Any]) -> Any:
    """Raises if the annotation does not resolve, because ignoring it would turn validation off."""
    first = next(iter(signature_of(function).parameters.values()))
    if first.annotation is first.empty:
        return Any
    try:
        return callables.call_hints(function)[first.name]
    except KeyError:
        raise ValueError(
            f"the annotation {first.annotation!r} cannot be resolved; "
            "define or import its names at the top level of the module"
        ) from None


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
