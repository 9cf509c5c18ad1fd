"""`Tsumugi`, the entry point. Users define, start and inspect everything through it.

Its methods check their arguments, and hand the work to a runtime: the cluster's, or one in this
process under ``task_always_eager`` and `run_locally`.
"""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from functools import cached_property
from types import FunctionType
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from celery import Celery

from celery_tsumugi import compat
from celery_tsumugi.api import durable_canvas, health, starting
from celery_tsumugi.api.flow import Flow, Startable, Workflow
from celery_tsumugi.api.operations import Operations
from celery_tsumugi.api.run import Run
from celery_tsumugi.api.starting import CanvasStart, NodeStart
from celery_tsumugi.api.status import Finding
from celery_tsumugi.backends.opening import open_store
from celery_tsumugi.body.steps.step import Step
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.deps import Node
from celery_tsumugi.definition.flows import FlowOptions
from celery_tsumugi.definition.registry import Registry, as_runnable, is_task
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.definition.workflows import WorkflowOptions
from celery_tsumugi.eager import LocalRuntime, driving
from celery_tsumugi.errors import (
    ConfigurationError,
    FlowDefinitionError,
)
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.options import NodeOptions, check_options
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.runtime import ClusterRuntime, Runtime
from celery_tsumugi.worker import bootstep, wrapper

F = TypeVar("F", bound=Callable[..., Any])
J = TypeVar("J")
R = TypeVar("R")
P = ParamSpec("P")
S = TypeVar("S", bound=Startable[Any, Any])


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


class Tsumugi(Operations):
    """Adds flows and workflows to a Celery app. It touches no network until it is used."""

    def __init__(self, app: Celery) -> None:
        if not isinstance(app, Celery):
            raise ConfigurationError(f"Tsumugi takes a Celery app, not {app!r}")
        if "tsumugi" in vars(app):
            raise ConfigurationError("this Celery app already has a Tsumugi; use app.tsumugi")
        compat.check()
        self.app = app
        app.tsumugi = self
        self._registry = Registry(app)
        self._cluster = ClusterRuntime(self._registry, wrapper.patch)
        self._flows = {}
        self._decorator_order = DecoratorOrder(app)
        bootstep.join(self._cluster)
        durable_canvas.install(app, self._runtime)

    @property
    def performers(self) -> list[str]:
        """The names of the tasks that this process has made performers."""
        return sorted(self._registry.performers)

    def check(self) -> None:
        """Raises `ConfigurationError` now, not at first use. It touches no network."""
        settings = Settings.read(self.app.conf)
        if not self.app.conf.task_always_eager:
            open_store(self.app, settings).close()

    def findings(self, *, broker: bool = True, waits: bool = True) -> list[Finding]:
        """What `doctor` prints. The flags leave out the broker, and what single runs wait for."""
        return health.examine(self, broker=broker, waits=waits)

    def close(self) -> None:
        """Releases the store's connections. A later call opens new ones."""
        self._cluster.close()

    # Defining.

    @overload
    def flow(self, function: Callable[[FlowBuilder[J]], Node[R]]) -> Flow[J, R]: ...
    @overload
    def flow(self, function: Callable[[FlowBuilder[J]], None]) -> Flow[J, None]: ...
    @overload
    def flow(self, *, name: str | None = None, **options: Unpack[FlowOptions]) -> FlowDecorator: ...
    def flow(self, function: Any = None, *, name: str | None = None, **options: Any) -> Any:
        """Calls the function once, with a `FlowBuilder`, to declare the flow's nodes."""

        def make(function: Any) -> Flow[Any, Any]:
            return self._add(Flow(self._registry, function, _name(name, function), **options))

        return make if function is None else make(function)

    @overload
    def workflow(self, function: Callable[[J, Step], Coroutine[Any, Any, R]]) -> Workflow[J, R]: ...
    @overload
    def workflow(self, function: Callable[[J, Step], R]) -> Workflow[J, R]: ...
    @overload
    def workflow(
        self, *, name: str | None = None, **options: Unpack[WorkflowOptions]
    ) -> WorkflowDecorator: ...
    def workflow(self, function: Any = None, *, name: str | None = None, **options: Any) -> Any:
        """The function takes the input and a `Step`."""

        def make(function: Any) -> Workflow[Any, Any]:
            workflow: Workflow[Any, Any] = self.define_workflow(_name(name, function), **options)
            workflow.handle(function)
            return workflow

        return make if function is None else make(function)

    def define_workflow(
        self,
        name: str,
        *,
        input: type[J] | None = None,
        returns: type[R] | None = None,
        **options: Unpack[WorkflowOptions],
    ) -> Workflow[J, R]:
        """A workflow without its function, which ``@workflow.handle`` attaches elsewhere."""
        return self._add(Workflow(self._registry, name, input, returns, **options))

    @overload
    def performer(self, task: F) -> F: ...
    @overload
    def performer(self, **options: Unpack[NodeOptions]) -> Callable[[F], F]: ...
    def performer(self, task: Any = None, **options: Any) -> Any:
        """Gives a task default node options. A plain function becomes a task."""
        with refusing(FlowDefinitionError, "performer"):
            checked = check_options(options)

        def make(task: Any) -> Any:
            if not is_task(task):
                if not inspect.isfunction(task):
                    raise FlowDefinitionError(f"a performer is a task or a function, not {task!r}")
                name, task = task.__name__, self.app.task(task)
                self._decorator_order.add_performer(task, name)
            self._registry.add_performer(task, checked)
            return task

        return make if task is None else make(task)

    # Running.

    # fmt: off
    @overload
    def start(
        self, target: Runnable[J, R], input: J | Mapping[str, Any] | None = None,
        **options: Unpack[NodeStart],
    ) -> Run[R]: ...
    @overload
    def start(
        self, target: Callable[P, R], input: Args[P] | Mapping[str, Any] | list[Any] | None = None,
        **options: Unpack[NodeStart],
    ) -> Run[R]: ...
    @overload
    def start(
        self, target: str | Mapping[str, Any], input: Any = None, **options: Unpack[CanvasStart]
    ) -> Run[Any]: ...
    # fmt: on
    def start(self, target: Any, input: Any = None, **options: Any) -> Run[Any]:
        """Starts a flow, a workflow, a single task or the one of that name, or a signature."""
        return starting.prepare(self._runtime(), target, input, options)()

    def start_on_commit(
        self,
        target: Any,
        input: Any = None,
        *,
        using: str | None = None,
        **options: Unpack[CanvasStart],
    ) -> None:
        """Checks the call now, and starts when Django's transaction commits."""
        starting.on_commit(starting.prepare(self._runtime(), target, input, options), using)

    def _add(self, flow: S) -> S:
        self._registry.add(flow)
        self._decorator_order.add_flow(flow, flow.name)
        flow.runtime = self._runtime
        self._flows[flow.name] = flow  # type: ignore[assignment]
        return flow

    def _runtime(self) -> Runtime:
        if (local := driving.get()) and local.registry is self._registry:
            return local
        return self._local if self.app.conf.task_always_eager else self._cluster

    @cached_property
    def _local(self) -> LocalRuntime:
        return LocalRuntime(self._registry)


def _name(given: str | None, function: Any) -> str:
    if as_runnable(function) or not callable(function):
        raise FlowDefinitionError(f"expected a function, not {function!r}; give a name as name=...")
    return str(function.__name__) if given is None else given
