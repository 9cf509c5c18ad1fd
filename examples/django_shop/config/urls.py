from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:django_tsumugi_overview_changelist")),
    path("admin/", admin.site.urls),
    path("api/", include("django_tsumugi.urls")),
]
