"""The thread that renews a worker's lease, which lists the messages that the worker holds.

If the lease runs out, other workers take over that work. So this thread does nothing else.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.records import Capabilities, WorkerLease
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES
from celery_tsumugi.store.forks import ForkGuard

logger = logging.getLogger("celery_tsumugi")

_RENEWALS_PER_LEASE = 4


class Renewer(threading.Thread):
    def __init__(
        self, runtime: Runtime, boot: str, worker_lease: Callable[[], WorkerLease]
    ) -> None:
        super().__init__(name="tsumugi-renewer", daemon=True)
        self._scheduler = runtime.scheduler
        self._session = Session(runtime.scheduler, no_retries)
        self._definitions = runtime.definitions
        self._capabilities = self._advertised = runtime.definitions.capabilities()
        self._boot = boot
        self._worker_lease = worker_lease
        self._lease = runtime.scheduler.settings.lease
        self._stopping = threading.Event()
        self._renewed_at = self._unbroken_since = self._booted_at = time.monotonic()
        self._failing = self._has_tried = False
        self._fork_guard = ForkGuard()

    @property
    def confidence(self) -> Confidence:
        """Says how far the keeper may conclude from other workers' silence.

        After an outage, a freeze of this process or a jump of the store's clock, their leases may
        have run out through no fault of theirs. They then get one more lease to report back.
        """
        now, outage = time.monotonic(), self._scheduler.last_outage
        had_outage = outage is not None and now - outage < self._lease
        if had_outage or self._scheduler.has_clock_jumped() or now - self._renewed_at > self._lease:
            return Confidence.NONE
        if now - self._unbroken_since >= self._lease:
            return Confidence.SURE
        return Confidence.STEADY if self._unbroken_since == self._booted_at else Confidence.NONE

    def advertise(self) -> None:
        """Has the next renewal list the tasks and flows that this worker has now."""
        self._capabilities = self._definitions.capabilities()

    def run(self) -> None:
        interval = self._lease / _RENEWALS_PER_LEASE
        while not self._stopping.wait(min(interval, 0.25) if self._failing else interval):
            try:
                with self._fork_guard:
                    self.renew()
            except Exception:
                logger.exception("Could not renew the worker's lease.")

    def renew(self) -> None:
        """The first call lets a `ConfigurationError` through, so that the worker does not start."""
        capabilities, is_first, self._has_tried = self._capabilities, not self._has_tried, True
        try:
            self._session.commit(partial(self._rule, capabilities))
        except OUTAGES as error:
            if is_first and isinstance(error, ConfigurationError):
                raise
            if not self._failing:
                logger.warning("The store is unavailable; waiting for it. %s", error)
            self._failing = True
            return
        now, self._advertised = time.monotonic(), capabilities
        if self._failing:
            logger.warning("The store is back.")
        if self._failing or now - self._renewed_at > self._lease * 0.75:
            self._unbroken_since = now
        self._renewed_at, self._failing = now, False

    def stop(self) -> None:
        self._stopping.set()

    def leave(self) -> None:
        self.stop()
        if self._failing:
            # Each call could take its whole timeout, and the lease runs out anyway.
            return
        self.join(self._lease)
        with suppress(*OUTAGES):
            Session(self._scheduler, no_retries).commit(partial(workers.remove, boot=self._boot))

    def _rule(self, capabilities: Capabilities, draft: Draft) -> None:
        # The lease is made after the draft's time, so it lists all that was claimed by then.
        changed = capabilities != self._advertised
        workers.renew(draft, self._boot, self._worker_lease(), capabilities, changed=changed)
