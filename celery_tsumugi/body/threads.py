"""The threads that run a body's steps. Each job has the task's request, and cleans up as a task."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from celery import Task

P = ParamSpec("P")
T = TypeVar("T")

MAX_THREADS = 32


def has_django() -> bool:
    return "django.db" in sys.modules and sys.modules["django.conf"].settings.configured


def close_connections() -> None:
    """Closes this thread's database connections, which nothing else would."""
    if has_django():
        sys.modules["django.db"].connections.close_all()


class Threads(ThreadPoolExecutor):
    def __init__(self, count: int, task: Task | None) -> None:
        super().__init__(count, "tsumugi-step")
        # Celery keeps `self.request` by thread, and `self.retry()` needs it.
        self._requests = task.request_stack if task else None
        self._request = self._requests.top if self._requests is not None else None
        # After a timeout, nothing waits for a thread that is stuck.
        self.is_abandoned = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(self._run, lambda: fn(*args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(
            wait and not self.is_abandoned, cancel_futures=cancel_futures or self.is_abandoned
        )

    def _run(self, job: Callable[[], Any]) -> Any:
        requests = self._requests if self._request is not None else None
        if requests is not None:
            requests.push(self._request)
        try:
            return job()
        finally:
            if requests is not None:
                requests.pop()
            close_connections()
