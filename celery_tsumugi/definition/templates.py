"""`Template`: a value with references in it, which serves wherever a callback does."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.definition.deps import Node, values_of
from celery_tsumugi.definition.references import (
    CALL_IT,
    CURE,
    MARK,
    Source,
    is_reference,
    source_of,
)
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.args import Args

_TAKEN_APART = Args, list, tuple, dict, slice


class Template:
    def __init__(self, value: object, parameters: tuple[str, ...]) -> None:
        """``parameters`` are those of the callback that it stands for."""
        self.value, self.parameters = value, parameters
        self.sources = list(_sources(value))

    def __call__(self, *given: Any) -> Any:
        if not self.sources:
            return self.value
        named = dict(zip(self.parameters, given, strict=True))
        return _fill(self.value, named)


def _fill(value: Any, named: Mapping[str, Any]) -> Any:
    kind = type(value)
    if is_reference(value):
        return _look_up(source_of(value), named)
    if kind is Args:
        return Args(*_fill(value.args, named), **_fill(value.kwargs, named))
    if kind is slice:
        return slice(*_fill(_inside(value), named))
    if kind is dict:
        return {key: _fill(item, named) for key, item in value.items()}
    return kind(_fill(item, named) for item in value) if kind in _TAKEN_APART else value


def _look_up(source: Source, named: Mapping[str, Any]) -> Any:
    value = _ROOTS[source.root](named, Node(source.node_id or "", source.builder))
    for count, part in enumerate(source.path):
        key = _fill(part.key, named)
        is_key = part.is_attribute and isinstance(value, Mapping) and key in value
        try:
            value = getattr(value, key) if part.is_attribute else value[key]
        except (AttributeError, LookupError, TypeError) as error:
            # Not the value itself, which may be a secret.
            problem = f"{source.up_to(count)} is a {type(value).__name__}, which has no {part}"
            raise LookupError(problem + f"; write [{key!r}]" * is_key) from error
        # As a condition, it would always be true.
        if part.is_attribute and (inspect.ismethod(value) or inspect.isbuiltin(value)):
            cure = f"write [{key!r}]" if is_key else CALL_IT
            raise LookupError(f"{source.up_to(count + 1)} is a method; {cure}")
    return value


_ROOTS: dict[str, Callable[[Mapping[str, Any], Node[Any]], Any]] = {
    "input": lambda named, _: named["i"],
    "item": lambda named, _: named["item"],
    "failure": lambda named, _: named["d"].failure,
    "result": lambda named, node: named["d"][node],
    "values": lambda named, node: values_of(named["d"], node),
}


def _sources(value: Any) -> Iterator[Source]:
    if is_reference(value):
        yield (source := source_of(value))
        for part in source.path:
            yield from _sources(part.key)
    elif type(value) in _TAKEN_APART:
        for item in _inside(value):
            yield from _sources(item)
    else:
        refuse_references(value, f"a {type(value).__name__}", _PLAIN_DATA)


_PLAIN_DATA = (
    "References work in Args, lists, tuples and dicts. Give a dict, which the task's annotation "
    "turns into its type, or use a callback"
)


def refuse_references(value: object, place: str, cure: str) -> None:
    """For a value that is used as it is. Raises ``ValueError``."""
    seen, todo = {}, [value]
    while todo:
        if id(each := todo.pop()) in seen:
            continue
        seen[id(each)] = each
        if is_reference(each):
            raise ValueError(f"{place} holds the reference {source_of(each)}. {cure}")
        if issubclass(type(each), Node):
            raise ValueError(f"{each!r} is the node itself; for its value, write .result")
        if type(each) is str and MARK in each:
            raise ValueError(f"a reference has been put into the text {each!r}. {CURE}")
        todo += _inside(each)


@contextmanager
def refusing_references_in_models(flow: str) -> Iterator[None]:
    """A model, or a function such as ``timedelta``, refuses a reference before a node sees it."""
    try:
        yield
    except TypeError as error:
        if not re.search(r"\bReference\b(?![.(])", str(error)):
            raise
        raise FlowDefinitionError(
            f"flow {flow!r} gives a reference, which has no value until the flow runs, to a "
            f"function ({error}). {CURE}."
        ) from error
    except ValidationError as error:
        if not any(is_reference(problem["input"]) for problem in error.errors()):
            raise
        message = f"flow {flow!r} gives a reference to the model {error.title}. {_PLAIN_DATA}"
        raise FlowDefinitionError(message) from None


def _inside(value: Any) -> list[Any]:
    kind = type(value)
    if kind is Args:
        return [*value.args, *value.kwargs.values()]
    if kind is slice:
        return [value.start, value.stop, value.step]
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, list | tuple):
        return list(value)
    if issubclass(kind, BaseModel):
        return [item for _, item in BaseModel.__iter__(value)]
    if dataclasses.is_dataclass(kind):
        return [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
    return []
