"""Wraps every page: checks the permission, adds the admin's context, and renders our errors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.text import capfirst
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables

from celery_tsumugi import StoreUnavailableError, TsumugiError, acting_as
from django_tsumugi.web import UNAVAILABLE, Verb, may, name_of, outside_transactions, status_of


class Page:
    def __init__(self, template: str, title: str, *, code: int = 200, **context: Any) -> None:
        self.template = f"django_tsumugi/{template}.html"
        self.code = code
        self.context = {"title": title, **context}


View = Callable[..., Page | HttpResponse]


def link(request: HttpRequest, name: str, *args: str) -> str:
    """Within the admin site that serves the request."""
    return reverse(f"admin:django_tsumugi_{name}", args=args, current_app=request.current_app)


def as_admin_view(site: AdminSite, opts: Any, verb: Verb, view: View) -> Callable[..., Any]:
    @sensitive_post_parameters()
    @sensitive_variables()
    def serve(request: HttpRequest, **parameters: str) -> HttpResponse:
        if not may(request, verb):
            raise PermissionDenied
        request.current_app = site.name
        try:
            with acting_as(name_of(request)):
                page = view(request, **parameters)
        except TsumugiError as error:
            page = _problem(error)
        if not isinstance(page, Page):
            return page
        section_url = link(request, f"{opts.model_name}_changelist")
        context = {
            **site.each_context(request),
            "opts": opts,
            "subtitle": None,
            "section_url": section_url,
            "crumbs": [*_crumbs(request, opts, section_url), *page.context.get("parents", ())],
            "may_add": may(request, "add"),
            "may_change": may(request, "change"),
            **page.context,
        }
        if "X-Tsumugi-Update" in request.headers:
            # Showing a message uses it up, and it is meant for another tab.
            context["messages"] = ()
        html = render_to_string(page.template, context, request)
        # Stored text may hold lone surrogates.
        return HttpResponse(html.encode(errors="backslashreplace"), status=page.code)

    return outside_transactions(site.admin_view(serve))


def _crumbs(request: HttpRequest, opts: Any, section_url: str) -> Iterator[tuple[Any, str]]:
    in_site = partial(reverse, current_app=request.current_app)
    yield "Home", in_site("admin:index")
    yield opts.app_config.verbose_name, in_site("admin:app_list", args=[opts.app_label])
    if request.path != section_url and may(request, "view"):
        yield capfirst(opts.verbose_name_plural), section_url


def _problem(error: TsumugiError) -> Page:
    code, outage = status_of(error), isinstance(error, StoreUnavailableError)
    titles = {404: "Not found", UNAVAILABLE: "Tsumugi is not set up correctly"}
    title = "The store is unavailable" if outage else titles.get(code, "That cannot be done")
    return Page("problem", title, code=code, problem=str(error), outage=outage)
