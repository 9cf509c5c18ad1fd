"""`Node`, the handle of a declared node, and `Deps`, the ``d`` that callbacks receive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from celery_tsumugi.codec.fan_outs import FanOut
from celery_tsumugi.definition.references import Reference, Source
from celery_tsumugi.errors import DependencyError, FlowDefinitionError
from celery_tsumugi.model.failure import RunFailure
from celery_tsumugi.model.jobs import Inputs, Settled
from celery_tsumugi.model.names import as_datetime
from celery_tsumugi.model.states import NodeState

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Node(Generic[R_co]):
    """A declared node. The type argument is its result's."""

    id: str
    builder: object = field(repr=False)

    @property
    def result(self) -> R_co:
        """A reference to its result."""
        return cast(R_co, Reference(Source(self.builder, "result", self.id)))

    # Hidden from type checkers, which then refuse it themselves.
    if not TYPE_CHECKING:

        @property
        def values(self):
            raise FlowDefinitionError(f"{self.id!r} is no fan-out, so write .result, not .values")

        def __getattr__(self, name):
            raise AttributeError(f"a node has no {name!r}; for its result's, write .result.{name}")


class FanOutNode(Node[FanOut[R_co]]):
    """A declared fan-out. The type argument is its children's results'."""

    @property
    def values(self) -> list[R_co]:
        """A reference to the results of its children that succeeded, in the items' order."""
        return cast(list[R_co], Reference(Source(self.builder, "values", self.id)))


class Deps:
    """The nodes in a node's ``after``, all finished. For `on_failure`, all the flow's others."""

    def __init__(
        self, builder: object, node_id: str, inputs: Inputs, rebuild: Callable[[str, Any], Any]
    ) -> None:
        self._builder = builder
        self._node_id = node_id
        self._after = inputs.after
        self._rebuild = rebuild
        self._results: dict[str, Any] = {}
        self.scheduled_for = as_datetime(inputs.scheduled_for)
        self._failure = inputs.failure

    @property
    def failure(self) -> RunFailure:
        if self._failure is None:
            raise DependencyError(
                f"node {self._node_id!r} reads d.failure, which only a node of f.on_failure has; "
                "use d.error(node) for the error of a node in `after`"
            )
        return self._failure

    def __getitem__(self, node: Node[R]) -> R:
        settled = self._completed(node)
        if node.id not in self._results:
            self._results[node.id] = self._rebuild(node.id, settled.result)
        result: R = self._results[node.id]
        return result

    def get(self, node: Node[R]) -> R | None:
        return self[node] if self.state(node) is NodeState.COMPLETED else None

    def state(self, node: Node[Any]) -> NodeState:
        return self._settled(node).state

    def error(self, node: Node[Any]) -> str | None:
        return self._settled(node).error

    def _completed(self, node: Node[Any]) -> Settled:
        if (settled := self._settled(node)).state is not NodeState.COMPLETED:
            raise DependencyError(
                f"node {node.id!r} has no result, since it is {settled.state}; "
                "use d.get(node) in a callback where it may not complete"
            )
        return settled

    def _settled(self, node: Node[Any]) -> Settled:
        if not isinstance(node, Node) or node.builder is not self._builder:
            raise DependencyError(f"d takes what this flow's builder returned, not {node!r}")
        if node.id not in self._after:
            raise DependencyError(
                f"node {self._node_id!r} reads {node.id!r}, which is not in its `after`; list it "
                "there. A run keeps the dependencies that it started with."
            )
        return self._after[node.id]


def values_of(deps: Deps, node: Node[Any]) -> list[Any]:
    """What ``node.values`` stands for. They are read only for a node that refers to them."""
    if (key := f"{node.id}.values") not in deps._results:
        collected = deps._rebuild(node.id, deps._completed(node).collected)
        deps._results[key] = list(collected.results.values())
    values: list[Any] = deps._results[key]
    return values
