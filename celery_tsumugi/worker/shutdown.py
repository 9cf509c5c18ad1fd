"""Makes sure that a worker which is told to stop does end.

Celery 5.7 carries out a cold shutdown inside the signal handler, wherever that has interrupted the
main thread. It cancels the running tasks, and then waits for the pool. Either can hang the worker
for good:

- On threads, cancelling raises ``NotImplementedError`` into the interrupted code. If that has just
  taken a lock, such as the log's, it never releases it, and the pool's threads wait for it.
- On threads, the wait needs the executor's lock, which the main thread holds to submit a task.
- On prefork, the main thread may have written half of a task to a process. That process takes the
  order to stop for the other half, and waits for more.

So we wait for the pool once the handler has returned, and do not try to cancel threads.
"""

from typing import Any

from celery import bootsteps, signals
from celery.concurrency import solo, thread
from celery.exceptions import WorkerTerminate
from celery.worker import state

from celery_tsumugi.scheduler import leaving

# How long a warm shutdown waits for the store. It is not the lease, which may be shorter than a
# restart of the store, or longer than any supervisor waits.
WARM_PATIENCE = 30.0


class ShutdownStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        self._worker = worker
        self._must_drain = False

    def create(self, worker: Any) -> None:
        leaving.stay()

    def start(self, worker: Any) -> None:
        # Only the handlers of a cold shutdown call it, and they tell nobody until they are done.
        self._cancel = worker.consumer.cancel_active_requests
        worker.consumer.cancel_active_requests = self._on_cold_shutdown
        signals.worker_shutting_down.connect(self._on_signal)

    def close(self, worker: Any) -> None:
        """Every shutdown passes here, outside the signal handler and before any step stops."""
        signals.worker_shutting_down.disconnect(self._on_signal)
        leaving.leave(WARM_PATIENCE)
        if self._must_drain:
            type(worker.pool).stop(worker.pool)

    def terminate(self, worker: Any) -> None:
        leaving.leave(0)

    def _on_signal(self, **_: Any) -> None:
        """The solo pool reaches `close` only when its task has ended."""
        leaving.leave(WARM_PATIENCE)

    def _on_cold_shutdown(self) -> None:
        leaving.leave(0)
        pool = self._worker.pool
        pool.stop, self._must_drain = lambda: None, True
        if isinstance(pool, solo.TaskPool) and _runs_a_node():
            # Celery's ``NotImplementedError`` would fail the node, as if its body had raised it.
            raise WorkerTerminate
        if not isinstance(pool, thread.TaskPool):
            self._cancel()


def _runs_a_node() -> bool:
    return any(getattr(request, "dispatch_ids", None) for request in state.active_requests)
