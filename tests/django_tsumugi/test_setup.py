"""Settings, system checks, and life without Django."""

import io
import json
import os

import pytest
from celery import Celery
from django.core import checks
from django.core.management import call_command
from django.db import connections
from django.test import modify_settings, override_settings

from celery_tsumugi import ConfigurationError, Tsumugi
from django_tsumugi.conf import get_tsumugi
from tests.django_tsumugi.processes import python

pytestmark = pytest.mark.usefixtures("site")

named = Tsumugi(Celery(set_as_current=False))


def found(namespace="CELERY", **settings):
    """The messages of our checks, by id, for a fresh app with these Django settings."""
    app = Celery(set_as_current=False)
    app.config_from_object("django.conf:settings", namespace=namespace)
    usual = {"TSUMUGI_APP": Tsumugi(app), "CELERY_RESULT_BACKEND": "django-db"}
    with override_settings(**usual | settings):
        return {message.id: message.msg for message in checks.run_checks(tags=["tsumugi"])}


@pytest.mark.parametrize(
    "settings",
    [
        {"CELERY_TSUMUGI_LEASE": 5, "CELERY_TSUMUGI_CONCURRENCY": None},
        {"namespace": None},
        {"CELERY_TSUMUGI_STORE_URL": "db+sqlite:////no/such/folder/store.sqlite"},
        {"CELERY_RESULT_BACKEND": None, "CELERY_TASK_ALWAYS_EAGER": True},
    ],
)
def test_a_sound_set_up_passes_with_no_store_to_reach(settings):
    assert found(**settings) == {}


@pytest.mark.parametrize(
    ("settings", "id", "said"),
    [
        ({"TSUMUGI_APP": "no.such.module"}, "E001", "cannot be imported"),
        ({"TSUMUGI_APP": "os.path"}, "E001", "is no Tsumugi"),
        ({"CELERY_TSUMUGI_LAESE": 5}, "E002", "did you mean 'tsumugi_lease'"),
        ({"CELERY_TSUMUGI_LEASE": "5"}, "E002", "must be seconds"),
        ({"CELERY_RESULT_BACKEND": "rpc://"}, "E002", "tsumugi_store_url"),
        ({"TSUMUGI_API_TOKENS": "hunter2"}, "E005", "a list"),
        ({"TSUMUGI_LEASE": 5}, "W001", "TSUMUGI_LEASE has no effect"),
        ({"TSUMUGI_API_TOKENS": ["hunter2"]}, "W002", "fewer than 20"),
    ],
)
def test_a_wrong_set_up_is_named(settings, id, said):
    [(found_id, message)] = found(**settings).items()
    assert found_id == f"tsumugi.{id}"
    assert said in message
    assert "hunter2" not in message


def test_the_results_app_must_be_installed_for_its_backend():
    with modify_settings(INSTALLED_APPS={"remove": ["django_celery_results"]}):
        assert list(found()) == ["tsumugi.E003"]
        assert found(CELERY_RESULT_BACKEND=None, CELERY_TSUMUGI_STORE_URL="django-db") == {}


def test_settings_that_the_celery_app_does_not_read():
    assert "tsumugi.E004" in found(TSUMUGI_APP=named, CELERY_TSUMUGI_LEASE=5)


def test_another_database_is_refused(monkeypatch):
    monkeypatch.setattr(connections["default"], "vendor", "mysql")
    assert "Django's mysql database" in found()["tsumugi.E002"]


@pytest.mark.parametrize("name", [".named", ":named", ":named.app"])
def test_tsumugi_app_names_a_tsumugi_or_its_celery_app(name):
    with override_settings(TSUMUGI_APP=__name__ + name):
        assert get_tsumugi() is named


def test_by_default_it_is_the_current_apps(monkeypatch):
    app = Celery(set_as_current=False)
    monkeypatch.setattr("celery._state._tls.current_app", app)
    with pytest.raises(ConfigurationError, match="TSUMUGI_APP"):
        get_tsumugi()
    assert Tsumugi(app) is get_tsumugi()


def test_atomic_requests_hold_no_transaction_over_the_store(shop, operator, monkeypatch):
    connection, store, depths = connections["default"], shop.rig.store.inner, set()
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    monkeypatch.setattr(store, "range", lambda _: depths.add(len(connection.atomic_blocks)) or [])
    for path in "/admin/django_tsumugi/run/", "/api/runs":
        assert operator.get(path).status_code == 200
    assert depths == {len(connection.atomic_blocks)}


def test_the_models_give_three_permissions_and_trouble_no_command():
    from django.contrib.auth.models import Permission

    ours = Permission.objects.filter(content_type__app_label="django_tsumugi")
    assert {each.codename for each in ours} == {"view_run", "add_run", "change_run"}
    call_command("makemigrations", "django_tsumugi", check=True, dry_run=True, verbosity=0)
    call_command("dumpdata", "django_tsumugi", use_base_manager=True, stdout=(out := io.StringIO()))
    assert json.loads(out.getvalue()) == []
    assert "DJANGO_SETTINGS_MODULE" not in os.environ


WITHOUT_DJANGO = """
import sys
sys.modules.update(django=None, ninja=None, django_celery_results=None)

from celery import Celery
from celery_tsumugi import Tsumugi, testing
from celery_tsumugi.graphs import to_svg
from celery_tsumugi.plain import plain

tsumugi = Tsumugi(Celery(backend=f"db+sqlite:///{sys.argv[1]}", broker="memory://"))

@tsumugi.workflow
def double(i, step):
    return i * 2

run = double.start(1)
assert "QUEUED" in to_svg(run.graph, run.children())
assert plain(testing.run_locally(double, 21).status())["result"] == 42
"""


def test_the_core_works_without_django(tmp_path):
    python("-c", WITHOUT_DJANGO, tmp_path / "store.sqlite")
