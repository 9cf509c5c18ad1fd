"""The routes that describe the API and the flows, and that tell whether anything is wrong."""

from django.http import HttpRequest, JsonResponse

from celery_tsumugi import Workflow
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.rest import schemas
from django_tsumugi.rest.auth import access
from django_tsumugi.rest.base import Limit, api, reply, route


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


@route("GET", "overview", "view", {200: schemas.Overview})
def get_overview(request: HttpRequest) -> JsonResponse:
    """Each flow's counts, and `doctor`'s findings but those on the broker and on waits."""
    tsumugi = get_tsumugi()
    flows = tsumugi.summary()
    return reply({"flows": flows, "findings": tsumugi.findings(broker=False, waits=False)})


@route("GET", "actions", "view", {200: list[schemas.Action]})
def list_actions(request: HttpRequest, limit: Limit = 100) -> JsonResponse:
    """Those that no run keeps, such as deletions and pauses, newest first."""
    return reply(get_tsumugi().actions(limit))
