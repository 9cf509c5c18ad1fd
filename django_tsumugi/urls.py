"""The REST API. A project mounts it with ``path("api/", include("django_tsumugi.urls"))``."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import HttpRequest
from django.urls import path

from django_tsumugi.rest import many, overview, runs, schedules  # noqa: F401 (they add routes)
from django_tsumugi.rest.base import api
from django_tsumugi.web import outside_transactions

urlpatterns: list[Any] = api.urls[0]
app_name = "django_tsumugi"

# A run's id and an event's name may both hold slashes and colons, so `runs/a/events/b:c` is either
# the run `a/events/b:c` or an event for `a`. These routes read it the second way.
_SECOND_READINGS = [
    path(route.replace("<tsumugi_run:", "<str:"), pattern.callback)
    for pattern in urlpatterns
    if "<tsumugi_run:" in (route := str(pattern.pattern)) and "<path:" in route
]


def _or_second_reading(view: Callable[..., Any]) -> Callable[..., Any]:
    """Django picks a route by the path alone, though only the method tells the readings apart."""

    @wraps(view)
    def call(request: HttpRequest, **parameters: Any) -> Any:
        response = view(request, **parameters)
        if response.status_code == 405 and "/" in (run_id := parameters.get("run_id", "")):
            address = request.path_info[request.path_info.index(f"runs/{run_id}") :]
            for reading in _SECOND_READINGS:
                if match := reading.resolve(address):
                    second = match.func(request, **match.kwargs)
                    return response if second.status_code == 405 else second
        return response

    return call


# They also take the paths that have no first reading.
urlpatterns += [path(str(each.pattern), each.callback) for each in _SECOND_READINGS]
for pattern in urlpatterns:
    pattern.callback = outside_transactions(_or_second_reading(pattern.callback))
    # LoginRequiredMiddleware would turn away callers with a token, and each route guards itself.
    # This is all that `login_not_required` does, which Django 4.2 and 5.0 lack.
    pattern.callback.login_required = False
