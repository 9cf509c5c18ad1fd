"""Threads for what a worker's event loop and its keeper must not wait for.

That is the broker, the store, and the user's overrides, hooks and signal handlers. Jobs are sorted
into lanes, so that one which hangs holds up no other lane.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from celery_tsumugi.store.forks import ForkGuard
from celery_tsumugi.worker.supervision import close_old_connections

logger = logging.getLogger("celery_tsumugi")

Job = Callable[[], object]

_MAX_WAITING = 10_000
# A lane whose jobs have all taken this long gets another thread.
_STUCK = 1.0
_MAX_THREADS = 4
# Celery makes a result backend for each thread, so an idle one is kept for a while.
_LINGER = 30.0


@dataclass
class _Lane:
    changed: threading.Condition
    jobs: deque[Job] = field(default_factory=deque)
    threads: int = 0
    busy: int = 0
    moved_at: float = 0.0


class Background:
    def __init__(self) -> None:
        # A cold shutdown submits from a signal handler, which may have interrupted a submit.
        self._lock = threading.RLock()
        self._lanes: dict[Hashable, _Lane] = {}

    def submit(self, name: Hashable, job: Job) -> bool:
        """False if the lane is full."""
        with self._lock:
            if (lane := self._lanes.get(name)) is None:
                lane = self._lanes[name] = _Lane(threading.Condition(self._lock))
            if len(lane.jobs) >= _MAX_WAITING:
                return False
            lane.jobs.append(job)
            lane.changed.notify()
        self.staff()
        return True

    def staff(self) -> None:
        """Starts a thread for each lane whose jobs would otherwise wait for long."""
        now = time.monotonic()
        with self._lock:
            short = [(name, lane) for name, lane in self._lanes.items() if _is_short(lane, now)]
            for _, lane in short:
                lane.threads, lane.moved_at = lane.threads + 1, now
        for pair in short:
            threading.Thread(target=self._serve, args=pair, name="tsumugi-job", daemon=True).start()

    def finish(self, seconds: float) -> None:
        """Gives the jobs so long to end."""
        give_up = time.monotonic() + seconds
        while time.monotonic() < give_up:
            with self._lock:
                if not any(lane.jobs or lane.busy for lane in self._lanes.values()):
                    return
            time.sleep(0.01)

    def _serve(self, name: Hashable, lane: _Lane) -> None:
        turns = ForkGuard()
        while job := self._take(name, lane):
            try:
                with turns:
                    close_old_connections()
                    job()
                    close_old_connections()
            except BaseException:
                logger.exception("A background job failed: %s", name)
            with self._lock:
                lane.busy -= 1

    def _take(self, name: Hashable, lane: _Lane) -> Job | None:
        with self._lock:
            if lane.changed.wait_for(lambda: lane.jobs, _LINGER):
                lane.busy, lane.moved_at = lane.busy + 1, time.monotonic()
                return lane.jobs.popleft()
            lane.threads -= 1
            if not lane.threads:
                del self._lanes[name]
            return None


def _is_short(lane: _Lane, now: float) -> bool:
    if not lane.jobs or lane.busy < lane.threads or lane.threads == _MAX_THREADS:
        return False
    return not lane.threads or now - lane.moved_at > _STUCK
