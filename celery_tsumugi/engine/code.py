"""What the engine asks of the user's code. A worker may have only part of it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job, Launch
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import NodeShape, Shape
from celery_tsumugi.model.transaction import Cell
from celery_tsumugi.model.values import Stored


class CallbackError(Exception):
    """The user's code raised, or returned something unfit. It fails the node."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.failure = failure


class Code(Protocol):
    def has(self, flow: str, node: NodeShape) -> bool:
        """Whether the next four can be called for this node."""

    def shape(self, flow: str) -> Shape:
        """Today's, which need not be the run's."""

    def admits(self, flow: str, node: NodeShape, inputs: Inputs) -> bool: ...

    def job(self, flow: str, node: NodeShape, inputs: Inputs) -> Job: ...

    def children(self, flow: str, node: NodeShape, inputs: Inputs) -> Iterator[Job]: ...

    def version(self, flow: str) -> str | None:
        """Of a flow or workflow, or None if it is not known here."""

    def launch(self, flow: str, value: Stored) -> Launch | None:
        """A run of a flow or workflow with a stored input, or None if it is not known here."""

    def policy(self, task: str) -> Mapping[str, Any]:
        """The performer's options over the defaults, in stored form."""

    def late_options(self, node: NodeRecord, peek: Callable[[Cell], str]) -> Mapping[str, Any]:
        """What the performer's functions give, where whoever decided the node lacked them."""

    def backoff(self, node: NodeRecord, attempt: int) -> float | None:
        """Calls the node's backoff function, or gives None if it is not known here."""
