"""The pages that start, cancel and delete a run, send to it, and pause a task."""

from django.contrib.admin.models import DELETION
from django.http import HttpRequest

from django_tsumugi import models
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages import forms, once
from django_tsumugi.pages.base import Page, link
from django_tsumugi.pages.confirming import (
    OutdatedError,
    Reply,
    change_run,
    confirm,
    posted,
    record,
    seen,
    started,
)
from django_tsumugi.pages.input_forms import StartForm, other_way
from django_tsumugi.web import checking_input, declared

CANCELLING = "Nodes that have not started never will. Running ones are asked to stop."
DELETING = "Inputs, results, logs and subflows are erased. This cannot be undone."


def choose_flow(request: HttpRequest) -> Page:
    return Page("choose", "Start a run", names=sorted(get_tsumugi().flows))


def start(request: HttpRequest, flow: str) -> Reply:
    target = declared(flow)
    as_json, other = other_way(request)
    form = StartForm(posted(request), target.input_schema(), as_json=as_json)

    def act() -> str:
        typed_id, group, tags = (form.cleaned_data[n] or None for n in ("_id", "_group", "_tags"))
        # With the form's key as its id, a start that an outage left in doubt can be posted again.
        with checking_input(target, form.input()):
            run = target.start(
                form.input(),
                id=typed_id or once.key_of(request),
                group=group,
                tags=tags,
                if_exists="raise" if typed_id else "return",
            )
        return started(request, run, "Started")

    return confirm(request, form, act, "Start", flow, link(request, "run_add"), other=other)


def cancel(request: HttpRequest, run_id: str) -> Reply:
    run, form = get_tsumugi().run(run_id), forms.CancelForm(posted(request))

    def act(revision: str) -> str:
        terminate = form.cleaned_data["terminate"]
        run.cancel(form.cleaned_data["grace"], terminate=terminate, if_revision=revision)
        return "Terminated" if terminate else "Cancelled"

    return change_run(request, run, form, act, "Cancel", run.id, note=CANCELLING)


def delete(request: HttpRequest, run_id: str) -> Reply:
    form, runs = forms.ActionForm(posted(request)), link(request, "run_changelist")

    def act() -> str:
        # Found only here, since a second click comes when the run is gone.
        run = get_tsumugi().run(run_id)
        run.delete(wait=False, if_revision=request.POST.get("revision", ""))
        record(request, run.id, "Deleted", flag=DELETION)
        return runs

    status = None if form.is_bound else get_tsumugi().run(run_id).status(detail="none")
    context = {"run": status, "revision": seen(request, status.revision if status else "")}
    back = link(request, "run_detail", run_id)
    return confirm(request, form, act, "Delete", run_id, back, note=DELETING, **context)


def send(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    awaited = run.awaited()
    form = forms.SendForm(
        posted(request), awaited.events, awaited.later_events, request.GET.get("name")
    )

    def act(revision: str) -> str:
        run.send(form.cleaned_data["name"], form.cleaned_data["value"], if_revision=revision)
        return f"Sent the event {form.cleaned_data['name']}"

    note = "The value is kept until the run asks for it. Each name takes one value."
    return change_run(request, run, form, act, "Send", f"an event to {run.id}", note=note)


def post(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    form = forms.PostForm(posted(request), run.awaited().topics)

    def act(revision: str) -> str:
        topic, value = form.cleaned_data["topic"], form.cleaned_data["value"]
        # With the form's key as its id, a post that an outage left in doubt can be made again.
        run.post(topic, value, id=once.key_of(request), if_revision=revision)
        return f"Posted a message of {topic}"

    note = "The message is queued until a step receives it."
    return change_run(request, run, form, act, "Post", f"a message to {run.id}", note=note)


def pause(request: HttpRequest, name: str) -> Reply:
    form, back = forms.ActionForm(posted(request)), link(request, "limit_changelist")

    def act() -> str:
        if not get_tsumugi().pause(name):
            raise OutdatedError(f"nothing was done, since {name!r} is already paused.")
        record(request, name, "Paused", models.Limit)
        return back

    note = "None of its nodes starts until it is unpaused. Running ones go on."
    return confirm(request, form, act, "Pause", name, back, note=note)


def unpause(request: HttpRequest, name: str) -> Reply:
    form, back = forms.ActionForm(posted(request)), link(request, "limit_changelist")
    revision = seen(request, get_tsumugi().pause_revisions().get(name, "none"))

    def act() -> str:
        if not get_tsumugi().unpause(name, if_revision=revision):
            raise OutdatedError(
                f"nothing was done, since the pause of {name!r} has changed since you saw it."
            )
        record(request, name, "Unpaused", models.Limit)
        return back

    note = "Its waiting nodes start."
    return confirm(request, form, act, "Unpause", name, back, note=note, revision=revision)
