"""Runs the coroutine of an ``async def`` task or step to its end, on the calling thread.

Another thread would not do: Celery's request and gevent's sockets belong to this one.
"""

import asyncio
import inspect
import sys
import threading
from asyncio import events
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from celery_tsumugi.body.attempt import Attempt, Halt, current_attempt
from celery_tsumugi.body.threads import MAX_THREADS, Threads, close_connections, has_django


@dataclass(slots=True)
class Body:
    """The coroutine that a loop was made for."""

    task: "asyncio.Task[Any] | None"
    threads: Threads
    # Awaited if it fails or halts, before the loop's other coroutines are cancelled.
    on_early_end: list[Callable[[], Awaitable[None]]] = field(default_factory=list)


_body: ContextVar[Body | None] = ContextVar("tsumugi_body", default=None)


def current_body() -> Body | None:
    body = _body.get()
    return body if body and body.task and body.task.get_loop() is running_loop() else None


def running_loop() -> asyncio.AbstractEventLoop | None:
    return events._get_running_loop()


def current_branch() -> object:
    """Gives the coroutine's task or the thread. A loop's first coroutine counts as its thread."""
    task, body = running_loop() and asyncio.current_task(), _body.get()
    return task if task and not (body and body.task is task) else threading.current_thread()


def run_to_end(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    # Sentry imports it without patching, and Playwright's greenlets must share their loop.
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("socket"):
        _give_each_greenlet_its_loop()
    # During a plain step of an async workflow, that one's own loop is blocked.
    outer = running_loop()
    events._set_running_loop(None)
    attempt = current_attempt.get()
    threads = Threads(MAX_THREADS, attempt.task if attempt else None)
    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            try:
                return runner.run(_run(value, threads, attempt))
            finally:
                threads.is_abandoned = bool(attempt and attempt.is_late)
    finally:
        events._set_running_loop(outer)


async def _run(
    coroutine: Coroutine[Any, Any, Any], threads: Threads, attempt: Attempt | None
) -> Any:
    _body.set(body := Body(asyncio.current_task(), threads))
    asyncio.get_running_loop().set_default_executor(threads)
    if attempt:
        _cancel_when_late(attempt)
    if not has_django():
        return await _ending_steps(coroutine, body)
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    # Otherwise all bodies of the process would share one thread, and its connections.
    async with ThreadSensitiveContext():
        try:
            return await _ending_steps(coroutine, body)
        finally:
            await sync_to_async(close_connections)()


async def _ending_steps(coroutine: Coroutine[Any, Any, Any], body: Body) -> Any:
    try:
        return await coroutine
    except (Exception, Halt):
        for end_steps in body.on_early_end:
            await end_steps()
        raise


def _cancel_when_late(attempt: Attempt) -> None:
    """The timeout's own exception reaches one coroutine, and `gather` may take it for a result."""
    if attempt.is_late:
        for task in asyncio.all_tasks():
            task.cancel()
    elif attempt.timeout_at is not None:
        seconds = attempt.timeout_at - attempt.now
        asyncio.get_running_loop().call_later(max(seconds, 0.001), _cancel_when_late, attempt)


@cache
def _give_each_greenlet_its_loop() -> None:
    """asyncio knows of one running loop in each thread."""
    greenlet = sys.modules["greenlet"]

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        origin.tsumugi_loop = events._get_running_loop()
        events._set_running_loop(getattr(target, "tsumugi_loop", None))
        if earlier:
            earlier(event, greenlets)

    earlier = greenlet.settrace(on_switch)
