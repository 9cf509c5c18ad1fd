"""What a process of the pool knows of its worker, and the session that it commits through."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Transaction
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.session import Rule, Session, endless_patience
from celery_tsumugi.worker.scratchpads import Note, Scratchpad
from celery_tsumugi.worker.supervision import close_old_connections, supervised

T = TypeVar("T")

# The key under which a worker's main process adds a `WorkerInfo` to the request.
WORKER_INFO = "tsumugi_station"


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
        home = runtime.scheduler.settings.scheduler_queue
        home = home if home in worker_info.queues else next(iter(worker_info.queues), home)
        super().__init__(
            runtime.scheduler, endless_patience, home_queue=home, supervise=self._supervise
        )
        self.callback_seconds = 0.0
        self._scratchpad = scratchpad
        self._has_workers = runtime.has_workers
        self._last_subject: Ref | None = None

    def follow_up(self, rider: Rule[T | None] = lambda draft: None) -> T | None:
        try:
            return super().follow_up(rider)
        finally:
            self._turn_to(None)

    def _turn_to(self, subject: Ref | None) -> None:
        """Checks Django's connections around the callbacks of one node, as around a task.

        Not between the chunks of a fan-out: ``QuerySet.iterator()`` needs its cursor until the end.
        """
        if subject != self._last_subject and self._has_workers:
            close_old_connections()
        self._last_subject = subject

    @contextmanager
    def _supervise(self, subject: Ref) -> Iterator[None]:
        # The outcome on the scratchpad matters more.
        scratchpad = None if self.world.trusted_run else self._scratchpad
        if scratchpad:
            scratchpad.write(Note(subject.name))
        self._turn_to(subject)
        began = time.monotonic()
        try:
            with supervised(self._is_wanted) if self._has_workers else nullcontext():
                yield
        finally:
            self.callback_seconds += time.monotonic() - began
            if scratchpad:
                scratchpad.wipe()

    def _is_wanted(self) -> bool:
        stakes = self.stakes
        texts = self.scheduler.transact(Transaction(reads=list(map(keys.claimed, stakes)))).values
        pairs = zip(stakes.values(), texts, strict=True)
        return not stakes or any(f'"{token}"' in (text or "") for token, text in pairs)
