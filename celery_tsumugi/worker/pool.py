"""What a process of the pool knows of its worker, and the session that it commits through.

Only such a session calls the callbacks of runs that are under way. It notes each call on the
process's scratchpad, so that the main process can tell what a dead or stuck process was doing.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar

from celery_tsumugi.model.keys import Ref
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Rule, Session
from celery_tsumugi.worker.scratchpads import Note, Scratchpad
from celery_tsumugi.worker.supervision import close_old_connections, is_awaited, supervised

T = TypeVar("T")

# The key under which a worker's main process adds a `WorkerInfo` to the request.
WORKER_INFO = "tsumugi_worker"


class WorkerInfo(NamedTuple):
    """What the main process knows of the worker, and of this message."""

    boot: str
    pid: int
    queues: Collection[str]
    # Celery limits the rate or the time of this message.
    limited: bool
    # The worker sends task events.
    events: bool = False
    # Tasks that a control command has limited. Only the main process knows of that.
    newly_limited: Collection[str] = ()
    # The shorter of the message's soft and hard time limits.
    time_limit: float | None = None


class PoolSession(Session):
    """It waits out any outage, and supervises the callbacks that it calls."""

    def __init__(
        self, runtime: Runtime, worker_info: WorkerInfo, scratchpad: Scratchpad | None
    ) -> None:
        scheduler = runtime.scheduler
        home = scheduler.settings.scheduler_queue
        home = home if home in worker_info.queues else next(iter(worker_info.queues), home)
        super().__init__(scheduler, endless_retries, home_queue=home, supervise=self._supervise)
        self.callback_seconds = 0.0
        self._scratchpad = scratchpad
        self._has_workers = runtime.has_workers
        # The node or schedule whose callback was called last, until the follow-ups are done.
        self._subject: Ref | None = None

    def follow_up(self, then: Rule[T | None] = lambda draft: None) -> T | None:
        try:
            return super().follow_up(then) if self.follow_ups else None
        finally:
            if self._subject:
                self._subject = None
                close_old_connections()

    @contextmanager
    def _supervise(self, subject: Ref) -> Iterator[None]:
        # Django's connections are checked around the callbacks of one node, as around a task. Not
        # between the chunks of a fan-out: `QuerySet.iterator()` needs its cursor until the end.
        if self._has_workers and subject != self._subject:
            self._subject = subject
            close_old_connections()
        scratchpad, began, is_exiting = self._scratchpad, time.monotonic(), False
        # A result on the scratchpad matters more than the name of the callback.
        writes_note = not self.world.trusted_run
        if scratchpad and writes_note:
            scratchpad.write(Note(subject.name, claims=list(self.active_claims.items())))
        if scratchpad and self._has_workers:
            scratchpad.callback_began[0] = began
        check = partial(is_awaited, self.scheduler, self.active_claims)
        try:
            with supervised(check) if self._has_workers else nullcontext():
                yield
        except (SystemExit, KeyboardInterrupt):
            # The main process needs the note, to tell whose callback was cut short.
            is_exiting = True
            raise
        finally:
            self.callback_seconds += time.monotonic() - began
            if scratchpad:
                scratchpad.callback_began[0] = 0
                if writes_note and not is_exiting:
                    scratchpad.wipe()
