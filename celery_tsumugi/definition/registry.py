"""Holds all that one `Tsumugi` knows: its settings, flows, workflows and performers.

Everything is looked up by name, since a run's records hold only names. A lookup may find nothing:
a worker need not have the code of every task and flow.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, TypeGuard

from celery import Celery, Signature, Task
from celery.local import Proxy
from kombu.utils.json import JSONEncoder, object_hook

from celery_tsumugi import compat
from celery_tsumugi.codec import foreign, restoring
from celery_tsumugi.codec.fan_outs import FanOut, map_results
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.definition.canvas import serializing
from celery_tsumugi.definition.runnable import Runnable
from celery_tsumugi.definition.signatures import TaskSignature
from celery_tsumugi.definition.workflows import WorkflowDefinition
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.args import Args, decode_payload
from celery_tsumugi.model.canvas import Serialized, is_canvas_payload
from celery_tsumugi.model.options import NO_OPTIONS, CheckedOptions
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.shape import Kind, NodeShape, Shape

_AT_LEAST_ONCE = CheckedOptions({"guarantee": "at-least-once"}, {})
# With any of these, Celery itself may run a task twice.
_REPEATING = ("acks_late", "retry_on_worker_lost")
_ROUTES_KEPT = 1000

foreign.use(JSONEncoder().default, object_hook)


def is_task(target: object) -> bool:
    """Looks at ``type(target)``, because ``isinstance`` would evaluate a lazy task."""
    return issubclass(type(target), Task | Proxy)


def is_signature(target: object) -> TypeGuard[Signature]:
    return issubclass(type(target), Signature)


def as_runnable(target: object) -> Runnable[Any, Any] | None:
    return target if not is_task(target) and isinstance(target, Runnable) else None


def is_flow(target: object) -> TypeGuard[Runnable[Any, Any]]:
    return as_runnable(target) is not None and not isinstance(target, WorkflowDefinition)


def kind_of(target: object) -> Kind:
    if is_signature(target):
        return Kind.CHAIN
    # A flow declares nodes, and so does a workflow with `on_failure`. Those need a run to be in.
    return Kind.SUBFLOW if (found := as_runnable(target)) and found.declarations else Kind.TASK


class Registry:
    def __init__(self, app: Celery) -> None:
        self.app = app
        self.runnables: dict[str, Runnable[Any, Any]] = {}
        self._workflows: dict[str, WorkflowDefinition[Any, Any]] = {}
        self.workflow = self._workflows.get
        self._declared_performers: list[tuple[Any, CheckedOptions]] = []
        self._options: dict[str, CheckedOptions] = {}
        self._routes: dict[tuple[str, str | None], str] = {}
        self._signatures: dict[str, TaskSignature] = {}

    @cached_property
    def settings(self) -> Settings:
        return Settings.read(self.app.conf)

    @cached_property
    def tasks(self) -> Mapping[str, Task]:
        """It is cached because ``app.tasks`` is slow."""
        tasks: Mapping[str, Task] = self.app.tasks
        return tasks

    def add(self, runnable: Runnable[Any, Any]) -> None:
        if runnable.name in self.runnables:
            raise FlowDefinitionError(
                f"the flow name {runnable.name!r} is used twice; give one of them name=..."
            )
        self.runnables[runnable.name] = runnable
        if isinstance(runnable, WorkflowDefinition):
            self._workflows[runnable.name] = runnable
        self._options = {}

    def add_performer(self, task: Any, options: CheckedOptions) -> None:
        self._declared_performers.append((task, options))
        self._options = {}
        vars(self).pop("performers", None)

    @cached_property
    def performers(self) -> Mapping[str, CheckedOptions]:
        return {task.name: options for task, options in self._declared_performers}

    def described(self, shape: Shape) -> Shape:
        """A run's shape, with what only the code tells if that is still of this version."""
        defined = self.runnables.get(shape.name) if shape.is_flow else None
        return defined.shape if defined and defined.shape.version == shape.version else shape

    def task(self, name: str) -> Task | None:
        return self.tasks.get(name)

    def check_target(self, target: object) -> None:
        if runnable := as_runnable(target):
            if runnable.owner is not self:
                raise ValueError(f"{runnable.name!r} belongs to another Tsumugi")
        elif is_task(target) or is_signature(target):
            return
        elif isinstance(target, dict):
            raise ValueError(
                "a plain dict is no target. If it is a serialized signature from a source that "
                "you trust, rebuild it with app.signature()."
            )
        elif not (isinstance(target, str) and target.isprintable() and target):
            raise ValueError(
                f"{target!r} is not a Celery task, a signature, a workflow or a task's name. "
                "@tsumugi.performer makes a task of a plain function."
            )

    @staticmethod
    def name_of(target: Any) -> str:
        """A canvas has none."""
        if is_signature(target):
            return ""
        return target if isinstance(target, str) else str(target.name)

    def signature(self, name: str) -> TaskSignature | None:
        """Returns None for a remote task, and for a workflow, which checks its own input."""
        if name not in self._signatures:
            if self.workflow(name) or (task := self.task(name)) is None:
                return None
            self._signatures[name] = TaskSignature(task)
        return self._signatures[name]

    def options(self, name: str) -> CheckedOptions:
        """Returns the options of a performer or a workflow, on top of ``tsumugi_defaults``."""
        if name not in self._options:
            workflow, task = self.workflow(name), self.task(name)
            own = workflow.options if workflow else self.performers.get(name)
            repeats = own is not None or any(getattr(task, flag, False) for flag in _REPEATING)
            options = (own or NO_OPTIONS).over(self.settings.defaults)
            if own is None and task is None:
                # Not cached, since the task may yet be registered.
                return options
            self._options[name] = options.over(_AT_LEAST_ONCE) if repeats else options
        return self._options[name]

    @cached_property
    def has_static_routes(self) -> bool:
        return compat.has_static_routes(self.app)

    def queue_of(self, name: str, arguments: Args[...], queue: str | None) -> str:
        """Asks Celery's router. Gives an empty name for a route that names only an exchange."""
        if (found := self._routes.get((name, queue))) is not None:
            return found
        task = self.task(name)
        options = compat.exec_options(task) if task else {}
        if queue:
            options["queue"] = queue
        route = self.app.amqp.router.route(options, name, arguments.args, arguments.kwargs, task)
        found = str(route["queue"].name) if route.get("queue") else ""
        if task and self.has_static_routes and len(self._routes) < _ROUTES_KEPT:
            self._routes[name, queue] = found
        return found

    def arguments(self, name: str, payload: str) -> tuple[list[Any], dict[str, Any]]:
        if is_canvas_payload(payload):
            return serializing.arguments(self.app, payload)
        if signature := self.signature(name):
            return signature.arguments(payload)
        workflow = self.workflow(name)
        return decode_payload(payload, workflow.input_type if workflow else Any)

    def rebuild_result(self, name: str | None, kind: Kind, value: Any) -> Any:
        """Restores the types in what a task, a workflow or a subflow of that name gave."""
        if type(value) is not Stored:
            value = self._deserialize(value, strict=True)
        if not name or value is None:
            return restoring.plain(value)
        if runnable := self.runnables.get(name) if kind is Kind.SUBFLOW else self.workflow(name):
            return runnable.rebuild_result(value)
        signature = self.signature(name) if kind is Kind.TASK else None
        return restoring.rebuild(value, signature.returns if signature else Any, f"{name}'s result")

    def plain(self, value: Any) -> Any:
        """Gives a stored result without the types of the user's code. It never raises."""
        return restoring.plain(self._deserialize(value, strict=False))

    def _deserialize(self, value: Any, *, strict: bool) -> Any:
        if isinstance(value, FanOut):
            return map_results(value, partial(self._deserialize, strict=strict))
        if isinstance(value, Serialized):
            return serializing.result(self.app, value.tree, strict=strict)
        return value

    def rebuild_declared(self, shape: NodeShape, value: Any) -> Any:
        if shape.kind is not Kind.FAN_OUT or not isinstance(value, FanOut):
            return self.rebuild_result(shape.task, shape.kind, value)
        return map_results(value, partial(self.rebuild_result, shape.task, shape.child_kind))
