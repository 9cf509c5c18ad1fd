"""The ways in which an attempt ends. The worker reports one, and `nodes.attempts` acts on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job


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
    input_refused: bool = False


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
