"""Joins a Celery worker: fits its tasks, and runs the renewer and the keeper beside it."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from celery import Celery, Task, bootsteps, current_app, signals
from celery.app import utils as app_utils
from celery.app.trace import build_tracer
from celery.worker import state
from celery.worker.request import Request

from celery_tsumugi.broker import message_format, transports
from celery_tsumugi.broker.publisher import is_limited
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.records import WorkerLease
from celery_tsumugi.runtime import ClusterRuntime, Runtime
from celery_tsumugi.scheduler.session import Rule
from celery_tsumugi.worker import advance, observing, receiving, requests, wrapper
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.keeper import Keeper
from celery_tsumugi.worker.pool import WORKER_INFO, WorkerInfo
from celery_tsumugi.worker.renewer import Renewer
from celery_tsumugi.worker.scratchpads import Scratchpad, Scratchpads
from celery_tsumugi.worker.shutdown import ShutdownStep

_SECRET_SETTING = "tsumugi_store_url"
_RECEIVER = "_tsumugi_on_process_init"

# By boot. A forked pool process inherits them.
_scratchpads: dict[str, Scratchpads] = {}


def join(runtime: ClusterRuntime) -> None:
    """Touches nothing until a worker of the app starts."""
    app = runtime.registry.app

    def on_process_init(**_: Any) -> None:
        # A spawned process runs a copy of the app, beside the one that it imports.
        running = current_app._get_current_object()
        if running is app or (running.main == app.main and not hasattr(running, _RECEIVER)):
            _fit_tasks(runtime, running)
            # Such a copy has made its tracers before it had our task.
            scheduler = running.tasks[message_format.ADVANCE]
            scheduler.__trace__ = _tracer_of(scheduler)

    if not app_utils.HIDDEN_SETTINGS.search(_SECRET_SETTING):
        # For `celery report` and `celery inspect conf`.
        hidden = f"{app_utils.HIDDEN_SETTINGS.pattern}|{_SECRET_SETTING}"
        app_utils.HIDDEN_SETTINGS = re.compile(hidden, re.IGNORECASE)
    app.steps["worker"].add(type("Tsumugi", (WorkerStep,), {"runtime": runtime}))
    app.on_after_finalize.connect(
        lambda **_: advance.register(app, runtime, _scratchpad_of), weak=False
    )
    if app.finalized:
        advance.register(app, runtime, _scratchpad_of)
    # The signal holds its receiver weakly; this way it lives as long as the app.
    setattr(app, _RECEIVER, on_process_init)
    signals.worker_process_init.connect(on_process_init)
    app.steps["worker"].add(ShutdownStep)


def _fit_tasks(runtime: Runtime, app: Celery) -> None:
    advance.register(app, runtime, _scratchpad_of)
    observing.tag_log_records()
    for task in list(app.tasks.values()):
        wrapper.intercept(task, partial(_deliver, runtime))
        requests.watch(task)


def _deliver(
    runtime: Runtime, task: Task, task_id: str, kwargs: dict[str, Any], request: dict[str, Any]
) -> Any:
    scratchpad = (
        _scratchpad_of(WorkerInfo(*request[WORKER_INFO])) if WORKER_INFO in request else None
    )
    return receiving.deliver(runtime, _tracer_of, task, task_id, kwargs, request, scratchpad)


def _scratchpad_of(worker_info: WorkerInfo) -> Scratchpad | None:
    scratchpads = _scratchpads.get(worker_info.boot)
    return scratchpads.own(os.getpid()) if scratchpads else None


def _tracer_of(task: Task) -> wrapper.Tracer:
    tracer: wrapper.Tracer = wrapper.plain_tracer(task) or build_tracer(
        task.name, task, app=task.app
    )
    return tracer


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
        self._newly_limited: tuple[str, ...] = ()

    def create(self, worker: Any) -> None:
        """Before the pool starts. A store that cannot serve stops the worker here."""
        _fit_tasks(self.runtime, worker.app)
        if worker.pool_cls.__module__ == "celery.concurrency.prefork":
            self.scratchpads = _scratchpads[self.boot] = Scratchpads(self._slots())
        self._renewer = Renewer(self.runtime, self.boot, self._worker_lease)
        with suppress(StoreUnavailableError):
            self.runtime.admit()
        requests.hosts[worker.hostname] = self
        transports.mend(worker.app)

    def start(self, worker: Any) -> None:
        renewer = self._renewer
        if renewer is None:
            return
        self._refit_on_reload(worker.consumer, renewer)
        self._follow_rate_limits(worker.consumer)
        renewer.renew()
        renewer.start()
        self._keeper = Keeper(
            self.runtime.scheduler,
            self.boot,
            worker.hostname,
            lambda: renewer.confidence,
            self.background,
            self.scratchpads,
        )
        self._keeper.start()
        observing.offer_gauges(self.runtime, self._queues)
        signals.worker_shutdown.connect(self._on_shutdown)

    def _refit_on_reload(self, consumer: Any, renewer: Renewer) -> None:
        """``worker.reload()``, as tests call it, takes in tasks that were registered since."""
        update_strategies = consumer.update_strategies

        def refit() -> None:
            _fit_tasks(self.runtime, consumer.app)
            renewer.advertise()
            update_strategies()

        consumer.update_strategies = refit

    def _follow_rate_limits(self, consumer: Any) -> None:
        """``control.rate_limit`` changes the tasks of this process alone."""
        reset, tasks = consumer.reset_rate_limits, consumer.app.tasks
        at_start = {name for name, task in tasks.items() if task.rate_limit}

        def reset_and_note() -> None:
            reset()
            limited = (name for name, task in tasks.items() if task.rate_limit)
            self._newly_limited = tuple(name for name in limited if name not in at_start)

        consumer.reset_rate_limits = reset_and_note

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
        limits = [*request.time_limits, task.time_limit, task.soft_time_limit]
        time_limit = min(
            filter(None, (*limits, worker.time_limit, worker.soft_time_limit)), default=None
        )
        # Without -E the dispatcher is enabled too, for the worker's own events.
        events = bool(eventer and eventer.enabled and "task" in (eventer.groups or ["task"]))
        limited = bool(time_limit or is_limited(task))
        return WorkerInfo(
            self.boot, os.getpid(), self._queues(), limited, events, self._newly_limited, time_limit
        )

    def _slots(self) -> int:
        return int(self._worker.max_concurrency or self._worker.concurrency or 1)

    def _queues(self) -> list[str]:
        return list(self._worker.app.amqp.queues.consume_from)

    def _worker_lease(self) -> WorkerLease:
        worker = self._worker
        held = self._held_requests()
        dispatch_ids = {dispatch_id for request in held for dispatch_id in request.dispatch_ids}
        return WorkerLease(
            hostname=worker.hostname,
            capacity=self._slots() * max(1, worker.prefetch_multiplier),
            queues=self._queues(),
            dispatch_ids=sorted(dispatch_ids),
        )

    def _held_requests(self) -> Iterator[Any]:
        while True:
            try:
                held = [*state.active_requests, *state.requests.values()]
                # Tasks with a `rate_limit` wait here.
                for bucket in getattr(self._worker.consumer, "task_buckets", {}).values():
                    held += [request for request, _ in bucket.contents] if bucket else []
            except RuntimeError:
                # The main thread has changed them meanwhile.
                continue
            return (request for request in held if getattr(request, "dispatch_ids", None))
