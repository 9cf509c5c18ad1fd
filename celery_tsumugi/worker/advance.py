"""The scheduler as a Celery task, ``tsumugi.advance``.

When a body ends, the `attempt_ended` signal runs it in the same process, which saves a hop through
the broker. As a message, it brings work to a pool process that has the flow's code and the time.
"""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.utils.dispatch import Signal

from celery_tsumugi import compat
from celery_tsumugi.broker import message_format
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.worker import scratchpads
from celery_tsumugi.worker.errbacks import Errbacks
from celery_tsumugi.worker.pool import WORKER_INFO, PoolSession, WorkerInfo
from celery_tsumugi.worker.reports import Report

attempt_ended = Signal(name="tsumugi_attempt_ended", providing_args={"report"}, use_caching=True)

# The app's limits are meant for its own tasks. Callbacks have `tsumugi_callback_timeout`.
_NO_TIME_LIMIT = 14 * 86400


class Advance(Task):  # type: ignore[misc]
    name = message_format.ADVANCE
    ignore_result = True
    typing = False
    rate_limit = 0
    time_limit = soft_time_limit = _NO_TIME_LIMIT
    runtime: Runtime

    def run(self, timers: Sequence[str] = (), marker: tuple[str, float] | None = None) -> None:
        """``marker`` is a probe: its destination, and when it was sent."""
        worker_info = WorkerInfo(*self.request.get(WORKER_INFO))
        scratchpad = scratchpads.of_this_process(worker_info.boot)
        session = PoolSession(self.runtime, worker_info, scratchpad)
        session.world.holder = Holder(worker_info.boot, self.request.id, os.getpid())
        advance(session, timers, marker)

    @staticmethod
    def on_attempt_ended(report: Report, **_: Any) -> None:
        try:
            report.store()
        except Exception as error:
            # The signal would only log it.
            report.error = error


def advance(
    session: PoolSession, timers: Sequence[str] = (), probe: tuple[str, float] | None = None
) -> None:
    if probe:
        session.commit(partial(delivery.probe_passed, queue=probe[0], sent_at=probe[1]))
    session.follow_ups.extend(map(Ref.parse, timers))
    session.follow_up()


attempt_ended.connect(Advance.on_attempt_ended, weak=False)


def register(app: Celery, runtime: Runtime) -> None:
    """Registers our own tasks. Each gets a class of its own, since Celery binds classes to apps."""
    tasks = compat.registered_tasks(app)
    for cls in Advance, Errbacks:
        if cls.name not in tasks:
            fields = {"__module__": cls.__module__, "runtime": runtime}
            tasks[cls.name] = task = type(cls.__name__, (cls,), fields)()
            task.bind(app)
