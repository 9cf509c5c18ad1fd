"""Waits for a run's end, in a thread or in a coroutine. Both sit out an outage of the store.

A thread listens for the store's notification. Coroutines may be thousands, which would each need a
connection for that. So one thread reads the records of all their runs together, and ends when the
last has left.
"""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import InvalidStateError as InvalidFutureError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.eager import driving
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import ConfigurationError, InvalidInputError, InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import Duration, check_seconds
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES
from celery_tsumugi.store.waiting import deadline

logger = logging.getLogger("celery_tsumugi")

# Gives whether the run has finished, and its result. It raises for any other end.
Outcome = Callable[[Draft], tuple[bool, Any]]

# `wait` asks the store this often, since notifications may be lost.
_POLL = 1.0
_PAUSE_IN_OUTAGE = 0.25
# A coroutine's run is read again after a twentieth of the time that it has waited, within these.
_SHORTEST, _LONGEST = 0.005, 0.25
# How long after its timeout a coroutine waits for the last look at a silent store.
_GRACE = 1.0


def wait(runtime: Runtime, run_id: str, outcome: Outcome, timeout: Duration | None) -> Any:
    seconds = _seconds(timeout)
    give_up, has_warned = time.monotonic() + seconds, False
    with deadline(give_up), runtime.scheduler.store.listen(run_id) as pause:
        while True:
            try:
                finished, result = Session(runtime.scheduler, no_retries).commit(outcome)
                if finished:
                    return result
                trouble = ""
            except OUTAGES as error:
                trouble, has_warned = f" ({error})", has_warned or _warn(error)
            if driving.get() is runtime:
                raise _deadlock(run_id)
            if (left := give_up - time.monotonic()) <= 0:
                raise _timed_out(run_id, seconds, trouble or _lack_of_workers(runtime))
            if trouble:
                time.sleep(min(left, _PAUSE_IN_OUTAGE))
            else:
                pause(min(left, _POLL))


@dataclass(eq=False)
class _Waiter:
    run_id: str
    outcome: Outcome
    seconds: float
    # Its own task has to end before the run can go on.
    is_in_the_way: bool
    began: float = field(default_factory=time.monotonic)
    look_at: float = 0
    # The run's record when it was last found unfinished.
    seen: str | None = None
    answer: Future[Any] = field(default_factory=Future)


async def wait_async(
    runtime: Runtime, run_id: str, outcome: Outcome, timeout: Duration | None
) -> Any:
    waiter = _Waiter(run_id, outcome, _seconds(timeout), driving.get() is runtime)
    answer = asyncio.wrap_future(waiter.answer)
    watcher = _Watcher.join(runtime, waiter)
    try:
        await asyncio.wait([answer], timeout=None if timeout is None else waiter.seconds + _GRACE)
        if not answer.done():
            raise _timed_out(run_id, waiter.seconds, " (the store does not answer)")
        return answer.result()
    finally:
        answer.cancel()
        watcher.leave(waiter)


class _Watcher:
    """The thread that serves the coroutines of one runtime, on any number of event loops."""

    _lock = threading.Lock()
    _all: dict[Runtime, "_Watcher"] = {}

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiters: set[_Waiter] = set()
        self._changed = threading.Event()
        self._has_warned = False

    @classmethod
    def reset_after_fork(cls) -> None:
        cls._lock, cls._all = threading.Lock(), {}

    @classmethod
    def join(cls, runtime: Runtime, waiter: _Waiter) -> "_Watcher":
        with cls._lock:
            if (watcher := cls._all.get(runtime)) is None:
                watcher = cls(runtime)
                threading.Thread(target=watcher._watch, name="tsumugi-waits", daemon=True).start()
                cls._all[runtime] = watcher
            watcher._waiters.add(waiter)
        watcher._changed.set()
        return watcher

    def leave(self, waiter: _Waiter) -> None:
        with self._lock:
            self._waiters.discard(waiter)

    def _watch(self) -> None:
        while True:
            self._changed.clear()
            with self._lock:
                if not (waiters := list(self._waiters)):
                    del self._all[self._runtime]
                    return
            now = time.monotonic()
            if due := [waiter for waiter in waiters if waiter.look_at <= now]:
                self._look(due, now)
            # Newcomers gather meanwhile, and share a read.
            time.sleep(_SHORTEST)
            self._changed.wait(min(waiter.look_at for waiter in waiters) - time.monotonic())

    def _look(self, waiters: Sequence[_Waiter], now: float) -> None:
        trouble = ""
        try:
            self._read(waiters)
        except OUTAGES as error:
            trouble, self._has_warned = f" ({error})", self._has_warned or _warn(error)
        except Exception as error:
            for waiter in waiters:
                self._answer(waiter, error=error)
        late = [waiter for waiter in waiters if waiter.began + waiter.seconds <= now]
        if late := [waiter for waiter in late if not waiter.answer.done()]:
            cause = trouble or _lack_of_workers(self._runtime)
            for waiter in late:
                self._answer(waiter, error=_timed_out(waiter.run_id, waiter.seconds, cause))
        for waiter in waiters:
            pause = _PAUSE_IN_OUTAGE if trouble else min((now - waiter.began) / 20, _LONGEST)
            # On a common beat, so that those who have waited long share a read.
            at = now - now % _LONGEST + _LONGEST if pause >= _LONGEST else now + pause
            waiter.look_at = min(at, waiter.began + waiter.seconds)

    def _read(self, waiters: Sequence[_Waiter]) -> None:
        session = Session(self._runtime.scheduler, no_retries)
        session.cache.load(keys.run(waiter.run_id) for waiter in waiters)
        records = dict(session.cache.known)
        for waiter in waiters:
            text = records[keys.run(waiter.run_id)]
            if text is not None and text == waiter.seen:
                continue
            try:
                session.cache.fetched = {keys.run(waiter.run_id): text}
                finished, result = session.view(waiter.outcome)
            except OUTAGES:
                raise
            except Exception as error:
                self._answer(waiter, error=error)
                continue
            waiter.seen = text
            if finished:
                self._answer(waiter, result)
            elif waiter.is_in_the_way:
                self._answer(waiter, error=_deadlock(waiter.run_id))

    def _answer(self, waiter: _Waiter, result: Any = None, error: Exception | None = None) -> None:
        self.leave(waiter)
        # It may have been cancelled meanwhile.
        with suppress(InvalidFutureError):
            if error is None:
                waiter.answer.set_result(result)
            else:
                waiter.answer.set_exception(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Watcher.reset_after_fork)


def _seconds(timeout: Duration | None) -> float:
    with refusing(InvalidInputError):
        return math.inf if timeout is None else check_seconds(timeout, "timeout", zero=True)


def _warn(error: Exception) -> bool:
    """Tells whether it was worth a warning."""
    if isinstance(error, ConfigurationError):
        logger.warning("The store refuses; waiting until that is mended. %s", error)
    return isinstance(error, ConfigurationError)


def _deadlock(run_id: str) -> InvalidStateError:
    return InvalidStateError(
        f"run {run_id!r} goes on only after the task that waits for it, since "
        "both run in this process. Use step.do(name, flow, input) or a subflow."
    )


def _timed_out(run_id: str, seconds: float, cause: str) -> TimeoutError:
    return TimeoutError(f"run {run_id!r} has not finished in {seconds:g} s{cause}")


def _lack_of_workers(runtime: Runtime) -> str:
    with suppress(Exception):
        if not Session(runtime.scheduler, no_retries).commit(workers.live):
            return "; no `celery worker` with Tsumugi(app) is running on this store"
    return ""
