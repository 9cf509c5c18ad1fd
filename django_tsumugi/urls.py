"""The REST API: ``path("api/", include("django_tsumugi.urls"))``."""

from django.contrib.auth.decorators import login_not_required
from django.urls import URLPattern

from django_tsumugi.rest.routes import api
from django_tsumugi.web import outside_transactions

urlpatterns = api.urls[0]
app_name = "django_tsumugi"

for pattern in urlpatterns:
    if isinstance(pattern, URLPattern):
        # LoginRequiredMiddleware would turn away callers with a token. Each route guards itself.
        pattern.callback = outside_transactions(login_not_required(pattern.callback))
