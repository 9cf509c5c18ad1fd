"""The routes. They are tried in this order, so a run's that end in any text come first."""

from typing import Annotated, Any

from django.http import HttpRequest, JsonResponse
from ninja import Path, Query

from celery_tsumugi import (
    FlowNotFoundError,
    InvalidInputError,
    NodeNotFoundError,
    NotFoundError,
    ResultExpiredError,
    Run,
    RunState,
    Workflow,
)
from django_tsumugi import audit, models
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.rest import schemas
from django_tsumugi.rest.auth import access
from django_tsumugi.rest.base import BAD_VALUE, api, blaming, reply, route
from django_tsumugi.web import checking_input, declared, schedule_of

__all__ = ["api"]

Limit = Annotated[int, Query(ge=1, le=500)]
PathId = Annotated[str, Path(pattern=schemas.ID)]

_STARTED = {200: schemas.Started, 201: schemas.Started}


def _started(request: HttpRequest, run: Run[Any], what: str) -> JsonResponse:
    if run.created:
        audit.record_run(request, run, what, audit.ADDITION)
    try:
        state = run.status(detail="none").state
    except ResultExpiredError:
        # A 404 would say that it never started, and the caller might start it again.
        state = None
    return reply(
        {"id": run.id, "state": state, "created": run.created}, 201 if run.created else 200
    )


@api.get("openapi.json", auth=access("view"), include_in_schema=False)
def openapi(request: HttpRequest) -> JsonResponse:
    prefix = request.path.removesuffix("openapi.json")
    return JsonResponse(api.get_openapi_schema(path_prefix=prefix))


@route("GET", "flows", "view", {200: list[schemas.Flow]})
def list_flows(request: HttpRequest) -> JsonResponse:
    """The flows and workflows that can be started."""
    fields = schemas.DeclaredNode.model_fields
    return reply(
        [
            {
                "name": name,
                "kind": "workflow" if isinstance(flow, Workflow) else "flow",
                "input_schema": flow.input_schema(),
                "nodes": [{f: getattr(node, f) for f in fields} for node in flow.shape.nodes],
            }
            for name, flow in sorted(get_tsumugi().flows.items())
        ]
    )


@route("GET", "runs", "view", {200: schemas.Runs})
def list_runs(
    request: HttpRequest,
    flow: str | None = None,
    state: RunState | None = None,
    group: str | None = None,
    before: str | None = None,
    limit: Limit = 50,
) -> JsonResponse:
    """Newest first. A page may be short and still have a `next`."""
    page = get_tsumugi().page_of_runs(
        flow=flow, state=state, group=group, before=before, limit=limit, detail="none"
    )
    return reply(page)


@route("POST", "runs", "add", _STARTED)
def start_run(request: HttpRequest, body: schemas.Start) -> JsonResponse:
    """201 for a new run, 200 if one with this id is kept."""
    options = {name: value for name, value in body if value is not None}
    with blaming("flow", FlowNotFoundError):
        flow, input = declared(options.pop("flow")), options.pop("input", None)
    with blaming("input", *BAD_VALUE), checking_input(flow, input):
        run = flow.start(input, **options)
    return _started(request, run, "Started")


@route("POST", "runs/{run_id}/events/{path:name}", "change", {200: schemas.Run})
def send_event(
    request: HttpRequest, run_id: str, name: str, body: schemas.Event | None = None
) -> JsonResponse:
    """The value is kept until the run asks for it. Each name takes one."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Event()
    with blaming("value", *BAD_VALUE):
        run.send(name, body.value, if_revision=body.if_revision)
    audit.record_run(request, run, f"Sent the event {name}")
    return reply(run.status(detail="none"))


@route("POST", "runs/{run_id}/messages/{path:topic}", "change", {200: schemas.Posted})
def post_message(
    request: HttpRequest, run_id: str, topic: str, body: schemas.Message | None = None
) -> JsonResponse:
    """The message is queued until a step receives it."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Message()
    with blaming("value", *BAD_VALUE):
        posted = run.post(topic, body.value, id=body.id, if_revision=body.if_revision)
    if posted:
        audit.record_run(request, run, f"Posted a message of {topic}")
    return reply({"posted": posted})


