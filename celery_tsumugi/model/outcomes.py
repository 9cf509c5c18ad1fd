"""The ways in which an attempt ends. The worker reports one, and `nodes.attempts` acts on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from celery_tsumugi.model.canvas import Piece
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job, Launch


class Backend(Enum):
    """What an attempt has left in Celery's result backend under its task's id."""

    UNTOUCHED = auto()
    # A state that is not its last, or none where its last should be.
    BEHIND = auto()
    FINAL = auto()


@dataclass(kw_only=True)
class _Ending:
    backend: Backend = Backend.UNTOUCHED
    # What it has raised, as that backend encodes it. Only for a task that shows there.
    exception: str | None = None
    # Celery has dealt with its errbacks, so the engine must fire none.
    has_called_errbacks: bool = False
    # What it has linked to its end, and the plan of that and of a replacement.
    links: Job | None = None
    pieces: Sequence[Piece] = ()


@dataclass
class Succeeded(_Ending):
    result: str
    spawned: Sequence[Job] = ()
    # The body has registered clean-ups, which an abort calls for even now.
    undoable: bool = False
    # So many chunks of the spawned children are in the store already.
    staged: int = 0
    # It has emptied `request.chain`.
    halts: bool = False
    replacement: Job | None = None
    # That replacement is steps which it has added to its chain, so it has a result of its own too.
    inserts: bool = False
    # The fresh run that `step.restart` has asked for.
    restart: Launch | None = None


@dataclass
class Raised(_Ending):
    failure: Failure
    recoverable: bool = True
    # This worker's code refused the input, before the body. Newer code may take it.
    input_refused: bool = False


@dataclass
class Ignored(_Ending):
    """The task raised Celery's ``Ignore``."""


@dataclass
class Requeued(_Ending):
    """The task raised Celery's ``Reject`` with ``requeue``."""

    failure: Failure


@dataclass
class TimedOut(_Ending):
    failure: Failure


@dataclass
class Retried(_Ending):
    """The task called Celery's ``retry()``, perhaps with other arguments or another queue."""

    failure: Failure
    due: float
    payload: str | None = None
    queue: str | None = None
    # For a task of a canvas: the options that it has changed.
    celery_options: Mapping[str, Any] | None = None
    # False if it still takes the previous step's value, which is too large for the payload.
    has_all_arguments: bool = True


@dataclass
class Suspended(_Ending):
    """The body goes on when the first of these happens."""

    until: float | None = None
    events: Sequence[str] = ()
    # The keys of children to wait for, and jobs for those that must first be (re)started.
    children: Sequence[str] = ()
    starts: Sequence[Job] = ()
    topics: Sequence[str] = ()
    # It waits for those children alone, and can do nothing until all have ended.
    awaits_all: bool = False


@dataclass
class Lost(_Ending):
    reason: str


@dataclass
class Stopped(_Ending):
    """The attempt was revoked, or it saw that its run is aborted."""

    reason: str


Outcome = Succeeded | Raised | Ignored | Requeued | TimedOut | Retried | Suspended | Lost | Stopped


def merge(outcomes: Sequence[Outcome]) -> Outcome:
    """Whatever ends the attempt outranks a suspension; suspensions end at the first wake."""
    waits = [outcome for outcome in outcomes if isinstance(outcome, Suspended)]
    if len(waits) < len(outcomes):
        return next(outcome for outcome in outcomes if not isinstance(outcome, Suspended))
    return Suspended(
        min((wait.until for wait in waits if wait.until is not None), default=None),
        list(dict.fromkeys(name for wait in waits for name in wait.events)),
        list(dict.fromkeys(key for wait in waits for key in wait.children)),
        list({job.key: job for wait in waits for job in wait.starts}.values()),
        list(dict.fromkeys(topic for wait in waits for topic in wait.topics)),
    )
