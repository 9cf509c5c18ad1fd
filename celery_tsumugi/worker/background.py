"""Threads for the jobs that a worker's event loop and its keeper must not wait for.

Those are calls to the broker and the store, and the user's overrides, hooks and signal handlers.
Each job has a topic, and each topic has threads of its own, so a job that hangs holds up no other
topic. The jobs of one topic run in order, unless one is slow.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from celery_tsumugi.store.forks import ForkGuard
from celery_tsumugi.worker.pool import close_old_connections

logger = logging.getLogger("celery_tsumugi")

Job = Callable[[], object]

_MAX_WAITING = 10_000
# A topic whose running jobs have all taken this long gets another thread, or else a warning.
_STUCK = 1.0
_MAX_THREADS = 4
_WARNING_INTERVAL = 60.0
_ALL_STUCK = "All %d threads for %s are stuck, so %d more jobs have to wait. Does a handler hang?"
# Celery makes a result backend for each thread, so an idle one is kept for a while.
_LINGER = 30.0


@dataclass
class _Topic:
    name: str
    changed: threading.Condition
    jobs: deque[Job] = field(default_factory=deque)
    threads: int = 0
    busy: int = 0
    # If it starts no job until this time, it counts as stuck.
    stuck_at: float = 0.0


class Background:
    def __init__(self) -> None:
        # A cold shutdown submits from a signal handler, which may have interrupted a submit.
        self._lock = threading.RLock()
        self._topics: dict[str, _Topic] = {}

    def submit(self, name: str, job: Job) -> bool:
        """Returns False if too many jobs of that topic are waiting."""
        with self._lock:
            if (topic := self._topics.get(name)) is None:
                topic = self._topics[name] = _Topic(name, threading.Condition(self._lock))
            if len(topic.jobs) >= _MAX_WAITING:
                return False
            topic.jobs.append(job)
            topic.changed.notify()
        self._add_thread_if_stuck(topic)
        return True

    def add_threads(self) -> None:
        """The keeper calls it regularly, since jobs can get stuck after the last `submit`."""
        for topic in self._topics.copy().values():
            self._add_thread_if_stuck(topic)

    def finish(self, seconds: float) -> None:
        """Waits at most this long for all jobs to end."""
        give_up = time.monotonic() + seconds
        while time.monotonic() < give_up:
            with self._lock:
                if not any(topic.jobs or topic.busy for topic in self._topics.values()):
                    return
            time.sleep(0.01)

    def _add_thread_if_stuck(self, topic: _Topic) -> None:
        with self._lock:
            now = time.monotonic()
            if not topic.jobs or topic.busy < topic.threads or now < topic.stuck_at:
                return
            if is_full := topic.threads == _MAX_THREADS:
                topic.stuck_at = now + _WARNING_INTERVAL
            else:
                topic.threads, topic.stuck_at = topic.threads + 1, now + _STUCK
        if is_full:
            logger.warning(_ALL_STUCK, _MAX_THREADS, topic.name, len(topic.jobs))
        else:
            threading.Thread(None, self._serve, "tsumugi-job", [topic], daemon=True).start()

    def _serve(self, topic: _Topic) -> None:
        # Making it waits for a fork that is under way, which the submitter must not do.
        fork_guard = ForkGuard()
        while job := self._take(topic):
            try:
                with fork_guard:
                    close_old_connections()
                    job()
                    close_old_connections()
            except BaseException:
                logger.exception("A background job failed: %s", topic.name)
            with self._lock:
                topic.busy -= 1

    def _take(self, topic: _Topic) -> Job | None:
        with self._lock:
            if topic.changed.wait_for(lambda: topic.jobs, _LINGER):
                topic.busy, topic.stuck_at = topic.busy + 1, time.monotonic() + _STUCK
                return topic.jobs.popleft()
            topic.threads -= 1
            if not topic.threads:
                del self._topics[topic.name]
            return None
