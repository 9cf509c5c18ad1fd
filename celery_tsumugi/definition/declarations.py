"""What a process keeps of a declared node: its task, and its callbacks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import (
    Any,
    cast,
)

from celery_tsumugi.codec.fan_outs import FanOut
from celery_tsumugi.definition import template_checks
from celery_tsumugi.definition.references import Source, is_reference
from celery_tsumugi.definition.templates import (
    Template,
)
from celery_tsumugi.model.options import CheckedOptions
from celery_tsumugi.model.shape import (
    Kind,
    NodeShape,
)


@dataclass(frozen=True)
class Declaration:
    """A declared node: its shape, which is stored, and its task and callbacks, which are not."""

    shape: NodeShape
    target: Any
    options: CheckedOptions
    input: Callable[..., Any] | None = None
    when: Callable[..., Any] | None = None
    over: Callable[..., Any] | None = None
    key: Callable[..., Any] | None = None
    # What its references stand for.
    sources: tuple[Source, ...] = ()

    @cached_property
    def collects(self) -> frozenset[str]:
        """The fan-outs whose values it refers to."""
        return frozenset(each.node_id or "" for each in self.sources if each.root == "values")

    @cached_property
    def takes_values(self) -> bool:
        """Whether a callback of its own gets the run's input and the dependencies' results."""
        is_constant = isinstance(self.input, Template) and not self.input.sources
        return bool((self.input and not is_constant) or self.when or self.over)

    def hint(self, *, of_values: bool = False) -> Any:
        """The annotation of its result, or of a fan-out's values."""
        if self.shape.kind is Kind.FAN_OUT and not of_values:
            return FanOut
        hint = template_checks.result_hint(self.target)
        return template_checks.list_of(hint) if of_values else hint


def as_callback(name: str, given: Any, kind: Kind) -> Callable[..., Any] | None:
    per_item = {"key": ("item",), "input": ("item", "i", "d")} if kind is Kind.FAN_OUT else {}
    wanted = per_item.get(name, ("i", "d"))
    if given is None:
        return None
    if is_reference(given) or not callable(given):
        if name == "key" and not is_reference(given):
            raise ValueError("key must be a part of f.item, or a function of (item)")
        return Template(given, wanted)
    if inspect.iscoroutinefunction(given):
        raise ValueError(f"{name} cannot be async; do what needs awaiting in a node")
    if inspect.isfunction(given):
        try:
            inspect.signature(given).bind(*wanted)
        except TypeError:
            raise ValueError(f"{name} must take ({', '.join(wanted)})") from None
    return cast(Callable[..., Any], given)
