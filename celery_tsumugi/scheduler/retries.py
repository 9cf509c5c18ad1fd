"""How long the pool of a worker that is stopping still waits for the store.

A running worker waits out any outage. One that has been told to stop must end all the same, so its
waits get a limit. The limit lies in shared memory, which a forked pool process inherits. Like
Celery's own flags for a shutdown, it holds for all workers in a process.
"""

import logging
import math
import mmap
import time
from collections.abc import Iterable, Iterator

logger = logging.getLogger("celery_tsumugi")


class GaveUp(BaseException):
    """Unwinds a body past ``except Exception``. Its node then counts as lost, not as failed."""


def _shared_limit() -> "memoryview[float]":
    limit = memoryview(mmap.mmap(-1, 8)).cast("d")
    limit[0] = math.inf
    return limit


_limit = _shared_limit()


def stay() -> None:
    """Before a worker's pool starts. Workers that one parent has forked must share no limit."""
    global _limit
    _limit = _shared_limit()


def leave(seconds: float) -> None:
    """Limits each wait from now on. It takes no lock, so a signal handler may call it."""
    _limit[0] = min(_limit[0], seconds)


def limited(pauses: Iterable[float]) -> Iterator[float]:
    """The pauses of one wait. Only the time since the stop counts against the limit."""
    since = None
    for pause in pauses:
        if _limit[0] < math.inf:
            since = since or time.monotonic()
            if time.monotonic() - since >= _limit[0]:
                # Or each commit that is still to come would wait as long again.
                leave(0)
                logger.error("The worker is stopping, and waits no longer for the store.")
                raise GaveUp("the store was unavailable while the worker stopped")
        yield pause
