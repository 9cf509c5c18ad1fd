"""The actions on a schedule."""

from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from django.contrib.admin.models import ADDITION
from django.http import HttpRequest
from django.utils import timezone

from django_tsumugi import models
from django_tsumugi.pages import forms, once
from django_tsumugi.pages.base import link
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

    def act() -> str:
        runs = target.backfill(schedule_id, form.cleaned_data["start"], form.cleaned_data["end"])
        what = f"Backfilled {len(runs):,} run{'s' * (len(runs) != 1)}"
        record(request, f"{flow}:{schedule_id}", what, models.Schedule, ADDITION)
        query = urlencode({"flow": flow, "group": schedule.group})
        return link_if_allowed(request, f"{link(request, 'run_changelist')}?{query}")

    note = (
        f"This starts a run for each past occurrence of {schedule.cron} in the range that has "
        "none, oldest first. An occurrence whose run is no longer kept runs again."
    )
    with timezone.override(ZoneInfo(schedule.tz)):
        form = forms.BackfillForm(posted(request))
        return confirm(request, form, act, "Backfill", _name(flow, schedule_id), back, note=note)


def _name(flow: str, schedule_id: str) -> str:
    return f"the schedule {schedule_id} of {flow}"
