"""The actions. A GET asks for confirmation; a POST acts, and is recorded with who did it.

A form acts once. One that changes something also carries the revision that its page showed, from
the link that led to it, and is refused if that is out of date.
"""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.text import capfirst

from celery_tsumugi import (
    InvalidStateError,
    NotFoundError,
    Run,
    RunChangedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.plain import plain_text
from django_tsumugi import audit, models
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages import forms, once, runs
from django_tsumugi.pages.base import Page, link
from django_tsumugi.pages.start_form import StartForm
from django_tsumugi.web import UNAVAILABLE, checking_input, declared, may, schedule_of, status_of

Reply = Page | HttpResponse

_CANCELLING = "Nodes that have not started never will. Running ones are asked to stop."
_RESUMING = "Completed nodes are kept. The others get a new set of attempts."
_IN_DOUBT = (
    "The store is unavailable, so this may or may not have taken effect. "
    "Submit it again, unchanged, once the store is back."
)
_BULK = {"cancel": ("Cancelled", _CANCELLING), "resume": ("Resumed", _RESUMING)}


class _PauseChangedError(InvalidStateError):
    pass


def choose_flow(request: HttpRequest) -> Page:
    return Page("choose", "Start a run", names=sorted(get_tsumugi().flows))


def start(request: HttpRequest, flow: str) -> Reply:
    target = declared(flow)
    as_json = request.GET.get("as") == "json"
    form = StartForm(_posted(request), target.input_schema(), as_json=as_json)

    def act() -> str:
        typed_id, group = (form.cleaned_data[name] or None for name in ("_id", "_group"))
        # With the form's key as its id, a start that an outage left in doubt can be posted again.
        with checking_input(target, form.input()):
            run = target.start(
                form.input(),
                id=typed_id or once.key_of(request),
                group=group,
                if_exists="raise" if typed_id else "return",
            )
        return _started(request, run, "Started")

    other = ("Use a form", request.path) if as_json else ("Type the input as JSON", "?as=json")
    return _confirm(request, form, act, "Start", flow, link(request, "run_add"), other=other)


def run_schedule(request: HttpRequest, flow: str, schedule_id: str) -> Reply:
    target = declared(flow)
    schedule_of(target, schedule_id)

    def act() -> str:
        run = target.run_schedule(schedule_id, suffix=once.key_of(request))
        return _started(request, run, f"Started from the schedule {schedule_id}")

    note = "This starts one extra run now. The next firing stays as it is."
    form, back = forms.ActionForm(_posted(request)), link(request, "schedule_changelist")
    subject = f"the schedule {schedule_id} of {flow}"
    return _confirm(request, form, act, "Run", subject, back, note=note)


def cancel(request: HttpRequest, run_id: str) -> Reply:
    run, form = get_tsumugi().run(run_id), forms.CancelForm(_posted(request))

    def act(revision: str) -> str:
        run.cancel(form.cleaned_data["grace"], if_revision=revision)
        return "Cancelled"

    return _change_run(request, run, form, act, "Cancel", run.id, _CANCELLING)


def resume(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    form = forms.ResumeForm(_posted(request), run.graph, initial=request.GET.dict())

    def act(revision: str) -> str:
        node = form.cleaned_data["from_node"] or None
        run.resume(node, if_revision=revision)
        return f"Resumed from {node}" if node else "Resumed"

    return _change_run(request, run, form, act, "Resume", run.id, _RESUMING)


def send(request: HttpRequest, run_id: str) -> Reply:
    run = get_tsumugi().run(run_id)
    form = forms.SendForm(_posted(request), initial={"name": request.GET.get("name")})

    def act(revision: str) -> str:
        run.send(form.cleaned_data["name"], form.cleaned_data["value"], if_revision=revision)
        return f"Sent the event {form.cleaned_data['name']}"

    note = "The value is kept until the run asks for it. Each name takes one value."
    return _change_run(request, run, form, act, "Send", f"an event to {run.id}", note)


def post(request: HttpRequest, run_id: str) -> Reply:
    run, form = get_tsumugi().run(run_id), forms.PostForm(_posted(request))

    def act(revision: str) -> str:
        topic, value = form.cleaned_data["topic"], form.cleaned_data["value"]
        # With the form's key as its id, a post that an outage left in doubt can be made again.
        run.post(topic, value, id=once.key_of(request), if_revision=revision)
        return f"Posted a message of {topic}"

    note = "The message is queued until a step receives it."
    return _change_run(request, run, form, act, "Post", f"a message to {run.id}", note)


def pause(request: HttpRequest, name: str) -> Reply:
    form, back = forms.ActionForm(_posted(request)), link(request, "limit_changelist")

    def act() -> str:
        if not get_tsumugi().pause(name):
            raise _PauseChangedError(f"nothing was done, since {name!r} is already paused.")
        _record(request, name, "Paused", models.Limit)
        return back

    note = "None of its nodes starts until it is unpaused. Running ones go on."
    return _confirm(request, form, act, "Pause", name, back, note=note)


def unpause(request: HttpRequest, name: str) -> Reply:
    form, back = forms.ActionForm(_posted(request)), link(request, "limit_changelist")
    seen = _seen(request, get_tsumugi().pause_revisions().get(name, "none"))

    def act() -> str:
        if not get_tsumugi().unpause(name, if_revision=seen):
            raise _PauseChangedError(
                f"nothing was done, since the pause of {name!r} has changed since you saw it."
            )
        _record(request, name, "Unpaused", models.Limit)
        return back

    note = "Its waiting nodes start."
    return _confirm(request, form, act, "Unpause", name, back, note=note, revision=seen)


def bulk(request: HttpRequest) -> Reply:
    action, run_ids = request.POST.get("action", ""), request.POST.getlist("run")
    back = f"{link(request, 'run_changelist')}?{request.GET.urlencode()}".removesuffix("?")
    if action not in _BULK or not 0 < len(run_ids) <= runs.RUNS:
        messages.warning(request, f"Choose an action, and 1 to {runs.RUNS} runs.")
        return HttpResponseRedirect(back)
    done, note = _BULK[action]
    # As the list showed them.
    revisions = {run_id: request.POST.get(f"revision of {run_id}", "") for run_id in run_ids}

    def act() -> str:
        count = 0
        for run_id, revision in revisions.items():
            try:
                run = get_tsumugi().run(run_id)
                getattr(run, action)(if_revision=revision)
            except (InvalidStateError, NotFoundError) as error:
                messages.warning(request, _sentence(error))
            else:
                audit.record_run(request, run, done)
                count += 1
        if count:
            messages.success(request, f"{done} {count} of {len(revisions)}.")
        return back

    form = forms.ActionForm(request.POST if "confirmed" in request.POST else None)
    context = {"note": note, "action": action, "selected": revisions.items()}
    return _confirm(request, form, act, action.capitalize(), "these runs", back, **context)


def _posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def _change_run(
    request: HttpRequest,
    run: Run[Any],
    form: forms.ActionForm,
    change: Callable[[str], str],
    verb: str,
    subject: str,
    note: str,
) -> Reply:
    """``change`` takes the revision that the user saw, and gives the text for the log."""
    status, back = run.status(detail="none"), link(request, "run_detail", run.id)
    seen = _seen(request, status.revision)
    if seen != status.revision and not form.is_bound:
        return _refuse(
            request, f"The run has changed since you saw it. It is now {status.state}.", back
        )

    def act() -> str:
        _record_run(request, run, change(seen))
        return back

    return _confirm(request, form, act, verb, subject, back, note=note, revision=seen, run=status)


def _seen(request: HttpRequest, current: str) -> str:
    """The revision that the user saw. One who typed the address sees the current one."""
    return request.POST.get("revision") or request.GET.get("revision") or current


def _confirm(
    request: HttpRequest,
    form: forms.ActionForm,
    act: Callable[[], str],
    verb: str,
    subject: str,
    back: str,
    **context: Any,
) -> Reply:
    """Shows the form, or performs a valid one. ``act`` returns the address to redirect to."""
    code, token = 200, once.new_token()
    if form.is_valid():
        try:
            return HttpResponseRedirect(once.perform(request, act))
        except (RunChangedError, _PauseChangedError) as error:
            if not form.holds_text:
                return _refuse(request, _sentence(error), back)
            # The page now shows the run as it is, so submitting it again is a new decision.
            context["revision"] = context["run"].revision
            form.refuse(error)
        except StoreUnavailableError:
            # With the same token, so that it has the same key and cannot act twice.
            code, token = UNAVAILABLE, request.POST[once.TOKEN]
            form.add_error(None, _IN_DOUBT)
        except TsumugiError as error:
            if status_of(error) == UNAVAILABLE:
                raise
            form.refuse(error)
    context |= {"form": form, "verb": verb, "back": back, "token": token}
    return Page("confirm", f"{verb} {subject}", code=code, **context)


def _refuse(request: HttpRequest, why: str, back: str) -> HttpResponse:
    messages.error(request, why)
    return HttpResponseRedirect(back)


def _sentence(error: TsumugiError) -> str:
    return str(capfirst(plain_text(str(error))))


def _started(request: HttpRequest, run: Run[Any], what: str) -> str:
    _record_run(request, run, what, audit.ADDITION)
    if may(request, "view"):
        return link(request, "run_detail", run.id)
    return reverse("admin:index", current_app=request.current_app)


def _record(
    request: HttpRequest, name: str, what: str, model: type[Model], flag: int = audit.CHANGE
) -> None:
    audit.record(request, model, name, what, flag)
    messages.success(request, plain_text(f"{what}: {name}"))


def _record_run(request: HttpRequest, run: Run[Any], what: str, flag: int = audit.CHANGE) -> None:
    audit.record_run(request, run, what, flag)
    messages.success(request, plain_text(f"{what}: {run.id}"))
