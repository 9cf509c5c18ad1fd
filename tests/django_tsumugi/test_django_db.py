"""The django-db result backend as the store."""

import json
from functools import partial
from pathlib import Path

import django
import psycopg
import pytest

from tests.django_tsumugi.processes import background, python

PROJECT = Path(__file__).parent / "project"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    path = str(tmp_path / "depot.sqlite")
    if request.param == "sqlite" and django.VERSION < (5, 1):
        return {"ENGINE": "config.sqlite", "NAME": path, "OPTIONS": {"timeout": 30}}
    if request.param == "sqlite":
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": path,
            "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
        }
    server = request.getfixturevalue("postgres_server")
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": server.new_database().rpartition("/")[2],
        "USER": "test",
        "HOST": "127.0.0.1",
        "PORT": server.port,
    }


def project(database, **env):
    settings = {"DJANGO_SETTINGS_MODULE": "config.settings", "DEPOT_DATABASE": json.dumps(database)}
    return {"cwd": PROJECT, **settings, **env}


def test_a_worker_discovers_flows_and_runs_what_was_committed(database, tmp_path, redis_server):
    # A database of Redis that no other test uses, since the queue has the default name.
    options = project(database, DEPOT_BROKER=redis_server.url.removesuffix("0") + "6")
    manage = partial(python, "-m", "django", **options)
    manage("migrate")
    worker = "-m", "celery", "-A", "config", "worker", "-c", 2, "-l", "INFO", "--without-mingle"
    with background(*worker, log=tmp_path / "log", ready=lambda log: " ready." in log, **options):
        manage("shell", "-c", "import depot.scenario")
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_form_that_arrives_on_several_connections_acts_once(database):
    python("-m", "django", "shell", "-c", "import depot.submissions", **project(database))


ROLLED_BACK_NOTE = """
from celery import signals
from config import tsumugi
from django.db import transaction

def mask(headers, **_):
    headers["argsrepr"] = "(...)"

signals.before_task_publish.connect(mask)
secret = tsumugi.app.signature("depot.flows.rename", ["hunter2"])
with transaction.atomic():
    tsumugi.start(secret)
    transaction.set_rollback(True)
print(tsumugi.start(secret).node("main:0").payload)
"""


def test_a_rollback_does_not_make_the_store_forget_hidden_arguments(database):
    output = python("-m", "django", "shell", "-c", ROLLED_BACK_NOTE, **project(database))
    assert "hidden, since the app sets" in output


# The store is in use before the runner switches databases, as after a start-up hook.
TEST_AFTER_USE = """
from config import tsumugi
from django.core.management import call_command
from django.db import connection

real = connection.settings_dict["NAME"]
tsumugi.flows["renames"].start([], id="real")
call_command("test", "depot.cases", interactive=False)
connection.settings_dict["NAME"] = real
assert [run.id for run in tsumugi.runs()] == ["renames:real"]
"""


def test_djangos_test_runner_keeps_tests_apart_and_drops_its_database(database, request):
    output = python("-m", "django", "shell", "-c", TEST_AFTER_USE, **project(database))
    assert "Ran 6 tests" in output
    if "PORT" in database:
        with psycopg.connect(request.getfixturevalue("postgres_server").dsn()) as connection:
            names = {name for (name,) in connection.execute("SELECT datname FROM pg_database")}
        assert names & {database["NAME"], f"test_{database['NAME']}"} == {database["NAME"]}


def test_a_test_database_in_an_sqlite_file(tmp_path):
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": str(tmp_path / "real.sqlite"),
        "TEST": {"NAME": str(tmp_path / "test.sqlite")},
    }
    assert "Ran 6 tests" in python("-m", "django", "test", "depot.cases", **project(database))
    assert list(tmp_path.iterdir()) == []
