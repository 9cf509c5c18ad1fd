"""The REST API: ``path("api/", include("django_tsumugi.urls"))``."""

from django.urls import URLPattern

from django_tsumugi.rest.routes import api
from django_tsumugi.web import outside_transactions

urlpatterns = api.urls[0]
app_name = "django_tsumugi"

for pattern in urlpatterns:
    if isinstance(pattern, URLPattern):
        pattern.callback = outside_transactions(pattern.callback)
