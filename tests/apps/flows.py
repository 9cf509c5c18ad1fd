"""Flows and workflows of every kind."""

import os
import time
from datetime import timedelta

from pydantic import BaseModel

from celery_tsumugi import Args, Backoff, FlowBuilder, Rate, RunFailure, Step, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


def note(*entry):
    kit.record(context().run_id, context().node_id, *entry)


@app.task
def echo(value=None):
    note()
    return value


@app.task
def noop(value=None):
    return value


@app.task
def fail_unless(gate=None):
    note()
    if not (gate and kit.is_open(gate)):
        raise ValueError(f"no luck in {context().node_id}")
    return "mended"


@tsumugi.performer
def gated(gate):
    note()
    kit.pass_gate(gate)
    return os.getpid()


@tsumugi.performer
def until_cancelled():
    while not context().cancel_requested:
        time.sleep(0.01)
    note("noticed")
    raise InterruptedError


class Greeting(BaseModel):
    prefix: str


@app.task
def list_names(prefix: str) -> list[str]:
    return [f"{prefix} {name}" for name in ("Ada", "Grace")]


@app.task
def greet(name: str) -> Greeting:
    return Greeting(prefix=name.upper())


@tsumugi.flow(deadline=600)
def greetings(f: FlowBuilder[Greeting]):
    names = f.node("list", list_names, input=lambda i, d: Args(prefix=i.prefix))
    each = f.fan_out("greet", greet, after=[names], over=lambda i, d: d[names], collect=True)
    return f.node(
        "report",
        echo,
        after=[each],
        input=lambda i, d: Args([g.prefix for g in d[each].results.values()]),
    )


@tsumugi.flow
def round_trip(f):
    first = f.node("first", noop, input=lambda i, d: Args(i))
    return f.node("second", noop, after=[first], input=lambda i, d: {"value": d[first]})


@tsumugi.flow
def shared_dependency(f):
    left, shared, right = (f.node(name, echo) for name in ("left", "shared", "right"))
    joins = [f.node("one", echo, after=[left, shared]), f.node("two", echo, after=[shared, right])]
    f.node("end", echo, after=joins)


@app.task
def add_up(values):
    note()
    return sum(values) or 1


@tsumugi.flow
def dense(f):
    layer = []
    for depth in range(6):
        layer = [
            f.node(
                f"n{depth}-{n}",
                add_up,
                after=layer,
                input=lambda i, d, ns=layer: Args([d[x] for x in ns]),
            )
            for n in range(10)
        ]
    return layer[0]


@app.task
def add_results():
    return sum(value for _, value in context().results("each"))


@tsumugi.flow
def wide(f: FlowBuilder[int]):
    each = f.fan_out("each", noop, over=lambda i, d: range(i))
    return f.node("sum", add_results, after=[each])


@tsumugi.flow
def batched(f: FlowBuilder[int]):
    each = f.fan_out("each", echo, over=lambda i, d: range(i), batch=20)
    return f.node("sum", add_results, after=[each])


@app.task(bind=True)
def whoami(self):
    return os.getpid(), self.request.id, self.request.get("tenant")


@tsumugi.flow
def inlined(f):
    node = None
    for n in range(5):
        node = f.node(f"n{n}", whoami, after=[node] if node else [], inline=True)


@app.task
def odd_fails(number, gate=None):
    note()
    if number % 2 and not (gate and kit.is_open(gate)):
        raise ValueError(f"{number} is odd")
    return number


@tsumugi.flow
def join_over_failures(f):
    each = f.fan_out("each", odd_fails, over=lambda i, d: range(5), max_failures=None)
    return f.node(
        "join", echo, after=[each], input=lambda i, d: Args([d[each].succeeded, d[each].failed])
    )


@tsumugi.flow
def two_failures(f):
    failing = [f.node(name, fail_unless, input=lambda i, d: Args(i)) for name in ("a", "b")]
    f.node("kept", echo)
    f.node("handler", echo, after=failing, trigger="failure")
    last = f.node("next", echo, after=failing, input=lambda i, d: Args("done"))
    f.node("unlock", echo, after=[last], trigger="finally")
    return last


