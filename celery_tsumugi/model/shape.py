"""The static structure of a flow: all of its definition but the callbacks."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, get_args

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import dumps
from celery_tsumugi.model.packing import unknown

Trigger = Literal["success", "failure", "none_failed", "always", "finally"]

# The only node of a workflow's run, or of a single task's.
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
    trigger: Trigger = "success"
    options: Mapping[str, Any] = field(default_factory=dict)
    child_kind: Kind = Kind.TASK
    collect: bool = False
    max_failures: int | None = None
    max_parallel: int | None = None
    batch: int = 1
    timeout: float | None = None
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

    @cached_property
    def by_id(self) -> dict[str, NodeShape]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def successors(self) -> dict[str, list[NodeShape]]:
        found: dict[str, list[NodeShape]] = {node.id: [] for node in self.nodes}
        for node in self.nodes:
            for dependency in node.after:
                found[dependency].append(node)
        return found

    @cached_property
    def finalizers(self) -> tuple[str, ...]:
        return tuple(node.id for node in self.nodes if node.trigger == "finally")

    @cached_property
    def has_canvas(self) -> bool:
        return any(Kind.CHAIN in (node.kind, node.child_kind) for node in self.nodes)

    @cached_property
    def text(self) -> str:
        data = asdict(self)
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


def _parse_node(data: dict[str, Any]) -> NodeShape:
    if data["trigger"] not in get_args(Trigger):
        raise ValueError(data["trigger"])
    kinds = {name: Kind(data[name]) for name in ("kind", "child_kind")}
    return NodeShape(**{**data, **kinds, "after": tuple(data["after"])})
