"""The decorators that are called with options, as type checkers need to see them."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, overload

from celery_tsumugi.api.flow import Flow, Workflow
from celery_tsumugi.body.steps.step import Step
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.deps import Node

J = TypeVar("J")
R = TypeVar("R")


class FlowDecorator:
    """``tsumugi.flow(...)``, waiting for its function."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    @overload
    def __call__(self, function: Callable[[FlowBuilder[J]], Node[R]], /) -> Flow[J, R]: ...
    @overload
    def __call__(self, function: Callable[[FlowBuilder[J]], None], /) -> Flow[J, None]: ...
    def __call__(self, function: Any, /) -> Any:
        return self._make(function)


class WorkflowDecorator:
    """``tsumugi.workflow(...)``, waiting for its function."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    @overload
    def __call__(
        self, function: Callable[[J, Step], Coroutine[Any, Any, R]], /
    ) -> Workflow[J, R]: ...
    @overload
    def __call__(self, function: Callable[[J, Step], R], /) -> Workflow[J, R]: ...
    def __call__(self, function: Any, /) -> Any:
        return self._make(function)
