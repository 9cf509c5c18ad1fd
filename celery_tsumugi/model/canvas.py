"""The stored forms of a Celery canvas, and what the engine has written to the result backend.

A canvas is a tree of nodes: chains, groups and tasks. A chord is a group and its body, as steps of
one chain. `definition.canvas` makes the tree, and `engine.canvas` runs it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Blame

# The task that calls a failed task's errbacks.
ERRBACKS = "tsumugi.errbacks"
# The key of the child that gives a task's value in its place.
REPLACEMENT = "replacement.0"
# The option that marks what a task is shown in place of a later step or of its chord's body.
STAND_IN = "tsumugi_stand_in"
PASSED_ON = (
    "a task of a durable canvas has passed its request.chain or request.chord on to another call, "
    "but they only stand for steps that the run holds. Call self.replace() instead."
)
# The type of a node's failure when no worker has its task. It is the name of Celery's exception.
NOT_REGISTERED = "NotRegistered"

# A result cell that starts with one of these holds no value of the codec's. After the mark come:
# the app's JSON; another serializer's content type, encoding and Base64; why there is no value;
JSON, OTHER, UNSTORABLE = "=", "%", "!"
# the id of the node whose result it is; the numbers of a group's members, and of those added.
POINTER, LIST = ">", "*"
MARKS = JSON, OTHER, UNSTORABLE, POINTER, LIST

# The text of one value, None where there is none, or a group's list.
Tree = str | None | list["Tree"]


@dataclass(frozen=True, slots=True)
class Serialized:
    """A result that has passed through the app's serializer, as in Celery."""

    tree: Tree


def is_canvas_payload(payload: str) -> bool:
    """Any other payload is a JSON array."""
    return payload.startswith("{")


class Piece(NamedTuple):
    """As much of a plan as one commit stores."""

    # By name. Each holds some parts of a large chain or group, or of the tree of result ids.
    pages: Mapping[str, str]
    task_ids: Sequence[str]


class Cause(NamedTuple):
    """Why a task has failed, for its result and its errbacks."""

    failure: Failure
    # The exception as Celery's backends encode it, if the task has raised one.
    exception: str | None

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Cause":
        return cls(Failure(*data[0]), data[1])


class FinalState(NamedTuple):
    """A task's end, which Celery's tracer has not stored in the result backend."""

    ref: Ref
    task: str
    task_id: str
    celery_options: Mapping[str, Any]
    payload: str
    queue: str
    retries: int
    worker: str | None
    # With no cause, it has succeeded.
    value: Stored | Serialized | None = None
    cause: Cause | None = None
    blame: Blame | None = None
    # Most backends store nothing over a SUCCESS, unless that is forgotten first.
    ousts_success: bool = False


class StaleStates(NamedTuple):
    """States in the result backend that a resume has made untrue."""

    ref: Ref
    task_ids: Sequence[str]
    # The tasks start over. Otherwise only a failure is forgotten.
    even_successes: bool


BackendWrite = FinalState | StaleStates
