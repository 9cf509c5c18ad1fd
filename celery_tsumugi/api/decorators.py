"""What the decorators of `Tsumugi` need: their types, and a check of their order."""

from collections.abc import Callable, Coroutine
from types import FunctionType
from typing import Any, Protocol, TypeVar, overload

from celery import Celery

from celery_tsumugi import compat
from celery_tsumugi.api.flow import Flow, Workflow
from celery_tsumugi.body.steps.step import Step
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.deps import Node
from celery_tsumugi.errors import FlowDefinitionError

J = TypeVar("J")
R = TypeVar("R")


class FlowDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[[FlowBuilder[J]], Node[R]], /) -> Flow[J, R]: ...
    @overload
    def __call__(self, function: Callable[[FlowBuilder[J]], None], /) -> Flow[J, None]: ...


class WorkflowDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[J, Step], Coroutine[Any, Any, R]], /
    ) -> Workflow[J, R]: ...
    @overload
    def __call__(self, function: Callable[[J, Step], R], /) -> Workflow[J, R]: ...


class DecoratorOrder:
    """Refuses a task decorator above ours, which would make a second task or lose its options."""

    def __init__(self, app: Celery) -> None:
        # By `id`, since hashing a lazy task would evaluate it. The registry keeps each one alive.
        self._errors: dict[int, str] = {}
        compat.check_task_functions(app, self._check)

    def add_performer(self, task: object, name: str) -> None:
        self._errors[id(task)] = (
            f"the decorators of {name!r} are in the wrong order: "
            "put @tsumugi.performer above @app.task or @shared_task"
        )

    def add_flow(self, flow: object, name: str) -> None:
        self._errors[id(flow)] = (
            f"{name!r} is a flow or a workflow, and cannot be a Celery task too: remove the "
            "@app.task or @shared_task above its @tsumugi.flow or @tsumugi.workflow"
        )

    def _check(self, function: object) -> None:
        # Other decorators may stand between the two. `isinstance` would evaluate a lazy task.
        while type(function) is FunctionType:
            function = getattr(function, "__wrapped__", None)
        if error := self._errors.get(id(function)):
            raise FlowDefinitionError(error)
