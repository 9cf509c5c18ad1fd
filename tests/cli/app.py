"""The project that the commands are tried on."""

from pydantic import BaseModel, SecretStr

from celery_tsumugi import FlowBuilder, Step, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


class Person(BaseModel):
    name: str
    password: SecretStr | None = None


@app.task(name="echo")
def echo(value=None):
    return value


@app.task(name="complain")
def complain(message, gate=None):
    context().log(message)
    if not (gate and kit.is_open(gate)):
        raise ValueError(message)
    return "mended"


@app.task(name="odd")
def odd(number):
    if number % 2 == 0:
        raise ValueError(f"{number} is even")


@app.task(name="copy")
def copy(gate):
    context().heartbeat({"done": 3, "total": 4})
    kit.pass_gate(gate)


@app.task
def tidy():
    pass


@tsumugi.flow
def greet(f: FlowBuilder[Person]):
    first = f.node("first", echo, input=lambda i, d: {"value": i.name})
    return f.node("second", echo, after=[first], input=lambda i, d: {"value": f"Hi {d[first]}"})


@tsumugi.flow
def fragile(f):
    first = f.node("first", echo)
    return f.node("risky", complain, after=[first], input=lambda i, d: i)


@tsumugi.flow
def approval(f):
    return f.wait_for_event("approve")


@tsumugi.flow
def nested(f):
    f.subflow("inner", approval)


@tsumugi.flow
def sift(f: FlowBuilder[int]):
    f.fan_out("each", odd, over=lambda i, d: range(i), batch=20, max_failures=None)


@tsumugi.flow
def stranded(f: FlowBuilder[int]):
    f.fan_out("each", echo, over=lambda i, d: range(i), queue="nowhere")
    f.node("remote", "elsewhere.task", queue=lambda i, d: "nowhere")
    f.node("picky", odd, queue=lambda i, d: "nowhere", input=lambda i, d: {"number": 1})


@tsumugi.workflow
def chat(i, step: Step):
    return [step.receive(f"line {n}", "say").value for n in range(2)]


@tsumugi.workflow(group=lambda i: i["user"])
def onboard(i, step: Step):
    step.do("welcome", str)
    return step.wait_for_event("confirm")
