"""The routes that find runs, and that count or act on all that match, a piece for each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, cast

from django.http import HttpRequest, JsonResponse
from ninja import Query

from celery_tsumugi import InvalidInputError, RunFilters, RunNotFoundError, Selection
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.rest import schemas
from django_tsumugi.rest.base import FieldError, Limit, blaming, reply, route
from django_tsumugi.web import parse_tags


def _filters(given: schemas.Filters) -> RunFilters:
    names = RunFilters.__annotations__.keys() & type(given).model_fields.keys()
    filters = {name: getattr(given, name) for name in names}
    with blaming("tag", InvalidInputError):
        return cast(RunFilters, filters | {"tags": parse_tags(given.tag) or None})


@contextmanager
def _selecting(body: schemas.Piece) -> Iterator[Selection]:
    with blaming("cursor", RunNotFoundError):
        yield get_tsumugi().select(as_of=body.as_of, **_filters(body))


@route("GET", "runs", "view", {200: schemas.Runs})
def list_runs(
    request: HttpRequest,
    filters: Annotated[schemas.Filters, Query()],
    before: str | None = None,
    limit: Limit = 50,
) -> JsonResponse:
    """Newest first, after a search's exact matches. A short page may still have a `next`."""
    known = [*schemas.Filters.model_fields, "before", "limit"]
    if unknown := sorted(request.GET.keys() - set(known)):
        # To pass over a misspelt filter would be to list runs that do not match.
        why = f"no parameter {unknown[0]!r}; there are {', '.join(known)}"
        raise FieldError(unknown[0], InvalidInputError(why))
    with blaming("before", RunNotFoundError):
        page = get_tsumugi().page_of_runs(
            **_filters(filters), before=before, limit=limit, detail="none"
        )
    return reply(page)


@route("POST", "bulk/count", "view", {200: schemas.Count})
def count_runs(request: HttpRequest, body: schemas.CountPiece) -> JsonResponse:
    """Root runs only. Give its `as_of` to an action, which then touches only what was counted."""
    with _selecting(body) as selection:
        count = selection.count(body.action, cursor=body.cursor)
        return reply({**vars(count), "as_of": selection.as_of})


@route("POST", "bulk/cancel", "change", {200: schemas.Progress})
def cancel_runs(request: HttpRequest, body: schemas.CancelPiece) -> JsonResponse:
    """Repeat it with `next` as the `cursor`, until that is null."""
    with _selecting(body) as selection:
        return reply(selection.cancel(body.grace, terminate=body.terminate, cursor=body.cursor))


@route("POST", "bulk/resume", "change", {200: schemas.Progress})
def resume_runs(request: HttpRequest, body: schemas.ResumePiece) -> JsonResponse:
    """Repeat it with `next` as the `cursor`, until that is null."""
    with _selecting(body) as selection:
        return reply(selection.resume(body.from_node, cursor=body.cursor))


@route("POST", "bulk/delete", "change", {200: schemas.Progress})
def delete_runs(request: HttpRequest, body: schemas.ActionPiece) -> JsonResponse:
    """Repeat it with `next` as the `cursor`, until that is null."""
    with _selecting(body) as selection:
        return reply(selection.delete(cursor=body.cursor))
