"""The REST API. A project mounts it with ``path("api/", include("django_tsumugi.urls"))``."""

from functools import partial, update_wrapper
from typing import Any

from django_tsumugi.rest import many, overview, runs, schedules  # noqa: F401 (they add routes)
from django_tsumugi.rest.base import api
from django_tsumugi.web import outside_transactions

urlpatterns: list[Any] = api.urls[0]
app_name = "django_tsumugi"

for pattern in urlpatterns:
    # In older releases of ninja the views are bound methods, which take no attributes.
    view = update_wrapper(partial(pattern.callback), pattern.callback)
    pattern.callback = outside_transactions(view)
    # LoginRequiredMiddleware would turn away callers with a token, and each route guards itself.
    # This is all that `login_not_required` does, which Django 4.2 and 5.0 lack.
    pattern.callback.login_required = False
