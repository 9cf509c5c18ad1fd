"""What the pages and the REST API share: who may do what, and how errors map to HTTP."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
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
# The library's bounds. Its refusals of an option name no field, so ours come first.
MAX_SECONDS = 36525 * 86400
MAX_TAGS, MAX_TAG_VALUE = 10, 256
TAG_NAME = "[A-Za-z0-9_.-]{1,128}"
_STATUSES: list[tuple[type[TsumugiError], int]] = [
    (NotFoundError, 404),
    (InvalidStateError, 409),
    (RunAlreadyExistsError, 409),
    (ValueTooLargeError, 413),
    (InvalidInputError, 422),
]


class RefusedInputError(InvalidInputError):
    """``places`` lie within the argument that is called ``root``."""

    def __init__(self, message: str, places: list[Problem], root: str = "input") -> None:
        super().__init__(message)
        self.places, self.root = places, root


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


def name_of(request: HttpRequest) -> str:
    """Who acts: a user, or a token by the name that `rest.auth` has given it."""
    token = getattr(request, "auth", None)
    return token if isinstance(token, str) else str(request.user.get_username() or request.user.pk)


def parse_tags(pairs: Iterable[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(TAG_NAME, name)) or len(value) > MAX_TAG_VALUE:
            raise InvalidInputError(
                "write a tag as name=value, such as order=1041. A name has letters, digits, '.', "
                f"'-' and '_', and a value up to {MAX_TAG_VALUE} characters"
            )
        if tags.setdefault(name, value) != value or len(tags) > MAX_TAGS:
            raise InvalidInputError(f"a run has up to {MAX_TAGS} tags, with one value for each")
    return tags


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
def checking_input(flow: Flow[Any, Any] | Workflow[Any, Any] | None, input: Any) -> Iterator[None]:
    """Around a call that validates ``input``. It places each problem within that."""
    try:
        yield
    except InvalidInputError as error:
        if not error.problems:
            raise
        if error.__cause__:
            # The refusal names only the class, since the message may quote a secret.
            logger.error("A validator of an input raised.", exc_info=error.__cause__)
        places = located(error.problems, input, flow and flow.input_type)
        raise RefusedInputError(str(error), places) from error


@contextmanager
def checking_results(results: Mapping[str, Any]) -> Iterator[None]:
    """Around a call that validates the results of nodes that are to be marked as done."""
    try:
        yield
    except InvalidInputError as error:
        for name, result in results.items():
            if error.problems and str(error).startswith(f"the result of {name!r}"):
                places = located(error.problems, result)
                raise RefusedInputError(str(error), places, f"complete.{name}") from error
        raise


def outside_transactions(view: V) -> V:
    """With ATOMIC_REQUESTS, a store in Django's SQLite would keep workers waiting for the view."""
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(alias)(view)
    return view
