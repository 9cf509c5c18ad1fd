"""Flows whose nodes ride on another's message, and tasks that must not."""

import os
import signal
import time

from celery import signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request
from kombu import Message

from celery_tsumugi import Args, Tsumugi, context
from celery_tsumugi.scheduler import durations
from celery_tsumugi.worker import requests, turns
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
app.conf.task_routes = {"routed": {"headers": {"route": "r"}, "priority": 3}}


@signals.worker_init.connect
def carry_however_slow_the_machine(**_):
    turns.TURN = turns.HOLD = turns.SLOW = app.conf.get("turn", 3600)
    turns.SLACK = min(turns.TURN, 2)
    durations._MESSAGE_SECONDS = 100
    prepare = requests.NodeRequest._prepare

    def note_message(request, host):
        kit.record("message", request.type)
        prepare(request, host)

    requests.NodeRequest._prepare = note_message
    reject = Message.reject

    def note_rejection(message, requeue=False):
        kit.record("rejected", message.headers["id"], requeue)
        reject(message, requeue)

    Message.reject = note_rejection
    signals.before_task_publish.connect(add_header)
    signals.task_failure.connect(note_failure)
    signals.task_revoked.connect(note_revoke)


def add_header(sender, headers, body, **_):
    kit.record("published", headers["id"])
    if list(body[0]) == ["dies in sending"] and len(kit.effects("published", headers["id"])) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    headers["made_for"] = headers["id"], sender
    if sender == "postponed":
        headers["eta"] = app.now().isoformat()


def note_failure(sender, task_id, exception, args, **_):
    kit.record("task_failure", sender.name, list(args), task_id, type(exception).__name__)


def note_revoke(request, terminated, **_):
    kit.record("task_revoked", request.id, terminated, list(request.args))


def _nothing(number=None):
    return number


class OwnRequest(Request):
    def on_failure(self, exc_info, *args, **kwargs):
        kit.record("own request", self.id, exc_info.type.__name__)
        super().on_failure(exc_info, *args, **kwargs)


OWN_MESSAGE = {"rate_limit": "100/s", "Request": OwnRequest}
first = app.task(name="first")(_nothing)
second = app.task(name="second")(_nothing)


@app.task(name="routed", bind=True)
def routed(self, _=None):
    fields = "id", "task", "made_for", "route", "argsrepr", "root_id", "hostname", "delivery_info"
    seen = {name: self.request.get(name) for name in (*fields, "timelimit", "headers", "reply_to")}
    properties = self.request.properties
    return seen | {"properties": sorted(properties), "tag": properties.get("delivery_tag")}


@app.task(name="priority", bind=True)
def priority(self, _=None):
    return self.request.delivery_info["priority"]


@app.task(name="acts")
def acts(what=None):
    """It is short, unless it is told otherwise."""
    node = context()
    kit.record(node.run_id, node.node_id, os.getpid())
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif what == "deaf":
        try:
            kit.pass_gate("never")
        except SoftTimeLimitExceeded:
            kit.record(node.run_id, "soft limit", 0)
            kit.pass_gate("never")
    elif isinstance(what, float):
        time.sleep(what)
    elif what:
        kit.pass_gate(what)


@app.task(name="ends", bind=True, acks_late=True)
def ends(self, how):
    """It needs no run, so that Celery alone can show how it should end."""
    kit.record("ends", self.request.id)
    is_first = len(kit.effects("ends", self.request.id)) == 1
    if how == "retry" and is_first:
        raise self.retry(countdown=0)
    if how == "requeue" and is_first:
        raise Reject("later", requeue=True)
    if how == "replace":
        raise self.replace(ends.si(None))
    if how in ("ignore", "reject", "fail"):
        raise {"ignore": Ignore, "reject": Reject, "fail": ValueError}[how]("no")


@app.task(name="watched", bind=True, acks_late=True, Request=OwnRequest)
def watched(self, how):
    kit.record("watched", self.request.id)
    if len(kit.effects("watched", self.request.id)) == 1:
        raise Reject("no", requeue=how == "requeue")


@app.task(name="tries_twice", bind=True)
def tries_twice(self, what):
    if what == "never" and not self.request.retries:
        raise self.retry(countdown=0.1)
    acts.run(what)


@app.task(name="dies_once", retry_on_worker_lost=True, default_retry_delay=0)
def dies_once(what=None):
    kit.record("dies_once", what)
    if what and len(kit.effects("dies_once", what)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def declare_chain(name, *tasks, **options):
    @tsumugi.flow(name=name)
    def flow(f):
        last = []
        for n, task in enumerate(tasks):
            given = lambda i, d, n=n: Args((i or {}).get(str(n)))  # noqa: E731
            last = [f.node(n, task, after=last, input=given, **options)]
        return last[0]


def declare_batch(name, task):
    @tsumugi.flow(name=name)
    def flow(f):
        each = f.fan_out("each", task, over=lambda i, d: i or range(3), batch=4, max_failures=None)
        f.node("last", second, after=[each], inline=True)


@tsumugi.flow
def branches(f):
    top = f.node("top", first)
    for side in "abc":
        f.node(side, acts, after=[top], input=lambda i, d, s=side: Args((i or {}).get(s)))


@tsumugi.flow
def wide(f):
    f.fan_out("each", acts, over=lambda i, d: [None] * i)


declare_chain("chain", first, acts, acts, acts)
declare_chain("inlined", acts, acts, acts, inline=True)
declare_chain("retried", dies_once, dies_once, inline=True)
declare_chain("long", *[acts] * 12, inline=True)
declare_chain("seen", routed, routed, inline=True)
declare_chain("unrouted", priority, priority, inline=True)
declare_chain("delayed", first, app.task(name="postponed")(_nothing), inline=True)
declare_chain("limited", first, app.task(name="brief", time_limit=50)(_nothing), inline=True)
declare_batch("plain", first)
declare_batch("batch", acts)
declare_batch("retrying", tries_twice)
for option, value in OWN_MESSAGE.items():
    declare_batch(f"with_{option}", app.task(name=option, **{option: value})(_nothing))
