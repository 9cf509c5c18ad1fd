"""Real `celery worker` processes for an app of `tests.apps`, and the same app in this process."""

import gc
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from celery import _state

from celery_tsumugi import RunCancelledError, RunFailedError
from tests.apps.kit import CONFIG
from tests.support.servers import eventually

ROOT = Path(__file__).parents[2]


def unique():
    return uuid.uuid4().hex[:12]


def load_app(name, config):
    """A fresh copy of the module. Celery shares tasks between apps, so others are hidden."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    environment = {CONFIG: json.dumps({**config, "is_worker": False})}
    built_in = {f for f in _state._on_app_finalizers if f.__module__ == "celery.app.builtins"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(_state, "_on_app_finalizers", built_in),
    ):
        sys.modules[name] = module
        spec.loader.exec_module(module)
        module.app.finalize()
        # A `shared_task` is looked up in the current app.
        module.app.set_current()
    return module


class Worker:
    def __init__(self, cluster, app, arguments, config, root=ROOT):
        self.name = f"{unique()}@test"
        self.log_path = cluster.folder / f"{self.name}.log"
        environment = {CONFIG: json.dumps({**cluster.config, **config, "is_worker": True})}
        command = [sys.executable, "-m", "celery", "-A", f"{app}:app", "worker", "-n", self.name]
        quiet = [*cluster.worker_flags, "-l", "INFO"]
        with open(self.log_path, "wb") as log:
            self.process = subprocess.Popen(
                [*command, *quiet, *arguments],
                cwd=root,
                env=os.environ | environment | {"C_FORCE_ROOT": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log
            return " ready." in self.log

        eventually(is_ready, what="the worker to start")
        return self

    def peak_memory(self):
        """The most bytes that one of its processes has had resident."""
        pid = self.process.pid
        pool = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        texts = (Path(f"/proc/{each}/status").read_text() for each in (pid, *pool))
        return 1024 * max(int(text.partition("VmHWM:")[2].split()[0]) for text in texts)

    def signal_all(self, number):
        """Its main process and its pool."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    def stop(self, number=signal.SIGTERM, timeout=60):
        self.process.send_signal(number)
        self.process.wait(timeout)


class Cluster:
    """Attributes that it lacks are the app module's: its flows, its tasks, `tsumugi` and `kit`."""

    # They make a worker start sooner.
    worker_flags = ("--without-mingle", "--without-gossip", "--without-heartbeat")

    def __init__(self, app, folder, broker, backend, **settings):
        self.folder = Path(folder)
        self.app_name = app
        self.workers = []
        name = unique()
        self.queue = f"main-{name}"
        self.config = {
            "folder": str(folder),
            "broker_url": broker,
            "result_backend": backend,
            "tsumugi_namespace": name,
            "task_default_queue": self.queue,
            "broker_connection_max_retries": None,
            "worker_cancel_long_running_tasks_on_connection_loss": False,
            **settings,
        }
        self.module = load_app(app, self.config)

    def __getattr__(self, name):
        return getattr(self.module, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
        if tsumugi := getattr(self.app, "tsumugi", None):
            tsumugi.close()
        self.stop_listening()
        self.app.close()

    def stop_listening(self):
        """A result that is collected later would try to unsubscribe, from a server that is gone."""
        consumer = getattr(self.app._backend, "result_consumer", None)
        if getattr(consumer, "_pubsub", None):
            consumer.stop()
            consumer._pubsub = None
            consumer.subscribed_to.clear()
            # The results of a resumed run have backends of their own.
            gc.collect()

    def worker(self, *arguments, app=None, wait=True, root=ROOT, **settings):
        """By default, a prefork worker with two processes, which imports its code from ``root``."""
        worker = Worker(self, app or self.app_name, ["-c", "2", *arguments], settings, root)
        self.workers.append(worker)
        return worker.wait_until_ready() if wait else worker

    def logs(self, lines=40):
        tails = ((w.name, w.log.splitlines()[-lines:]) for w in self.workers[-4:])
        return "\n".join(f"--- {name}\n" + "\n".join(tail) for name, tail in tails)


def reaches(run, node_id, state, timeout=60):
    """Waits until a node is in a state, and gives its status."""

    def status():
        with suppress(LookupError):
            node = run.node(node_id)
            return node if node.state == state else None

    return eventually(status, timeout, f"{node_id} of {run.id} to be {state}")


def settle(run, timeout=60):
    """Waits for any end, and gives the run's status."""
    with suppress(RunFailedError, RunCancelledError):
        run.wait(timeout)
    return run.status()


def states(run):
    return {node.id: node.state for node in run.nodes(detail="none")}


@contextmanager
def task_events(c):
    events, heard = [], []
    with c.app.connection_for_read() as connection:
        handlers = {"*": events.append, "test-probe": heard.append}
        receiver = c.app.events.Receiver(connection, handlers=handlers)
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False}, daemon=True)
        thread.start()
        # It subscribes a moment after it has started.
        with c.app.events.default_dispatcher() as dispatcher:
            eventually(lambda: dispatcher.send("test-probe") or heard)
        yield events
        receiver.should_stop = True
        thread.join(60)
