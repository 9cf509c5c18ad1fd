"""`simulate_flow`: the real engine and the real callbacks, with given results for the tasks."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from celery_tsumugi.api.run import Run
from celery_tsumugi.api.status import NodeStatus
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.callbacks import RegistryDefinitions
from celery_tsumugi.definition.declarations import Declaration
from celery_tsumugi.definition.flows import FlowDefinition
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.eager import LocalRuntime
from celery_tsumugi.engine.nodes import attempts, claims
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.errors import InvalidInputError, NodeNotFoundError
from celery_tsumugi.model.args import Args, encode_payload
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job
from celery_tsumugi.model.messages import Message, Notice
from celery_tsumugi.model.names import suggestion
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Outcome, Raised, Succeeded
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind, NodeShape, Shape
from celery_tsumugi.model.states import RunState

J = TypeVar("J")

Results = Mapping[str, Any] | Callable[[NodeStatus], Any]

# Stands in for the name of a task, which a canvas lacks.
_CANVAS = "tsumugi.canvas"


@dataclass(frozen=True)
class Simulation:
    state: RunState
    result: Any
    # In the order they finish: by wave, then as declared, children before their fan-out.
    nodes: list[NodeStatus]


def simulate_flow(
    flow: FlowDefinition[J, Any],
    input: J | Mapping[str, Any] | None = None,
    *,
    results: Results | None = None,
    fails: Collection[str] = (),
) -> Simulation:
    """Runs no task and needs no server.

    ``results`` maps ids to values or to functions of the payload, or is one function of the node.
    A fan-out's id stands for each of its children, in ``fails`` too.
    """
    if not isinstance(flow, FlowDefinition):
        raise InvalidInputError(f"simulate_flow takes a flow; use run_locally for {flow!r}")
    fails = [fails] if isinstance(fails, str) else fails
    for node_id in (*fails, *(results if isinstance(results, Mapping) else ())):
        if node_id.partition(":")[0] not in flow.shape.by_id:
            hint = suggestion(node_id, flow.shape.by_id)
            raise NodeNotFoundError(f"flow {flow.name!r} has no node {node_id!r}{hint}")
    runtime = _Simulator(flow, results or {}, set(fails))
    launch = binding.launch_runnable(flow.owner, flow, flow.validate(input))
    launch = launch._replace(shape=_as_tasks(flow.shape), deadline=None)
    run: Run[Any] = Run(
        runtime, runtime.change(partial(lifecycle.start, run_id=runtime.run_id, launch=launch))
    )
    status = run.status()
    nodes = [_as_declared(flow, node) for node in run.nodes()]
    return Simulation(status.state, status.result, sorted(nodes, key=_finishing_order(flow.shape)))


def _as_tasks(shape: Shape) -> Shape:
    """Subflows, canvases and events become tasks, and nothing waits or is retried."""
    nodes = tuple(
        replace(
            node,
            kind=Kind.FAN_OUT if node.kind is Kind.FAN_OUT else Kind.TASK,
            task=_CANVAS if Kind.CHAIN in (node.kind, node.child_kind) else node.task,
            child_kind=Kind.TASK,
            options={},
            max_parallel=None,
            batch=1,
        )
        for node in shape.nodes
    )
    return replace(shape, nodes=nodes)


def _as_declared(flow: FlowDefinition[Any, Any], node: NodeStatus) -> NodeStatus:
    declared = flow.shape.by_id[node.parent or node.id]
    kind = declared.child_kind if node.parent else declared.kind
    if node.task == _CANVAS:
        return replace(node, kind=kind, task=None, task_id=None)
    if kind is not Kind.SUBFLOW:
        return replace(node, kind=kind)
    return replace(node, kind=kind, result=flow.owner.rebuild_result(node.task, kind, node.result))


def _finishing_order(shape: Shape) -> Callable[[NodeStatus], tuple[int, int, bool]]:
    places: dict[str, tuple[int, int]] = {}
    for position, node in enumerate(shape.nodes):
        places[node.id] = 1 + max((places[d][0] for d in node.after), default=0), position
    return lambda node: (*places[node.parent or node.id], node.parent is None)


class _TaskDefinitions(RegistryDefinitions):
    def __init__(self, registry: Registry, shape: Shape) -> None:
        super().__init__(registry)
        self._real, self._simulated = shape.by_id, _as_tasks(shape)

    def shape(self, flow: str) -> Shape:
        return self._simulated

    def has(self, flow: str, node: NodeShape) -> bool:
        return True

    def job(self, flow: str, node: NodeShape, inputs: Inputs) -> Job:
        real = self._real[node.id]
        if real.kind is Kind.EVENT:
            return Job(encode_payload(Args(), (), 100, ""))
        return Job(super().job(flow, real, inputs).payload)

    def children(self, flow: str, node: NodeShape, inputs: Inputs) -> Iterator[Job]:
        for job in super().children(flow, self._real[node.id], inputs):
            yield Job(job.payload, key=job.key)

    def _bind(
        self, declaration: Declaration, name: str, kind: Kind, value: object, given: Sequence[Any]
    ) -> Job:
        """A canvas is checked as in a run. Its payload is the arguments that it is called with."""
        job = super()._bind(declaration, name, kind, value, given)
        if kind is not Kind.CHAIN:
            return job
        arguments, limit = binding.as_arguments("", value), self.registry.settings.max_value_size
        return Job(encode_payload(arguments, (), limit, "the input of the canvas"))

    def deadline(self, task: str) -> None:
        return None

    def policy(self, task: str) -> Mapping[str, Any]:
        return {}

    def calls_back(self, flow: str, node: NodeShape) -> bool:
        return super().calls_back(flow, self._real[node.id])

    def takes_values(self, flow: str, node: NodeShape) -> bool:
        return super().takes_values(flow, self._real[node.id])

    def late_options(self, node: NodeRecord) -> tuple[str, ...]:
        return ()


class _Simulator(LocalRuntime):
    def __init__(self, flow: FlowDefinition[Any, Any], results: Results, fails: set[str]) -> None:
        super().__init__(flow.owner)
        self.definitions = _TaskDefinitions(flow.owner, flow.shape)
        self.run_id = f"{flow.name}:simulation"
        self._flow = flow
        self._results = results
        self._fails = fails

    def on_notice(self, notice: Notice) -> None:
        """Nothing really happens, so no signal is sent."""

    def deliver(self, message: Message) -> None:
        entry = message.entries[0]
        claimant = claims.Claimant(
            Holder("simulation", entry.dispatch_id, os.getpid()), "simulation"
        )
        if node := self.commit_only(partial(claims.claim, entry=entry, claimant=claimant)).node:
            status = _as_declared(self._flow, Run(self, node.run).node(node.id))
            outcome = self._outcome(status)
            self.commit_only(
                lambda d: attempts.report(d, self.run_id, node.id, node.token or "", outcome)
            )

    def _outcome(self, node: NodeStatus) -> Outcome:
        if not self._fails.isdisjoint((node.id, node.parent)):
            return Raised(Failure(f"simulate_flow was told to fail {node.id!r}"))
        if callable(self._results):
            value = self._results(node)
        else:
            value = self._results.get(node.id, self._results.get(node.parent or ""))
            value = value(node.payload) if callable(value) else value
        limit = self.registry.settings.max_value_size
        return Succeeded(encode(value, limit, f"the result of {node.id!r}"))
