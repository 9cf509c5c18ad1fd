"""Flows with `batch` and `inline`, and tasks that must not ride along."""

import os
import signal

from celery import signals

from celery_tsumugi import Args, Tsumugi, context
from celery_tsumugi.worker import executor
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


@signals.worker_init.connect
def carry_however_slow_the_machine(**_):
    executor._CARRY_SECONDS = 3600


def _nothing(number=None):
    pass


LIMITS = {"time_limit": 50, "soft_time_limit": 50, "rate_limit": "100/s"}
first = app.task(name="first")(_nothing)
second = app.task(name="second")(_nothing)


@app.task
def dies_at_one(number):
    kit.record(context().run_id, number)
    if number == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@tsumugi.flow
def deadly_batch(f):
    f.fan_out("each", dies_at_one, over=lambda i, d: range(4), batch=4, max_failures=None)


@tsumugi.flow
def deadly_successor(f):
    before = f.node("before", first)
    f.node("dies", dies_at_one, after=[before], input=lambda i, d: Args(1), inline=True)


@signals.task_failure.connect
def note_failure(sender, args, **_):
    kit.record("task_failure", sender.name, args)


def declare(name, task):
    @tsumugi.flow(name=name)
    def flow(f):
        each = f.fan_out("each", task, over=lambda i, d: range(3), batch=3)
        f.node("last", second, after=[each], inline=True)


declare("plain", first)
for option, value in LIMITS.items():
    declare(f"with_{option}", app.task(name=option, **{option: value})(_nothing))
