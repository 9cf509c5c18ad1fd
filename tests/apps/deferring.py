"""A base class that waits for Django's transaction. As a program, it starts runs inside one."""

import sys
from contextlib import suppress
from functools import partial

import django
from celery import Task, signals
from django.conf import settings
from django.db import transaction

from celery_tsumugi import Args, NotInRunError, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


@signals.worker_init.connect
def set_up_django(**_):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": kit.folder / "shop.sqlite"}
    settings.configure(DATABASES={"default": database})
    django.setup()


class OnCommit(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        transaction.on_commit(partial(super().apply_async, args, kwargs, **options))


class OnCommitWithCopies(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        transaction.on_commit(partial(super().apply_async, [*args], {**(kwargs or {})}))


def work(mark):
    where = "outside"
    with suppress(NotInRunError):
        where = context().node_id
    kit.record(mark, where, kit.is_open(f"committing-{mark}"))


careful = app.task(name="careful", base=OnCommit)(work)
forgetful = app.task(name="forgetful", base=OnCommitWithCopies)(work)


@tsumugi.flow
def both(f):
    roots = [f.node(task.name, task, input=lambda i, d: Args(i)) for task in (careful, forgetful)]
    f.node("last", careful, after=roots, input=lambda i, d: Args(i))


@app.task
def nothing():
    pass


def main(mark, ending):
    set_up_django()
    with suppress(KeyError), transaction.atomic():
        both.start(mark, id=mark)
        careful.delay(mark)
        kit.open(f"started-{mark}")
        kit.pass_gate(f"committing-{mark}")
        if ending == "rollback":
            raise KeyError


if __name__ == "__main__":
    main(*sys.argv[1:])
