"""Implements the engine's `Definitions`: answers its questions about the users' code.

The engine calls these methods while it decides a node, and some of them run users' callbacks. An
exception from a callback must reach the engine as a `CallbackError`, which fails only that node.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from celery.exceptions import SoftTimeLimitExceeded

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.declarations import Declaration
from celery_tsumugi.definition.deps import Deps
from celery_tsumugi.definition.flows import FlowDefinition
from celery_tsumugi.definition.registry import Registry, is_signature
from celery_tsumugi.engine.world import CallbackError
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job, Launch
from celery_tsumugi.model.names import check_id, check_seconds
from celery_tsumugi.model.options import NO_OPTIONS, CheckedOptions
from celery_tsumugi.model.records import Capabilities, NodeRecord
from celery_tsumugi.model.shape import Kind, NodeShape, Shape


class _UserCode:
    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        # A time limit belongs to the task that happened to finish before, not to this node.
        if isinstance(error, Exception) and not isinstance(error, SoftTimeLimitExceeded):
            raise CallbackError(Failure.of(error)) from error


_user_code = _UserCode()


class RegistryDefinitions:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        # The engine asks about a flow's nodes only once `has` has found them.
        self._flows = cast(Mapping[str, FlowDefinition[Any, Any]], registry.runnables)

    def has(self, flow: str, node: NodeShape) -> bool:
        declaration = self._declaration(flow, node.id)
        if declaration is None or declaration.shape.kind is not node.kind:
            return False
        # A run's shape names its tasks, but only the code has a canvas.
        return node.child_kind is not Kind.CHAIN or is_signature(declaration.target)

    def shape(self, flow: str) -> Shape:
        return self._flows[flow].shape

    def calls_back(self, flow: str, node: NodeShape) -> bool:
        declaration = self._flows[flow].declarations[node.id]
        if declaration.input or declaration.when or declaration.over or node.kind is Kind.CHAIN:
            return True
        if node.kind is Kind.EVENT:
            return False
        name = node.task or ""
        if name in self.registry.runnables and self.launch_calls_back(name):
            return True
        return node.kind is Kind.TASK and self._job_calls_back(name, declaration.options)

    def takes_values(self, flow: str, node: NodeShape) -> bool:
        declaration = self._flows[flow].declarations[node.id]
        if declaration.takes_values:
            return True
        options = declaration.options
        if node.kind is Kind.TASK:
            options = options.over(self.registry.options(node.task or ""))
        return bool(options.functions and options.functions.keys() - {"backoff"})

    def collects(self, flow: str, node: NodeShape) -> Collection[str]:
        return self._flows[flow].declarations[node.id].collects

    def launch_calls_back(self, flow: str) -> bool:
        runnable = self.registry.runnables[flow]
        try:
            may_validate = runnable.input_type not in (Any, None, type(None), bool, int, float, str)
        except FlowDefinitionError:
            return True
        is_workflow = self.registry.workflow(flow) is not None
        return (
            may_validate or runnable.has_functions or (is_workflow and self._job_calls_back(flow))
        )

    def _job_calls_back(self, task: str, options: CheckedOptions = NO_OPTIONS) -> bool:
        functions = options.over(self.registry.options(task)).functions
        return bool(functions.keys() - {"backoff"}) or not self.registry.has_static_routes

    def has_condition(self, flow: str, node: NodeShape) -> bool:
        return self._flows[flow].declarations[node.id].when is not None

    def admits(self, flow: str, node: NodeShape, inputs: Inputs) -> bool:
        when = self._flows[flow].declarations[node.id].when
        with _user_code:
            return when is None or bool(when(*self._arguments(flow, node, inputs)))

    def job(self, flow: str, node: NodeShape, inputs: Inputs) -> Job:
        declaration = self._flows[flow].declarations[node.id]
        with _user_code:
            arguments = self._arguments(flow, node, inputs) if self.takes_values(flow, node) else ()
            value = declaration.input(*arguments) if declaration.input else None
            return self._bind(declaration, node.task or "", node.kind, value, arguments)

    def children(self, flow: str, node: NodeShape, inputs: Inputs) -> Iterator[Job]:
        declaration = self._flows[flow].declarations[node.id]
        name, kind = node.task or "", node.child_kind
        takes_input = kind is Kind.SUBFLOW or self.registry.workflow(name)
        seen: set[str] = set()
        with _user_code:
            arguments = self._arguments(flow, node, inputs)
            items = declaration.over(*arguments) if declaration.over else None
            if isinstance(items, str | bytes | bytearray) or not isinstance(items, Iterable):
                raise TypeError(
                    f"`over` must return an iterable of items, such as a list, "
                    f"not {type(items).__name__}"
                )
            for index, item in enumerate(items):
                key = _new_key(declaration.key(item), seen) if declaration.key else str(index)
                if declaration.input:
                    value = declaration.input(item, *arguments)
                else:
                    value = item if takes_input else Args(item)
                job = self._bind(declaration, name, kind, value, (item, *arguments))
                yield job._replace(key=key)

    def _bind(
        self, declaration: Declaration, name: str, kind: Kind, value: object, given: Sequence[Any]
    ) -> Job:
        registry, options = self.registry, declaration.options
        if kind is Kind.CHAIN:
            return binding.canvas_job(registry, declaration.target, value, options, given)
        return binding.flow_job(registry, name, kind, value, options, given)

    def version(self, flow: str) -> str | None:
        runnable = self.registry.runnables.get(flow)
        return runnable.shape.version if runnable else None

    def launch(self, flow: str, value: Stored) -> Launch:
        runnable = self.registry.runnables[flow]
        with _user_code:
            return binding.launch_runnable(self.registry, runnable, runnable.restore_input(value))

    def deadline(self, task: str) -> float | None:
        workflow = self.registry.workflow(task)
        return workflow.deadline if workflow else None

    def has_task(self, task: str) -> bool:
        return self.registry.task(task) is not None

    def signature(self, task: str) -> str | None:
        # A task whose signature cannot be read must not keep its worker from starting.
        with suppress(Exception):
            if signature := self.registry.signature(task):
                return signature.digest
        return None

    def policy(self, task: str) -> Mapping[str, Any]:
        return self.registry.options(task).values

    def late_options(self, node: NodeRecord) -> tuple[str, ...]:
        if not (functions := self.registry.options(node.task).functions):
            return ()
        source = node.declared or node.fan_out
        settled = {"backoff", "queue", *(node.options or ()), *(source.options if source else ())}
        return tuple(name for name in functions if name not in settled)

    def compute_options(self, task: str, names: Sequence[str], payload: str) -> Mapping[str, Any]:
        functions = self.registry.options(task).functions
        with _user_code:
            wanted = {name: functions[name] for name in names}
            return binding.options_from_payload(self.registry, task, wanted, payload)

    def backoff(self, node: NodeRecord) -> Callable[[int], float] | None:
        source = node.declared or node.fan_out
        if source and "backoff" in source.options:
            if (declaration := self._declaration(node.run.flow, source.id)) is None:
                return None
            options = declaration.options.over(self.registry.options(node.task))
        elif self.registry.task(node.task) is None:
            return None
        else:
            options = self.registry.options(node.task)
        # A deploy may have removed the function.
        return partial(_backoff, options.functions.get("backoff", lambda attempt: 1.0))

    def capabilities(self) -> Capabilities:
        shapes = {name: runnable.shape for name, runnable in self.registry.runnables.items()}
        flows = {name: {n.id: n.kind.value for n in shape.nodes} for name, shape in shapes.items()}
        versions = {name: shape.version for name, shape in shapes.items()}
        tasks = sorted(self.registry.app.tasks)
        return Capabilities(tasks, flows, versions, {name: self.signature(name) for name in tasks})

    def _declaration(self, flow: str, node_id: str) -> Declaration | None:
        found = self.registry.runnables.get(flow)
        return found.declarations.get(node_id) if found else None

    def _arguments(self, name: str, node: NodeShape, inputs: Inputs) -> tuple[Any, Deps]:
        flow = self._flows[name]
        value = flow.restore_input(inputs.input, was_accepted=True)
        return value, Deps(flow.builder, node.id, inputs, flow.rebuild_node)


def _backoff(function: Callable[[int], object], attempt: int) -> float:
    with _user_code:
        return check_seconds(function(attempt), "a backoff", zero=True)


def _new_key(value: object, seen: set[str]) -> str:
    key = check_id(value, "a fan-out's key")
    if key in seen:
        raise ValueError(f"the fan-out's key {key!r} is repeated; each item needs its own")
    seen.add(key)
    return key