@tsumugi.performer
def grow(depth, gate=None):
    note()
    if depth == 0 and gate and not kit.is_open(gate):
        raise ValueError("a leaf")
    for side in ("l", "r") if depth else ():
        context().spawn(side, grow, Args(depth - 1, gate))
    context().log(f"depth {depth}")
    context().heartbeat({"depth": depth})


@tsumugi.flow
def pipeline(f):
    first = f.node("first", echo, input=lambda i, d: Args(i[0]))
    return f.node("second", odd_fails, after=[first], input=lambda i, d: Args(d[first], i[1]))


@tsumugi.flow
def nested(f):
    one = f.subflow("one", pipeline, input=lambda i, d: [1, i])
    many = f.fan_out(
        "many", pipeline, after=[one], over=lambda i, d: [[2, i], [3, i]], collect=True
    )
    return many


@tsumugi.flow
def long_job(f):
    work = f.node("work", until_cancelled)
    after = f.node("after", echo, after=[work])
    f.node("unlock", echo, after=[after], trigger="finally")


@tsumugi.flow
def outer_job(f):
    f.subflow("inner", long_job)


@tsumugi.flow(keep=0.5)
def short_lived(f):
    f.subflow("sub", wide, input=lambda i, d: 3)
    f.node("tree", grow, input=lambda i, d: Args(2))


@tsumugi.flow
def approval(f):
    answer = f.wait_for_event("answer")
    return f.node("act", echo, after=[answer], input=lambda i, d: Args(d[answer]))


class Declined(Exception):
    pass


def effect(name, value=None):
    note(name)
    return value


def decline():
    note("charge")
    raise Declined("no funds")


@tsumugi.workflow
def order(nap: float, step: Step):
    step.do("reserve", effect, "reserve")
    step.on_abort("release", effect, "release")
    try:
        step.do("charge", decline)
        branch = "paid"
    except Declined as error:
        branch = str(error)
    both = step.parallel({"a": lambda: effect("a", 1), "b": lambda: effect("b", 2)})
    step.wait("nap", timedelta(seconds=nap))
    child = step.do("child", echo, "from a task")
    flow = step.do("flow", pipeline, [4, None])
    return branch, both, child, flow, step.wait_for_event("ship", timeout=60)


@tsumugi.workflow
def sleeper(seconds: float, step: Step):
    step.wait("sleep", seconds)
    note("awake")


@tsumugi.workflow(group=lambda i: i["group"], max_attempts=2, backoff=Backoff.fixed(0.2))
def in_order(i, step: Step):
    kit.record("order", i["group"], i["number"])
    if i["number"] == 3 and context().attempt == 1:
        raise ValueError("once")


def occupy(name):
    kit.record("span", name, 1)
    time.sleep(0.03)
    kit.record("span", name, -1)


@tsumugi.performer(concurrency=2)
def capped(name):
    occupy(name)


@tsumugi.performer
def spanning(name):
    occupy(name)


@tsumugi.performer(rate=Rate(3, per=0.5))
def rated(name):
    pass


@tsumugi.flow
def limited(f):
    f.fan_out("capped", capped, over=lambda i, d: [f"{i}-capped"] * 12)
    f.fan_out("parallel", spanning, over=lambda i, d: [f"{i}-parallel"] * 9, max_parallel=3)
    f.fan_out(
        "keyed",
        spanning,
        over=lambda i, d: [f"{i}-a", f"{i}-b"] * 4,
        concurrency_key=lambda item, i, d: item,
    )
    f.fan_out("rated", rated, over=lambda i, d: range(7))


@tsumugi.workflow
def tick(name: str, step: Step):
    kit.record("tick", name, context().scheduled_for.timestamp())


@app.task
def alert(value, failure: RunFailure):
    note()
    return [value, failure.node, failure.type]


@tsumugi.workflow(on_failure=alert)
def alerting(i: str, step: Step):
    return step.do("try", fail_unless, i)
