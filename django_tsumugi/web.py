"""What the pages and the REST API share: who may do what, and how errors map to HTTP."""

import logging
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from django.conf import settings
from django.db import transaction
from django.http import HttpRequest

from celery_tsumugi import (
    Flow,
    FlowNotFoundError,
    InvalidInputError,
    InvalidStateError,
    NotFoundError,
    Run,
    RunAlreadyExistsError,
    TsumugiError,
    ValueTooLargeError,
    Workflow,
)
from django_tsumugi.conf import get_tsumugi

logger = logging.getLogger("django_tsumugi")

Verb = Literal["view", "add", "change"]
V = TypeVar("V", bound=Callable[..., Any])

UNAVAILABLE = 503
_STATUSES: list[tuple[type[TsumugiError], int]] = [
    (NotFoundError, 404),
    (InvalidStateError, 409),
    (RunAlreadyExistsError, 409),
    (ValueTooLargeError, 413),
    (InvalidInputError, 422),
]


def may(request: HttpRequest, verb: Verb) -> bool:
    """As elsewhere in the admin, the permission to change includes that to view."""
    verbs = ("view", "change") if verb == "view" else (verb,)
    user: Any = request.user
    return any(user.has_perm(f"django_tsumugi.{each}_run") for each in verbs)


def status_of(error: TsumugiError) -> int:
    """An error that is not listed is an outage or a wrong set-up, and not the caller's fault."""
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), UNAVAILABLE)


def declared(name: str) -> Flow[Any, Any] | Workflow[Any, Any]:
    """Finds a flow or a workflow. `Tsumugi.start` would let a web user start any task by name."""
    try:
        return get_tsumugi().flows[name]
    except KeyError:
        raise FlowNotFoundError(f"no flow or workflow {name!r}") from None


def start_run(flow: Flow[Any, Any] | Workflow[Any, Any], input: Any, **options: Any) -> Run[Any]:
    """pydantic lets a validator's `KeyError` and the like through, but they too refuse an input."""
    try:
        return flow.start(input, **options)
    except TsumugiError:
        raise
    except Exception as error:
        if not _breaks_validation(flow, input):
            raise
        logger.exception("A validator of the input of %r raised.", flow.name)
        # Not its message, which may quote a secret.
        raise InvalidInputError(
            f"the input of {flow.name!r} was refused: one of its validators raised "
            f"{type(error).__name__}. The web server's log has the traceback."
        ) from error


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
