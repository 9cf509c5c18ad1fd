"""The delays between the tries of a commit while the store is unavailable.

The pool of a running worker waits out any outage. A worker that has been told to stop must end all
the same, so then its waits get a limit. The limit lies in shared memory, which a forked pool
process inherits. Like Celery's own flags for a shutdown, it holds for all workers in a process.
"""

import logging
import math
import mmap
import time
from collections.abc import Callable, Iterable
from itertools import chain, repeat

logger = logging.getLogger("celery_tsumugi")

Retries = Callable[[], Iterable[float]]

_limit: "memoryview[float]"


class GaveUp(BaseException):
    """Unwinds a body past ``except Exception``. Its node then counts as lost, not as failed."""


def no_retries() -> Iterable[float]:
    return ()


def brief_retries() -> Iterable[float]:
    return 0.05, 0.25


def endless_retries() -> Iterable[float]:
    """Only the time since the worker was told to stop counts against the limit."""
    since = None
    for delay in chain((0.05, 0.1, 0.2, 0.4), repeat(0.5)):
        if is_stopping():
            since = since or time.monotonic()
            if time.monotonic() - since >= _limit[0]:
                # Or each commit that is still to come would wait as long again.
                set_limit(0)
                logger.error("The worker is stopping, and waits no longer for the store.")
                raise GaveUp("the store was unavailable while the worker stopped")
        yield delay


def is_stopping() -> bool:
    return _limit[0] < math.inf


def reset_limit() -> None:
    """Is called before a pool starts, since workers that one parent has forked must share none."""
    global _limit
    _limit = memoryview(mmap.mmap(-1, 8)).cast("d")
    _limit[0] = math.inf


def set_limit(seconds: float) -> None:
    """Limits each wait from now on. It takes no lock, so a signal handler may call it."""
    _limit[0] = min(_limit[0], seconds)


reset_limit()
