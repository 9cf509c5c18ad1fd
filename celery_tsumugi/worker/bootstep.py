"""The bootstep that joins us to a Celery worker.

`Tsumugi` calls `join`. When a worker starts, the step patches its tasks, and starts two threads in
its main process: the renewer, which keeps the worker's lease, and the keeper, which fires timers.
"""

import os
import secrets
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from celery import Celery, bootsteps, signals
from celery.worker.request import Request

from celery_tsumugi import compat
from celery_tsumugi.broker import message_format, transports
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.records import WorkerLease
from celery_tsumugi.runtime import ClusterRuntime, Runtime
from celery_tsumugi.scheduler.session import Rule
from celery_tsumugi.worker import (
    advance,
    observing,
    receiving,
    recycling,
    requests,
    revocations,
    scratchpads,
    supervision,
    totals,
    turns,
    unknown_tasks,
    wrapper,
)
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.keeper import Keeper
from celery_tsumugi.worker.pool import WorkerInfo, first_limits
from celery_tsumugi.worker.renewer import Renewer
from celery_tsumugi.worker.scratchpads import Scratchpads
from celery_tsumugi.worker.shutdown import ShutdownStep
from celery_tsumugi.worker.supervision import Supervisor

_RECEIVER = "_tsumugi_on_process_init"
# Shared memory has room for so many processes that `pool_grow` adds.
_SPARE = 16


def join(runtime: ClusterRuntime) -> None:
    """Touches nothing until a worker of the app starts."""
    app = runtime.registry.app

    def on_process_init(**_: Any) -> None:
        # A spawned process runs a copy of the app, beside the one that it imports.
        running = compat.running_app()
        if running is app or (running.main == app.main and not hasattr(running, _RECEIVER)):
            _patch_tasks(runtime, running)
            recycling.take_over_task_limit()
            # Such a copy has made its tracers before it had our task.
            compat.tracer_of(running.tasks[message_format.ADVANCE])

    compat.hide_setting("tsumugi_store_url")
    app.steps["worker"].add(type("Tsumugi", (WorkerStep,), {"runtime": runtime}))
    register = partial(advance.register, app, runtime)
    app.on_after_finalize.connect(lambda **_: register(), weak=False)
    if app.finalized:
        register()
    # The signal holds its receiver weakly; this way it lives as long as the app.
    setattr(app, _RECEIVER, on_process_init)
    signals.worker_process_init.connect(on_process_init)
    app.steps["worker"].add(ShutdownStep)


def _patch_tasks(runtime: Runtime, app: Celery) -> None:
    advance.register(app, runtime)
    observing.tag_log_records()
    for task in list(app.tasks.values()):
        wrapper.intercept(task, partial(receiving.deliver, runtime))
        requests.watch(task)


def _on_limits_change(task: str) -> None:
    """A control command changes the task in the main process alone, so the pool is told."""
    for host in requests.hosts.values():
        host.runtime.scheduler.durations.rule_out(task)


class WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)
    runtime: ClassVar[ClusterRuntime]

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self.boot = secrets.token_hex(8)
        self.background = Background()
        self.scratchpads: Scratchpads | None = None
        self._worker = worker
        self._renewer: Renewer | None = None
        self._keeper: Keeper | None = None
        self.is_one_process = False

    def create(self, worker: Any) -> None:
        """Runs before the pool starts. A store that cannot serve stops the worker here."""
        _patch_tasks(self.runtime, worker.app)
        processes = 1
        if compat.is_prefork(worker.pool_cls):
            compat.mend_prefork_pool()
            processes = self._slots() + _SPARE
            self.scratchpads = scratchpads.by_boot[self.boot] = Scratchpads(processes)
        totals.by_boot[self.boot] = totals.Totals(processes)
        compat.before_stats(totals.publish_all)
        signals.heartbeat_sent.connect(totals.publish_all)
        self.is_one_process = compat.is_one_process(worker.pool_cls)
        revocations.share()
        compat.add_to_requests_by_id(supervision.running_nodes)
        compat.after_limits_change(_on_limits_change)
        self._renewer = Renewer(self.runtime, self.boot, self._worker_lease)
        with suppress(StoreUnavailableError):
            self.runtime.admit()
        requests.hosts[worker.hostname] = self
        signals.task_unknown.connect(unknown_tasks.on_task_unknown)
        transports.prepare_worker(worker.app)

    def start(self, worker: Any) -> None:
        renewer = self._renewer
        if renewer is None:
            return
        compat.before_tasks_reload(worker.consumer, partial(self._on_reload, renewer))
        renewer.renew()
        renewer.start()
        can_terminate = bool(self.scratchpads) or compat.is_gevent(worker.pool)
        self._keeper = Keeper(
            self.runtime.scheduler,
            self.boot,
            worker.hostname,
            lambda: renewer.confidence,
            self.background,
            self.scratchpads,
            Supervisor(worker.hostname, lambda: worker.pool, can_terminate=can_terminate),
        )
        self._keeper.start()
        observing.offer_gauges(self.runtime, self._queues)
        signals.worker_shutdown.connect(self._on_shutdown)

    def _on_reload(self, renewer: Renewer) -> None:
        _patch_tasks(self.runtime, self._worker.app)
        renewer.advertise()

    def stop(self, worker: Any) -> None:
        """The pool drains after this, so the threads go on until ``worker_shutdown``."""

    def terminate(self, worker: Any) -> None:
        # Bodies may outlive a cold shutdown for a moment, so the lease is left to run out.
        if self._keeper and self._renewer:
            self._keeper.stop()
            self._renewer.stop()

    def _on_shutdown(self, sender: Any, **_: Any) -> None:
        if sender is self._worker and self._renewer and self._keeper:
            signals.worker_shutdown.disconnect(self._on_shutdown)
            self._keeper.stop()
            self._renewer.leave()

    def report(self, rule: Rule[None]) -> None:
        if self._keeper:
            self._keeper.report(rule)

    def worker_info(self, request: Request) -> WorkerInfo:
        worker = self._worker
        task, eventer = request.task, request.eventer
        defaults = worker.time_limit, worker.soft_time_limit
        limits = first_limits(
            request.time_limits, (task.time_limit, task.soft_time_limit), defaults
        )
        # Without -E the dispatcher is enabled too, for the worker's own events.
        events = bool(eventer and eventer.enabled and "task" in (eventer.groups or ["task"]))
        may_carry = bool(self.scratchpads or self.is_one_process) and not turns.needs_message(task)
        # Such a handler expects to hear of every task, and only this process can tell it.
        is_automatic = may_carry and not signals.task_received.receivers
        abilities = may_carry, is_automatic, events
        return WorkerInfo(self.boot, os.getpid(), self._queues(), *abilities, limits, defaults)

    def _slots(self) -> int:
        return int(self._worker.max_concurrency or self._worker.concurrency or 1)

    def _queues(self) -> list[str]:
        return list(self._worker.app.amqp.queues.consume_from)

    def _worker_lease(self) -> WorkerLease:
        worker = self._worker
        dispatch_ids: set[str] = set()
        for request in compat.held_requests(worker.consumer):
            dispatch_ids.update(getattr(request, "dispatch_ids", ()))
        return WorkerLease(
            hostname=worker.hostname,
            capacity=self._slots() * max(1, worker.prefetch_multiplier),
            queues=self._queues(),
            dispatch_ids=sorted(dispatch_ids),
        )
