"""Tasks that lean on the store. Its clock is ahead by the seconds in the file `clock`."""

import time

from celery_tsumugi import Args, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
store = tsumugi._cluster.scheduler.store


def _with_shifted_clock(transaction, transact=store.transact):
    reply, path = transact(transaction), kit.folder / "clock"
    return reply._replace(now=reply.now + float(path.read_text())) if path.exists() else reply


store.transact = _with_shifted_clock


def shift_clock(seconds):
    (kit.folder / "next-clock").write_text(str(seconds))
    (kit.folder / "next-clock").rename(kit.folder / "clock")


@tsumugi.performer(max_stalls=0, max_attempts=1, timeout=50)
def chatters(gate):
    kit.record(context().run_id)
    while not kit.is_open(gate):
        context().heartbeat(time.time())
        context().log("still here")
        assert not context().cancel_requested
        time.sleep(0.1)
    return context().attempt


@tsumugi.performer(max_stalls=0, max_attempts=1, timeout=50)
def beats(gate):
    kit.record(context().run_id)
    while not kit.is_open(gate):
        context().heartbeat()
    return context().attempt


@app.task(name="quiet")
def quiet(gate):
    kit.record(context().run_id)
    kit.pass_gate(gate)
    return context().attempt


@app.task(name="make")
def make(size):
    return "x" * size


@app.task(name="page_through")
def page_through():
    return sum(len(text) for _, text in context().results("each"))


@app.task(name="echo")
def echo(value):
    return value


def size_of(fan_out):
    return sum(map(len, fan_out.results.values()))


@tsumugi.flow
def heavy(f):
    each = f.fan_out("each", make, over=lambda sizes, d: sizes, collect=True)
    f.node("paged", page_through, after=[each])
    f.node("joined", echo, after=[each], input=lambda i, d: Args(size_of(d[each])))


@tsumugi.workflow
def sleeper(seconds, step):
    step.wait("nap", seconds)
