"""`Tsumugi`, the entry point. Users define, start and inspect everything through it.

Its methods check their arguments, and hand the work to a runtime: the cluster's, or one in this
process under ``task_always_eager`` and `run_locally`.
"""

import inspect
import math
from collections.abc import Callable, Coroutine, Mapping
from functools import cached_property, partial
from reprlib import repr as brief
from types import FunctionType, MappingProxyType
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload
from uuid import UUID

from celery import Celery

from celery_tsumugi import compat
from celery_tsumugi.api import durable_canvas, overview, starting
from celery_tsumugi.api.flow import Flow, Startable, Workflow
from celery_tsumugi.api.readers import Detail
from celery_tsumugi.api.run import MAX_PAGE, Run, check_run_id
from celery_tsumugi.api.starting import CanvasStart, NodeStart
from celery_tsumugi.api.status import LimitStatus, RunPage, RunStatus, StoreStatus, WorkerStatus
from celery_tsumugi.backends.opening import open_store
from celery_tsumugi.body.steps.step import Step
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.deps import Node
from celery_tsumugi.definition.flows import FlowOptions
from celery_tsumugi.definition.registry import Registry, as_runnable, is_flow, is_signature, is_task
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.definition.workflows import WorkflowOptions
from celery_tsumugi.eager import LocalRuntime, driving
from celery_tsumugi.engine.canvas import plans
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.errors import (
    ConfigurationError,
    FlowDefinitionError,
    FlowNotFoundError,
    InvalidInputError,
    RunNotFoundError,
)
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.names import suggestion
from celery_tsumugi.model.options import NodeOptions, check_options
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.states import RunState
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


class Tsumugi:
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
        self._flows: dict[str, Flow[Any, Any] | Workflow[Any, Any]] = {}
        self._decorator_order = DecoratorOrder(app)
        bootstep.join(self._cluster)
        durable_canvas.install(app, self._runtime)

    @property
    def settings(self) -> Settings:
        return self._registry.settings

    @property
    def flows(self) -> Mapping[str, Flow[Any, Any] | Workflow[Any, Any]]:
        """The flows and workflows that this process has defined, by name."""
        return MappingProxyType(self._flows)

    @property
    def performers(self) -> list[str]:
        """The names of the tasks that this process has made performers."""
        return sorted(self._registry.performers)

    def check(self) -> None:
        """Raises `ConfigurationError` now, not at first use. It touches no network."""
        settings = Settings.read(self.app.conf)
        if not self.app.conf.task_always_eager:
            open_store(self.app, settings).close()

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

    def run(self, run_id: str) -> Run[Any]:
        runtime = self._runtime()
        return Run(runtime, runtime.read(partial(lifecycle.existing, run_id=check_run_id(run_id))))

    def run_of(self, result: Any) -> Run[Any]:
        """Finds the run of a canvas by a result of one of its tasks or groups, or by that id."""
        runtime, task_id = self._runtime(), getattr(result, "id", result)
        if not isinstance(task_id, str | UUID):
            raise InvalidInputError(f"run_of takes a Celery result or its id, not {brief(result)}")
        if (record := runtime.read(partial(plans.run_of, task_id=str(task_id)))) is None:
            raise RunNotFoundError(
                f"no run is known by the task {brief(str(task_id))}: it is not of a durable canvas "
                "that was started on its own, or the run's keep time has passed. For a canvas that "
                "is a node, a child or a step, use the id of its run."
            )
        return Run(runtime, record)

    def runs(
        self,
        *,
        flow: str | Runnable[Any, Any] | None = None,
        state: RunState | str | None = None,
        group: str | int | None = None,
        limit: int = 50,
        before: str | None = None,
        detail: Detail = "own",
    ) -> list[RunStatus]:
        """A page of runs, newest first. For the next, pass the last one's id as ``before``."""
        page = overview.runs(self._runtime(), flow, state, group, limit, before, detail, math.inf)
        return page.runs

    def page_of_runs(
        self,
        *,
        flow: str | Runnable[Any, Any] | None = None,
        state: RunState | str | None = None,
        group: str | int | None = None,
        limit: int = 50,
        before: str | None = None,
        detail: Detail = "own",
    ) -> RunPage:
        """As `runs`, but it reads a bounded amount even where few of a group's runs match."""
        return overview.runs(self._runtime(), flow, state, group, limit, before, detail, MAX_PAGE)

    # Operating.

    def pause(self, name: Any) -> bool:
        """No node of this task or workflow starts until `unpause`. False if it was paused."""
        return self._runtime().change(partial(lanes.begin_pause, task=self._pausable(name)))

    def unpause(self, name: Any, *, if_revision: str | None = None) -> bool:
        """Ends the pause. Returns False if there is none, or it has another revision."""
        task = self._pausable(name)
        return self._runtime().change(partial(lanes.end_pause, task=task, if_revision=if_revision))

    def paused(self) -> list[str]:
        return list(self.pause_revisions())

    def pause_revisions(self) -> dict[str, str]:
        """Maps each paused name to the revision of its pause, which a later pause will not have."""
        return self._runtime().read(overview.pause_revisions)

    def limits(self) -> list[LimitStatus]:
        return self._runtime().read(partial(overview.limit_statuses, registry=self._registry))

    def workers(self) -> list[WorkerStatus]:
        """The live workers: those whose lease has not expired."""
        return self._runtime().read(overview.worker_statuses)

    def move_broker(self) -> None:
        """Ties the namespace to this app's broker. The old broker's workers must have stopped."""
        self._cluster.move_broker()

    def store_status(self) -> StoreStatus:
        """Asks the server, and so raises `StoreUnavailableError` during an outage."""
        return StoreStatus(*self._runtime().scheduler.store.describe())

    def queues(self, flow: Runnable[Any, Any]) -> dict[str, str | None]:
        """For each node that runs a task, its queue; None where that depends on the input."""
        return overview.queues(self._registry, flow)

    def _pausable(self, target: Any) -> str:
        """Returns the target's name. An unknown one is refused, since it would pause nothing."""
        with refusing(InvalidInputError):
            self._registry.check_target(target)
            if is_signature(target):
                raise ValueError("give the task itself, not a signature")
        name = self._registry.name_of(target)
        known = {*self.app.tasks, *filter(self._registry.workflow, self._flows)}
        if name not in known:
            if is_flow(self._flows.get(name)):
                raise InvalidInputError(f"{name!r} is a flow; pause its tasks, or a workflow")
            known.update(self.paused(), *(worker.tasks for worker in self.workers()))
            nodes = (node for flow in self._flows.values() for node in flow.shape.nodes)
            known.update(n.task for n in nodes if n.task and not is_flow(self._flows.get(n.task)))
        if name not in known:
            users = (each for each in known if not each.startswith(("celery.", "tsumugi.")))
            raise FlowNotFoundError(f"no task or workflow {name!r}{suggestion(name, users)}")
        return name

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
