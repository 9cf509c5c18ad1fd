"""The same tasks, with flows and workflows of them."""

from itertools import product

from benchmarks import tasks
from celery_tsumugi import Args, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
noop, hop = tasks.register(app)
tsumugi = Tsumugi(app)


def declare_chain(length, inline):
    @tsumugi.flow(name=f"chain{length}{'-inline' * inline}")
    def chain(f):
        node = f.node(0, noop)
        for number in range(1, length):
            # As in canvas, each is given the result of the one before.
            node = f.node(
                number, noop, after=[node], input=lambda i, d, n=node: Args(d[n]), inline=inline
            )


def declare_fan_out(batch):
    @tsumugi.flow(name=f"fan-out{batch}")
    def fan_out(f):
        each = f.fan_out("each", noop, over=lambda i, d: range(i), batch=batch)
        f.node("join", noop, after=[each])


for arguments in product((100, 1000), (False, True)):
    declare_chain(*arguments)
for size in (1, 20):
    declare_fan_out(size)


@tsumugi.flow
def diamond(f):
    top = f.node("top", noop)
    sides = [f.node(side, noop, after=[top], input=lambda i, d: Args(d[top])) for side in "lr"]
    f.node("bottom", noop, after=sides, input=lambda i, d: Args([d[side] for side in sides]))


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
