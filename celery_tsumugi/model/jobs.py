"""What passes between the engine and the code around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.records import Lane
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


class Entry(NamedTuple):
    """One node in a message. The records let a worker claim it without reading first."""

    run_id: str
    node_id: str
    dispatch_id: str
    run_record: str
    node_record: str


class Message(NamedTuple):
    """For the broker. Only the entries travel; the payload serves routers and monitors."""

    task: str
    queue: str
    payload: str
    headers: Mapping[str, Any] | None
    entries: Sequence[Entry]
    # A message that is sent again expires when the first would have.
    expires_in: float | None = None


class Destination(NamedTuple):
    """Where a message goes in the broker. Messages with one destination keep their order."""

    # Empty if it is not known which queue the exchange leads to.
    queue: str
    priority: int = 0
    exchange: str = ""
    routing_key: str = ""

    @property
    def name(self) -> str:
        """For most destinations, the name of the queue."""
        return "\n".join(map(str, self)) if any(self[1:]) else self.queue

    @classmethod
    def parse(cls, name: str) -> "Destination":
        queue, priority, exchange, key = name.split("\n", 3) if "\n" in name else (name, 0, "", "")
        return cls(queue, int(priority), exchange, key)


class Sent(NamedTuple):
    """It has left, but not simply for the node's queue."""

    destination: Destination
    # In seconds: its `eta` and its `expires`.
    due_in: float = 0
    expires_in: float | None = None


class Declined(NamedTuple):
    """The task's ``apply_async`` has not sent it."""

    reason: str
    # Set if it raised something that does not say "not now".
    error: Failure | None = None


@dataclass(frozen=True)
class Deferred:
    """The task's ``apply_async`` will send it when the caller's transaction commits."""


class Receipt(NamedTuple):
    """What the store must learn of a message that was handed to the publisher."""

    message: Message
    # None in an outage, and a failure if the message can never be sent.
    result: Sent | Declined | Deferred | Failure | None


# The backlog of a queue whose transport cannot tell its length.
UNKNOWN = -1


# In place of a signal's name: the notice is a line for the log.
TROUBLE = "trouble"


class Notice(NamedTuple):
    """A public signal to be sent after the commit."""

    signal: str
    flow: str
    details: Mapping[str, Any]


# How an attempt ends.


@dataclass(frozen=True)
class Succeeded:
    result: str
    spawned: Sequence[Job] = ()
    # The body has registered clean-ups, which an abort calls for even now.
    undoable: bool = False
    # So many chunks of the spawned children are in the store already.
    staged: int = 0


@dataclass(frozen=True)
class Raised:
    failure: Failure
    recoverable: bool = True
    # This worker's code refused the input, before the body. Newer code may take it.
    unfit: bool = False


@dataclass(frozen=True)
class TimedOut:
    failure: Failure


@dataclass(frozen=True)
class Retried:
    """The task called Celery's ``retry()``, perhaps with other arguments or another queue."""

    failure: Failure
    due: float
    payload: str | None = None
    queue: str | None = None


@dataclass(frozen=True)
class Suspended:
    """The body goes on when the first of these happens."""

    until: float | None = None
    events: Sequence[str] = ()
    # The keys of children to wait for, and jobs for those that must first be (re)started.
    children: Sequence[str] = ()
    starts: Sequence[Job] = ()


@dataclass(frozen=True)
class Lost:
    reason: str


@dataclass(frozen=True)
class Stopped:
    """The attempt was revoked, or it saw that its run is aborted."""

    reason: str


Outcome = Succeeded | Raised | TimedOut | Retried | Suspended | Lost | Stopped
