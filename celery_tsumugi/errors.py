"""The exceptions that users meet."""

from collections.abc import Sequence


class TsumugiError(Exception):
    """The base of every exception of this package."""


class ConfigurationError(TsumugiError):
    """A setting is wrong, or the result backend cannot keep runs."""


class FlowDefinitionError(TsumugiError, ValueError):
    """A flow, workflow or performer is declared wrongly."""


class InvalidInputError(TsumugiError, ValueError):
    """An input, a value or an option was refused; nothing was stored.

    Where an input failed validation, ``problems`` lists ``(field, message)`` pairs. ``paths`` has
    each of those fields as a tuple, since a name may hold a dot.
    """

    def __init__(self, message: str, problems: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)
        self.paths = [tuple(place.split(".")) if place else () for place, _ in self.problems]


class UnstorableValueError(InvalidInputError):
    """A value is of a type that cannot be stored."""


class ValueTooLargeError(InvalidInputError):
    """A value is larger than ``tsumugi_max_value_size``."""


class NotFoundError(TsumugiError, LookupError):
    """A name or an id is unknown."""


class FlowNotFoundError(NotFoundError):
    """No flow, workflow or task has this name."""


class RunNotFoundError(NotFoundError):
    """No run has this id."""


class NodeNotFoundError(NotFoundError):
    """The run has no node with this id."""


class ResultExpiredError(RunNotFoundError):
    """The run was deleted after its keep time."""


class RunAlreadyExistsError(TsumugiError):
    """A run with this id is kept, and ``if_exists="raise"`` was given."""


class InvalidStateError(TsumugiError):
    """The run is in a state that does not allow the call."""


class RunChangedError(InvalidStateError):
    """The run no longer has the revision that was given as ``if_revision``."""


class RunCancelledError(TsumugiError):
    """The awaited run was cancelled."""


class RunFailedError(TsumugiError):
    """The awaited run failed. The attributes describe its first failure."""

    def __init__(
        self, run_id: str, node: str | None, type: str, message: str, traceback: str
    ) -> None:
        super().__init__(run_id, node, type, message, traceback)
        self.run_id = run_id
        self.node = node
        self.type = type
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        place = f" at node {self.node!r}" if self.node else ""
        cause = f"{self.type}: {self.message}" if self.type else self.message
        return f"run {self.run_id!r} failed{place}: {cause}\n\n{self.traceback}".rstrip()


class DependencyError(TsumugiError, LookupError):
    """A callback read a node that is not in ``after``, or that has no result."""


class NotCollectedError(TsumugiError):
    """``results`` or ``errors`` was read from a `FanOut` that does not hold them."""


class NonRecoverableError(TsumugiError):
    """Raise it from a task to fail its node with no retry."""


class NotInRunError(TsumugiError, RuntimeError):
    """``context()`` was called outside a running node."""


class AttemptTimeoutError(TsumugiError, TimeoutError):
    """An attempt ran past its ``timeout``."""


class EventTimeoutError(TsumugiError, TimeoutError):
    """No event arrived in time."""


class StepFailedError(TsumugiError):
    """The task or flow behind a step failed."""


class StoreUnavailableError(TsumugiError, ConnectionError):
    """The store cannot be reached, or accepts no writes at present."""


class StoreRefusedError(TsumugiError):
    """The store cannot take this one change, however often it is tried; nothing was stored."""


class StoreFormatError(TsumugiError):
    """Stored data was written by a newer release."""
