"""What the actions share. A GET asks for confirmation; a POST acts, and says what it has done.

A form acts once. One that changes a run also carries the revision that its page showed, from the
link that led to it, and is refused if that is out of date.
"""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import ADDITION, CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.text import capfirst

from celery_tsumugi import (
    InvalidStateError,
    Run,
    RunChangedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.plain import plain_text
from django_tsumugi import models
from django_tsumugi.pages import forms, once
from django_tsumugi.pages.base import Page, link
from django_tsumugi.web import UNAVAILABLE, may, status_of

Reply = Page | HttpResponse

_IN_DOUBT = (
    "The store is unavailable, so this may or may not have taken effect. "
    "Submit it again, unchanged, once the store is back."
)


class OutdatedError(InvalidStateError):
    """What a form was shown for has changed, so it could only be refused again."""


def posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def change_run(
    request: HttpRequest,
    run: Run[Any],
    form: forms.ActionForm,
    change: Callable[[str], str],
    verb: str,
    subject: str,
    *,
    then: str | None = None,
    **context: Any,
) -> Reply:
    """``change`` takes the revision that the user saw, and gives the text for the log."""
    status, back = run.status(detail="none"), link(request, "run_detail", run.id)
    revision = seen(request, status.revision)
    if revision != status.revision and not form.is_bound:
        why = f"The run has changed since you saw it. It is now {status.state}."
        return _refuse(request, why, back)

    def act() -> str:
        record(request, run.id, change(revision))
        return then or back

    return confirm(
        request, form, act, verb, subject, back, revision=revision, run=status, **context
    )


def seen(request: HttpRequest, current: str) -> str:
    """The revision that the user saw. One who typed the address sees the current one."""
    return request.POST.get("revision") or request.GET.get("revision") or current


def confirm(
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
        except (RunChangedError, OutdatedError) as error:
            if not form.holds_text:
                return _refuse(request, sentence(error), back)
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


def sentence(error: TsumugiError | str) -> str:
    return str(capfirst(plain_text(str(error))))


def started(request: HttpRequest, run: Run[Any], what: str) -> str:
    record(request, run.id, what, flag=ADDITION)
    return link_if_allowed(request, link(request, "run_detail", run.id))


def link_if_allowed(request: HttpRequest, url: str) -> str:
    """Who may start a run need not be allowed to view one."""
    return url if may(request, "view") else reverse("admin:index", current_app=request.current_app)


def record(
    request: HttpRequest, name: str, what: str, model: type[Model] = models.Run, flag: int = CHANGE
) -> None:
    add_to_recent_actions(request, name, what, model, flag)
    messages.success(request, plain_text(f"{what}: {name}"))


def add_to_recent_actions(
    request: HttpRequest, name: str, what: str, model: type[Model] = models.Run, flag: int = CHANGE
) -> None:
    """Never the input, nor the value of an event or a message, which may hold secrets."""
    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=ContentType.objects.get_for_model(model),
        object_id=name,
        object_repr=name[:200],
        action_flag=flag,
        change_message=plain_text(what),
    )
