"""The pages that list flows, schedules and limits."""

from contextlib import suppress

from django.http import HttpRequest
from django.utils.safestring import mark_safe

from celery_tsumugi import Kind, RunNotFoundError, RunStatus, ScheduleStatus, Workflow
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
    paused = get_tsumugi().pause_revisions()
    return Page(
        "flow",
        name,
        flow=flow,
        graph=graph,
        nodes=nodes,
        schema=flow.input_schema(),
        schedules=_with_last_runs(flow.schedules()),
        pauses=[(task, paused[task]) for task in sorted(_tasks_of(name) & paused.keys())],
        updates_every=5,
    )


def _tasks_of(name: str) -> set[str]:
    """Those of its subflows too, since a pause there holds it up as well."""
    known, names, todo = get_tsumugi().flows, {name}, [name]
    while todo:
        found = {node.task for node in known[todo.pop()].shape.nodes if node.task} - names
        names |= found
        todo += found & known.keys()
    return names


def schedules(request: HttpRequest) -> Page:
    found = [each for _, flow in sorted(get_tsumugi().flows.items()) for each in flow.schedules()]
    return Page("schedules", "Schedules", schedules=_with_last_runs(found), updates_every=5)


def _with_last_runs(found: list[ScheduleStatus]) -> list[tuple[ScheduleStatus, RunStatus | None]]:
    def last_run(schedule: ScheduleStatus) -> RunStatus | None:
        with suppress(RunNotFoundError):
            if schedule.last_run_id:
                return get_tsumugi().run(schedule.last_run_id).status(detail="none")
        return None

    return [(schedule, last_run(schedule)) for schedule in found]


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
        updates_every=5,
    )
