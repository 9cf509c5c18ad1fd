"""The dashboard's admin site, and its one way in."""

from collections.abc import Callable

from django.conf import settings
from django.contrib import admin, auth
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, HttpResponseForbidden
from django.shortcuts import redirect
from django.urls import path
from django.utils.crypto import constant_time_compare

from django_tsumugi import admin as pages
from django_tsumugi import models

Handler = Callable[[HttpRequest], HttpResponse]

site = admin.AdminSite(name="dashboard")
site.site_header = site.site_title = "Tsumugi"
site.site_url = None
site.register(models.Overview, pages.OverviewAdmin)
site.register(models.Run, pages.RunAdmin)
site.register(models.Flow, pages.FlowAdmin)
site.register(models.Schedule, pages.ScheduleAdmin)
site.register(models.Limit, pages.LimitAdmin)
site.register(models.Action, pages.ActionAdmin)

urlpatterns = [path("", site.urls)]


def token_gate(get_response: Handler) -> Handler:
    operator = User.objects.create_superuser("operator")

    def gate(request: HttpRequest) -> HttpResponse:
        if constant_time_compare(request.GET.get("token", ""), settings.DASHBOARD_TOKEN):
            auth.login(request, operator)
            # This also takes the token out of the address bar.
            return redirect("dashboard:django_tsumugi_overview_changelist")
        if not request.user.is_authenticated:
            return HttpResponseForbidden("Open the address that the dashboard printed.")
        return get_response(request)

    return gate
