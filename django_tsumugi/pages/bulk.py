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

from celery_tsumugi import InvalidInputError, InvalidStateError, NotFoundError, Progress
from celery_tsumugi.plain import shortened
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages import forms
from django_tsumugi.pages.actions import CANCELLING, DELETING
from django_tsumugi.pages.base import Page, link
from django_tsumugi.pages.confirming import Reply, add_to_recent_actions, confirm, posted, sentence
from django_tsumugi.pages.listing import RUNS, FilterForm

_RESUMING = "What has not completed runs again, and so do nodes with the trigger “finally”."
_ACTIONS = {
    "resume": ("Resumed", _RESUMING),
    "cancel": ("Cancelled", CANCELLING),
    "delete": ("Deleted", DELETING),
}
_STATES_TAKEN = {"resume": "failed", "cancel": "unfinished", "delete": "finished"}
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
    # Chosen with the first piece, and the same for all.
    options: dict[str, Any] | None = None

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
    fixed, flag = ({"wait": False}, DELETION) if action == "delete" else ({}, CHANGE)
    form = _options_form(action, request.POST if "confirmed" in request.POST else None)
    # As the list showed them.
    revisions = {run_id: request.POST.get(f"revision of {run_id}", "") for run_id in run_ids}

    def act() -> str:
        count, options = 0, form.cleaned_data | fixed
        what = "Terminated" if options.get("terminate") else done
        for run_id, revision in revisions.items():
            try:
                getattr(get_tsumugi().run(run_id), action)(if_revision=revision, **options)
            except (InvalidStateError, NotFoundError) as error:
                messages.warning(request, sentence(error))
            else:
                add_to_recent_actions(request, run_id, what, flag=flag)
                count += 1
        if count:
            messages.success(request, f"{what} {count} of {len(revisions)}.")
        return back

    context = {"note": note, "action": action, "selected": revisions.items()}
    return confirm(request, form, act, action.capitalize(), "these runs", back, **context)


def matching(request: HttpRequest, action: str) -> Page:
    if action not in _ACTIONS:
        raise NotFoundError(f"no action {action!r}; there are {', '.join(_ACTIONS)}")
    form = FilterForm(request.GET)
    if unknown := sorted(request.GET.keys() - {*form.fields, "before"}):
        # To pass over a misspelt filter would be to act on more runs than were meant.
        raise InvalidInputError(f"no filter {unknown[0]!r}; there are {', '.join(form.fields)}")
    filters, described = form.filters(), form.described()
    # So that a tally serves only for the action and the filters that it was counted for.
    salt = f"{__name__} {action} {described!r}"
    choices = _options_form(action, posted(request))
    if request.method == "POST":
        tally = _Tally(**read_signed(request.POST.get("tally", ""), salt))
        selection = get_tsumugi().select(as_of=datetime.fromisoformat(tally.as_of), **filters)
        if tally.options is None and choices.is_valid():
            tally.options = choices.cleaned_data
        if tally.options is not None:
            tally.add(getattr(selection, action)(cursor=tally.cursor, **tally.options))
    else:
        selection = get_tsumugi().select(**filters)
        count = selection.count(action)
        tally = _Tally(selection.as_of.isoformat(), count.count, count.at_most)
    has_begun, (done, note) = tally.options is not None, _ACTIONS[action]
    if tally.options and tally.options["terminate"]:
        done = "Terminated"
    context: dict[str, Any] = {"verb": action.capitalize(), "done": done, "note": note}
    return Page(
        "matching",
        f"{action.capitalize()} all runs that match",
        described=described,
        taken=None if form.cleaned_data["state"] else _STATES_TAKEN[action],
        choices=choices,
        tally=tally,
        handled=tally.done + tally.refused,
        signed=signing.dumps(asdict(tally), salt=salt, compress=True),
        has_begun=has_begun,
        has_more=bool(tally.cursor if has_begun else tally.total),
        back=_list_address(request),
        **context,
    )


def _options_form(action: str, data: Any) -> forms.ActionForm:
    return (forms.CancelForm if action == "cancel" else forms.ActionForm)(data)


def read_signed(signed: str, salt: str) -> Any:
    try:
        return signing.loads(signed, salt=salt, max_age=_TALLY_LIFE)
    except signing.BadSignature:
        raise InvalidStateError(
            "the page was out of date, so nothing more was done. Open it again from the list."
        ) from None


def _list_address(request: HttpRequest) -> str:
    return f"{link(request, 'run_changelist')}?{request.GET.urlencode()}".removesuffix("?")
