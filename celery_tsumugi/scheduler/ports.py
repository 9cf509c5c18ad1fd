"""What the scheduler needs from the broker's side."""

from collections.abc import Sequence
from typing import Protocol

from celery_tsumugi.model.jobs import Message, Receipt
from celery_tsumugi.model.keys import Ref


class Publisher(Protocol):
    """No method raises in an outage: timers make up for whatever is not sent."""

    def send(self, messages: Sequence[Message]) -> list[Receipt]: ...

    def advance(self, refs: Sequence[Ref]) -> None:
        """Asks a worker on the scheduler's queue to tend these."""

    def mark(self, queue: str, sent_at: float) -> None:
        """Sends a marker down a queue."""

    def backlog(self, queue: str) -> int | None: ...
