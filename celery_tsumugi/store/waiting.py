"""Lets a caller such as ``run.wait(timeout)`` give up sooner than the store would, or poll it.

A call may block in a name look-up, a handshake, a Sentinel or a pool, and few of those take a
deadline. So a call that could outlast the deadline is made on a thread, which the caller can leave
behind. That thread ends when the store's own timeout expires.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import TypeVar, TypeVarTuple

from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.store import LONGEST_TIMEOUT

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# A call gets this long whatever the deadline, so that even `wait(0)` can ask a healthy store.
_GRACE = 1.0

_deadline: ContextVar[float] = ContextVar("tsumugi_deadline", default=math.inf)


@contextmanager
def deadline(at: float) -> Iterator[None]:
    """``at`` is a time of ``time.monotonic()``."""
    token = _deadline.set(at)
    try:
        yield
    finally:
        _deadline.reset(token)


def time_left() -> float:
    """Returns the seconds that a call may take if it begins now."""
    return max(_deadline.get() - time.monotonic(), _GRACE)


def in_time(call: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Raises `StoreUnavailableError` if the deadline passes first."""
    if (seconds := time_left()) > LONGEST_TIMEOUT:
        return call(*arguments)
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(
        target=copy_context().run, args=(run,), name="tsumugi-store-call", daemon=True
    )
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise StoreUnavailableError("the store does not answer")
    return outcome.result()


def poller() -> Callable[[float], None]:
    """For a store that cannot notify. Each wait is a twentieth of the time waited so far."""
    began = time.monotonic()

    def wait(seconds: float) -> None:
        time.sleep(min(seconds, 0.25, max(0.005, (time.monotonic() - began) / 20)))

    return wait
