"""A program that follows the manual of 0.1.0. Both that release and today's code import it.

Do not adapt it to a change of the product: it stands for users' code. Until the gate "upgraded"
is open, some of its bodies fail or hang. Each one logs ``(run, node, what, release)``.
"""

import os
import signal
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path

from pydantic import BaseModel, SecretStr, field_validator

import celery_tsumugi
from celery_tsumugi import (
    Args,
    Backoff,
    EventTimeoutError,
    FanOut,
    FlowBuilder,
    Rate,
    Step,
    StepFailedError,
    Tsumugi,
    context,
)
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)

# The name of the folder that the product is imported from.
RELEASE = Path(celery_tsumugi.__file__).parents[1].name
# Of every delay, backoff and sleep, in seconds.
PAUSE = app.conf.get("pause", 1800)


def log(what="body"):
    kit.record(context().run_id, context().node_id, what, RELEASE)
    return what


def _echo(value=None):
    log()
    return value


def _hang(value=None):
    log()
    kit.pass_gate("upgraded")
    return value


echo = app.task(name="echo")(_echo)
held = tsumugi.performer(app.task(name="held")(_echo))
rated = tsumugi.performer(rate=Rate(1, per=PAUSE))(app.task(name="rated")(_echo))
hang_once = app.task(name="hang_once")(_hang)
hang = tsumugi.performer(app.task(name="hang")(_hang))
hang_capped = tsumugi.performer(concurrency=1)(app.task(name="hang_capped")(_hang))


def _fail_at_first():
    log(f"attempt {context().attempt}")
    if context().attempt == 1:
        raise ConnectionError("try later")
    return context().attempt


flaky = tsumugi.performer(max_attempts=2, backoff=Backoff.fixed(PAUSE))(
    app.task(name="flaky")(_fail_at_first)
)
flaky_by_function = tsumugi.performer(max_attempts=2, backoff=lambda attempt: attempt * PAUSE)(
    app.task(name="flaky_by_function")(_fail_at_first)
)


@app.task(name="retrying", bind=True)
def retrying(self):
    log(f"retry {self.request.retries}")
    if not self.request.retries:
        raise self.retry(countdown=PAUSE)
    return self.request.retries


@app.task(name="broken")
def broken(value=None):
    if not kit.is_open("upgraded"):
        raise ConnectionError("not yet")
    return _echo(value)


@app.task(name="crash")
def crash():
    if not kit.is_open("upgraded"):
        os.kill(os.getpid(), signal.SIGKILL)
    return _echo("survived")


@app.task(name="invert")
def invert(number):
    log()
    return 1 / number


@app.task(name="chatty")
def chatty():
    context().log("a line")
    context().heartbeat({"done": 1})
    return _echo("said")


@app.task(name="total")
def total():
    return _echo(sum(result for _, result in context().results("each")))


@app.task(name="visit")
def visit(depth):
    log()
    for side in "lr" if depth else "":
        context().spawn(side, visit, Args(depth - 1), queue="idle" if depth == 1 else "left")


@tsumugi.flow
def branches(f):
    first = f.node("first", chatty)
    f.node("never", echo, after=[first], when=lambda i, d: False)
    risky = f.node("risky", broken, after=[first], input=lambda i, d: Args(d[first]))
    f.node("alert", echo, after=[risky], trigger="failure")
    return f.node("last", echo, after=[risky], input=lambda i, d: Args(d[risky]))


@tsumugi.flow
def diamond(f):
    top = f.node("top", echo, input=lambda i, d: Args(i), queue="left")
    soon = f.node("soon", echo, after=[top], input=lambda i, d: Args(d[top] + 1), queue="right")
    late = f.node("late", echo, after=[top], input=lambda i, d: Args(d[top] + 2), delay=PAUSE)
    join = f.node(
        "join", echo, after=[soon, late], input=lambda i, d: Args(d[soon] * d[late]), queue="left"
    )
    return f.node("end", echo, after=[join], input=lambda i, d: Args(d[join]), inline=True)


@tsumugi.flow
def review(f):
    verdict = f.wait_for_event("verdict")
    f.node("tidy", echo, after=[verdict], trigger="finally")
    return f.node("note", echo, after=[verdict], input=lambda i, d: Args(d[verdict]))


@tsumugi.flow
def outer(f):
    inner = f.subflow("inner", diamond, input=lambda i, d: i)
    each = f.fan_out("each", diamond, over=lambda i, d: [0], collect=True, max_failures=0)
    return f.node(
        "sum", echo, after=[inner, each], input=lambda i, d: Args(d[inner] + d[each].results["0"])
    )


@tsumugi.flow
def tree(f):
    root = f.node("root", visit, input=lambda i, d: Args(2))
    return f.node("after", echo, after=[root], input=lambda i, d: Args("grown"))


def _hanging_items(count):
    yield from range(count - 1)
    kit.record("listing")
    kit.pass_gate("upgraded")
    yield count - 1


