"""Makes sure that a worker which is told to stop does end.

From 5.5, Celery does a cold shutdown inside the signal handler, wherever that has interrupted the
main thread. It cancels the running tasks, and then waits for the pool. Either can hang the worker
for good:

- On threads, cancelling raises ``NotImplementedError`` into the interrupted code. If that has just
  taken a lock, such as the log's, it never releases it, and the pool's threads wait for it.
- On threads, the wait needs the executor's lock, which the main thread holds to submit a task.
- On prefork, the main thread may have written half of a task to a process. That process takes the
  order to stop for the other half, and waits for more.

So we wait for the pool once the handler has returned, and do not try to cancel threads.
"""

from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.exceptions import WorkerTerminate

from celery_tsumugi import compat
from celery_tsumugi.scheduler import retries

# How long a warm shutdown waits for the store. It is not the lease, which may be shorter than a
# restart of the store, or longer than any supervisor waits.
WARM_SHUTDOWN_WAIT = 30.0


class ShutdownStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._worker = worker
        self._postponed: list[Callable[[], object]] = []

    def create(self, worker: Any) -> None:
        retries.reset_limit()

    def start(self, worker: Any) -> None:
        compat.intercept_cold_shutdown(worker.consumer, self._on_cold_shutdown)
        signals.worker_shutting_down.connect(self._on_signal)

    def close(self, worker: Any) -> None:
        """Every shutdown passes here, outside the signal handler and before any step stops."""
        signals.worker_shutting_down.disconnect(self._on_signal)
        retries.set_limit(WARM_SHUTDOWN_WAIT)
        for call in self._postponed:
            call()

    def terminate(self, worker: Any) -> None:
        retries.set_limit(0)

    def _on_signal(self, how: str, **_: Any) -> None:
        """The solo pool reaches `close` only when its task has ended."""
        retries.set_limit(0 if how == "Cold" else WARM_SHUTDOWN_WAIT)
        pool = self._worker.pool
        is_in_process = compat.is_solo(pool) or compat.is_threads(pool)
        if how == "Cold" and is_in_process and not self._postponed:
            # Celery 5.3 and 5.4 only set a flag, and leave these pools running without our lease.
            self._on_cold_shutdown(cancel=lambda: None)

    def _on_cold_shutdown(self, cancel: Callable[[], object]) -> None:
        retries.set_limit(0)
        pool = self._worker.pool
        self._postponed = [compat.postpone_stop(pool)]
        if compat.is_solo(pool) and _runs_a_node():
            # Celery's ``NotImplementedError`` would fail the node, as if its body had raised it.
            raise WorkerTerminate
        if pool.is_green:
            # The handler runs in gevent's hub, where nothing may block.
            self._postponed.insert(0, cancel)
        elif not compat.is_threads(pool):
            cancel()


def _runs_a_node() -> bool:
    return any(getattr(request, "dispatch_ids", None) for request in compat.active_requests())
