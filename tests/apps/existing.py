"""Tasks as people have them today. None was written with runs in mind."""

import asyncio
import time
from dataclasses import dataclass
from enum import Enum

from celery import Task, shared_task, signals
from celery.exceptions import SoftTimeLimitExceeded
from pydantic import BaseModel

from celery_tsumugi import Args, NonRecoverableError, NotInRunError, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
OTHER = f"{app.conf.task_default_queue}-other"
REMOTE = f"{app.conf.task_default_queue}-remote"


def by_argument(name, args, kwargs, options, task=None):
    if name == "routed_by_argument":
        return {"queue": OTHER if args[0] == "other" else app.conf.task_default_queue}
    return None


app.conf.task_routes = [by_argument, {"routed": {"queue": OTHER}, "remote.*": {"queue": REMOTE}}]


@app.task
def add(a, b):
    return a + b


@shared_task
def multiply(a, b):
    return a * b


@app.task(bind=True)
def bound(self):
    request = self.request
    return self.name, request.called_directly, request.retries, request.headers


@app.task(bind=True)
def factorial(self, n):
    return n * factorial(n - 1) if n else 1


@app.task
def in_a_run():
    try:
        return context().node_id
    except NotInRunError:
        return None


class Hooks(Task):
    def __call__(self, *args, **kwargs):
        kit.record(args[0], "call", kwargs.pop("added", None))
        return super().__call__(*args, **kwargs)

    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, {**(kwargs or {}), "added": "on sending"}, **options)

    def before_start(self, task_id, args, kwargs):
        kit.record(args[0], "before_start", kwargs.get("how"))
        if kwargs.get("how") == "veto":
            raise PermissionError("vetoed")

    def on_success(self, retval, task_id, args, kwargs):
        kit.record(args[0], "on_success", retval)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        kit.record(args[0], "on_failure", type(exc).__name__)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        kit.record(args[0], "after_return", status)


@app.task(base=Hooks, typing=False)
def hooked(mark, how=None):
    if how == "raise":
        raise KeyError(mark)
    return object() if how == "unstorable" else "fine"


@app.task(base=Hooks, typing=False, time_limit=1)
def hooked_and_slow(mark):
    time.sleep(60)


class Once(Task):
    """Puts a tenant first, and sends no second message for a lock that is held."""

    def apply_async(self, args=None, kwargs=None, **options):
        if kit.is_open(f"lock-{args[0]}"):
            return None
        kit.open(f"lock-{args[0]}")
        return super().apply_async(("acme", *args), kwargs, **options)


@app.task(base=Once, bind=True, typing=False)
def locking(self, *args):
    kit.record(args[-1], args)
    if not self.request.retries:
        raise self.retry(args=args[1:], countdown=0)


@signals.task_prerun.connect
def on_prerun(sender, args, **_):
    if sender.app is app and sender.name == hooked.name:
        kit.record(args[0], "prerun", None)


@app.task(bind=True, autoretry_for=(ConnectionError,), max_retries=2, default_retry_delay=0.05)
def flaky(self, succeed_at):
    if self.request.retries < succeed_at:
        raise ConnectionError(f"try {self.request.retries}")
    return self.request.retries


@app.task(bind=True)
def count_down(self, n):
    if n:
        raise self.retry(args=[n - 1], countdown=0.05)
    return self.request.retries


@app.task(autoretry_for=(Exception,), default_retry_delay=0)
def hopeless():
    raise NonRecoverableError("the card is blocked")


class Size(Enum):
    SMALL = 1
    LARGE = 2


class Order(BaseModel):
    size: Size
    count: int


@dataclass
class Receipt:
    orders: list[Order]


@app.task(pydantic=True)
def double(order: Order) -> Order:
    return Order(size=order.size, count=order.count * 2)


@app.task
def bill(order: Order, *more: Order) -> Receipt:
    assert all(isinstance(each.size, Size) for each in (order, *more))
    return Receipt([order, *more])


@app.task(bind=True, autoretry_for=(ConnectionError,), default_retry_delay=0)
async def awaiting(self):
    await asyncio.sleep(0)
    if not self.request.retries:
        raise ConnectionError
    return context().node_id


def _where(self, *_):
    return self.request.hostname


routed = app.task(bind=True, name="routed")(_where)
routed_by_argument = app.task(bind=True, name="routed_by_argument")(_where)
with_queue = app.task(bind=True, name="with_queue", queue=OTHER)(_where)
anywhere = app.task(bind=True, name="anywhere")(_where)


@app.task(bind=True)
def replaced(self):
    return self.replace(add.s(1, 2))


@app.task(soft_time_limit=0.3)
def gives_up():
    try:
        time.sleep(60)
    except SoftTimeLimitExceeded:
        return "in time"


@app.task(rate_limit="4/s")
def rate_limited(number):
    return number


@app.task
def make(size):
    return "x" * size


class Legacy(Task):
    name = "legacy"

    def run(self, value):
        return -value


legacy = app.register_task(Legacy())


@tsumugi.flow
def arithmetic(f):
    total = f.node("add", add, input=lambda i, d: Args(i, 1))
    each = f.fan_out("each", multiply, after=[total], over=lambda i, d: range(d[total]),
                     input=lambda n, i, d: Args(n, b=2), collect=True)  # fmt: skip
    return f.node(
        "legacy", legacy, after=[each], input=lambda i, d: Args(sum(d[each].results.values()))
    )


@tsumugi.flow
def orders(f):
    doubled = f.node("double", double, input=lambda i, d: Args(Order(size=Size.LARGE, count=i)))
    return f.node("bill", bill, after=[doubled], input=lambda i, d: Args(d[doubled], d[doubled]))


@tsumugi.flow
def queues(f):
    first = f.node("default", anywhere)
    f.node("route", routed, after=[first], inline=True)
    f.node("router", routed_by_argument, input=lambda i, d: Args("other"))
    f.node("attribute", with_queue)
    f.node("option", anywhere, queue=lambda i, d: OTHER)


@tsumugi.flow
def across(f):
    first = f.node("first", "remote.square", input=lambda i, d: Args(i))
    each = f.fan_out(
        "each", "remote.square", after=[first], over=lambda i, d: range(d[first]), collect=True
    )
    return f.node(
        "last", add, after=[each], input=lambda i, d: Args(0, sum(d[each].results.values()))
    )


@tsumugi.flow
def remote_retries(f):
    return f.node("flaky", "remote.flaky")


@tsumugi.flow
def throttled(f):
    f.fan_out("each", rate_limited, over=lambda i, d: range(5), batch=5)
