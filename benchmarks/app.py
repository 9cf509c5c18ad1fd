"""The same tasks, with flows and workflows of them."""

import time

from benchmarks import hooks, stopwatch, tasks
from celery_tsumugi import Args, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
noop, hop = tasks.register(app)
tsumugi = Tsumugi(app)
hooks.set_up(app)
stopwatch.set_up(app)


@tsumugi.performer
def repeatable(*_):
    pass


@app.task(name="work")
def work(*arguments):
    time.sleep(arguments[-1])


def declare_chain(name, length, **options):
    @tsumugi.flow(name=name)
    def chain(f):
        node = f.node(0, noop)
        for number in range(1, length):
            # As in canvas, each is given the result of the one before.
            node = f.node(
                number, noop, after=[node], input=lambda i, d, n=node: Args(d[n]), **options
            )


def declare_fan_out(name, task, over=lambda i, d: range(i), **options):
    @tsumugi.flow(name=name)
    def fan_out(f):
        f.node("join", noop, after=[f.fan_out("each", task, over=over, **options)])


declare_chain("chain100", 100)
declare_chain("chain1000", 1000)
declare_chain("chain100-sent", 100, inline=False)
declare_fan_out("fan-out", noop)
declare_fan_out("fan-out-batched", repeatable, batch=100)
declare_fan_out("fan-out-working", work, lambda i, d: i)


@tsumugi.flow
def diamond(f):
    top = f.node("top", noop)
    sides = [f.node(side, noop, after=[top], input=lambda i, d: Args(d[top])) for side in "lr"]
    f.node("bottom", noop, after=sides, input=lambda i, d: Args([d[side] for side in sides]))


@tsumugi.flow(name="ladder-working")
def ladder(f):
    """Twenty pairs, one after the other. The input has the seconds of each task."""
    pair = []
    for rung in range(0, 40, 2):
        pair = [
            f.node(n, work, after=pair, input=lambda i, d, n=n: Args(i[n]))
            for n in (rung, rung + 1)
        ]


@tsumugi.flow(name="chain-working")
def working_chain(f):
    last = []
    for n in range(40):
        last = [f.node(n, work, after=last, input=lambda i, d, n=n: Args(i[n]))]


@tsumugi.workflow
def steps(count, step):
    for number in range(count):
        step.do(str(number), int)


@tsumugi.workflow
def sleeper(_, step):
    step.wait("sleep", 86400)


@tsumugi.performer
def held():
    kit.record(context().attempt)
    if context().attempt == 1:
        kit.pass_gate("never")
