"""Callbacks, overrides and handlers that hang or kill, beside runs that must not notice."""

import os
import signal
import time

from celery import Task
from celery import signals as celery_signals

from celery_tsumugi import Args, Step, Tsumugi, context, signals
from celery_tsumugi.worker import turns
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


@celery_signals.worker_init.connect
def carry_however_slow_the_machine(**_):
    turns.TURN = 3600


@app.task(bind=True)
def echo(self, value=None):
    kit.record(context().run_id, context().node_id, self.request.id)
    return value


@app.task
def blocks(gate):
    kit.record("blocking")
    kit.pass_gate(gate)


@app.task(time_limit=2)
def overruns():
    kit.record("overrunning")
    time.sleep(3600)


@app.task
def plain():
    kit.record("plain")


@app.task(bind=True)
def dies(self):
    kit.record(context().run_id, context().node_id, self.request.id)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(time_limit=3)
def limited():
    return "in time"


def hang(i, d):
    kit.record("hanging", os.getpid())
    try:
        time.sleep(3600)
    finally:
        kit.record("freed")


def kill(i, d):
    kit.record("killing", os.getpid())
    os.kill(os.getpid(), signal.SIGKILL)


def slow(i, d):
    time.sleep(5)
    return Args("after a while")


@tsumugi.flow
def hanging_over(f):
    f.fan_out("each", echo, over=hang)


@tsumugi.flow
def hanging_input(f):
    f.node("each", echo, after=[f.node("first", echo)], input=hang)


@tsumugi.flow
def deadly_input(f):
    f.node("deadly", echo, after=[f.node("first", echo)], input=kill)


@tsumugi.flow
def deadly_root(f):
    f.node("deadly", echo, input=kill)


@tsumugi.flow
def slow_successors(f):
    for name, task, options in ("timeout", echo, {"timeout": 3}), ("time_limit", limited, {}):
        f.node(f"after-{name}", echo, after=[f.node(name, task, **options)], input=slow)


@tsumugi.flow
def deadly_inline(f):
    f.node("dies", dies, after=[f.node("first", echo)], inline=True)


@tsumugi.flow
def carried(f):
    each = f.fan_out("each", echo, over=lambda i, d: range(3), batch=3)
    f.node("last", echo, after=[each], inline=True)


@tsumugi.flow
def endless(f):
    f.fan_out("each", echo, over=lambda i, d: iter(lambda: "x" * 10_000, None))


@tsumugi.flow(deadline=1)
def overdue(f):
    f.wait_for_event("never")


@tsumugi.flow
def raising(f):
    f.node("second", echo, after=[f.node("first", echo)], input=lambda i, d: 1 / 0)


@tsumugi.workflow
def sleeper(i, step: Step):
    step.wait("nap", 0.2)
    return "awake"


class Stuck(Task):
    def apply_async(self, *args, **options):
        kit.record("stuck")
        kit.pass_gate("override")
        return super().apply_async(*args, **options)


@app.task(base=Stuck)
def stuck():
    return "sent at last"


@signals.run_started.connect
def hang_in_a_handler(run_id, **_):
    if run_id.endswith(":hangs-the-handler"):
        kit.record("stuck")
        kit.pass_gate("handler")


@signals.keeper_error.connect
def note_keeper_error(exception, **_):
    kit.record("keeper_error", type(exception).__name__, time.monotonic())
