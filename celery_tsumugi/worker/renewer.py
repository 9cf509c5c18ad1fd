"""The thread that renews a worker's lease. It never publishes, and runs no callback."""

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
from celery_tsumugi.model.workers import Capabilities, WorkerLease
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
        self._code = runtime.definitions
        self._capabilities = self._advertised = runtime.definitions.capabilities()
        self._boot = boot
        self._worker_lease = worker_lease
        self._lease = runtime.scheduler.settings.lease
        self._stopping = threading.Event()
        self._renewed_at = self._unbroken_since = self._booted_at = time.monotonic()
        self._failing = self._has_tried = False
        self._turns = ForkGuard()

    @property
    def confidence(self) -> Confidence:
        """Others get a lease to report back after an outage or a freeze of this process.

        So they do after a step of the store's clock, by which their leases may have run out.
        """
        now, scheduler = time.monotonic(), self._scheduler
        upsets = scheduler.last_outage, scheduler.last_clock_step
        is_upset = any(at is not None and now - at < self._lease for at in upsets)
        if is_upset or now - self._renewed_at > self._lease:
            return Confidence.NONE
        if now - self._unbroken_since >= self._lease:
            return Confidence.SURE
        return Confidence.STEADY if self._unbroken_since == self._booted_at else Confidence.NONE

    def advertise(self) -> None:
        """With the next renewal."""
        self._capabilities = self._code.capabilities()

    def run(self) -> None:
        interval = self._lease / _RENEWALS_PER_LEASE
        while not self._stopping.wait(min(interval, 0.25) if self._failing else interval):
            try:
                with self._turns:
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
        # The worker lease is taken after the draft's time, so it lists all that was claimed by
        # then.
        workers.renew(
            draft,
            self._boot,
            self._worker_lease(),
            capabilities,
            changed=capabilities != self._advertised,
        )
