"""The pages that list flows, schedules and limits."""

from django.http import HttpRequest
from django.utils.safestring import mark_safe

from celery_tsumugi import Kind, Workflow
from celery_tsumugi.graphs import to_svg
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages.base import Page
from django_tsumugi.pages.runs import MAX_DRAWN
from django_tsumugi.web import declared


def flows(request: HttpRequest) -> Page:
    found = [flow for _, flow in sorted(get_tsumugi().flows.items())]
    return Page("flows", "Flows", flows=[(flow, isinstance(flow, Workflow)) for flow in found])


def flow(request: HttpRequest, name: str) -> Page:
    flow = declared(name)
    nodes = flow.shape.nodes
    graph = mark_safe(to_svg(nodes, title=f"Graph of {name}")) if len(nodes) <= MAX_DRAWN else None
    return Page("flow", name, flow=flow, graph=graph, nodes=nodes, schema=flow.input_schema())


def schedules(request: HttpRequest) -> Page:
    found = [each for _, flow in sorted(get_tsumugi().flows.items()) for each in flow.schedules()]
    return Page("schedules", "Schedules", schedules=found)


def limits(request: HttpRequest) -> Page:
    tsumugi = get_tsumugi()
    paused = tsumugi.pause_revisions()
    in_flows = {
        node.task
        for flow in tsumugi.flows.values()
        for node in flow.shape.nodes
        if node.task and Kind.SUBFLOW not in (node.kind, node.child_kind)
    }
    return Page(
        "limits",
        "Limits",
        limits=tsumugi.limits(),
        tasks=[
            (name, paused.get(name)) for name in sorted({*tsumugi.performers, *in_flows, *paused})
        ],
        workers=tsumugi.workers(),
    )
