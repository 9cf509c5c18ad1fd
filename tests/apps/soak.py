"""The soak's load. Every body logs ``(run, node, attempt, what)`` outside the store."""

import os
import signal
import threading
import time

import celery
from celery.utils.log import current_process_index
from pydantic import BaseModel, field_validator

from celery_tsumugi import Args, Backoff, Step, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)

CAP = 2
# Only the prefork worker consumes it.
FORKS = "forks"


def log(what):
    node = context()
    kit.record(node.run_id, node.node_id, node.attempt, what)


def _work(value, seconds=0.005):
    log("begin")
    time.sleep(seconds)
    log("end")
    return value


work = tsumugi.performer(app.task(name="work")(_work))
capped = tsumugi.performer(concurrency=CAP)(app.task(name="capped")(_work))


@app.task(name="payment")
def payment(value):
    # Long enough for faults to strike in the middle of this at-most-once body.
    return _work(value, 0.2)


@tsumugi.performer(max_attempts=2, backoff=Backoff.fixed(0.1))
def flaky(value):
    if context().attempt == 1:
        raise ConnectionError
    return _work(value)


@tsumugi.performer
def branch(depth):
    for side in "lr" if depth else "":
        context().spawn(side, branch, Args(depth - 1))
    return _work(depth)


@tsumugi.flow
def chord(f):
    each = f.fan_out("each", work, over=lambda i, d: [i] * 6, collect=True, max_failures=0, batch=3)
    total = f.node(
        "sum", work, after=[each], input=lambda i, d: Args(sum(d[each].results.values()))
    )
    return f.node("mean", work, after=[total], input=lambda i, d: Args(d[total] // 6), inline=True)


@tsumugi.flow
def checkout(f):
    order = f.node("order", work, input=lambda i, d: Args(i))
    pay = f.node("pay", payment, after=[order], input=lambda i, d: Args(d[order]))
    pack = f.node("pack", flaky, after=[order], input=lambda i, d: Args(d[order]), priority=3)
    label = f.node(
        "label", flaky, after=[order], input=lambda i, d: Args(i), backoff=lambda n: n / 10
    )
    ship = f.node("ship", work, after=[pay, pack, label], input=lambda i, d: Args(d[pay]))
    f.node("unlock", work, after=[ship], trigger="finally", input=lambda i, d: Args(0))
    return ship


@tsumugi.flow
def nest(f):
    tree = f.node("tree", branch, input=lambda i, d: Args(1))
    few = f.fan_out("few", capped, over=lambda i, d: range(3), max_parallel=2, max_failures=0)
    return f.subflow("sub", chord, after=[tree, few], input=lambda i, d: i)


@tsumugi.workflow(group=lambda number: number % 7)
def journey(number: int, step: Step):
    step.do("0", log, "step 0")
    step.wait("nap", 0.05)
    step.do("1", log, "step 1")
    value = step.do("child", work, step.wait_for_event("go"))
    step.do("2", log, "step 2")
    return value


@tsumugi.performer
def agree(values, count):
    (value,) = set(values)
    return _work(value if len(values) == count else None)


@tsumugi.performer
@app.task(name="swap", bind=True)
def swap(self, value, times):
    _work(value)
    pair = celery.chord([work.s(value), work.s(value)], agree.s(2))
    return self.replace(swap.s(value, times - 1) if times else pair)


@tsumugi.performer
@app.task(name="adder", bind=True)
def adder(self, value):
    self.add_to_chord(work.s(value))
    return _work(value)


@tsumugi.performer
@app.task(name="hesitant", bind=True)
def hesitant(self, value):
    if not self.request.retries:
        raise self.retry(countdown=0.1)
    return _work(value)


@tsumugi.performer
def refuse(value):
    raise ValueError(value)


@tsumugi.performer
@app.task(name="linked")
def linked(value):
    log(f"linked to {value}")
    return _work(value)


def canvas(number):
    first = work.s(number).set(link=[linked.s()])
    header = [payment.s(), work.s() | swap.s(2), adder.s(), hesitant.s()]
    return first | celery.chord(header, agree.s(5)) | work.s().set(countdown=0.1)


def broken_canvas(number):
    failing = refuse.s(number).set(link_error=[linked.si(number)])
    return celery.chord([work.s(number), failing | work.s()], agree.s(2)) | work.s()


def _deadly_input(number, d):
    """On the threads pool it only raises, since there it would take the whole worker along."""
    forked = current_process_index() is not None
    place = "a pool process" if forked else threading.current_thread().name
    kit.record(f"poison:{number}", "doomed", time.time_ns(), f"input in {place}")
    if forked:
        os.kill(os.getpid(), signal.SIGKILL)
    raise RuntimeError("cut short")


@tsumugi.flow
def poison(f):
    first = f.node("first", work, input=lambda i, d: Args(i), queue=FORKS)
    return f.node("doomed", work, after=[first], input=_deadly_input)


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


@tsumugi.workflow
def tick(price: Price, step: Step):
    log(f"due {context().scheduled_for}")
    log(f"cents {price.cents}")
