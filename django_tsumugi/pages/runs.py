"""The pages of one run and of one node. Each reads a bounded amount."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.contrib.admin.utils import unquote
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.safestring import mark_safe

from celery_tsumugi import (
    Box,
    Kind,
    NodeNotFoundError,
    NodeState,
    NodeStatus,
    Run,
    RunNotFoundError,
    RunState,
    RunStatus,
)
from celery_tsumugi.graphs import to_svg
from celery_tsumugi.plain import title_of
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages.base import Page, link

MAX_DRAWN = 500
CHILDREN = 50
STEPS = 200
_LIVE = (RunState.SCHEDULED, RunState.RUNNING)
_ENDED = (RunState.FAILED, RunState.COMPLETED)
_THINNEST_BAR = 0.6
_CANVAS = Kind.CHAIN, Kind.GROUP
# Their results come from their children, so only those can be marked as done.
_OF_CHILDREN = Kind.FAN_OUT, *_CANVAS
_MARKABLE = NodeState.FAILED, NodeState.STALLED, NodeState.CANCELLED


class Row(NamedTuple):
    node: NodeStatus
    # The place of the node's bar, as percentages. They are empty if it has not started.
    start: str = ""
    width: str = ""
    # In a canvas, what it runs.
    title: str = ""


def run(request: HttpRequest, run_id: str) -> Page | HttpResponse:
    try:
        run = get_tsumugi().run(run_id)
    except RunNotFoundError:
        with suppress(RunNotFoundError):
            return HttpResponseRedirect(
                link(request, "run_detail", get_tsumugi().run_of(run_id).id)
            )
        raise
    # Before the nodes, so that a page that stops updating shows their last states.
    status = run.status(detail="own")
    nodes, more = _children(run, None, request.GET.get("after"), MAX_DRAWN)
    boxes = run.outline() if len(run.graph) <= MAX_DRAWN else []
    return Page(
        "run",
        run.id,
        **_run_context(status),
        graph=_graph(request, run, boxes),
        is_canvas=(is_canvas := _is_canvas(run)),
        has_canvas=status.has_canvas or any(box.node.parent for box in boxes),
        declared=len(run.graph),
        flow_is_known=run.flow in get_tsumugi().flows,
        rows=_timeline(_with_canvases(nodes, boxes, is_canvas), boxes),
        more=more,
        actions=status.actions[::-1],
        stalled=_stalled_cause(run, status),
    )


def _stalled_cause(run: Run[Any], status: RunStatus) -> NodeStatus | None:
    """The node that the run failed at, if it or a child stalled. Its work may have happened."""
    if status.state in _ENDED and status.error_node and status.counts.get(NodeState.STALLED):
        with suppress(NodeNotFoundError):
            node = run.node(status.error_node, detail="none")
            return node if node.state is NodeState.STALLED or node.failed_children else None
    return None


def node(request: HttpRequest, run_id: str, node_id: str) -> Page | HttpResponse:
    run = get_tsumugi().run(run_id)
    status = run.status(detail="none")
    node = run.node(node_id, detail="own")
    if key := request.GET.get("key", "").strip():
        with suppress(NodeNotFoundError):
            child = run.node(f"{node.id}:{key.removeprefix(f'{node.id}:')}", detail="none")
            return HttpResponseRedirect(link(request, "run_node", run.id, child.id))
    # Among many children, the operator has come for the failed ones, or else the cancelled.
    show = request.GET.get("show")
    failed = bool(node.failed_children) and show not in ("all", "cancelled")
    cancelled = bool(node.cancelled_children) and not failed and show != "all"
    children, more = _children(run, node.id, request.GET.get("after"), CHILDREN, failed, cancelled)
    has_parts = node.children or node.kind in _CANVAS
    boxes = run.outline(node.id, after=request.GET.get("after")) if has_parts else []
    return Page(
        "node",
        node.id,
        **_run_context(status),
        parents=[(run.id, link(request, "run_detail", run.id))],
        node=node,
        key=key,
        markable=status.state in _ENDED
        and node.state in _MARKABLE
        and node.kind not in _OF_CHILDREN,
        graph=_graph(request, run, boxes) if boxes[1:] else None,
        after=next((shape.after for shape in run.graph if shape.id == node.id), ()),
        steps=node.steps[-STEPS:],
        error_is_of_attempt=bool(node.history) and node.history[-1].error == node.error,
        only_failed=failed,
        only_cancelled=cancelled,
        rows=_timeline(children, boxes),
        more=more,
    )


def from_log_entry(request: HttpRequest, object_id: str) -> HttpResponse:
    """The admin's "Recent actions" lead here, with the id quoted in the admin's own way."""
    return HttpResponseRedirect(link(request, "run_detail", unquote(object_id)))


def _run_context(status: RunStatus) -> dict[str, Any]:
    is_root = status.parent_id is None
    return {
        "run": status,
        "live": status.state in _LIVE,
        # Somebody else may resume a failed run.
        "updates_every": 1 if status.state in _LIVE else 5 * (status.state is RunState.FAILED),
        "deletable": is_root and status.state not in _LIVE,
        "resumable": is_root and status.state is RunState.FAILED,
        "redoable": is_root and status.state in _ENDED,
    }


def _children(
    run: Run[Any],
    parent: str | None,
    after: str | None,
    limit: int,
    failed: bool = False,
    cancelled: bool = False,
) -> tuple[list[NodeStatus], str | None]:
    """Returns a page of nodes, and the ``after`` of the next page."""
    nodes = run.children(
        parent,
        failed=failed,
        cancelled=cancelled,
        after=after or None,
        limit=limit + 1,
        detail="none",
    )
    return nodes[:limit], nodes[limit - 1].id if nodes[limit:] else None


def _is_canvas(run: Run[Any]) -> bool:
    is_defined = run.flow in get_tsumugi().flows
    return not is_defined and [(node.id, node.kind) for node in run.graph] == [("main", Kind.CHAIN)]


def _graph(request: HttpRequest, run: Run[Any], boxes: Sequence[Box]) -> str | None:
    links = {}
    for box in boxes:
        page = f"?{urlencode({'show': 'all', 'after': box.page_after})}" if box.page_after else ""
        if not box.is_planned:
            links[box.id] = link(request, "run_node", run.id, box.node.id) + page
    return mark_safe(to_svg(boxes, links=links, title=f"Graph of {run.id}")) if boxes else None


def _with_canvases(
    nodes: Sequence[NodeStatus], boxes: Sequence[Box], is_canvas: bool
) -> list[NodeStatus]:
    """Puts the nodes that are drawn below a declared one after it. A canvas run needs only them."""
    below: dict[str, list[NodeStatus]] = {}
    for box in boxes:
        if box.node.parent and not (box.is_planned or box.page_after):
            below.setdefault(box.id.partition(":")[0], []).append(box.node)
    if is_canvas and below and not any(box.page_after for box in boxes):
        return below["main"]
    return [each for node in nodes for each in (node, *below.get(node.id, ()))]


def _timeline(nodes: Sequence[NodeStatus], boxes: Sequence[Box]) -> list[Row]:
    titles = {box.id: title_of(box) for box in boxes if box.node.parent}
    now = datetime.now(UTC)
    spans = {
        node.id: (node.started_at.timestamp(), (node.finished_at or now).timestamp())
        for node in nodes
        if node.started_at
    }
    moments = [moment for span in spans.values() for moment in span] or [0]
    first = min(moments)
    scale = (100 - _THINNEST_BAR) / (max(moments) - first or 1)
    bars = {
        node_id: ((start - first) * scale, max(0, end - start) * scale + _THINNEST_BAR)
        for node_id, (start, end) in spans.items()
    }
    places = {
        node_id: (f"{start:.2f}%", f"{width:.2f}%") for node_id, (start, width) in bars.items()
    }
    return [Row(node, *places.get(node.id, ("", "")), titles.get(node.id, "")) for node in nodes]
