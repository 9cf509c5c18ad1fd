"""What the scheduler needs from the broker's side."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Message
from celery_tsumugi.model.keys import Ref


class Unsent(NamedTuple):
    message: Message
    # None in an outage; otherwise why the message can never be sent.
    failure: Failure | None


class Publisher(Protocol):
    """No method raises in an outage: timers make up for whatever is not sent."""

    def prepare(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Does some of the work of `send` ahead, with no effect: they may never be sent."""
        return messages

    def send(self, messages: Sequence[Message]) -> list[Unsent]: ...

    def advance(self, refs: Sequence[Ref]) -> None:
        """Asks a worker on the scheduler's queue to tend these."""

    def mark(self, queue: str, sent_at: float) -> None:
        """Sends a marker down a queue."""

    def backlog(self, queue: str) -> int | None: ...
