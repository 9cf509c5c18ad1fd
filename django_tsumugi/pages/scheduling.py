"""The actions on a schedule."""

from datetime import datetime
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from django.contrib.admin.models import ADDITION
from django.core import signing
from django.http import HttpRequest
from django.utils import timezone

from django_tsumugi import models
from django_tsumugi.pages import forms, once
from django_tsumugi.pages.base import Page, link
from django_tsumugi.pages.bulk import read_signed
from django_tsumugi.pages.confirming import (
    OutdatedError,
    Reply,
    confirm,
    link_if_allowed,
    posted,
    record,
    started,
)
from django_tsumugi.web import declared, schedule_of


def run_now(request: HttpRequest, flow: str, schedule_id: str) -> Reply:
    target = declared(flow)
    schedule_of(target, schedule_id)

    def act() -> str:
        run = target.run_schedule(schedule_id, suffix=once.key_of(request))
        return started(request, run, f"Started from the schedule {schedule_id}")

    note = "This starts one extra run now. The next firing stays as it is."
    form, back = forms.ActionForm(posted(request)), link(request, "schedule_changelist")
    return confirm(request, form, act, "Run", _name(flow, schedule_id), back, note=note)


def set_paused(request: HttpRequest, flow: str, schedule_id: str, *, paused: bool) -> Reply:
    target, back = declared(flow), link(request, "schedule_changelist")
    schedule_of(target, schedule_id)
    verb, note = "Unpause", "It goes on from its next occurrence. A backfill runs those it missed."
    if paused:
        verb, note = "Pause", "It starts no runs until it is unpaused, even after a deploy."

    def act() -> str:
        if not (target.pause_schedule if paused else target.unpause_schedule)(schedule_id):
            raise OutdatedError(f"nothing was done, since it is already {verb.lower()}d.")
        record(request, f"{flow}:{schedule_id}", f"{verb}d", models.Schedule)
        return back

    form = forms.ActionForm(posted(request))
    return confirm(request, form, act, verb, _name(flow, schedule_id), back, note=note)


def backfill(request: HttpRequest, flow: str, schedule_id: str) -> Reply:
    target, back = declared(flow), link(request, "schedule_changelist")
    schedule = schedule_of(target, schedule_id)
    query = urlencode({"flow": flow, "group": schedule.group})
    runs = link_if_allowed(request, f"{link(request, 'run_changelist')}?{query}")
    if signed := request.POST.get("tally") or request.GET.get("tally"):
        return _go_on(request, flow, schedule_id, signed, runs)

    def act() -> str:
        start, end = form.cleaned_data["start"], form.cleaned_data["end"]
        piece = target.backfill_piece(schedule_id, start, end)
        what = f"Backfilled {len(piece.done):,} run{'s' * (len(piece.done) != 1)}"
        what = "Began a backfill" if piece.next else what
        record(request, f"{flow}:{schedule_id}", what, models.Schedule, ADDITION)
        if piece.next is None:
            return runs
        tally = start.isoformat(), end.isoformat(), piece.next, len(piece.done)
        rest = signing.dumps(tally, salt=_salt(flow, schedule_id))
        return f"{link(request, 'schedule_backfill', flow, schedule_id)}?tally={rest}"

    note = (
        f"This starts a run for each past occurrence of {schedule.cron} in the range that has "
        "none, oldest first. An occurrence whose run is no longer kept runs again."
    )
    with timezone.override(ZoneInfo(schedule.tz)):
        form = forms.BackfillForm(posted(request))
        return confirm(request, form, act, "Backfill", _name(flow, schedule_id), back, note=note)


def _go_on(request: HttpRequest, flow: str, schedule_id: str, signed: str, runs: str) -> Page:
    """The rest of a long backfill goes a piece for each request, as an action on many runs does."""
    salt = _salt(flow, schedule_id)
    start, end, cursor, started = read_signed(signed, salt)
    if request.method == "POST":
        span = map(datetime.fromisoformat, (start, end))
        piece = declared(flow).backfill_piece(schedule_id, *span, cursor=cursor)
        cursor, started = piece.next, started + len(piece.done)
    rest = cursor and signing.dumps((start, end, cursor, started), salt=salt)
    title = f"Backfill {_name(flow, schedule_id)}"
    return Page("backfilling", title, started=started, signed=rest, back=runs)


def _salt(flow: str, schedule_id: str) -> str:
    return f"{__name__} {flow}:{schedule_id}"


def _name(flow: str, schedule_id: str) -> str:
    return f"the schedule {schedule_id} of {flow}"
