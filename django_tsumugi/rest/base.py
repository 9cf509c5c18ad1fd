"""What the routes share: the API object, access, and the one form of a refusal.

Every reply goes through `plain`, which masks secrets.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Annotated, Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, JsonResponse
from ninja import NinjaAPI, Query
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.parser import Parser

from celery_tsumugi import (
    TsumugiError,
    UnstorableValueError,
    ValueTooLargeError,
    __version__,
    acting_as,
)
from celery_tsumugi.plain import parse_json, plain
from django_tsumugi.rest import schemas
from django_tsumugi.rest.auth import access
from django_tsumugi.web import RefusedInputError, V, Verb, name_of, status_of

Limit = Annotated[int, Query(ge=1, le=500)]

BAD_VALUE = ValueTooLargeError, UnstorableValueError
# `AuthenticationError` is an `HttpError` only since ninja 1.4.
HANDLED = (TsumugiError, ValidationError, AuthenticationError, HttpError, RequestDataTooBig)


class FieldError(TsumugiError):
    def __init__(self, field: str, cause: TsumugiError) -> None:
        self.field, self.cause = field, cause


@contextmanager
def blaming(field: str, *kinds: type[TsumugiError]) -> Iterator[None]:
    """Names the field, where the library refuses a call for what can only be that field."""
    try:
        yield
    except (RefusedInputError, FieldError):
        raise
    except kinds as error:
        raise FieldError(field, error) from error


def refusal(request: HttpRequest, error: object) -> JsonResponse:
    """Turns every error of a call into one kind of reply: ``detail``, and ``problems``."""
    match error:
        case RefusedInputError():
            placed = ((".".join((error.root, *path)), text) for path, text in error.places)
            return _error_reply(422, str(error), placed)
        case FieldError():
            return _error_reply(
                status_of(error.cause), str(error.cause), [(error.field, str(error.cause))]
            )
        case TsumugiError():
            return _error_reply(status_of(error), str(error))
        case ValidationError():
            # Ninja puts the source and the argument's name before a body's field, and pydantic
            # puts the members of a union after it.
            places = (e["loc"][2 if e["loc"][0] == "body" else 1 :] for e in error.errors)
            fields = (str(place[0]) if place else "" for place in places)
            texts = (problem["msg"] for problem in error.errors)
            return _error_reply(422, "the request is invalid", zip(fields, texts, strict=True))
        case AuthenticationError():
            return _error_reply(401, "Unauthorized")
        case HttpError(status_code=400):
            return _error_reply(422, "the body is not valid JSON")
        case HttpError():
            return _error_reply(error.status_code, error.message)
    return _error_reply(413, "the body is larger than Django's DATA_UPLOAD_MAX_MEMORY_SIZE")


def _error_reply(
    status: int, detail: str, problems: Iterable[tuple[str, str]] = ()
) -> JsonResponse:
    listed = [{"field": field, "message": message} for field, message in problems]
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    body = plain({"detail": detail, "problems": listed})
    return JsonResponse(body, status=status, headers=headers)


class _Parser(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        """Django's test client sends an empty form where no body is given."""
        is_empty = request.content_type == "multipart/form-data" and not request.POST
        return {} if is_empty and not request.FILES else parse_json(request.body)


api = NinjaAPI(
    parser=_Parser(),
    title="celery-tsumugi",
    version=__version__,
    urls_namespace="django_tsumugi",
    # The document is served below, behind access control. Ninja's viewer would need a CDN.
    openapi_url=None,
)
for handled in HANDLED:
    api.add_exception_handler(handled, refusal)


def route(method: str, path: str, verb: Verb, replies: dict[int, Any]) -> Callable[[V], V]:
    refusals = [401, 403, 404, 422, 503, *((409, 413) if method != "GET" else ())]
    path_with_slashes = path.replace("{run_id}", "{tsumugi_run:run_id}")
    responses = replies | dict.fromkeys(refusals, schemas.Error)
    register = partial(
        api.api_operation, [method], path_with_slashes, auth=access(verb), response=responses
    )
    # Generated clients name their methods by the operation's id.
    return lambda view: register(operation_id=view.__name__)(_in_the_callers_name(view))


def _in_the_callers_name(view: Callable[..., Any]) -> Any:
    @wraps(view)
    def call(request: HttpRequest, **parameters: Any) -> Any:
        with acting_as(name_of(request)):
            return view(request, **parameters)

    return call


def reply(value: object, status: int = 200) -> JsonResponse:
    return JsonResponse(plain(value), status=status, safe=False)
