"""The routes. Every reply goes through `plain`, which masks secrets."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, JsonResponse
from ninja import NinjaAPI, Query
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.parser import Parser

from celery_tsumugi import ResultExpiredError, Run, RunState, TsumugiError, Workflow, __version__
from celery_tsumugi.plain import parse_json, plain
from django_tsumugi import web
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.rest import schemas
from django_tsumugi.rest.auth import access
from django_tsumugi.web import V, Verb, declared, status_of

Limit = Annotated[int, Query(ge=1, le=500)]

_STARTED = {200: schemas.Started, 201: schemas.Started}
# `AuthenticationError` is an `HttpError` only since ninja 1.4.
HANDLED = (TsumugiError, ValidationError, AuthenticationError, HttpError, RequestDataTooBig)


def refusal(request: HttpRequest, error: object) -> JsonResponse:
    """Turns every error of a call into one kind of reply: ``detail``, and ``problems``."""
    match error:
        case TsumugiError():
            problems = getattr(error, "problems", ())
            placed = ((f"input.{field}".removesuffix("."), text) for field, text in problems)
            return _error_reply(status_of(error), str(error), placed)
        case ValidationError():
            # Ninja puts the source and the argument's name before a body's field.
            places = (e["loc"][2 if e["loc"][0] == "body" else 1 :] for e in error.errors)
            fields = (".".join(map(str, place)) for place in places)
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


def _route(method: str, path: str, verb: Verb, replies: dict[int, Any]) -> Callable[[V], V]:
    refusals = [401, 403, 404, 422, 503, *((409, 413) if method == "POST" else ())]
    responses = replies | dict.fromkeys(refusals, schemas.Error)
    register = partial(api.api_operation, [method], path, auth=access(verb), response=responses)
    # Generated clients name their methods by the operation's id.
    return lambda view: register(operation_id=view.__name__)(view)


def _json(value: object, status: int = 200) -> JsonResponse:
    return JsonResponse(plain(value), status=status, safe=False)


def _started(run: Run[Any]) -> JsonResponse:
    try:
        state = run.status(detail="none").state
    except ResultExpiredError:
        # A 404 would say that it never started, and the caller might start it again.
        state = None
    reply = {"id": run.id, "state": state, "created": run.created}
    return _json(reply, 201 if run.created else 200)


@api.get("openapi.json", auth=access("view"), include_in_schema=False)
def openapi(request: HttpRequest) -> JsonResponse:
    prefix = request.path.removesuffix("openapi.json")
    return JsonResponse(api.get_openapi_schema(path_prefix=prefix))


@_route("GET", "flows", "view", {200: list[schemas.Flow]})
def list_flows(request: HttpRequest) -> JsonResponse:
    """The flows and workflows that can be started."""
    fields = schemas.DeclaredNode.model_fields
    return _json(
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


@_route("GET", "runs", "view", {200: schemas.Runs})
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
    return _json(page)


@_route("POST", "runs", "add", _STARTED)
def start_run(request: HttpRequest, body: schemas.Start) -> JsonResponse:
    """201 for a new run, 200 if one with this id is kept."""
    options = {name: value for name, value in body if value is not None}
    flow = declared(options.pop("flow"))
    return _started(web.start_run(flow, options.pop("input", None), **options))


@_route("GET", "runs/{run_id}", "view", {200: schemas.Run})
def get_run(request: HttpRequest, run_id: str) -> JsonResponse:
    """A fan-out's collected results are left out; page through its children for them."""
    return _json(get_tsumugi().run(run_id).status(detail="own"))


@_route("GET", "runs/{run_id}/nodes", "view", {200: schemas.Nodes})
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
    return _json({"nodes": nodes[:limit], "next": nodes[limit - 1].id if nodes[limit:] else None})


@_route("POST", "runs/{run_id}/cancel", "change", {200: schemas.Run})
def cancel_run(
    request: HttpRequest, run_id: str, body: schemas.Cancel | None = None
) -> JsonResponse:
    """The run is CANCELLED once its running nodes have ended."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Cancel()
    run.cancel(body.grace, if_revision=body.if_revision)
    return _json(run.status(detail="none"))


@_route("POST", "runs/{run_id}/resume", "change", {200: schemas.Run})
def resume_run(
    request: HttpRequest, run_id: str, body: schemas.Resume | None = None
) -> JsonResponse:
    """Keeps what has completed. `from_node` also redoes that node and all downstream."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Resume()
    run.resume(body.from_node, if_revision=body.if_revision)
    return _json(run.status(detail="none"))


@_route("POST", "runs/{run_id}/events/{path:name}", "change", {200: schemas.Run})
def send_event(
    request: HttpRequest, run_id: str, name: str, body: schemas.Event | None = None
) -> JsonResponse:
    """The value is kept until the run asks for it. Each name takes one."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Event()
    run.send(name, body.value, if_revision=body.if_revision)
    return _json(run.status(detail="none"))


@_route("POST", "runs/{run_id}/messages/{path:topic}", "change", {200: schemas.Posted})
def post_message(
    request: HttpRequest, run_id: str, topic: str, body: schemas.Message | None = None
) -> JsonResponse:
    """The message is queued until a step receives it."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Message()
    return _json({"posted": run.post(topic, body.value, id=body.id, if_revision=body.if_revision)})


@_route("GET", "schedules", "view", {200: list[schemas.Schedule]})
def list_schedules(request: HttpRequest, flow: str | None = None) -> JsonResponse:
    """Of one flow, or of all."""
    names = sorted(get_tsumugi().flows) if flow is None else [flow]
    return _json([schedule for name in names for schedule in declared(name).schedules()])


@_route("POST", "schedules/{flow}/{schedule_id}/run", "add", _STARTED)
def run_schedule(
    request: HttpRequest, flow: str, schedule_id: str, body: schemas.RunSchedule | None = None
) -> JsonResponse:
    """Starts one extra run now. The next firing stays as it is."""
    return _started(declared(flow).run_schedule(schedule_id, suffix=body.suffix if body else None))
