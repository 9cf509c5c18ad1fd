"""Callbacks that no signal can interrupt or that exit, and a task that only new workers have."""

import os
import sqlite3
import sys

from celery import Task, signals

from celery_tsumugi import Args, Tsumugi, context
from celery_tsumugi.worker import pool_monitor
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
pool_monitor._GRACE = 0.5


@app.task
def echo(value=None):
    kit.record("ran", context().node_id)
    return value


@app.task
def blocks():
    kit.record("blocking")
    kit.pass_gate("gate")


if not app.conf.get("is_old"):

    @app.task
    def added():
        return "new"

    @app.task
    def widened(first, second):
        return first + second

else:

    @app.task
    def widened(first):
        return first


class Hanging(Task):
    def apply_async(self, *args, **options):
        kit.pass_gate("gate")
        return super().apply_async(*args, **options)


@app.task(base=Hanging)
def hanging():
    pass


@signals.task_unknown.connect
def note_unknown(**_):
    kit.record("unknown")


def wait_for_a_lock(i, d):
    kit.record("calling", os.getpid())
    sqlite3.connect(kit.folder / "locked", timeout=600).execute("begin exclusive")
    return Args()


@tsumugi.flow
def blocked(f):
    f.node("second", echo, after=[f.node("first", echo)], input=wait_for_a_lock)


@tsumugi.flow
def exiting(f):
    f.node("second", echo, after=[f.node("first", echo)], when=lambda i, d: sys.exit(3))


@tsumugi.flow
def beside_a_hanging_override(f):
    first = f.node("first", echo)
    f.node("hanging", hanging, after=[first])
    f.node("plain", echo, after=[first])
