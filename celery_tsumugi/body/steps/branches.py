"""Keeps the coroutines of one event loop in step with the journal.

It does three things for ``step.aio``:

- Steps return one at a time, in the order in which they were stored, so that a replay sees them end
  as the first pass did.
- A step that has not ended is *held* until the stored ones have returned. If it lost a race to one
  of them, it is cancelled again before it can repeat its effect or take a message. Waits that
  ended while the workflow slept are let go in the order in which they did.
- A coroutine that has to wait is *parked*. Once no step is running and no other coroutine can go
  on, the workflow is suspended until the first of the parked ones could.

One task, the *conductor*, decides all three.
"""

import asyncio
import heapq
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from celery_tsumugi import compat
from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.body import coroutines
from celery_tsumugi.body.attempt import Halt, Scope
from celery_tsumugi.body.steps.replay import Replay, outer_names
from celery_tsumugi.body.threads import MAX_THREADS, Threads
from celery_tsumugi.errors import NonRecoverableError
from celery_tsumugi.model.outcomes import Outcome, Stopped, Suspended, merge

# In so many turns of the loop, a result passes up through any `gather` and `wait` above it.
_SETTLING = 12
_POLL = 0.005
# A coroutine that waits in these waits for another coroutine.
_PASSIVE = "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks"
_LOST_TIMEOUT = (
    "the workflow has to sleep inside asyncio.timeout, wait_for or wait(timeout=...), whose clock "
    "would stop for good. Give the step its own timeout, or race it against step.aio.wait."
)


class Branches:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        # No further step begins.
        self.is_closed = False
        self._running: set[str] = set()
        self._in_threads: set[str] = set()
        self._turns: list[tuple[int, str, asyncio.Future[None]]] = []
        self._held: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        # The tasks that are in a step. Their frames would not show it past an async generator.
        self._stepping: Counter[object] = Counter()
        self._parked: dict[asyncio.Future[None], tuple[Scope, Outcome]] = {}
        self._conductor: asyncio.Task[None] | None = None
        self._active_at = time.monotonic()
        if body := coroutines.current_body():
            self.threads = body.threads
            body.on_early_end.append(self._let_steps_end)
        else:
            self.threads = Threads(MAX_THREADS, replay.attempt.task)

    def is_alone(self) -> bool:
        is_root = not isinstance(coroutines.current_branch(), asyncio.Task)
        return is_root and not self._in_threads and len(asyncio.all_tasks()) == 1

    @contextmanager
    def stepping(self) -> Iterator[None]:
        task = asyncio.current_task()
        self._stepping[task] += 1
        try:
            yield
        finally:
            self._stepping[task] -= 1
            if not self._stepping[task]:
                del self._stepping[task]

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

    async def hold(self, name: str, over_at: float | None, *, is_wait: bool) -> None:
        """Waits until the step may begin. A wait may end at once, so this pass's results count."""
        replay = self._replay
        is_behind = self._held or (replay.awaited if is_wait else replay.is_catching_up)
        now = replay.attempt.now
        may_race = is_behind or over_at is not None
        if may_race and not replay.has_results(name) and not self.is_alone():
            future = asyncio.get_running_loop().create_future()
            place = now if over_at is None else min(over_at, now)
            heapq.heappush(self._held, (place, next(self._arrivals), future))
            self._conduct()
            await future
            if self.is_closed:
                raise asyncio.CancelledError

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
        alarm = None if until is None else loop.call_later(until - replay.attempt.now, _end, future)
        self._conduct()
        try:
            await future
        finally:
            if alarm:
                alarm.cancel()
            del self._parked[future]

    def _conduct(self) -> None:
        self._active_at = time.monotonic()
        if self._conductor is None or self._conductor.done():
            self._conductor = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._turns or self._held or self._parked:
            for _ in range(_SETTLING):
                await asyncio.sleep(0)
            act = self._give_turn if self._turns else self._admit if self._held else self._suspend
            if not act():
                await asyncio.sleep(_POLL)

    def _give_turn(self) -> bool:
        _, name, future = self._turns[0]
        with self._replay.attempt.lock:
            awaited = self._replay.awaited
            first = next(iter(awaited), name)
            if first != name and name in awaited and not future.done():
                if self._may_yet_return(first):
                    return False
                while next(iter(awaited)) != name:
                    awaited.popitem(last=False)
        _end(heapq.heappop(self._turns)[2])
        self._active_at = time.monotonic()
        return True

    def _admit(self) -> bool:
        """Lets the next held step begin, or all of them if the stored steps lie beyond them."""
        with self._replay.attempt.lock:
            first = next(iter(self._replay.awaited), None)
        if first is not None and self._may_yet_return(first):
            return False
        for _ in range(1 if first is None else len(self._held)):
            _end(heapq.heappop(self._held)[2])
        self._active_at = time.monotonic()
        return True

    def _may_yet_return(self, name: str) -> bool:
        """A step may be stored that this pass never asks for: it lost a race, or is renamed."""
        return name in self._running or not self._is_still()

    def _is_working(self) -> bool:
        """Whether a step is running. One whose own steps are parked is only waiting."""
        if self._in_threads:
            return True
        waiting = {scope.name for scope, _ in self._parked.values()}
        return bool(self._running - waiting.union(*map(outer_names, waiting)))

    def _suspend(self) -> bool:
        if self.is_closed or not self._parked or self._is_working() or not self._is_still():
            return False
        parked = list(self._parked.values())
        earlier = self._replay.attempt.scope.halt
        halt = Halt(merge([*([earlier.outcome] if earlier else []), *(p[1] for p in parked)]))
        if isinstance(halt.outcome, Suspended) and compat.has_asyncio_timeout():
            self._replay.attempt.fatal = NonRecoverableError(_LOST_TIMEOUT)
            halt = Halt(Stopped(_LOST_TIMEOUT))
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
        if time.monotonic() - self._active_at >= lease:
            return True
        for task in asyncio.all_tasks() - {self._conductor}:
            waiter = compat.awaited_by(task)
            if waiter is None or waiter.done():
                return False
            if task not in self._stepping and not _is_passive(task, waiter):
                return False
        return True

    async def _let_steps_end(self) -> None:
        """The body has raised. The steps that are running end and are stored, as in threads."""
        self.is_closed = True
        while self._is_working():
            await asyncio.sleep(_POLL)


def _end(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _is_passive(task: "asyncio.Task[Any]", waiter: "asyncio.Future[Any]") -> bool:
    """Whether it waits for other coroutines, and not for the clock or the network."""
    if isinstance(waiter, asyncio.Task) or type(waiter).__module__ == "asyncio.tasks":
        return True
    innermost = None
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        innermost, coroutine = frame, getattr(coroutine, "cr_await", None)
    if innermost is None or innermost.f_code.co_name == "sleep":
        return False
    return innermost.f_globals.get("__name__") in _PASSIVE
