"""The static structure of a flow: all of its definition but the callbacks."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Final, Literal, get_args

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import dumps
from celery_tsumugi.model.packing import unknown

Trigger = Literal["success", "failure", "none_failed", "always", "finally"]
# `f.on_failure` gives its node a trigger that no option can.
AnyTrigger = Literal[Trigger, "on_failure"]
ON_FAILURE: Final = "on_failure"

# The node that runs a workflow, a single task or a canvas.
MAIN = "main"


class Kind(StrEnum):
    TASK = "task"
    FAN_OUT = "fan_out"
    SUBFLOW = "subflow"
    EVENT = "event"
    # The parts of a Celery canvas that have no task of their own.
    CHAIN = "chain"
    GROUP = "group"


CONTAINERS = frozenset({Kind.CHAIN, Kind.GROUP})


@dataclass(frozen=True)
class NodeShape:
    id: str
    kind: Kind = Kind.TASK
    # The name of the task, or of the flow for a subflow and for a fan-out over a flow.
    task: str | None = None
    after: tuple[str, ...] = ()
    trigger: AnyTrigger = "success"
    options: Mapping[str, Any] = field(default_factory=dict)
    child_kind: Kind = Kind.TASK
    collect: bool = False
    max_failures: int | None = None
    max_parallel: int | None = None
    # With 1, the `inline` option says whether short children share messages.
    batch: int = 1
    timeout: float | None = None
    fail_fast: bool = False
    # For drawings: the nodes that its references read, and whether it has a `when`. They describe
    # its callbacks, so like those they are not stored.
    reads: tuple[str, ...] = field(default=(), compare=False)
    has_condition: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Shape:
    name: str
    nodes: tuple[NodeShape, ...]
    result: str | None = None
    # False for a workflow or a single task, whose node needs no callback to start.
    is_flow: bool = True
    # A digest of the input's type, so that changing it makes a new version.
    input: str = ""
    fail_fast: bool = False

    @cached_property
    def by_id(self) -> dict[str, NodeShape]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def fan_outs(self) -> dict[str | None, NodeShape]:
        return {node.id: node for node in self.nodes if node.kind is Kind.FAN_OUT}

    @cached_property
    def successors(self) -> dict[str, list[NodeShape]]:
        """Without the `on_failure` nodes, which the run wakes."""
        found: dict[str, list[NodeShape]] = {node.id: [] for node in self.nodes}
        for node in self.nodes:
            for dependency in () if node.trigger == ON_FAILURE else node.after:
                found[dependency].append(node)
        return found

    @cached_property
    def joins(self) -> dict[str, list[NodeShape]]:
        """The successors that wait for other nodes too."""
        return {k: [s for s in found if len(s.after) > 1] for k, found in self.successors.items()}

    @cached_property
    def finalizers(self) -> tuple[str, ...]:
        return tuple(node.id for node in self.nodes if node.trigger == "finally")

    @cached_property
    def handlers(self) -> tuple[str, ...]:
        return tuple(node.id for node in self.nodes if node.trigger == ON_FAILURE)

    @cached_property
    def work(self) -> frozenset[str]:
        """The nodes that must end before an aborted run's `finally` nodes start."""
        work = frozenset(self.by_id).difference(self.finalizers, self.handlers)
        if not self.fail_fast:
            return work
        # A `failure` handler that is spared may itself wait for a `finally` node.
        late = {node_id for first in self.finalizers for node_id in self.downstream(first)}
        return work - {node_id for node_id in late if self.by_id[node_id].trigger == "failure"}

    @cached_property
    def format(self) -> int:
        """Of its runs. Release 0.1.0 leaves those of format 2 alone."""
        fails_fast = self.fail_fast or any(node.fail_fast for node in self.nodes)
        return 2 if self.has_canvas or self.handlers or fails_fast else 1

    @cached_property
    def has_canvas(self) -> bool:
        return any(Kind.CHAIN in (node.kind, node.child_kind) for node in self.nodes)

    @cached_property
    def text(self) -> str:
        data = asdict(self, dict_factory=_as_stored)
        for node in data["nodes"]:
            del node["reads"], node["has_condition"]
        return dumps(data)

    @cached_property
    def version(self) -> str:
        return digest(self.text)[:16]

    def downstream(self, node_id: str) -> set[str]:
        """The node and all that depends on it. Dependencies are always declared first."""
        found = {node_id}
        for node in self.nodes:
            if not found.isdisjoint(node.after):
                found.add(node.id)
        return found

    @classmethod
    def single(cls, name: str, input: str = "") -> "Shape":
        return cls(name, (NodeShape(MAIN, task=name),), MAIN, is_flow=False, input=input)

    @classmethod
    def canvas(cls, name: str) -> "Shape":
        """All canvases have this one shape. Their tasks are the children of its node."""
        return cls(name, (NodeShape(MAIN, Kind.CHAIN),), MAIN, is_flow=False)

    @classmethod
    def parse(cls, text: str) -> "Shape":
        data = json.loads(text)
        try:
            return cls(**{**data, "nodes": tuple(map(_parse_node, data["nodes"]))})
        except (TypeError, ValueError):
            raise unknown("a kind of node, a trigger or a field of a flow") from None


def with_handlers_last(declared: Iterable[NodeShape]) -> tuple[NodeShape, ...]:
    """Puts the `on_failure` nodes after the ends of the graph, wherever they were declared."""
    nodes = list(declared)
    others = [node for node in nodes if node.trigger != ON_FAILURE]
    followed = {node_id for node in others for node_id in node.after}
    ends = [node.id for node in others if node.id not in followed]
    handlers = (node for node in nodes if node.trigger == ON_FAILURE)
    return (*others, *(replace(n, after=tuple(dict.fromkeys((*ends, *n.after)))) for n in handlers))


def _as_stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A shape that does not use a later field keeps the version that it had in release 0.1.0."""
    return {name: value for name, value in fields if value or name != "fail_fast"}


def _parse_node(data: dict[str, Any]) -> NodeShape:
    if data["trigger"] not in get_args(AnyTrigger):
        raise ValueError(data["trigger"])
    kinds = {name: Kind(data[name]) for name in ("kind", "child_kind")}
    return NodeShape(**{**data, **kinds, "after": tuple(data["after"])})
