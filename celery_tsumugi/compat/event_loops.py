"""Tells what asyncio's tasks and timers wait for, for which it has no public way."""

import asyncio
from typing import Any


def awaited_by(task: "asyncio.Task[Any]") -> "asyncio.Future[Any] | None":
    return getattr(task, "_fut_waiter", None)


def is_retrieved(task: "asyncio.Task[Any]") -> bool:
    """Whether it has ended, and somebody has seen its exception if it has one."""
    return task.done() and not getattr(task, "_log_traceback", False)


def has_asyncio_timeout() -> bool:
    """Whether the clock of a ``timeout``, a ``wait_for`` or a ``wait`` is running on this loop."""
    timers = getattr(asyncio.get_running_loop(), "_scheduled", ())
    calls = (timer._callback for timer in timers if not timer.cancelled())
    return any(getattr(c, "__module__", "") in ("asyncio.timeouts", "asyncio.tasks") for c in calls)