@route("GET", "runs/{run_id}/nodes", "view", {200: schemas.Nodes})
def list_nodes(
    request: HttpRequest,
    run_id: str,
    parent: str | None = None,
    failed: bool = False,
    after: str | None = None,
    limit: Limit = 100,
) -> JsonResponse:
    """The declared nodes, or the children of `parent`: all, or only the `failed` ones."""
    run = get_tsumugi().run(run_id)
    if parent is not None:
        # An unknown parent is a 404, not an empty page.
        run.node(parent, detail="none")
    nodes = run.children(parent, failed=failed, after=after, limit=limit + 1)
    return reply({"nodes": nodes[:limit], "next": nodes[limit - 1].id if nodes[limit:] else None})


@route("POST", "runs/{run_id}/cancel", "change", {200: schemas.Run})
def cancel_run(
    request: HttpRequest, run_id: str, body: schemas.Cancel | None = None
) -> JsonResponse:
    """The run is CANCELLED once its running nodes have ended."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Cancel()
    run.cancel(body.grace, if_revision=body.if_revision)
    audit.record_run(request, run, "Cancelled")
    return reply(run.status(detail="none"))


@route("POST", "runs/{run_id}/resume", "change", {200: schemas.Run})
def resume_run(
    request: HttpRequest, run_id: str, body: schemas.Resume | None = None
) -> JsonResponse:
    """Keeps what has completed. `from_node` also redoes that node and all downstream."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Resume()
    with blaming("from_node", NodeNotFoundError):
        run.resume(body.from_node, if_revision=body.if_revision)
    audit.record_run(
        request, run, f"Resumed from {body.from_node}" if body.from_node else "Resumed"
    )
    return reply(run.status(detail="none"))


@route("GET", "runs/{run_id}/nodes/{node_id}", "view", {200: schemas.Node})
def get_node(request: HttpRequest, run_id: str, node_id: str) -> JsonResponse:
    """A child's id is its parent's, a colon and its key, as in `labels:7`."""
    return reply(get_tsumugi().run(run_id).node(node_id, detail="own"))


@route("GET", "runs/{run_id}", "view", {200: schemas.Run})
def get_run(request: HttpRequest, run_id: str) -> JsonResponse:
    """A fan-out's collected results are left out; page through its children for them."""
    return reply(get_tsumugi().run(run_id).status(detail="own"))


@route("GET", "schedules", "view", {200: list[schemas.Schedule]})
def list_schedules(request: HttpRequest, flow: str | None = None) -> JsonResponse:
    """Of one flow, or of all."""
    names = sorted(get_tsumugi().flows) if flow is None else [flow]
    return reply([schedule for name in names for schedule in declared(name).schedules()])


@route("POST", "schedules/{flow}/{schedule_id}/run", "add", _STARTED)
def run_schedule(
    request: HttpRequest, flow: str, schedule_id: str, body: schemas.RunSchedule | None = None
) -> JsonResponse:
    """Starts one extra run now. The next firing stays as it is."""
    run = declared(flow).run_schedule(schedule_id, suffix=body.suffix if body else None)
    return _started(request, run, f"Started from the schedule {schedule_id}")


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
    audit.record(request, models.Schedule, f"{flow}/{schedule_id}", f"Scheduled for {body.cron}")
    return reply(schedule_of(target, schedule_id))


@route("DELETE", "schedules/{flow}/{schedule_id}", "change", {200: schemas.Deleted})
def delete_schedule(request: HttpRequest, flow: str, schedule_id: str) -> JsonResponse:
    """The runs that it has started go on."""
    if not declared(flow).remove_schedule(schedule_id):
        raise NotFoundError(f"{flow!r} has no schedule {schedule_id!r}")
    audit.record(request, models.Schedule, f"{flow}/{schedule_id}", "Deleted", audit.DELETION)
    return reply({"deleted": True})
