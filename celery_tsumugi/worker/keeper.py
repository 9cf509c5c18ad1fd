"""The thread that fires due timers, and commits what the worker's main process has seen.

It talks to the store and to nothing else. Callbacks go to a pool process, and messages and signals
to background threads, so that no user code and no broker can hold up a timer.
"""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

from celery_tsumugi.engine.canvas import endings
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.errors import StoreFormatError
from celery_tsumugi.model.canvas import BackendWrite
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import LOG, Message, Notice, Receipt
from celery_tsumugi.scheduler.core import Relay, Scheduler
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Rule, Session, log_failure
from celery_tsumugi.scheduler.timers import Timers
from celery_tsumugi.store import OUTAGES
from celery_tsumugi.store.forks import ForkGuard
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.pool_monitor import PoolMonitor
from celery_tsumugi.worker.scratchpads import Scratchpads
from celery_tsumugi.worker.supervision import Supervisor

logger = logging.getLogger("celery_tsumugi")

# Other processes set timers too, so the store is asked at least this often.
_POLL = 0.2
# A turn fires timers for at most this long, so that reports and forks need not wait.
_TURN = 0.1
# A backlog is measured again when it is asked for and its reading is older than this.
_FRESH = 0.1


class Keeper(threading.Thread):
    def __init__(
        self,
        scheduler: Scheduler,
        boot: str,
        hostname: str,
        confidence: Callable[[], Confidence],
        background: Background,
        scratchpads: Scratchpads | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        super().__init__(name="tsumugi-keeper", daemon=True)
        self._scheduler = scheduler
        self._hostname = hostname
        self._confidence = confidence
        self._background = background
        self._pool = PoolMonitor(scheduler, scratchpads.all if scratchpads else [], background)
        self._supervisor = supervisor
        self._relay = BackgroundRelay(scheduler, background, self.report)
        self._timers = Timers(scheduler, boot, self._new_session, self._on_error)
        self._reports: deque[Rule[None]] = deque()
        self._outage_signalled_at = -math.inf
        self._wake_up = threading.Event()
        self._stopping = False
        self._fork_guard = ForkGuard()

    def report(self, rule: Rule[None]) -> None:
        """Commits a rule for a thread that must not wait for the store, such as the event loop."""
        self._reports.append(rule)
        self._wake_up.set()

    def stop(self) -> None:
        self._background.finish(1)
        self._stopping = True
        self._wake_up.set()
        self.join(2)
        self._background.finish(1)

    def run(self) -> None:
        while not self._stopping:
            if self._wake_up.wait(self._try_turn()):
                self._wake_up.clear()
        if self._reports:
            self._try_turn()

    def _try_turn(self) -> float:
        try:
            with self._fork_guard:
                return self._turn()
        except OUTAGES as error:
            self._on_outage(error)
        except Exception as error:
            self._on_error(error, None)
        return _POLL

    def _turn(self) -> float:
        """Does one round of work, and returns the seconds until the next."""
        self._background.add_threads()
        self._reports.extend(self._pool.late_results())
        if self._supervisor:
            self._reports.extend(self._supervisor.overdue())
        while self._reports:
            rule, session = self._reports.popleft(), self._new_session()
            try:
                session.commit(rule)
            except OUTAGES:
                self._reports.appendleft(rule)
                break
            self._timers.add(session.follow_ups)
        if self._stopping:
            return 0
        self._pool.kill_stuck_processes()
        next_time = self._timers.collect()
        while self._supervisor and self._timers.terminations:
            self._reports.extend(self._supervisor.terminate(*self._timers.terminations.popleft()))
        if not self._timers.work:
            waiting = _POLL if next_time is None else next_time - self._scheduler.estimated_now()
            return min(max(waiting, 0.001), _POLL)
        end = time.monotonic() + _TURN
        while self._timers.work and time.monotonic() < end and not self._stopping:
            self._timers.work_once()
        return 0.001

    def _new_session(self) -> Session:
        return Session(
            self._scheduler,
            no_retries,
            relay=self._relay,
            confidence=self._confidence(),
            is_keeper=True,
        )

    def _on_outage(self, error: Exception) -> None:
        """Sends `keeper_error` once in each lease. The renewer logs the outage."""
        if time.monotonic() - self._outage_signalled_at >= self._scheduler.settings.lease:
            self._outage_signalled_at = time.monotonic()
            self._signal(error, None)

    def _on_error(self, error: Exception, timer: str | None) -> None:
        if isinstance(error, StoreFormatError):
            self._relay.log_failure(timer or "a report", error)
            return
        what = timer or "a turn"
        log = partial(logger.error, "The keeper failed on %s; it goes on.", what, exc_info=error)
        # A handler of errors may send mail.
        self._background.submit("log", log)
        self._signal(error, timer)

    def _signal(self, error: Exception, timer: str | None) -> None:
        details = {"exception": error, "timer": timer}
        self._relay.announce(Notice("keeper_error", self._hostname, details))


class BackgroundRelay(Relay):
    """Sends the keeper's messages and signals from background threads, so that it never waits.

    If too many jobs are waiting, a message is dropped, and its timer has it sent again.
    """

    def __init__(
        self, scheduler: Scheduler, background: Background, report: Callable[[Rule[None]], None]
    ) -> None:
        self._scheduler = scheduler
        self._publisher = scheduler.publisher
        self._background = background
        self._report = report
        # By queue: when the latest reading was asked for, and the number of messages.
        self._backlogs: dict[str, tuple[float, int | None]] = {}
        self._measuring: set[str] = set()

    def send(self, messages: Sequence[Message], has_time: object = None) -> list[Receipt]:
        by_task = defaultdict(list)
        for message in messages:
            by_task[message.task].append(message)
        for task, alike in by_task.items():
            self._background.submit(f"the messages of {task}", partial(self._send, alike))
        return []

    def advance(self, refs: Sequence[Ref], queue: str | None = None) -> None:
        self._background.submit("advance", partial(self._publisher.advance, refs, queue))

    def send_probe(self, queue: str, sent_at: float) -> None:
        self._background.submit("advance", partial(self._publisher.send_probe, queue, sent_at))

    def write_to_backend(self, writes: Sequence[BackendWrite]) -> list[Ref]:
        self._background.submit("the result backend", partial(self._write, writes))
        return []

    def backlog(self, queue: str) -> int | None:
        asked_at, count = self._backlogs.get(queue, (-math.inf, None))
        age = self._scheduler.elapsed() - asked_at
        if age > _FRESH and queue not in self._measuring:
            self._measuring.add(queue)
            self._background.submit("backlog", partial(self._measure, queue))
        return count if age <= self._scheduler.settings.lease / 2 else None

    def announce(self, notice: Notice) -> None:
        # A handler that hangs must not hold up the signals of other flows.
        topic = "log" if notice.signal == LOG else f"the signals of {notice.flow}"
        if not self._background.submit(topic, partial(self._scheduler.announce, notice)):
            logger.warning("A handler hangs, so the signal %s is dropped.", notice.signal)

    def log_failure(self, work: str, error: BaseException) -> None:
        self._background.submit("log", partial(log_failure, work, error))

    def _send(self, messages: Sequence[Message]) -> None:
        if receipts := self._publisher.send(messages):
            self._report(partial(delivery.after_send, receipts=receipts))

    def _write(self, writes: Sequence[BackendWrite]) -> None:
        if refs := self._publisher.write_to_backend(writes):
            self._report(partial(endings.stored, refs=refs))

    def _measure(self, queue: str) -> None:
        asked_at = self._scheduler.elapsed()
        try:
            self._backlogs[queue] = asked_at, self._publisher.backlog(queue)
        finally:
            self._measuring.discard(queue)
