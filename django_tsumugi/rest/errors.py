"""Turns every error of a REST call into one kind of reply: ``detail``, and ``problems``."""

from collections.abc import Iterable

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, JsonResponse
from ninja.errors import AuthenticationError, HttpError, ValidationError

from celery_tsumugi import TsumugiError
from celery_tsumugi.plain import plain
from django_tsumugi.web import status_of

# `AuthenticationError` is an `HttpError` only since ninja 1.4.
HANDLED = (TsumugiError, ValidationError, AuthenticationError, HttpError, RequestDataTooBig)


def refusal(request: HttpRequest, error: object) -> JsonResponse:
    match error:
        case TsumugiError():
            problems = getattr(error, "problems", ())
            placed = ((f"input.{field}".removesuffix("."), text) for field, text in problems)
            return _reply(status_of(error), str(error), placed)
        case ValidationError():
            # Ninja puts the source and the argument's name before a body's field.
            places = (e["loc"][2 if e["loc"][0] == "body" else 1 :] for e in error.errors)
            fields = (".".join(map(str, place)) for place in places)
            texts = (problem["msg"] for problem in error.errors)
            return _reply(422, "the request is invalid", zip(fields, texts, strict=True))
        case AuthenticationError():
            return _reply(401, "Unauthorized")
        case HttpError(status_code=400):
            return _reply(422, "the body is not valid JSON")
        case HttpError():
            return _reply(error.status_code, error.message)
    return _reply(413, "the body is larger than Django's DATA_UPLOAD_MAX_MEMORY_SIZE")


def _reply(status: int, detail: str, problems: Iterable[tuple[str, str]] = ()) -> JsonResponse:
    listed = [{"field": field, "message": message} for field, message in problems]
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    body = plain({"detail": detail, "problems": listed})
    return JsonResponse(body, status=status, headers=headers)
