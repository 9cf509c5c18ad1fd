"""What a commit sends out, and what the publisher reports back about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref


class Entry(NamedTuple):
    """One node in a message. The records let a worker claim it without reading first."""

    run_id: str
    node_id: str
    dispatch_id: str
    run_record: str
    node_record: str

    @property
    def ref(self) -> Ref:
        return Ref("node", self.run_id, self.node_id)


class Message(NamedTuple):
    """For the broker. Only the entries travel; the payload serves routers and monitors."""

    task: str
    queue: str
    payload: str
    headers: Mapping[str, Any] | None
    entries: Sequence[Entry]
    # A message that is sent again expires when the first would have.
    expires_in: float | None = None
    task_id: str = ""
    # The node's `celery_options`.
    options: Mapping[str, Any] | None = None
    # The runs above the entries' own, whose context it shares.
    under: Sequence[str] = ()
    # If it has several entries: what makes a message for each, in case they must go alone.
    split: Callable[[], Sequence["Message"]] | None = None
    # The `Kept.call` that has made it already, so that no hook sees it twice.
    call: object = None


class Kept(NamedTuple):
    """A message that has not left its process, in the form in which a pool gets one."""

    kwargs: dict[str, Any]
    request: dict[str, Any]
    # The queue that it would have gone to. Empty if that is not known.
    queue: str
    # The publisher's own record of how it was made, should it have to leave after all.
    call: object = None

    @property
    def name(self) -> str:
        """The task's name as monitors show it, which is the shadow name if there is one."""
        return str(self.request.get("shadow") or self.request["task"])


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
    """The message has left, with something special about its destination or its time."""

    destination: Destination
    # In seconds: its `eta` and its `expires`.
    due_in: float = 0
    expires_in: float | None = None


class Declined(NamedTuple):
    """The task's ``apply_async`` has not sent the message."""

    reason: str
    # Set if it raised something that does not say "not now".
    error: Failure | None = None


@dataclass(frozen=True)
class Deferred:
    """The task's ``apply_async`` will send it when the caller's transaction commits."""


@dataclass(frozen=True)
class Postponed:
    """The sender is under a time limit, and has left the message to a keeper."""


# None in an outage, and a failure if the message can never be sent.
Result = Sent | Declined | Deferred | Postponed | Failure | None


class Receipt(NamedTuple):
    """What the store must learn of a message that was handed to the publisher."""

    message: Message
    result: Result


EXPIRED = "its message expired"
REVOKED = "its Celery task was revoked"
TERMINATED = f"{REVOKED} and terminated"

# The backlog of a queue whose transport cannot tell its length.
UNKNOWN = -1


# In place of a signal's name: the notice is a line for the log.
LOG = "log"


class Notice(NamedTuple):
    """A public signal to be sent after the commit."""

    signal: str
    flow: str
    details: Mapping[str, Any]
