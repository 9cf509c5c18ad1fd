"""The actions. A GET asks for confirmation; a POST acts, and leaves an entry in the admin's log."""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import ADDITION, CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse

from celery_tsumugi import InvalidStateError, NotFoundError, Run, TsumugiError
from celery_tsumugi.plain import plain_text
from django_tsumugi import models
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages import forms, listing
from django_tsumugi.pages.base import Page, link
from django_tsumugi.web import UNAVAILABLE, declared, may, status_of

Reply = Page | HttpResponse

_CANCELLING = "Nodes that have not started never will. Running ones are asked to stop."
_RESUMING = "Completed nodes are kept. The others get a new set of attempts."
_BULK = {"cancel": ("Cancelled", _CANCELLING), "resume": ("Resumed", _RESUMING)}


def choose_flow(request: HttpRequest) -> Page:
    return Page("choose", "Start a run", names=sorted(get_tsumugi().flows))


def start(request: HttpRequest, flow: str) -> Reply:
    target = declared(flow)
    form = forms.StartForm(_posted(request), target.input_schema())

    def act() -> str:
        run_id, group = (form.cleaned_data[name] or None for name in ("_id", "_group"))
        run = target.start(form.input(), id=run_id, group=group, if_exists="raise")
        return _started(request, run, "Started")

    return _confirm(request, form, act, "Start", flow, link(request, "run_add"))


def run_schedule(request: HttpRequest, flow: str, schedule_id: str) -> Reply:
    target = declared(flow)
    if schedule_id not in (schedule.id for schedule in target.schedules()):
        raise NotFoundError(f"{flow!r} has no schedule {schedule_id!r}")

    def act() -> str:
        run = target.run_schedule(schedule_id)
        return _started(request, run, f"Started from the schedule {schedule_id}")

    note = "This starts one extra run now. The next firing stays as it is."
    form, back = forms.ActionForm(_posted(request)), link(request, "schedule_changelist")
    return _confirm(request, form, act, "Run", f"the schedule {schedule_id} of {flow}", back, note)


def cancel(request: HttpRequest, run_id: str) -> Reply:
    run, form = get_tsumugi().run(run_id), forms.CancelForm(_posted(request))

    def act() -> None:
        run.cancel(form.cleaned_data["grace"])
        _record(request, run.id, "Cancelled")

    back = link(request, "run_detail", run.id)
    return _confirm(request, form, act, "Cancel", run.id, back, _CANCELLING)


def resume(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    form = forms.ResumeForm(_posted(request), run.graph, initial=request.GET.dict())

    def act() -> None:
        node = form.cleaned_data["from_node"] or None
        run.resume(node)
        _record(request, run.id, f"Resumed from {node}" if node else "Resumed")

    back = link(request, "run_detail", run.id)
    return _confirm(request, form, act, "Resume", run.id, back, _RESUMING)


def send(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    form = forms.SendForm(_posted(request), initial={"name": request.GET.get("name")})

    def act() -> None:
        run.send(form.cleaned_data["name"], form.cleaned_data["value"])
        _record(request, run.id, f"Sent the event {form.cleaned_data['name']}")

    note = "The value is kept until the run asks for it. Each name takes one value."
    back = link(request, "run_detail", run.id)
    return _confirm(request, form, act, "Send", f"an event to {run.id}", back, note)


def pause(request: HttpRequest, name: str) -> Reply:
    def act() -> None:
        get_tsumugi().pause(name)
        _record(request, name, "Paused", model=models.Limit)

    note = "None of its nodes starts until it is unpaused. Running ones go on."
    form, back = forms.ActionForm(_posted(request)), link(request, "limit_changelist")
    return _confirm(request, form, act, "Pause", name, back, note)


def unpause(request: HttpRequest, name: str) -> Reply:
    def act() -> None:
        get_tsumugi().unpause(name)
        _record(request, name, "Unpaused", model=models.Limit)

    form, back = forms.ActionForm(_posted(request)), link(request, "limit_changelist")
    return _confirm(request, form, act, "Unpause", name, back, "Its waiting nodes start.")


def bulk(request: HttpRequest) -> Reply:
    action, run_ids = request.POST.get("action", ""), request.POST.getlist("run")
    back = f"{link(request, 'run_changelist')}?{request.GET.urlencode()}".removesuffix("?")
    if action not in _BULK or not 0 < len(run_ids) <= listing.PAGE:
        messages.warning(request, f"Choose an action, and 1 to {listing.PAGE} runs.")
        return HttpResponseRedirect(back)
    done, note = _BULK[action]
    if "confirmed" not in request.POST:
        verb = action.capitalize()
        context: dict[str, Any] = {"action": action, "run_ids": run_ids, "back": back}
        return Page("confirm", f"{verb} these runs", verb=verb, note=note, **context)
    count = 0
    for run_id in run_ids:
        try:
            getattr(get_tsumugi().run(run_id), action)()
        except (InvalidStateError, NotFoundError) as error:
            messages.warning(request, plain_text(str(error)))
        else:
            _log(request, run_id, done, CHANGE, models.Run)
            count += 1
    if count:
        messages.success(request, f"{done} {count} of {len(run_ids)}.")
    return HttpResponseRedirect(back)


def _posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def _confirm(
    request: HttpRequest,
    form: forms.ActionForm,
    act: Callable[[], str | None],
    verb: str,
    subject: str,
    back: str,
    note: str = "",
) -> Reply:
    """``act`` may give the address to go on to, in place of ``back``."""
    if form.is_valid():
        try:
            return HttpResponseRedirect(act() or back)
        except TsumugiError as error:
            if status_of(error) == UNAVAILABLE:
                raise
            form.refuse(error)
    return Page("confirm", f"{verb} {subject}", form=form, verb=verb, back=back, note=note)


def _started(request: HttpRequest, run: Run[Any], what: str) -> str:
    _record(request, run.id, what, ADDITION)
    if may(request, "view"):
        return link(request, "run_detail", run.id)
    return reverse("admin:index", current_app=request.current_app)


def _record(
    request: HttpRequest, name: str, what: str, flag: int = CHANGE, model: type[Model] = models.Run
) -> None:
    _log(request, name, what, flag, model)
    messages.success(request, plain_text(f"{what}: {name}"))


def _log(request: HttpRequest, name: str, what: str, flag: int, model: type[Model]) -> None:
    """Never the input or an event's value, which may hold secrets."""
    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=ContentType.objects.get_for_model(model),
        object_id=name,
        object_repr=name[:200],
        action_flag=flag,
        change_message=plain_text(what),
    )
