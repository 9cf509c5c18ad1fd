"""The pages that resume a run: as it is, with a node marked as done, or with a corrected input.

Each lists what the resume will do with every node that it does not keep.
"""

from contextlib import suppress
from itertools import islice
from typing import Any

from django.http import HttpRequest

from celery_tsumugi import (
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    NodeState,
    NodeStatus,
    PlannedNode,
    Run,
)
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages import forms
from django_tsumugi.pages.base import link
from django_tsumugi.pages.confirming import Reply, change_run, posted, sentence
from django_tsumugi.pages.input_forms import CorrectionForm, other_way
from django_tsumugi.web import checking_input, checking_results, declared

_PLAN_SHOWN = 200
_PAGES_SEARCHED = 10
_NODES_OF_A_PAGE = 1000


def resume(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    chosen = (posted(request) or request.GET).get("from_node") or None

    def act(revision: str) -> str:
        run.resume(chosen, if_revision=revision)
        return f"Resumed from {chosen}" if chosen else "Resumed"

    try:
        context = _shown(run.preview_resume(chosen))
    except (InvalidStateError, NodeNotFoundError) as error:
        context = {"obstacle": sentence(error)}
        if chosen is None and run.status(detail="none").state == "COMPLETED":
            context = {"obstacle": "It has completed, so choose the node to start again from."}
    context |= {"from_node": chosen, "declared": [node.id for node in run.graph]}
    form = forms.ActionForm(posted(request))
    return change_run(request, run, form, act, "Resume", run.id, **context)


def complete(request: HttpRequest, run_id: str, node_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    node = run.node(node_id, detail="none")
    root, path = _from_the_root(run, node.id)
    form = forms.CompleteForm(posted(request), path)

    def act(revision: str) -> str:
        results = form.results()
        with checking_results(results):
            root.resume(complete=results, if_revision=revision)
        return f"Marked {', '.join(results)} as done, and resumed"

    try:
        context = _shown(_plan_with_mark(root, path, node.task))
    except InvalidStateError as error:
        context = {"obstacle": sentence(error)}
    note = "Do this only if its work did happen. It does not run again, and the run is resumed."
    stalled = run.status(detail="none").counts.get(NodeState.STALLED, 0)
    if others := stalled - (node.state is NodeState.STALLED):
        context["warning"] = (
            f"Other stalled nodes in this run: {others:,}. The resume runs them again, so if "
            "their work did happen too, give their results here as well."
        )
    subject = f"{path} of {root.id} as done"
    return change_run(request, root, form, act, "Mark", subject, note=note, **context)


def correct(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    flow, current = declared(run.flow), run.status(detail="own").input
    as_json, other = other_way(request)
    form = CorrectionForm(posted(request), flow, current, as_json=as_json)

    def act(revision: str) -> str:
        with checking_input(flow, form.input()):
            run.resume(input=form.input(), if_revision=revision)
        return "Resumed with a corrected input"

    try:
        context = _shown(run.preview_resume())
        # The present input may no longer be valid.
        with suppress(InvalidInputError), checking_input(flow, current):
            context = _shown(run.preview_resume(input=current))
    except InvalidStateError as error:
        context = {"obstacle": sentence(error)}
    note = "Nodes that have not completed use the new input. The run keeps the old one on record."
    context |= {"note": note, "other": other, "current": [current]}
    context["parents"] = [(run.id, link(request, "run_detail", run.id))]
    return change_run(request, run, form, act, "Resume", f"{run.id} with another input", **context)


def _shown(plan: list[PlannedNode]) -> dict[str, Any]:
    return {"plan": plan[:_PLAN_SHOWN], "more_planned": len(plan[_PLAN_SHOWN:])}


def _plan_with_mark(root: Run[Any], path: str, task: str | None) -> list[PlannedNode]:
    try:
        return root.preview_resume(complete={path: None})
    except InvalidInputError:
        # It can be marked, but not with None. The rest goes as in a plain resume.
        marked = PlannedNode(path, "complete", "is marked as completed, and does not run", task)
        with suppress(InvalidStateError):
            return [marked, *(node for node in root.preview_resume() if node.id != path)]
        return [marked]


def _from_the_root(run: Run[Any], path: str) -> tuple[Run[Any], str]:
    """A subflow is resumed through its root run, which knows its nodes as ``sub/charge``."""
    while parent_id := run.status(detail="none").parent_id:
        parent = get_tsumugi().run(parent_id)
        run, path = parent, f"{_node_that_runs(parent, run.id).id}/{path}"
    return run, path


def _node_that_runs(parent: Run[Any], run_id: str) -> NodeStatus:
    pages: list[tuple[str | None, bool, str | None]] = [(None, False, None)]
    for above, failed, after in islice(pages, _PAGES_SEARCHED):
        nodes = parent.children(
            above, failed=failed, after=after, limit=_NODES_OF_A_PAGE, detail="none"
        )
        for node in nodes:
            if node.child_run_id == run_id:
                return node
            if node.children and (node.failed_children or node.state == "FAILED"):
                pages.append((node.id, bool(node.failed_children), None))
        if len(nodes) == _NODES_OF_A_PAGE:
            pages.append((above, failed, nodes[-1].id))
    raise InvalidStateError(
        f"{run_id!r} is not among the first failed nodes of {parent.id!r}. Mark its node from "
        "Python or the command line, by its path from the root run."
    )
