"""What the pages and the REST API share: who may do what, and how errors map to HTTP."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from django.conf import settings
from django.db import transaction
from django.http import HttpRequest
from django.urls import register_converter
from django.urls.converters import StringConverter

from celery_tsumugi import (
    Flow,
    FlowNotFoundError,
    InvalidInputError,
    InvalidStateError,
    NotFoundError,
    RunAlreadyExistsError,
    ScheduleStatus,
    TsumugiError,
    ValueTooLargeError,
    Workflow,
)
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.problems import Problem, located

logger = logging.getLogger("django_tsumugi")

Verb = Literal["view", "add", "change", "schedule"]
V = TypeVar("V", bound=Callable[..., Any])

UNAVAILABLE = 503
# The longest duration that the library takes.
MAX_SECONDS = 36525 * 86400
_STATUSES: list[tuple[type[TsumugiError], int]] = [
    (NotFoundError, 404),
    (InvalidStateError, 409),
    (RunAlreadyExistsError, 409),
    (ValueTooLargeError, 413),
    (InvalidInputError, 422),
]


class RefusedInputError(InvalidInputError):
    def __init__(self, message: str, places: list[Problem]) -> None:
        super().__init__(message)
        self.places = places


class RunIdConverter(StringConverter):
    """A task's name, and so a run's id, may hold a slash, though not after the last colon."""

    # What has no colon is the id of a Celery task, or of nothing.
    regex = ".+?:[^/]+|[^/]+(?!.*:)"


register_converter(RunIdConverter, "tsumugi_run")


def may(request: HttpRequest, verb: Verb) -> bool:
    """As elsewhere in the admin, the permission to change includes that to view."""
    user: Any = request.user
    return bool(user.has_perms(permissions(verb))) or (verb == "view" and may(request, "change"))


def permissions(verb: Verb) -> list[str]:
    """Setting a schedule starts runs, and may replace another schedule. So it takes both."""
    verbs = ("add", "change") if verb == "schedule" else (verb,)
    return [f"django_tsumugi.{each}_run" for each in verbs]


def status_of(error: TsumugiError) -> int:
    """An error that is not listed is an outage or a wrong set-up, and not the caller's fault."""
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), UNAVAILABLE)


def declared(name: str) -> Flow[Any, Any] | Workflow[Any, Any]:
    """Finds a flow or a workflow. `Tsumugi.start` would let a web user start any task by name."""
    try:
        return get_tsumugi().flows[name]
    except KeyError:
        raise FlowNotFoundError(f"no flow or workflow {name!r}") from None


def schedule_of(flow: Flow[Any, Any] | Workflow[Any, Any], schedule_id: str) -> ScheduleStatus:
    for schedule in flow.schedules():
        if schedule.id == schedule_id:
            return schedule
    raise NotFoundError(f"{flow.name!r} has no schedule {schedule_id!r}")


@contextmanager
def checking_input(flow: Flow[Any, Any] | Workflow[Any, Any], input: Any) -> Iterator[None]:
    """Around a call that validates ``input``. Whatever refuses that becomes `RefusedInputError`."""
    try:
        yield
    except InvalidInputError as error:
        if not error.problems:
            raise
        places = located(error.problems, input, flow.input_type)
        raise RefusedInputError(str(error), places) from error
    except TsumugiError:
        raise
    except Exception as error:
        # pydantic lets a validator's `KeyError` and the like through.
        if not _breaks_validation(flow, input):
            raise
        logger.exception("A validator of the input of %r raised.", flow.name)
        # Not its message, which may quote a secret.
        message = (
            f"the input of {flow.name!r} was refused: one of its validators raised "
            f"{type(error).__name__}. The web server's log has the traceback."
        )
        raise RefusedInputError(message, [Problem((), message)]) from error


def _breaks_validation(flow: Flow[Any, Any] | Workflow[Any, Any], input: Any) -> bool:
    try:
        flow.validate(input)
    except Exception:
        return True
    return False


def outside_transactions(view: V) -> V:
    """With ATOMIC_REQUESTS, a store in Django's SQLite would keep workers waiting for the view."""
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(alias)(view)
    return view
