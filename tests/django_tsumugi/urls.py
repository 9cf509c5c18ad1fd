"""The Django site of the tests that run in this process. Its store is a rig's."""

from django.contrib import admin
from django.urls import include, path

urlpatterns = [path("admin/", admin.site.urls), path("api/", include("django_tsumugi.urls"))]
