"""What the user's definitions hand to the engine, and what it hands to their callbacks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from celery_tsumugi.codec.values import Stored, dumps
from celery_tsumugi.model.failure import RunFailure
from celery_tsumugi.model.node_fields import Lane, Role
from celery_tsumugi.model.shape import Kind, Shape
from celery_tsumugi.model.states import NodeState


class Job(NamedTuple):
    """What one node is to do. The fields from ``key`` on are for children."""

    payload: str
    queue: str = ""
    options: Mapping[str, Any] | None = None
    group_lane: Lane | None = None
    key: str = ""
    task: str | None = None
    kind: Kind | None = None
    role: Role | None = None
    # In place of a payload, a chain or a group has its parts; see `definition.canvas.planning`.
    parts: Mapping[str, Any] | None = None

    @property
    def text(self) -> str:
        return self.payload if self.parts is None else dumps(self.parts)

    @property
    def size(self) -> int:
        return len(self.text)

    def data(self) -> tuple[Any, ...]:
        """Gives it as it is stored. Outside a canvas, that is the form which 0.1.0 reads."""
        if self.role is None and self.parts is None:
            return self[:7]
        return (*self[:7], self.role and tuple(self.role), self.parts)

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Job":
        payload, queue, options, lane, key, task, kind = data[:7]
        role, parts = data[7:] or (None, None)
        lane, kind, role = lane and Lane.parse(lane), kind and Kind(kind), role and Role(*role)
        return cls(payload, queue, options, lane, key, task, kind, role, parts)


class Launch(NamedTuple):
    """A run to be started."""

    shape: Shape
    input: str
    # For the only node of a workflow, a task or a canvas.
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
    plan: str | None = None
    # Those given to `start`, and those of the definition.
    tags: Mapping[str, str] | None = None
    defined_tags: Mapping[str, str] | None = None


class Settled(NamedTuple):
    """A finished node as its successors see it."""

    state: NodeState
    error: str | None
    # `Stored` or `Serialized`, or a `FanOut` of such.
    result: Any
    # Of a fan-out whose values the successor refers to: the `FanOut` with all its results.
    collected: Any = None


class Inputs(NamedTuple):
    """All that a node's callbacks may read."""

    input: Stored
    after: Mapping[str, Settled]
    scheduled_for: float | None
    # For an `on_failure` node.
    failure: RunFailure | None = None
