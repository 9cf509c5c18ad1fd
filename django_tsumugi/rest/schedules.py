"""The routes of schedules."""

from typing import Annotated

from django.http import HttpRequest, JsonResponse
from ninja import Path

from celery_tsumugi import InvalidInputError, NotFoundError
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.rest import schemas
from django_tsumugi.rest.base import BAD_VALUE, blaming, reply, route
from django_tsumugi.rest.runs import STARTED, started
from django_tsumugi.web import checking_input, declared, schedule_of

PathId = Annotated[str, Path(pattern=schemas.ID)]


@route("GET", "schedules", "view", {200: list[schemas.Schedule]})
def list_schedules(request: HttpRequest, flow: str | None = None) -> JsonResponse:
    """Of one flow, or of all."""
    names = sorted(get_tsumugi().flows) if flow is None else [flow]
    return reply([schedule for name in names for schedule in declared(name).schedules()])


@route("POST", "schedules/{flow}/{schedule_id}/run", "add", STARTED)
def run_schedule(
    request: HttpRequest, flow: str, schedule_id: str, body: schemas.RunSchedule | None = None
) -> JsonResponse:
    """Starts one extra run now. The next firing stays as it is."""
    run = declared(flow).run_schedule(schedule_id, suffix=body.suffix if body else None)
    return started(run)


@route("PUT", "schedules/{flow}/{schedule_id}", "schedule", {200: schemas.Schedule})
def upsert_schedule(
    request: HttpRequest, flow: str, schedule_id: PathId, body: schemas.NewSchedule
) -> JsonResponse:
    """Creates the schedule, or replaces all of its settings."""
    target = declared(flow)
    # The schema has checked every other field.
    with (
        blaming("cron", InvalidInputError),
        blaming("input", *BAD_VALUE),
        checking_input(target, body.input),
    ):
        target.upsert_schedule(schedule_id, **dict(body))
    return reply(schedule_of(target, schedule_id))


@route("DELETE", "schedules/{flow}/{schedule_id}", "change", {200: schemas.Deleted})
def delete_schedule(request: HttpRequest, flow: str, schedule_id: str) -> JsonResponse:
    """The runs that it has started go on."""
    if not declared(flow).remove_schedule(schedule_id):
        raise NotFoundError(f"{flow!r} has no schedule {schedule_id!r}")
    return reply({"deleted": True})


@route("POST", "schedules/{flow}/{schedule_id}/pause", "change", {200: schemas.Schedule})
def pause_schedule(request: HttpRequest, flow: str, schedule_id: str) -> JsonResponse:
    """It fires no more until it is unpaused, even if it is set anew."""
    declared(flow).pause_schedule(schedule_id)
    return reply(schedule_of(declared(flow), schedule_id))


@route("POST", "schedules/{flow}/{schedule_id}/unpause", "change", {200: schemas.Schedule})
def unpause_schedule(request: HttpRequest, flow: str, schedule_id: str) -> JsonResponse:
    """It goes on from its next occurrence."""
    declared(flow).unpause_schedule(schedule_id)
    return reply(schedule_of(declared(flow), schedule_id))


@route("POST", "schedules/{flow}/{schedule_id}/backfill", "add", {200: schemas.Backfilled})
def backfill(
    request: HttpRequest, flow: str, schedule_id: PathId, body: schemas.Backfill
) -> JsonResponse:
    """Starts the runs that the range lacks, oldest first. Repeat it until `next` is null."""
    with blaming("start", InvalidInputError):
        piece = declared(flow).backfill_piece(schedule_id, body.start, body.end, cursor=body.cursor)
    return reply({"started": piece.done, "next": piece.next})
