"""Callbacks that use Django's ORM on PostgreSQL."""

import django
from asgiref.sync import sync_to_async
from celery import signals
from django.conf import settings
from django.db import connection

from celery_tsumugi import Args, Tsumugi
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


@signals.worker_init.connect
def set_up_django(**_):
    database = {"ENGINE": "django.db.backends.postgresql", **app.conf.orm_database}
    settings.configure(DATABASES={"default": database})
    django.setup()


def numbers(count):
    """Reads from a cursor on the server, as ``QuerySet.iterator()`` does."""
    with connection.chunked_cursor() as cursor:
        cursor.execute("SELECT generate_series(1, %s)", [count])
        while rows := cursor.fetchmany(50):
            yield from (number for (number,) in rows)


def drop_connection():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")


@app.task
def echo(value=None):
    return value


@tsumugi.flow
def listing(f):
    f.fan_out("each", echo, over=lambda count, d: numbers(count), batch=100)


@tsumugi.flow
def dropping(f):
    first = f.node("first", echo)
    drops = f.node("drops", echo, after=[first], input=lambda i, d: drop_connection())
    f.node("reads", echo, after=[drops], trigger="always", input=lambda i, d: Args(*numbers(1)))


def backend_pid():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        # A connection that nothing refers to would be closed when it is collected.
        kept.append(connection.connection)
        return cursor.fetchone()[0]


kept = []


@tsumugi.workflow
async def threaded(i, step):
    pids = step.parallel({f"thread {n}": backend_pid for n in range(3)})
    pids["aio"] = await step.aio.do("aio", backend_pid)
    pids["asgiref"] = await sync_to_async(backend_pid)()
    return list(pids.values())


@app.task
async def querying(drops):
    return await sync_to_async(drop_connection if drops else backend_pid)()


@tsumugi.flow
def dropping_async(f):
    drops = f.node("drops", querying, input=lambda i, d: Args(True))
    f.node(
        "reads",
        querying,
        after=[drops],
        trigger="always",
        input=lambda i, d: Args(False),
        inline=True,
    )
