"""The django-db store under the settings of production, and what it takes for a test run."""

from functools import partial

import django
import psycopg
import pytest

from tests.django_tsumugi.processes import python
from tests.django_tsumugi.test_django_db import database, project
from tests.support.cluster import unique
from tests.support.servers import PgBouncer

__all__ = ["database"]

on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
shell = partial(python, "-m", "django", "shell", "-c")

START = """
from config import tsumugi
for _ in range(8):
    tsumugi.flows["renames"].start([], delay=3600)
print(len(tsumugi.runs()), "runs")
"""
MAIL_AND_FLUSH = f"""
from django.core import mail, management
locmem = mail.get_connection("django.core.mail.backends.locmem.EmailBackend")
mail.send_mail("subject", "text", "a@example.com", ["b@example.com"], connection=locmem)
import django.test
management.call_command("migrate", verbosity=0)
{START}
management.call_command("flush", interactive=False)
print(len(tsumugi.runs()), "are left")
"""


@pytest.fixture
def sql(database, postgres_server):
    with psycopg.connect(postgres_server.dsn(database["NAME"]), autocommit=True) as connection:
        yield connection.execute


def owners(sql):
    query = """SELECT pg_get_userbyid(relowner) FROM pg_class WHERE relname LIKE 'tsumugi%'
        UNION SELECT pg_get_userbyid(proowner) FROM pg_proc WHERE proname LIKE 'tsumugi%'"""
    return [name for (name,) in sql(query)]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_mail_in_memory_does_not_make_a_test_run(database):
    assert "8 are left" in shell(MAIL_AND_FLUSH, **project(database))


@on_postgres
@pytest.mark.slow
def test_parallel_tests_each_have_their_own_runs(database):
    command = "-m", "django", "test", "depot.cases", "--parallel", "2"
    assert "Ran 6 tests" in python(*command, **project(database))


@on_postgres
def test_a_login_with_no_rights_of_its_own_assumes_the_role(database, sql):
    login, role = f"login_{unique()}", f"Owner; 100% {unique()}"
    sql(f'CREATE ROLE "{role}"; GRANT CREATE ON SCHEMA public TO "{role}"')
    sql(f'CREATE ROLE {login} LOGIN NOINHERIT IN ROLE "{role}"')
    settings = {**database, "USER": login, "OPTIONS": {"assume_role": role}}
    assert "8 runs" in shell(START, **project(settings))
    assert "16 runs" in shell(START, **project(settings))
    assert owners(sql) == [role]


@on_postgres
def test_tables_that_the_login_made_stay_in_use(database, sql):
    sql(f"CREATE ROLE {(role := f'role_{unique()}')}")
    shell(START, **project(database))
    assert "16 runs" in shell(START, **project({**database, "OPTIONS": {"assume_role": role}}))


@on_postgres
def test_djangos_other_options_behind_pgbouncer(database, postgres_server):
    options = {
        "isolation_level": psycopg.IsolationLevel.SERIALIZABLE,
        "server_side_binding": True,
        "prepare_threshold": 0,
    }
    if django.VERSION >= (5, 1):
        options["pool"] = {"max_size": 1}
    with PgBouncer(postgres_server) as bouncer:
        settings = {**database, "PORT": bouncer.port, "OPTIONS": options}
        assert "8 runs" in shell(START, **project(settings))
