"""The routes of one run. They are tried in this order, so those that end in any text come first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.http import HttpRequest, JsonResponse

from celery_tsumugi import (
    FlowNotFoundError,
    NodeNotFoundError,
    ResultExpiredError,
    Run,
)
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.rest import schemas
from django_tsumugi.rest.base import BAD_VALUE, Limit, blaming, reply, route
from django_tsumugi.web import checking_input, checking_results, declared

STARTED = {200: schemas.Started, 201: schemas.Started}


def started(run: Run[Any]) -> JsonResponse:
    try:
        state = run.status(detail="none").state
    except ResultExpiredError:
        # A 404 would say that it never started, and the caller might start it again.
        state = None
    return reply(
        {"id": run.id, "state": state, "created": run.created}, 201 if run.created else 200
    )


@route("POST", "runs", "add", STARTED)
def start_run(request: HttpRequest, body: schemas.Start) -> JsonResponse:
    """201 for a new run, 200 if one with this id is kept."""
    options = {name: value for name, value in body if value is not None}
    with blaming("flow", FlowNotFoundError):
        flow, input = declared(options.pop("flow")), options.pop("input", None)
    with blaming("input", *BAD_VALUE), checking_input(flow, input):
        run = flow.start(input, **options)
    return started(run)


@route("POST", "runs/{run_id}/events/{path:name}", "change", {200: schemas.Run})
def send_event(
    request: HttpRequest, run_id: str, name: str, body: schemas.Event | None = None
) -> JsonResponse:
    """The value is kept until the run asks for it. Each name takes one."""
    run = get_tsumugi().run(run_id)
    body = body or schemas.Event()
    with blaming("value", *BAD_VALUE):
        run.send(name, body.value, if_revision=body.if_revision)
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
    run.cancel(body.grace, terminate=body.terminate, if_revision=body.if_revision)
    return reply(run.status(detail="none"))


@route("POST", "runs/{run_id}/resume", "change", {200: schemas.Run})
def resume_run(
    request: HttpRequest, run_id: str, body: schemas.Resume | None = None
) -> JsonResponse:
    """Keeps what has completed. `from_node` also redoes that node and all downstream."""
    run, body = get_tsumugi().run(run_id), body or schemas.Resume()
    with _repairing(run, body) as options:
        run.resume(**options, if_revision=body.if_revision)
    return reply(run.status(detail="none"))


@route("POST", "runs/{run_id}/preview-resume", "change", {200: list[schemas.PlannedNode]})
def preview_resume(
    request: HttpRequest, run_id: str, body: schemas.Repair | None = None
) -> JsonResponse:
    """What that resume would do with each node that it does not keep. It changes nothing."""
    run = get_tsumugi().run(run_id)
    with _repairing(run, body or schemas.Repair()) as options:
        return reply(run.preview_resume(**options))


@contextmanager
def _repairing(run: Run[Any], body: schemas.Repair) -> Iterator[dict[str, Any]]:
    """Gives the options of a resume, and has a refusal of one name its field."""
    options: dict[str, Any] = {"from_node": body.from_node, "complete": body.complete}
    is_declared = body.from_node in (None, *(node.id for node in run.graph))
    with ExitStack() as checks:
        checks.enter_context(blaming("complete" if is_declared else "from_node", NodeNotFoundError))
        if "input" in body.model_fields_set:
            options["input"] = body.input
            checks.enter_context(checking_input(get_tsumugi().flows.get(run.flow), body.input))
        checks.enter_context(checking_results(body.complete or {}))
        yield options


@route("GET", "runs/{run_id}/awaited", "view", {200: schemas.Awaited})
def get_awaited(request: HttpRequest, run_id: str) -> JsonResponse:
    """The names of the events and the topics that it waits for."""
    return reply(get_tsumugi().run(run_id).awaited())


@route("GET", "runs/{run_id}/nodes/{node_id}", "view", {200: schemas.Node})
def get_node(request: HttpRequest, run_id: str, node_id: str) -> JsonResponse:
    """A child's id is its parent's, a colon and its key, as in `labels:7`."""
    return reply(get_tsumugi().run(run_id).node(node_id, detail="own"))


@route("GET", "runs/{run_id}", "view", {200: schemas.Run})
def get_run(request: HttpRequest, run_id: str) -> JsonResponse:
    """A fan-out's collected results are left out; page through its children for them."""
    return reply(get_tsumugi().run(run_id).status(detail="own"))


@route("DELETE", "runs/{run_id}", "change", {200: schemas.Deleted})
def delete_run(request: HttpRequest, run_id: str, if_revision: str | None = None) -> JsonResponse:
    """Erases a finished run, with its subflows."""
    get_tsumugi().run(run_id).delete(wait=False, if_revision=if_revision)
    return reply({"deleted": True})
