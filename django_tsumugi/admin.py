"""Mounts the pages in an admin site. Each route names the permission that it needs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from django.contrib import admin
from django.http import HttpRequest
from django.urls import URLPattern, path

from django_tsumugi import models
from django_tsumugi.pages import (
    actions,
    bulk,
    catalog,
    listing,
    overview,
    repairs,
    runs,
    scheduling,
)
from django_tsumugi.pages.base import View, as_admin_view
from django_tsumugi.web import Verb, may


class PagesAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    routes: ClassVar[Sequence[tuple[str, str, Verb, View]]]

    def get_urls(self) -> list[URLPattern]:
        return [
            path(
                route,
                as_admin_view(self.admin_site, self.opts, verb, view),
                name=f"django_tsumugi_{self.opts.model_name}_{name}",
            )
            for route, name, verb, view in self.routes
        ]

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, "view")

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(models.Overview)
class OverviewAdmin(PagesAdmin):
    routes = [("", "changelist", "view", overview.overview)]


@admin.register(models.Run)
class RunAdmin(PagesAdmin):
    # The widest route comes last.
    routes = [
        ("", "changelist", "view", listing.run_list),
        ("add/", "add", "add", actions.choose_flow),
        ("add/<flow>/", "start", "add", actions.start),
        ("bulk/", "bulk", "change", bulk.selected),
        ("matching/<action>/", "matching", "change", bulk.matching),
        ("<tsumugi_run:run_id>/node/<node_id>/", "node", "view", runs.node),
        ("<tsumugi_run:run_id>/node/<node_id>/complete/", "complete", "change", repairs.complete),
        ("<tsumugi_run:run_id>/cancel/", "cancel", "change", actions.cancel),
        ("<tsumugi_run:run_id>/resume/", "resume", "change", repairs.resume),
        ("<tsumugi_run:run_id>/correct/", "correct", "change", repairs.correct),
        ("<tsumugi_run:run_id>/delete/", "erase", "change", actions.delete),
        ("<tsumugi_run:run_id>/send/", "send", "change", actions.send),
        ("<tsumugi_run:run_id>/post/", "post", "change", actions.post),
        ("<path:object_id>/change/", "change", "view", runs.from_log_entry),
        ("<tsumugi_run:run_id>/", "detail", "view", runs.run),
    ]


@admin.register(models.Flow)
class FlowAdmin(PagesAdmin):
    routes = [
        ("", "changelist", "view", catalog.flows),
        ("<name>/", "detail", "view", catalog.flow),
    ]


@admin.register(models.Schedule)
class ScheduleAdmin(PagesAdmin):
    routes = [
        ("", "changelist", "view", catalog.schedules),
        ("<flow>/<schedule_id>/run/", "run", "add", scheduling.run_now),
        ("<flow>/<schedule_id>/backfill/", "backfill", "add", scheduling.backfill),
        (
            "<flow>/<schedule_id>/pause/",
            "pause",
            "change",
            partial(scheduling.set_paused, paused=True),
        ),
        (
            "<flow>/<schedule_id>/unpause/",
            "unpause",
            "change",
            partial(scheduling.set_paused, paused=False),
        ),
    ]


@admin.register(models.Limit)
class LimitAdmin(PagesAdmin):
    routes = [
        ("", "changelist", "view", catalog.limits),
        ("<path:name>/pause/", "pause", "change", actions.pause),
        ("<path:name>/unpause/", "unpause", "change", actions.unpause),
    ]


@admin.register(models.Action)
class ActionAdmin(PagesAdmin):
    routes = [("", "changelist", "view", overview.actions)]
