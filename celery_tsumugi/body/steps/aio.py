"""Implements ``step.aio``: the steps of `Step`, to be awaited.

Each runs the same code as its plain twin. Where that would suspend the workflow, only this
coroutine waits, and `branches` suspends the workflow once all of them do.
"""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import copy_context
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from celery_tsumugi.body.attempt import Halt, current_scope
from celery_tsumugi.body.steps import children, functions, waits
from celery_tsumugi.body.steps.branches import Branches
from celery_tsumugi.body.steps.functions import Call
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.body.steps.waits import Message
from celery_tsumugi.definition.runnable import Runnable
from celery_tsumugi.errors import EventTimeoutError
from celery_tsumugi.model.names import Duration, Id
from celery_tsumugi.model.outcomes import Outcome

P = ParamSpec("P")
R = TypeVar("R")
J = TypeVar("J")

# It is given the step's full name.
_Step = Callable[[Branches, str], Awaitable[Any]]
# Tells when that came which a step waits for, besides its time.
_CameAt = Callable[[], float] | None


class AsyncStep:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._branches: dict[asyncio.AbstractEventLoop, Branches] = {}

    # fmt: off
    @overload
    async def do(
        self, name: str, fn: Runnable[J, R], input: J | Mapping[str, Any] = ..., /
    ) -> R: ...
    @overload
    async def do(
        self, name: str, fn: Callable[P, Coroutine[Any, Any, R]], /,
        *args: P.args, **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    async def do(
        self, name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    # fmt: on
    async def do(self, name: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A coroutine runs on this loop, and a plain function in a thread."""
        call = Call.of(fn, args, kwargs)

        async def step(branches: Branches, full: str) -> Any:
            if functions.needs_call(self._replay, full, call):
                try:
                    await self._call(branches, full, call)
                except asyncio.CancelledError:
                    self._note_cancel(branches, full)
                    raise
            return functions.do(self._replay, full, call)

        return await self._take(name, step, is_wait=False)

    async def wait(self, name: str, duration: Duration) -> None:
        await self._wait(name, waits.sleep_for, duration)

    async def wait_until(self, name: str, when: datetime) -> None:
        await self._wait(name, waits.sleep_until, when)

    async def wait_for_event(self, name: str, timeout: Duration | None = None) -> Any:
        came_at = partial(waits.event_came_at, self._replay, name)
        return await self._wait(name, waits.event, name, timeout, came_at=came_at)

    async def receive(self, name: str, *topics: Id, timeout: Duration | None = None) -> Message:
        came_at = partial(waits.message_came_at, self._replay, topics)
        message: Message = await self._wait(name, waits.message, topics, timeout, came_at=came_at)
        return message

    async def _wait(
        self, name: str, wait: Callable[..., Any], *arguments: Any, came_at: _CameAt = None
    ) -> Any:
        async def step(_: Branches, full: str) -> Any:
            return wait(self._replay, full, *arguments)

        return await self._take(name, step, is_wait=True, came_at=came_at)

    async def _take(self, name: str, step: _Step, *, is_wait: bool, came_at: _CameAt = None) -> Any:
        replay, loop = self._replay, asyncio.get_running_loop()
        branches = self._branches.get(loop) or self._branches.setdefault(loop, Branches(replay))
        if branches.is_closed:
            raise asyncio.CancelledError
        with branches.stepping():
            value, error = await self._see_through(branches, name, step, is_wait, came_at)
        if error is not None:
            raise error
        return value

    async def _see_through(
        self, branches: Branches, name: str, step: _Step, is_wait: bool, came_at: _CameAt
    ) -> tuple[Any, Exception | None]:
        replay = self._replay
        outer, full = replay.scope, ""
        try:
            while True:
                # A halt is this coroutine's alone, until all have come to one.
                own = replace(outer, outer=outer)
                token = current_scope.set(own)
                try:
                    full = full or replay.enter(name, may_wait_again=is_wait)
                    over_at = None if branches.is_alone() else self._over_at(full, came_at)
                    await branches.hold(full, over_at, is_wait=is_wait)
                    result = await self._outcome(branches, full, step, is_wait)
                    break
                except Halt as halt:
                    outcome: Outcome = halt.outcome
                finally:
                    outer.skipped = own.skipped
                    current_scope.reset(token)
                await branches.park(full, outcome, may_wake=is_wait)
            await branches.turn(full)
        finally:
            replay.leave(full)
        return result

    def _over_at(self, name: str, came_at: _CameAt) -> float | None:
        """For a step that the workflow has slept on: when its wait was over, or will be."""
        record = self._replay.stored.get(name)
        if record and record.kind == "child":
            return children.ended_at(self._replay, name)
        if record and record.kind in ("sleeping", "waiting"):
            return min(record.at, came_at() if came_at else math.inf)
        return None

    async def _outcome(
        self, branches: Branches, name: str, step: _Step, is_wait: bool
    ) -> tuple[Any, Exception | None]:
        try:
            return await step(branches, name), None
        except Exception as error:
            if not is_wait or isinstance(error, EventTimeoutError):
                self._replay.catching.note(name, error, is_alone=branches.is_alone())
            return None, error

    def _note_cancel(self, branches: Branches, name: str) -> None:
        """Notes a step that the workflow's own code has cancelled as one that timed out.

        If ``asyncio.timeout`` cancelled it, a replay raises that `TimeoutError` and so takes the
        same branch. If it lost a race, the replay cancels it again before the error is raised.
        """
        if not (branches.is_closed or self._replay.attempt.is_late):
            error = TimeoutError(f"step {name!r} was cancelled before it had returned")
            self._replay.catching.note(name, error, is_alone=branches.is_alone())

    async def _call(self, branches: Branches, name: str, call: Call) -> None:
        replay = self._replay
        replay.halt_unless_running()
        with branches.running(name):
            awaitable = None
            if not inspect.iscoroutinefunction(call.fn):
                awaitable = await self._call_in_thread(branches, name, call)
                if awaitable is None:
                    return
            with functions.inside(replay, name):
                value = await (call.make() if awaitable is None else awaitable)
            functions.store_result(replay, name, value)

    async def _call_in_thread(
        self, branches: Branches, name: str, call: Call
    ) -> Awaitable[Any] | None:
        """The thread stores the result itself, since this coroutine may be cancelled meanwhile.

        If the function returns something to await, that is given back instead.
        """
        replay = self._replay

        def work() -> Awaitable[Any] | Exception | None:
            with branches.in_thread(name):
                # It may have waited long for a thread.
                replay.halt_unless_running(may_ask=False)
                try:
                    with functions.inside(replay, name):
                        value = call.make()
                except Exception as error:
                    # asyncio would copy a `TimeoutError`, and hang on a `StopIteration`.
                    return error
                if inspect.isawaitable(value):
                    return value
                with replay.attempt.lock:
                    # The code may have given it up, and have gone on without its result.
                    if not ((record := replay.stored.get(name)) and record.kind == "raised"):
                        functions.store_result(replay, name, value)
                return None

        job = branches.threads.submit(copy_context().run, work)
        try:
            result = await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            # Later steps must not wait for this one to return.
            job.add_done_callback(lambda _: replay.leave(name))
            raise
        if isinstance(result, Exception):
            raise result
        return result
