"""Tasks as a code base that uses canvas has them."""

import json
import os
import signal
import time
from dataclasses import dataclass
from functools import cached_property

from celery import Task, chain, chord, group, states
from celery.exceptions import Ignore, Reject
from kombu.serialization import register

from celery_tsumugi import Args, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


@dataclass
class Point:
    x: int


register(
    "points",
    lambda value: json.dumps(value, default=lambda point: {"point": point.x}),
    lambda text: json.loads(text, object_hook=lambda d: Point(d["point"]) if "point" in d else d),
    "application/x-points",
)
app.conf.accept_content = ["json", "points", "pickle"]


class RefusedError(Exception):
    response = None


@app.task
def add(a, b):
    return a + b


@app.task
def total(numbers):
    return sum(numbers)


@app.task
def echo(value=None):
    return value


@app.task(bind=True)
def note(self, *args, key):
    kit.record(key, *args)
    return list(args)


@app.task
def fail_until(gate):
    kit.record("tried", gate)
    if not kit.is_open(gate):
        raise ValueError(gate)
    return 1


@app.task
def hold(gate, value=1):
    kit.record("holding", gate)
    kit.pass_gate(gate)
    return value


@app.task
def die_once(key):
    kit.record("dying", key)
    if len(kit.effects("dying", key)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return 1


@app.task
def refuse():
    error = RefusedError()
    error.response = 503
    raise error


@app.task
def called_errback(request, error, traceback, *, key):
    state = app.AsyncResult(request.id).state
    kit.record(key, request.id, type(error).__name__, state, getattr(error, "response", None))


@app.task(bind=True)
def sent_errback(self, task_id, *, key):
    kit.record(key, task_id, type(app.AsyncResult(task_id).result).__name__)


@app.task(bind=True)
def request_of(self, *_):
    request = self.request
    return {
        "id": request.id,
        "eta": request.eta,
        "priority": request.delivery_info.get("priority"),
        "limits": list(request.timelimit),
        "tenant": request.get("tenant"),
        "stamps": request.stamps,
    }


@app.task(bind=True)
def route_of(self):
    return [self.request.delivery_info["routing_key"], self.request.expires]


@app.task(bind=True)
def page_through(self):
    request = self.request
    if not request.retries:
        raise self.retry(countdown=0, headers={"cursor": 7}, expires=600)
    if request.retries == 1:
        raise self.retry(countdown=0)
    return [request.get("cursor"), request.get("tenant"), request.expires]


@app.task(serializer="points", ignore_result=True)
def move(point):
    return Point(point.x + 1)


@app.task(serializer="points")
def x_of(point):
    return point.x


@app.task
def unserializable():
    return {1, 2}


class Reading(Task):
    def on_success(self, value, task_id, args, kwargs):
        kit.record(kwargs["key"], self.AsyncResult(task_id).state)


@app.task(base=Reading)
def read_in_hook(key):
    return 1


class Returning(Task):
    def on_success(self, value, task_id, args, kwargs):
        kit.record("returned", args[0], self.AsyncResult(task_id).state)


@app.task(base=Returning)
def outlast(gate):
    """It is no short task, but ends within half a lease."""
    time.sleep(0.3)
    return hold(gate)


class SlowToStore(Returning):
    @cached_property
    def backend(self):
        """Waits between the run's check and the write."""
        backend = type(app.backend)(app=app, url=app.conf.result_backend)
        encode_result = backend.encode_result

        def wait_and_encode(result, state):
            if state == states.SUCCESS:
                hold(result)
            return encode_result(result, state)

        backend.encode_result = wait_and_encode
        return backend


@app.task(base=SlowToStore)
def slow_to_store(gate):
    return gate


class Counting(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        kit.record(kwargs["key"], *args)
        return super().apply_async(args, kwargs, **options)


@app.task(base=Counting)
def counted(value, key):
    return value


@app.task(bind=True)
def count_down(self, left):
    return self.replace(count_down.s(left - 1)) if left else "done"


@app.task(bind=True)
def become_sum(self, count):
    return self.replace(chord([add.s(n, 0) for n in range(count)], total.s()))


@app.task(bind=True)
def control(self, how, key=""):
    kit.record("control", key, self.request.delivery_info.get("redelivered"))
    if how == "end":
        self.request.chain = None
        return "ended"
    if how == "skip one":
        self.request.chain.pop()
    if how == "succeed":
        self.update_state(state=states.SUCCESS, meta="my own")
    if how == "fail":
        self.update_state(state=states.FAILURE, meta={"exc_type": "Mine", "exc_message": ["why"]})
    if how == "requeue" and kit.effects("control", key)[1:]:
        return "again"
    if how in ("requeue", "reject"):
        raise Reject("no", requeue=how == "requeue")
    if how != "skip one":
        raise Ignore


@app.task(bind=True)
def report(self, gate, then="return"):
    self.update_state(state="PROGRESS", meta={"done": 1})
    kit.pass_gate(gate)
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "raise":
        raise KeyError("lost")
    return {2}


@app.task(bind=True)
def extend_chain(self, value, key):
    """Tells what it has found there."""
    kit.record(key, self.request.chain and len(self.request.chain))
    self.request.chain.append(note.s(key=key))
    self.request.chain.append(add.s(10))
    return value


@app.task(bind=True)
def add_pages(self, page):
    self.add_to_chord(echo.s(page * 10))
    if page < 3:
        raise self.retry(args=[page + 1], countdown=0)
    return 0


@app.task(serializer="pickle", ignore_result=True)
def move_pickled(point, key):
    kit.record(key, type(point).__name__)
    return range(3)


@app.task
def send_canvas():
    result = (add.s(1, 2) | add.s(3)).delay()
    return result.id


@app.task
def spawn_canvas(key):
    context().spawn("sums", chord([add.s(1), add.s(2)], note.s(key=key)), Args(10))


@tsumugi.flow
def controlled(f):
    first = f.node("first", control, input=lambda i, d: Args(*i))
    f.node("next", echo, after=[first], input=lambda i, d: Args(d[first]))
    f.node("always", echo, after=[first], trigger="always")
    return first


@tsumugi.flow
def replacing(f):
    first = f.node("first", become_sum, input=lambda i, d: Args(i))
    return f.node("next", add, after=[first], input=lambda i, d: Args(d[first], 100))


@tsumugi.flow
def ignoring_children(f):
    return f.fan_out("each", control, over=lambda i, d: i, collect=True)


@tsumugi.flow
def with_canvases(f):
    sums = f.node("sums", group(add.s(1), add.s(2)) | total.s(), input=lambda i, d: Args(i))
    each = f.fan_out(
        "each",
        chain(add.s(1), add.s(1)),
        after=[sums],
        over=lambda i, d: [d[sums], 0],
        collect=True,
    )
    return f.node("end", echo, after=[each], input=lambda i, d: Args(dict(d[each].results)))


@tsumugi.flow
def with_options(f):
    options = {"time_limit": 30, "priority": 3, "headers": {"tenant": "a"}}
    first = f.node("first", request_of, celery_options=options)
    return f.node("next", request_of, after=[first], inline=True)


@tsumugi.workflow
def with_canvas_steps(n, step):
    sums = step.do("sums", group(add.s(1), add.s(2)), n)
    step.wait("nap", 0.01)
    return [sums, step.do("replaced", become_sum, 3), step.do("ignored", control, "ignore")]
