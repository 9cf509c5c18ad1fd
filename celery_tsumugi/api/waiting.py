"""Implements `Run.wait`, which must end at the caller's timeout whatever the store does."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery_tsumugi.eager import driving
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import ConfigurationError, InvalidStateError
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES
from celery_tsumugi.store.waiting import deadline

logger = logging.getLogger("celery_tsumugi")

# Notifications may be lost.
_POLL = 1.0
_PAUSE_IN_OUTAGE = 0.25


def wait_for(
    runtime: Runtime, run_id: str, outcome: Callable[[Draft], tuple[bool, Any]], seconds: float
) -> Any:
    """``outcome`` gives whether the run has finished, and its result."""
    give_up = time.monotonic() + seconds
    has_warned = False
    with deadline(give_up), runtime.scheduler.store.listen(run_id) as pause:
        while True:
            try:
                finished, result = Session(runtime.scheduler, no_retries).commit(outcome)
                if finished:
                    return result
                trouble = ""
            except OUTAGES as error:
                trouble = f" ({error})"
                if isinstance(error, ConfigurationError) and not has_warned:
                    logger.warning("The store refuses; waiting until that is mended. %s", error)
                    has_warned = True
            if driving.get() is runtime:
                raise InvalidStateError(
                    f"run {run_id!r} goes on only after the task that waits for it, since "
                    "both run in this process. Use step.do(name, flow, input) or a subflow."
                )
            if (left := give_up - time.monotonic()) <= 0:
                trouble = trouble or _lack_of_workers(runtime)
                raise TimeoutError(f"run {run_id!r} has not finished in {seconds:g} s{trouble}")
            if trouble:
                time.sleep(min(left, _PAUSE_IN_OUTAGE))
            else:
                pause(min(left, _POLL))


def _lack_of_workers(runtime: Runtime) -> str:
    with suppress(*OUTAGES):
        if not Session(runtime.scheduler, no_retries).commit(workers.live):
            return "; no `celery worker` with Tsumugi(app) is running on this store"
    return ""
