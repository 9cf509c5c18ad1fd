"""Django is configured here by a call, never by the environment, which workers would inherit."""

import json
import runpy

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connections, transaction
from django.http import HttpResponse
from django.test import Client, override_settings

from tests.django_tsumugi.shop import TOKEN, Shop
from tests.support.cluster import ROOT

# Django has this since 5.2.
if not hasattr(HttpResponse, "text"):
    HttpResponse.text = property(lambda response: response.content.decode())

PEOPLE = {
    "staff": (),
    "viewer": ("view_run",),
    "starter": ("add_run",),
    "fixer": ("view_run", "change_run"),
    "operator": ("view_run", "add_run", "change_run"),
}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    example = runpy.run_path(ROOT / "examples/django_shop/config/settings.py")
    database = tmp_path_factory.mktemp("site") / "site.sqlite"
    settings.configure(
        **{name: example[name] for name in ("MIDDLEWARE", "TEMPLATES", "SECRET_KEY", "STATIC_URL")},
        INSTALLED_APPS=[name for name in example["INSTALLED_APPS"] if name != "shop"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
        ROOT_URLCONF="tests.django_tsumugi.urls",
        ALLOWED_HOSTS=["testserver", "localhost"],
        TIME_ZONE="UTC",
        LOGGING_CONFIG=None,
        TSUMUGI_API_TOKENS=["another-token-of-some-length", TOKEN],
    )
    django.setup()
    call_command("migrate", verbosity=0, skip_checks=True)
    from django.contrib.auth.models import Permission, User

    for name, codenames in PEOPLE.items():
        user = User.objects.create(username=name, is_staff=True)
        user.user_permissions.set(Permission.objects.get(codename=each) for each in codenames)
    yield
    connections.close_all()


@pytest.fixture
def shop(site, memory_rig):
    with override_settings(TSUMUGI_APP=memory_rig.tsumugi), transaction.atomic():
        yield Shop(memory_rig)
        transaction.set_rollback(True)


@pytest.fixture
def client_of(shop):
    from django.contrib.auth.models import User

    def make(name, **options):
        client = Client(**options)
        if name != "anonymous":
            client.force_login(User.objects.get(username=name))
        return client

    return make


@pytest.fixture
def operator(client_of):
    return client_of("operator")


@pytest.fixture
def log(shop):
    """Gives the admin's log, oldest first."""
    from django.contrib.admin.models import LogEntry

    fields = "user__username", "object_id", "change_message"
    return lambda: list(LogEntry.objects.order_by("pk").values_list(*fields))


@pytest.fixture
def api(shop):
    client = Client(headers={"Authorization": f"Bearer {TOKEN}"})

    def call(method, path, body="", status=200):
        text = body if isinstance(body, str) else json.dumps(body)
        reply = client.generic(method, f"/api/{path}", text, "application/json")
        assert reply.status_code == status, reply.content
        return reply.json()

    return call
