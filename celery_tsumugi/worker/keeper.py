"""The thread that fires due timers, and commits what the worker's main process has seen."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from celery_tsumugi import signals
from celery_tsumugi.engine.draft import Sight
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.session import Rule, Session, no_patience
from celery_tsumugi.scheduler.timers import Timers
from celery_tsumugi.store.forks import Turns

logger = logging.getLogger("celery_tsumugi")

# Other processes set timers too, so the store is asked at least this often.
_POLL = 0.2
_TURN = 0.1


class Keeper(threading.Thread):
    def __init__(
        self, scheduler: Scheduler, boot: str, hostname: str, sight: Callable[[], Sight]
    ) -> None:
        super().__init__(name="tsumugi-keeper", daemon=True)
        self._scheduler = scheduler
        self._hostname = hostname
        self._sight = sight
        self._timers = Timers(scheduler, boot, self._on_error)
        self._reports: deque[Rule[None]] = deque()
        self._roused = threading.Event()
        self._stopping = False
        self._turns = Turns()

    def report(self, rule: Rule[None]) -> None:
        """For the main thread, which must never wait for the store."""
        self._reports.append(rule)
        self._roused.set()

    def stop(self) -> None:
        self._stopping = True
        self._roused.set()
        self.join(2)

    def run(self) -> None:
        while not self._stopping:
            try:
                with self._turns:
                    pause = self._turn()
            except StoreUnavailableError:
                pause = _POLL
            except BaseException as error:
                # Even a callback's `sys.exit()` must not end this thread.
                self._on_error(error, None)
                pause = _POLL
            if self._roused.wait(pause):
                self._roused.clear()

    def _turn(self) -> float:
        """Gives the time until the next one."""
        while self._reports:
            rule = self._reports.popleft()
            session = Session(self._scheduler, no_patience)
            try:
                session.commit(rule)
            except StoreUnavailableError:
                self._reports.appendleft(rule)
                break
            self._timers.add(session.follow_ups)
        next_time = self._timers.collect()
        if not self._timers.work:
            waiting = _POLL if next_time is None else next_time - self._scheduler.estimated_now()
            return min(max(waiting, 0.001), _POLL)
        end = time.monotonic() + _TURN
        while self._timers.work and time.monotonic() < end and not self._stopping:
            self._timers.work_once(self._sight())
        return 0.001

    def _on_error(self, error: BaseException, timer: str | None) -> None:
        logger.error("The keeper failed on %s; it goes on.", timer or "a turn", exc_info=error)
        signals.keeper_error.send(sender=self._hostname, exception=error, timer=timer)
