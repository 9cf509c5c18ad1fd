"""`Node`, the handle of a declared node, and `Deps`, the ``d`` that callbacks receive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from celery_tsumugi.errors import DependencyError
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


class Deps:
    """The nodes in a node's ``after``, all finished."""

    def __init__(
        self, builder: object, node_id: str, inputs: Inputs, rebuild: Callable[[str, Any], Any]
    ) -> None:
        self._builder = builder
        self._node_id = node_id
        self._after = inputs.after
        self._rebuild = rebuild
        self._results: dict[str, Any] = {}
        self.scheduled_for = as_datetime(inputs.scheduled_for)

    def __getitem__(self, node: Node[R]) -> R:
        settled = self._settled(node)
        if settled.state is not NodeState.COMPLETED:
            raise DependencyError(
                f"node {node.id!r} has no result, since it is {settled.state}; "
                "use d.get(node) where it may not complete"
            )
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

    def _settled(self, node: Node[Any]) -> Settled:
        if not isinstance(node, Node) or node.builder is not self._builder:
            raise DependencyError(f"d takes what this flow's builder returned, not {node!r}")
        if node.id not in self._after:
            raise DependencyError(
                f"node {self._node_id!r} reads {node.id!r}, which is not in its `after`; list it "
                "there. A run keeps the dependencies that it started with."
            )
        return self._after[node.id]
