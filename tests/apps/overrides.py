"""Tasks whose `apply_async` has rules of its own."""

import base64
import json
import os
import signal
import threading
import time
from contextlib import suppress

from celery import Task
from celery_once import QueueOnce
from celery_singleton import Singleton

from celery_tsumugi import Backoff, NotInRunError, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": app.conf.lock_url}}
app.conf.singleton_backend_url = app.conf.lock_url
tsumugi = Tsumugi(app)


class FileLock(Task):
    """A lock that the extension knows nothing about."""

    def apply_async(self, args=None, kwargs=None, **options):
        try:
            (kit.folder / f"lock-{args[0]}").touch(exist_ok=False)
        except FileExistsError:
            return None
        return super().apply_async(args, kwargs, **options)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        (kit.folder / f"lock-{args[0]}").unlink()


def locked(self, key, name, how=None):
    """Goes through `how` on its first pass, and waits for its gate on the last."""
    is_first = not kit.is_open(f"passed-{name}")
    kit.open(f"passed-{name}")
    kit.record(key, name, "in")
    if how == "sleep":
        context().step.wait("nap", 0.3)
    elif is_first and how == "retry":
        raise self.retry(countdown=0)
    elif is_first and how == "raise":
        raise KeyError(key)
    elif is_first and how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    kit.pass_gate(name)
    kit.record(key, name, "out")
    return name


KINDS = {
    "once": {"base": QueueOnce, "once": {"keys": ["key"]}},
    "graceful": {"base": QueueOnce, "once": {"keys": ["key"], "graceful": True}},
    "singleton": {"base": Singleton, "unique_on": ["key"]},
    "raising": {"base": Singleton, "unique_on": ["key"], "raise_on_duplicate": True},
    "file": {"base": FileLock},
}
for kind, options in KINDS.items():
    task = app.task(name=kind, bind=True, shared=False, **options)(locked)
    tsumugi.performer(max_attempts=2, backoff=Backoff.fixed(0))(task)


def where():
    with suppress(NotInRunError):
        return context().run_id
    return "outside"


class Odd(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        mark, how = args
        send = super().apply_async
        match how:
            case "connection":
                with app.connection_for_write() as connection:
                    return send(args, kwargs, connection=connection, **options)
            case "producer":
                with app.producer_or_acquire() as producer:
                    return send(args, kwargs, producer=producer, **options)
            case "no options":
                return send(args, kwargs)
            case "send_task":
                return app.send_task(self.name, args, kwargs)
            case "delay":
                return self.delay(mark, "no options")
            case "another too":
                audit.apply_async([mark], **options)
                return send(args, kwargs, **options)
            case "own id":
                return send(args, kwargs, task_id=f"own-{mark}", headers={"by": "me"}, **options)
            case "thread":
                return threading.Timer(0.05, send, (args, kwargs)).start()
            case "twice":
                send(args, kwargs, **options)
                return send(args, kwargs)
            case "another instead":
                return audit.delay(mark)
            case "inline":
                return self.apply(args, kwargs)
            case "outbox":
                return send_elsewhere(json.dumps([self.name, args, options]))
        raise PermissionError("not allowed")


def send_elsewhere(row):
    name, args, options = json.loads(row)
    relay = threading.Thread(target=app.send_task, args=(name, args), kwargs=options)
    relay.start()
    relay.join()


@app.task(base=Odd, bind=True, name="odd")
def odd(self, mark, how):
    kit.record(mark, where())
    return self.request.id


@app.task(name="audit")
def audit(mark):
    kit.record("audit", mark, where())


class Encoding(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        hidden = base64.b64encode(json.dumps([args, kwargs]).encode()).decode()
        return super().apply_async([hidden], {}, **options)

    def __call__(self, hidden):
        args, kwargs = json.loads(base64.b64decode(hidden))
        return self.run(*args, **kwargs)


@app.task(base=Encoding, bind=True, typing=False, name="encoded")
def encoded(self, first, second):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return [first, second]


@app.task(base=QueueOnce, once={"keys": ["key"]}, name="too_slow", time_limit=1)
def too_slow(key):
    time.sleep(60)
