"""The list of runs."""

from contextlib import suppress

from django.http import HttpRequest

from celery_tsumugi import RunNotFoundError, RunState, RunStatus, Tsumugi
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages.base import Page

PAGE = 50


def run_list(request: HttpRequest) -> Page:
    tsumugi = get_tsumugi()
    flow, state, group, before = (
        request.GET.get(name) or None for name in ("flow", "state", "group", "before")
    )
    if query := request.GET.get("q", "").strip():
        runs, older = _search(tsumugi, query), None
    else:
        page = tsumugi.page_of_runs(
            flow=flow, state=state, group=group, before=before, limit=PAGE, detail="none"
        )
        runs, older = page.runs, page.next
    return Page(
        "runs",
        "Runs",
        runs=runs,
        older=older,
        query=query,
        chosen={"flow": flow, "state": state, "group": group, "before": before},
        flows=sorted({*tsumugi.flows, *filter(None, [flow])}),
        states=[state.value for state in RunState],
    )


def _search(tsumugi: Tsumugi, query: str) -> list[RunStatus]:
    """Matches a whole id, or its part after the colon. Anything looser would take a scan."""
    found = []
    for run_id in query, *(f"{name}:{query}" for name in tsumugi.flows):
        with suppress(RunNotFoundError):
            found.append(tsumugi.run(run_id).status(detail="none"))
    return found
