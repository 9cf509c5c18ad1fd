"""Workers that are told to stop at the worst moment."""

import logging
import os
import signal
import threading
from functools import partial

from celery import signals

from celery_tsumugi import Step, Tsumugi, context
from celery_tsumugi.worker import shutdown
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)

shutdown.WARM_SHUTDOWN_WAIT = app.conf.get("warm_patience", shutdown.WARM_SHUTDOWN_WAIT)


def _work(gate):
    kit.record(context().run_id, "began")
    kit.pass_gate(gate)
    kit.record(context().run_id, "ended")
    return context().attempt


safe = tsumugi.performer(app.task(name="safe")(_work))
payment = app.task(name="payment")(_work)


@tsumugi.workflow
def journey(gate: str, step: Step):
    try:
        return step.do("work", _work, gate)
    except Exception as error:
        return f"caught {error!r}"


def _quit_once():
    """The handler runs before this returns."""
    if threading.current_thread() is threading.main_thread() and kit.is_open("quit"):
        os.unlink(kit.folder / "gate-quit")
        kit.record("quit")
        signal.raise_signal(signal.SIGQUIT)


@signals.worker_ready.connect
def set_trap(sender, **_):
    """Once the gate "quit" is open, the next message brings a QUIT at the place of the trap."""
    if app.conf.get("trap") == "log":
        [handler] = logging.getLogger().handlers
        lock = handler.lock

        class Trapped:
            def acquire(self):
                lock.acquire()
                _quit_once()

            def release(self, *_):
                lock.release()

            __enter__, __exit__ = acquire, release

        handler.lock = Trapped()
    elif app.conf.get("trap") == "submit":
        executor = sender.pool.executor
        adjust = executor._adjust_thread_count
        executor._adjust_thread_count = lambda: (_quit_once(), adjust())
    elif app.conf.get("trap") == "pipe":
        for process in sender.pool._pool._pool:
            process.send_job_offset = partial(_send_and_quit, process.send_job_offset)


def _send_and_quit(send, *arguments):
    """A task goes down the pipe in two writes: its length, and then the rest."""
    sent = send(*arguments)
    _quit_once()
    return sent
