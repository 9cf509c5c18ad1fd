"""What a rule knows of the process that it runs in, and may ask of the user's code there.

The scheduler fills in the `World`, and `definition.callbacks` implements its `Definitions`. A
process may have only some of the flows and tasks, or another version of them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job, Launch
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.shape import NodeShape, Shape


class CallbackError(Exception):
    """A callback raised, or returned something that cannot be used. Its node fails."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.failure = failure


class Abandoned(BaseException):
    """A callback was interrupted, because nobody waits for its answer any more."""


class Definitions(Protocol):
    def has(self, flow: str, node: NodeShape) -> bool:
        """Tells whether this process defines the node. The next eight methods need that."""

    def calls_back(self, flow: str, node: NodeShape) -> bool:
        """Tells whether deciding the node runs callbacks, validators or routers."""

    def takes_values(self, flow: str, node: NodeShape) -> bool:
        """Tells whether any of that code gets the run's input and the dependencies' results."""

    def collects(self, flow: str, node: NodeShape) -> Collection[str]:
        """Names the fan-outs whose children's results it takes, with or without ``collect``."""

    def shape(self, flow: str) -> Shape:
        """Gives this process's shape of the flow, which need not be the run's."""

    def has_condition(self, flow: str, node: NodeShape) -> bool: ...

    def admits(self, flow: str, node: NodeShape, inputs: Inputs) -> bool: ...

    def job(self, flow: str, node: NodeShape, inputs: Inputs) -> Job: ...

    def children(self, flow: str, node: NodeShape, inputs: Inputs) -> Iterator[Job]: ...

    def version(self, flow: str) -> str | None:
        """Gives the version of a flow or workflow, or None if it is not known here."""

    def launch_calls_back(self, flow: str) -> bool:
        """Whether `launch` runs any of the user's code."""

    def launch(self, flow: str, value: Stored) -> Launch:
        """Validates a stored input for a flow or workflow that is known here."""

    def deadline(self, task: str) -> float | None:
        """Gives the deadline of the workflow of this name, if it is known here."""

    def has_task(self, task: str) -> bool: ...

    def signature(self, task: str) -> str | None:
        """A digest of the task's parameters, if it is known here."""

    def policy(self, task: str) -> Mapping[str, Any]:
        """The performer's options over the defaults, in stored form."""

    def late_options(self, node: NodeRecord) -> tuple[str, ...]:
        """Names the options that the performer's functions have yet to give for this node."""

    def compute_options(self, task: str, names: Sequence[str], payload: str) -> Mapping[str, Any]:
        """Calls those functions."""

    def backoff(self, node: NodeRecord) -> Callable[[int], float] | None:
        """The node's backoff function, or None if it is not known here."""


class Confidence(IntEnum):
    """How much this process may conclude from the silence of others."""

    # Not a keeper, or one that has lately lost the store: others may have results to report.
    NONE = 0
    # May act on timeouts and on messages that seem lost.
    STEADY = 1
    # Has renewed its own lease without a break for a whole lease, so may expire those of others.
    SURE = 2


def _call(subject: Ref, callback: Callable[[], Any]) -> Any:
    return callback()


@dataclass(slots=True)
class World:
    settings: Settings
    definitions: Definitions
    # By version. Shapes never change, so they outlive slices.
    shapes: MutableMapping[str, Shape]
    # How many nodes of a task may share a message, by how long it has lately taken here: at any
    # time, and while all processes have work.
    batch_sizes: Callable[[str], tuple[int, int]] = lambda task: (1, 1)
    # Tasks run in the caller's process, and no `apply_async` is called for them.
    is_eager: bool = False
    confidence: Confidence = Confidence.NONE
    # Forward jumps of the store's clock: its time after each, and the seconds skipped.
    clock_jumps: tuple[tuple[float, float], ...] = ()
    is_keeper: bool = False
    # The rest is for `nodes.callbacks`. This run's callbacks may be called without a claim.
    trusted_run: str | None = None
    # Set in a pool process that has the time to claim callbacks, with the tokens of its claims.
    holder: Holder | None = None
    claims: set[str] = field(default_factory=set)
    # Where a pool process sends callbacks that it has no time for.
    home_queue: str | None = None
    # Makes each call of the user's code, for a node or a schedule.
    supervise: Callable[[Ref, Callable[[], Any]], Any] = _call

    def skipped_since(self, time: float | None) -> float:
        """Seconds that the store's clock has skipped do not count against a time limit."""
        return sum(seconds for at, seconds in self.clock_jumps if at > (time or 0))
