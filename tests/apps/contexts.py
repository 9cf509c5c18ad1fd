"""An app with django-structlog, Sentry, OpenTelemetry and a handler of its own.

Each body records whose context it has, by each of them. The libraries patch a whole process, so
the callers are tasks too, and only the worker sets the libraries up. Nothing is exported.
"""

import threading
import time
import uuid
from contextlib import contextmanager

import sentry_sdk
import structlog
from celery import Task, chord, signals
from opentelemetry import trace

from celery_tsumugi import Args, Backoff, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
current = threading.local()


@signals.worker_init.connect
def set_up(sender, **_):
    if sender.app is not app:
        return
    from django.conf import settings
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    class Nowhere(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            pass

    settings.configure()
    from django_structlog.celery.steps import DjangoStructLogInitStep
    from sentry_sdk.integrations.celery import CeleryIntegration

    app.steps["worker"].add(DjangoStructLogInitStep)
    sentry_sdk.init(
        dsn="http://key@127.0.0.1:9/1",
        transport=Nowhere,
        traces_sample_rate=1,
        auto_enabling_integrations=False,
        integrations=[CeleryIntegration()],
    )
    trace.set_tracer_provider(TracerProvider())
    CeleryInstrumentor().instrument()
    signals.before_task_publish.connect(stamp)
    signals.task_prerun.connect(enter)


def stamp(headers, **_):
    if tenant := getattr(current, "tenant", None):
        headers["tenant"] = tenant
    headers.update(serial=str(uuid.uuid4()), sent_at=time.time())


def enter(task, **_):
    current.tenant = task.request.get("tenant")


def whose():
    return {
        "structlog": structlog.contextvars.get_contextvars().get("user_id"),
        "tenant": current.tenant,
        "sentry": sentry_sdk.get_traceparent().split("-")[0],
        "opentelemetry": hex(trace.get_current_span().get_span_context().trace_id),
    }


@contextmanager
def request_of(user):
    """Each task that the test sends has traces of its own already."""
    current.tenant = user
    with structlog.contextvars.bound_contextvars(**({"user_id": user} if user else {})):
        yield


@app.task(name="start")
def start(user, what, mark, **options):
    with request_of(user):
        if what == "setting":
            app.conf.tsumugi_durable_canvas = True
            run = tsumugi.run_of(canvas(mark).delay())
            app.conf.tsumugi_durable_canvas = False
        elif what == "canvas":
            run = tsumugi.start(canvas(mark), **options)
        else:
            run = tsumugi.start(what, mark, **options)
        return run.id, whose()


@app.task(name="act")
def act(user, run_id, action, *arguments):
    with request_of(user):
        getattr(tsumugi.run(run_id), action)(*arguments)


@app.task(bind=True, name="note")
def note(self, mark, place):
    kit.record(mark, place, whose(), self.request.get("serial"))
    # What a body binds is not the caller's.
    structlog.contextvars.bind_contextvars(user_id="a body")


@tsumugi.performer(max_attempts=2, backoff=Backoff.fixed(0.05))
@app.task(name="flaky")
def flaky(mark, place):
    kit.record(mark, place, whose(), None)
    if context().attempt == 1:
        raise ConnectionError


@app.task(bind=True, name="retrying")
def retrying(self, mark, place):
    kit.record(mark, place, whose(), None)
    if not self.request.retries:
        raise self.retry(countdown=0.05)


@app.task(bind=True, name="replacing")
def replacing(self, mark):
    return self.replace(note.si(mark, "replacement"))


@app.task(name="broken")
def broken(mark, place):
    kit.record(mark, place, whose(), None)
    assert kit.is_open(f"mended-{mark}")


class Asking(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        given = (options.get("headers") or {}).get("tenant")
        user = structlog.contextvars.get_contextvars().get("user_id")
        kit.record("override", args[0], getattr(current, "tenant", None), user, given)
        return super().apply_async(args, kwargs, **options)


@app.task(base=Asking, name="overridden")
def overridden(mark, place):
    kit.record(mark, place, whose(), None)


@tsumugi.performer(concurrency_key=lambda i, d: "one", key_concurrency=1)
@app.task(name="in_turn")
def in_turn(mark, place):
    kit.pass_gate("turns")
    kit.record(mark, place, whose(), None)


def canvas(mark):
    header = [note.si(mark, "member"), retrying.si(mark, "retry")]
    body = note.si(mark, "body").set(countdown=0.05)
    return note.si(mark, "first") | chord(header, body) | replacing.si(mark)


def node(f, name, task=note, **options):
    return f.node(name, task, input=lambda i, d: Args(i, name), **options)


@tsumugi.workflow
def sleeper(mark, step):
    step.wait("nap", 0.05)
    step.do("step", lambda: kit.record(mark, "step", whose(), None))
    step.do("child", note, mark, "child")


@tsumugi.flow
def everything(f):
    last = node(f, "first")
    last = node(f, "second", after=[last])
    last = node(f, "inline", after=[last], inline=True)
    last = node(f, "delayed", after=[last], delay=0.05)
    last = node(f, "attempt", flaky, after=[last])
    last = f.subflow("sub", sleeper, after=[last], input=lambda i, d: i)
    each = {"over": lambda i, d: [1, 2], "input": lambda n, i, d: Args(i, "batch")}
    f.fan_out("each", note, after=[last], batch=2, **each)


@tsumugi.flow
def tended(f):
    event = f.wait_for_event("go")
    sent = [node(f, "sent", after=[event]), node(f, "override", overridden, after=[event])]
    node(f, "resumed", broken, after=sent)


@tsumugi.flow
def cancelled(f):
    node(f, "finalizer", after=[f.wait_for_event("never")], trigger="finally")


@tsumugi.flow
def turns(f):
    first = node(f, "first", in_turn)
    node(f, "second", in_turn, after=[first])
