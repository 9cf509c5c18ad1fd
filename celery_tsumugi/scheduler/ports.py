"""What the scheduler needs from the broker's side."""

from collections.abc import Sequence
from typing import Any, Protocol

from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Message, Notice, Receipt


class Publisher(Protocol):
    """No method raises in an outage: timers make up for whatever is not sent.

    Several threads may call it at once, and a call that is stuck must not hold up the others.
    """

    def send(self, messages: Sequence[Message]) -> list[Receipt]: ...

    def advance(self, refs: Sequence[Ref], queue: str | None = None) -> None:
        """Asks a worker on a queue, by default the scheduler's, to reconcile these."""

    def send_probe(self, queue: str, sent_at: float) -> None:
        """Sends a probe down a queue, or down the `Destination` of that name."""

    def send_event(self, kind: str, hostname: str, fields: dict[str, Any]) -> None:
        """Sends one of Celery's events to its monitors."""
        return None

    def backlog(self, queue: str) -> int | None:
        """How many messages wait in a queue. The reading may be up to half a lease old.

        None means that there is no answer right now, so the caller looks again soon.
        `UNKNOWN` means that the transport can never tell.
        """


class Relay(Publisher, Protocol):
    """Takes over a commit's messages, signals and logging, for a session that must not wait."""

    def announce(self, notice: Notice) -> None: ...

    def log_failure(self, work: str, error: BaseException) -> None: ...