@tsumugi.flow
def half_listed(f):
    first = f.node("first", echo)
    each = f.fan_out("each", echo, after=[first], over=lambda i, d: _hanging_items(i), batch=50)
    return f.node("total", total, after=[each])


@tsumugi.flow
def wide(f):
    each = f.fan_out("each", echo, over=lambda i, d: range(i), queue="wide")
    return f.node("total", total, after=[each])


@tsumugi.flow
def batched(f):
    each = f.fan_out("each", echo, over=lambda i, d: range(i), batch=3, queue="idle")
    return f.node("total", total, after=[each])


@tsumugi.flow
def narrow(f):
    each = f.fan_out("each", echo, over=lambda i, d: range(i), max_parallel=1, queue="idle")
    return f.node("total", total, after=[each])


@tsumugi.flow
def tolerant(f):
    """0.1.0 tolerated any number of failed children by default."""
    each = f.fan_out(
        "each", invert, over=lambda i, d: i, queue=lambda n, i, d: "idle" if n > 1 else "left"
    )
    return f.node("count", echo, after=[each], input=lambda i, d: Args(d[each].failed))


@tsumugi.flow
def strict(f):
    each = f.fan_out(
        "each",
        broken,
        over=lambda i, d: range(i),
        max_failures=0,
        key=lambda number: f"n{number}",
    )
    return f.node("total", total, after=[each])


class Size(Enum):
    LARGE = "large"


class Order(BaseModel):
    cents: int
    size: Size
    token: SecretStr
    tax: Decimal
    day: date

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


ORDER = {"cents": 3, "size": "large", "token": "sesame", "tax": "0.10", "day": "2020-02-29"}


def _describe(order):
    secret = order.token.get_secret_value()
    return f"{order.cents} {order.size.name} {secret} {order.tax!r} {order.day:%A}"


@app.task(name="keep")
def keep(order: Order) -> Order:
    return _echo(order)


@app.task(name="describe")
def describe(order: Order, collected: FanOut, counted: FanOut):
    return _echo([_describe(order), collected.results, counted.succeeded])


@tsumugi.flow
def values(f: FlowBuilder[Order]):
    kept = f.node("kept", keep, input=lambda i, d: Args(i))
    collected = f.fan_out("collected", echo, over=lambda i, d: [(1, b"2")], collect=True)
    counted = f.fan_out("counted", echo, over=lambda i, d: [{3}])
    late = f.node(
        "late",
        describe,
        after=[kept, collected, counted],
        input=lambda i, d: Args(d[kept], d[collected], d[counted]),
        delay=PAUSE,
    )
    return f.node(
        "end",
        echo,
        after=[kept, late],
        input=lambda i, d: Args([_describe(i), _describe(d[kept]), *d[late]]),
    )


def _copy(order) -> Order:
    log("copy")
    return order


@tsumugi.workflow
def sleeper(order: Order, step: Step):
    copy = step.do("copy", _copy, order)
    step.parallel({"a": lambda: log("a"), "b": lambda: log("b")})
    step.wait("sleep", PAUSE)
    step.do("after", log, "after")
    return [_describe(order), _describe(copy)]


@tsumugi.workflow
def hibernator(_, step: Step):
    step.wait("winter", 90 * 86400)


@tsumugi.workflow(group="one")
def grouped(number: int, step: Step):
    step.do("begin", log, "begin")
    value = step.wait_for_event("go")
    step.do("end", log, "end")
    return number + value


@tsumugi.workflow
def parent(number: int, step: Step):
    first = step.do("first", echo, number)
    return step.do("second", diamond, first) + step.do("third", echo, 1)


@tsumugi.workflow
def impatient(_, step: Step):
    try:
        return step.wait_for_event("answer", timeout=PAUSE)
    except EventTimeoutError:
        return "no answer"


class DeclinedError(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


def _charge():
    log("charge")
    raise DeclinedError(51)


@tsumugi.workflow
def catcher(_, step: Step):
    caught = []
    try:
        step.do("charge", _charge)
    except DeclinedError as error:
        caught.append(error.code)
    try:
        step.do("invert", invert, 0)
    except StepFailedError:
        caught.append("child")
    step.wait("grace", PAUSE)
    return caught


@tsumugi.workflow
def interrupted(_, step: Step):
    return [step.do("before", log, "before"), step.do("during", _hang, "during")]


@tsumugi.workflow
def mendable(_, step: Step):
    return [step.do("before", log, "before"), step.do("risky", lambda: broken("mended"))]


@tsumugi.workflow
def trip(_, step: Step):
    step.do("book", log, "book")
    step.on_abort("cancel flight", log, "cancel flight")
    step.on_abort("cancel hotel", log, "cancel hotel")
    step.wait_for_event("departure")


@tsumugi.workflow
def tick(order: Order, step: Step):
    return _describe(order)
