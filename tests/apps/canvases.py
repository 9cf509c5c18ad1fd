"""Tasks for random canvases. Each logs its call, under the trial that it belongs to."""

import re
import time

from celery import signals

from celery_tsumugi import Tsumugi
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


class BoomError(Exception):
    pass


class BangError(LookupError):
    pass


ERRORS = {"Boom": BoomError, "Bang": BangError}


def typed(value):
    """The log is JSON, which would hide a tuple or an integer key that reached a task."""
    if isinstance(value, tuple):
        return {"a tuple": typed(list(value))}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, dict):
        return {k if isinstance(k, str) else f"the key {k}": typed(v) for k, v in value.items()}
    return value


def gist(name, message):
    """Celery words a ChordError in several ways. What counts is the failure that it names."""
    causes = re.findall(r"(B\w+Error)\(\\*'(\w+)", message) if name == "ChordError" else ()
    return [name, " ".join(causes[-1]) if causes else message]


def value_of(label, args, odd=False):
    """A value holds the arguments that led to it, so that a wrong one shows at the end too."""
    return {label: (*args, {1: (2, 3)}) if odd else list(args)}


def log_call(trial, label, args, kwargs, request):
    stamps = {k: sorted(v) if isinstance(v, list) else v for k, v in (request.stamps or {}).items()}
    call = {
        "label": label,
        "args": typed(list(args)),
        "kwargs": typed(kwargs),
        "id": request.id,
        "root": request.root_id,
        "parent": request.parent_id,
        "group": request.group,
        "retries": request.retries,
        "stamps": stamps,
        "stamped_headers": sorted(request.stamped_headers or ()),
    }
    kit.record("call", trial, call)


def wait_for_gate(gate):
    """Celery stores RETRY after it has sent the next attempt, whose result it could overwrite."""
    give_up = time.monotonic() + 2
    while not kit.is_open(gate) and time.monotonic() < give_up:
        time.sleep(0.002)


@app.task(bind=True, max_retries=None)
def work(self, *args, trial, label, plan, **kwargs):
    log_call(trial, label, args, kwargs, self.request)
    if self.request.retries:
        wait_for_gate(f"{self.request.id}-{self.request.retries - 1}")
    if self.request.retries < plan.get("retries", 0):
        raise self.retry(countdown=0)
    if "adds" in plan:
        self.add_to_chord(app.signature(plan["adds"]))
    if "fails" in plan:
        raise ERRORS[plan["fails"]](label)
    if "becomes" in plan:
        return self.replace(app.signature(plan["becomes"]))
    return value_of(label, args, plan.get("odd"))


@app.task
def star_item(trial, label, fails):
    # A map calls it in its own process, so the request that counts is the map's.
    log_call(trial, label, (), {}, app.current_worker_task.request)
    if fails:
        raise BoomError(label)
    return value_of(label, ())


@app.task
def map_item(item):
    return star_item(*item)


@app.task(bind=True)
def sent_errback(self, *args, trial, label):
    """Bound, so Celery sends it as a task, with the id that failed."""
    log_call(trial, label, args, {}, self.request)


@app.task
def called_errback(request=None, exc=None, traceback=None, *, trial, label):
    """Celery calls it in the process that failed, so it has no lineage of its own."""
    args = [request.id, *gist(type(exc).__name__, str(exc))] if request else []
    kit.record("call", trial, {"label": label, "args": args})


def log_sent(sender, headers, **_):
    if not sender.startswith("tsumugi."):
        kit.record("message", headers["id"], "sent")


def log_begun(task_id, **_):
    kit.record("message", task_id, "begun")


def open_gate(request, **_):
    kit.open(f"{request.id}-{request.retries}")


def log_ended(task_id, **_):
    kit.record("message", task_id, "ended")


def log_crashed(task_id, exception, **_):
    kit.record("crash", task_id, f"{type(exception).__name__}: {exception}")


def log_revoked(request, **_):
    log_begun(request.id)
    log_ended(request.id)


# Signals are global, and a test process has other apps, so there `log_sent` is connected by hand.
@signals.worker_init.connect
def log_messages(sender, **_):
    if sender.app is app:
        signals.after_task_publish.connect(log_sent)
        signals.task_prerun.connect(log_begun)
        signals.task_postrun.connect(log_ended)
        signals.task_internal_error.connect(log_crashed)
        signals.task_retry.connect(open_gate)
        signals.task_revoked.connect(log_revoked)
