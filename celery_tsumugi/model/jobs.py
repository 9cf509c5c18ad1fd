"""What the user's definitions hand to the engine, and what it hands to their callbacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.shape import Kind, Shape
from celery_tsumugi.model.states import NodeState


class Job(NamedTuple):
    """What one node is to do. The last three fields are for children."""

    payload: str
    queue: str = ""
    options: Mapping[str, Any] | None = None
    group_lane: Lane | None = None
    key: str = ""
    task: str | None = None
    kind: Kind | None = None

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Job":
        payload, queue, options, lane, key, task, kind = data
        return cls(
            payload, queue, options, lane and Lane.parse(lane), key, task, kind and Kind(kind)
        )


@dataclass(frozen=True)
class Launch:
    """A run to be started."""

    shape: Shape
    input: str
    # For the only node of a workflow or a task.
    job: Job | None = None
    deadline: float | None = None
    keep: float | None = None
    group: str | None = None
    group_concurrency: int = 1
    priority: int | None = None
    headers: Mapping[str, Any] | None = None
    delay: float | None = None
    at: float | None = None
    scheduled_for: float | None = None


class Settled(NamedTuple):
    """A finished node as its successors see it."""

    state: NodeState
    error: str | None
    # `Stored`, or a `FanOut` of such.
    result: Any


class Inputs(NamedTuple):
    """All that a node's callbacks may read."""

    input: Stored
    after: Mapping[str, Settled]
    scheduled_for: float | None
