"""Acts on many runs: on those that are ticked in the list, or on all that match its filters.

"All that match" goes a piece for each request, so no web process is held up. Between requests the
page carries a signed `_Tally`. Its ``as_of`` limits the action to the runs that were counted, and
makes a piece that is posted twice harmless.
"""

from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION
from django.core import signing
from django.http import HttpRequest, HttpResponseRedirect

from celery_tsumugi import InvalidStateError, NotFoundError, Progress, RunState
from celery_tsumugi.plain import shortened
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages import forms
from django_tsumugi.pages.actions import CANCELLING, DELETING
from django_tsumugi.pages.base import Page, link
from django_tsumugi.pages.confirming import Reply, add_to_recent_actions, confirm, sentence
from django_tsumugi.pages.listing import RUNS, FilterForm

_RESUMING = "What has not completed runs again, and so do nodes with the trigger “finally”."
_ACTIONS = {
    "resume": ("Resumed", _RESUMING),
    "cancel": ("Cancelled", CANCELLING),
    "delete": ("Deleted", DELETING),
}
_REASONS_SHOWN = 20
_TALLY_LIFE = 86400


@dataclass
class _Tally:
    as_of: str
    # Too many to count at once are at least `counted`, and at most `total`.
    counted: int
    total: int
    cursor: str | None = None
    done: int = 0
    refused: int = 0
    reasons: list[str] = field(default_factory=list)

    def add(self, piece: Progress) -> None:
        self.cursor = piece.next
        self.done += len(piece.done)
        self.refused += len(piece.refused)
        reasons = (shortened(sentence(reason), 400) for reason in piece.refused.values())
        self.reasons = [*self.reasons, *reasons][:_REASONS_SHOWN]


def selected(request: HttpRequest) -> Reply:
    action, run_ids = request.POST.get("action", ""), request.POST.getlist("run")
    back = _list_address(request)
    if action not in _ACTIONS or not 0 < len(run_ids) <= RUNS:
        messages.warning(request, f"Choose an action, and 1 to {RUNS} runs.")
        return HttpResponseRedirect(back)
    done, note = _ACTIONS[action]
    options, flag = ({"wait": False}, DELETION) if action == "delete" else ({}, CHANGE)
    # As the list showed them.
    revisions = {run_id: request.POST.get(f"revision of {run_id}", "") for run_id in run_ids}

    def act() -> str:
        count = 0
        for run_id, revision in revisions.items():
            try:
                getattr(get_tsumugi().run(run_id), action)(if_revision=revision, **options)
            except (InvalidStateError, NotFoundError) as error:
                messages.warning(request, sentence(error))
            else:
                add_to_recent_actions(request, run_id, done, flag=flag)
                count += 1
        if count:
            messages.success(request, f"{done} {count} of {len(revisions)}.")
        return back

    form = forms.ActionForm(request.POST if "confirmed" in request.POST else None)
    context = {"note": note, "action": action, "selected": revisions.items()}
    return confirm(request, form, act, action.capitalize(), "these runs", back, **context)


def matching(request: HttpRequest, action: str) -> Page:
    if action not in _ACTIONS:
        raise NotFoundError(f"no action {action!r}; there are {', '.join(_ACTIONS)}")
    form = FilterForm(request.GET)
    filters, described = form.filters(), form.described()
    if action == "resume" and not form.cleaned_data["state"]:
        filters["state"] = RunState.FAILED
        described.append(("State", RunState.FAILED))
    # So that a tally serves only for the action and the filters that it was counted for.
    salt = f"{__name__} {action} {described!r}"
    if has_begun := request.method == "POST":
        tally = _read_tally(request.POST.get("tally", ""), salt)
        selection = get_tsumugi().select(as_of=datetime.fromisoformat(tally.as_of), **filters)
        tally.add(getattr(selection, action)(cursor=tally.cursor))
    else:
        selection = get_tsumugi().select(**filters)
        count = selection.count()
        tally = _Tally(selection.as_of.isoformat(), count.count, count.at_most)
    done, note = _ACTIONS[action]
    context: dict[str, Any] = {"verb": action.capitalize(), "done": done, "note": note}
    return Page(
        "matching",
        f"{action.capitalize()} all runs that match",
        described=described,
        tally=tally,
        handled=tally.done + tally.refused,
        signed=signing.dumps(asdict(tally), salt=salt, compress=True),
        has_begun=has_begun,
        has_more=bool(tally.cursor if has_begun else tally.total),
        back=_list_address(request),
        **context,
    )


def _read_tally(signed: str, salt: str) -> _Tally:
    try:
        return _Tally(**signing.loads(signed, salt=salt, max_age=_TALLY_LIFE))
    except signing.BadSignature:
        raise InvalidStateError(
            "the page was out of date, so nothing more was done. Open it again from the list."
        ) from None


def _list_address(request: HttpRequest) -> str:
    return f"{link(request, 'run_changelist')}?{request.GET.urlencode()}".removesuffix("?")
