"""Keeps the coroutines of one event loop in step with the journal.

It does two things for ``step.aio``. Steps return one at a time, in the order in which they were
stored, so that a replay sees them end as the first pass did. And a coroutine that has to wait is
*parked*. Once no step is running and no other coroutine can go on, the workflow is suspended until
the first of the parked ones could.
"""

import asyncio
import heapq
import time
from collections.abc import Iterator
from typing import Any

from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.body import coroutines
from celery_tsumugi.body.attempt import Halt, Scope
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.body.threads import MAX_THREADS, Threads
from celery_tsumugi.model.outcomes import Outcome, Suspended, merge

# In so many turns of the loop, a result passes up through any `gather` and `wait` above it.
_SETTLING = 12
_POLL = 0.005
# A coroutine that waits in these waits for another coroutine.
_PASSIVE = "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks", __name__


class Branches:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        # No further step begins.
        self.is_closed = False
        self._running: set[str] = set()
        self._in_threads: set[str] = set()
        self._turns: list[tuple[int, str, asyncio.Future[None]]] = []
        self._parked: dict[asyncio.Future[None], tuple[Scope, Outcome]] = {}
        self._conductor: asyncio.Task[None] | None = None
        self._active_at = time.monotonic()
        if body := coroutines.current_body():
            self.threads = body.threads
            body.on_failure.append(self._let_steps_end)
        else:
            self.threads = Threads(MAX_THREADS, replay.attempt.task)

    def is_alone(self) -> bool:
        is_root = not isinstance(coroutines.current_branch(), asyncio.Task)
        return is_root and not self._in_threads and len(asyncio.all_tasks()) == 1

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        self._running.add(name)
        try:
            yield
        finally:
            self._running.discard(name)
            self._active_at = time.monotonic()

    @contextmanager
    def in_thread(self, name: str) -> Iterator[None]:
        self._in_threads.add(name)
        try:
            yield
        finally:
            self._in_threads.discard(name)

    async def turn(self, name: str) -> None:
        """Waits until the steps that have ended before this one have returned."""
        if (number := self._replay.awaited.get(name)) is not None and not self.is_alone():
            future = asyncio.get_running_loop().create_future()
            heapq.heappush(self._turns, (number, name, future))
            self._conduct()
            await future

    async def park(self, name: str, outcome: Outcome, *, may_wake: bool) -> None:
        """Returns only if the wait's time comes while other steps are still running."""
        if self.is_closed:
            # The suspension has cancelled a step inside this one.
            raise asyncio.CancelledError
        loop, replay = asyncio.get_running_loop(), self._replay
        future: asyncio.Future[None] = loop.create_future()
        self._parked[future] = replay.scope, outcome
        replay.leave(name)
        until = outcome.until if may_wake and isinstance(outcome, Suspended) else None
        seconds = None if until is None else max(until - replay.attempt.now, 0)
        self._conduct()
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:
            del self._parked[future]

    def _conduct(self) -> None:
        self._active_at = time.monotonic()
        if self._conductor is None or self._conductor.done():
            self._conductor = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._turns or self._parked:
            for _ in range(_SETTLING):
                await asyncio.sleep(0)
            if not (self._give_turn() if self._turns else self._suspend()):
                await asyncio.sleep(_POLL)

    def _give_turn(self) -> bool:
        _, name, future = self._turns[0]
        with self._replay.attempt.lock:
            awaited = self._replay.awaited
            first = next(iter(awaited), name)
            if first != name and name in awaited and not future.done():
                # A step may be stored that this pass never asks for: it lost a race, or is renamed.
                if first in self._running or not self._is_still():
                    return False
                while next(iter(awaited)) != name:
                    awaited.popitem(last=False)
        heapq.heappop(self._turns)
        if not future.done():
            future.set_result(None)
        self._active_at = time.monotonic()
        return True

    def _suspend(self) -> bool:
        parked = list(self._parked.values())
        # A step whose own steps are parked is waiting too.
        inside = {f"{scope.name}|" for scope, _ in parked}
        working = (n for n in self._running if not any(i.startswith(f"{n}|") for i in inside))
        if not parked or self._in_threads or any(working) or not self._is_still():
            return False
        earlier = self._replay.attempt.scope.halt
        halt = Halt(merge([*([earlier.outcome] if earlier else []), *(p[1] for p in parked)]))
        for scope, _ in parked:
            scope.halt_all(halt)
        self.is_closed = True
        # Unlike an exception, a cancel passes through `gather(return_exceptions=True)`.
        for task in asyncio.all_tasks():
            task.cancel()
        return True

    def _is_still(self) -> bool:
        """Whether every coroutine waits for another, or for a step.

        One that sleeps or reads outside any step is given a lease, so that it cannot hold the
        worker for ever.
        """
        lease = self._replay.attempt.session.scheduler.settings.lease
        is_patient = time.monotonic() - self._active_at < lease
        for task in asyncio.all_tasks() - {self._conductor}:
            # asyncio has no public way to tell what a task waits for.
            waiter = getattr(task, "_fut_waiter", None)
            if is_patient and (waiter is None or waiter.done() or not _is_passive(task, waiter)):
                return False
        return True

    async def _let_steps_end(self) -> None:
        """After a failure, the steps that are running end and are stored, as in threads."""
        self.is_closed = True
        while self._running and not self._parked:
            await asyncio.sleep(_POLL)


def _is_passive(task: "asyncio.Task[Any]", waiter: "asyncio.Future[Any]") -> bool:
    if isinstance(waiter, asyncio.Task) or type(waiter).__module__ == "asyncio.tasks":
        return True
    frames = []
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame.f_globals.get("__name__"), frame.f_code.co_name))
        coroutine = getattr(coroutine, "cr_await", None)
    if ("celery_tsumugi.body.steps.aio", "_call") in frames:
        return True
    return bool(frames) and frames[-1][0] in _PASSIVE and frames[-1][1] != "sleep"
