"""What a process of the pool knows of its worker, and the session that it commits through.

Only such a session calls the callbacks of runs that are under way. It notes each call on the
process's scratchpad, so that the main process can tell what a dead or stuck process was doing.

It interrupts a callback once nobody waits for its answer: after a cancel, or past
`tsumugi_callback_timeout`. What cannot be interrupted is left to `pool_monitor`.
"""

import _thread
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from celery_tsumugi import compat
from celery_tsumugi.body.timeouts import Interrupted, interrupted_at
from celery_tsumugi.engine.world import Abandoned, CallbackError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure, is_plumbing
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Transaction
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Rule, Session
from celery_tsumugi.worker.scratchpads import Note, Scratchpad

T = TypeVar("T")
Limits = tuple[float | None, float | None]

# The key under which a worker's main process adds a `WorkerInfo` to the request.
WORKER_INFO = "tsumugi_worker"
# Most callbacks have long returned by then, so the store is not asked about them.
CHECK_INTERVAL = 1.0

# The nodes, as in `Note.definition`, whose result has had to wait for the callbacks of the next
# nodes. From then on this process stores their results first.
before_slow_callbacks: set[str] = set()


class WorkerInfo(NamedTuple):
    """What the main process knows of the worker, and of this message."""

    boot: str
    pid: int
    queues: Collection[str]
    # The process may run further nodes after the message's own.
    may_carry: bool = False
    # It also learns which tasks are short, and so carries nodes that have not asked for it.
    is_automatic: bool = False
    # The worker sends task events.
    events: bool = False
    # The hard and the soft time limit of the message, and of a task that has none of its own.
    limits: Limits = None, None
    default_limits: Limits = None, None

    @property
    def time_limit(self) -> float | None:
        """The one that strikes first."""
        return min(filter(None, self.limits), default=None)


def first_limits(*given: Sequence[float | None] | None) -> Limits:
    """Takes each limit from the first pair that has one."""
    hard = soft = None
    for pair in filter(None, given):
        hard, soft = hard or pair[0], soft or pair[1]
    return hard or None, soft or None


class PoolSession(Session):
    """It waits out any outage, and supervises the callbacks that it calls."""

    def __init__(
        self, runtime: Runtime, worker_info: WorkerInfo, scratchpad: Scratchpad | None
    ) -> None:
        scheduler = runtime.scheduler
        home = scheduler.settings.scheduler_queue
        home = home if home in worker_info.queues else next(iter(worker_info.queues), home)
        super().__init__(scheduler, endless_retries, home_queue=home, supervise=self._supervise)
        self.callback_seconds = 0.0
        self._scratchpad = scratchpad if scratchpad and scratchpad.is_shared else None
        self._has_workers = runtime.has_workers
        # The node or schedule whose callback was called last, until the follow-ups are done.
        self._subject: Ref | None = None

    def follow_up(self, then: Rule[T | None] = lambda draft: None) -> T | None:
        try:
            return super().follow_up(then) if self.follow_ups else None
        finally:
            if self._subject:
                self._subject = None
                close_old_connections()

    def _supervise(self, subject: Ref, callback: Callable[[], T]) -> T:
        # Django's connections are checked around the callbacks of one node, as around a task. Not
        # between the chunks of a fan-out: `QuerySet.iterator()` needs its cursor until the end.
        if self._has_workers and subject != self._subject:
            self._subject = subject
            close_old_connections()
        scratchpad, is_exiting = self._scratchpad, False
        # A result on the scratchpad matters more than the name of the callback.
        writes_note = not self.world.trusted_run
        if scratchpad and writes_note:
            scratchpad.note.write(Note(subject.name, list(self.active_claims.items())))
        if scratchpad and self._has_workers:
            scratchpad.callback_began[0] = time.monotonic()
        timed_from = self.scheduler.elapsed()
        try:
            if not self._has_workers:
                return callback()
            return _Watch(self.scheduler, self.active_claims).call(callback)
        except (SystemExit, KeyboardInterrupt):
            # The main process needs the note, to tell whose callback was cut short.
            is_exiting = True
            raise
        finally:
            self.callback_seconds += self.scheduler.elapsed() - timed_from
            if scratchpad:
                scratchpad.callback_began[0] = 0
                if writes_note and not is_exiting:
                    scratchpad.note.wipe()


def is_awaited(scheduler: Scheduler, claims: Mapping[Ref, str]) -> bool:
    """Tells whether the store still has one of the tokens that a callback is called under."""
    texts = scheduler.transact(Transaction(reads=list(map(keys.claimed, claims)))).values
    pairs = zip(claims.values(), texts, strict=True)
    return not claims or any(f'"{token}"' in (text or "") for token, text in pairs)


def close_old_connections() -> None:
    """Does for Django's database connections what the start or the end of a request does."""
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        sys.modules["django.db"].close_old_connections()


class _Watch:
    """Interrupts a callback once the store has none of the tokens that it is called under."""

    _is_checking = _is_abandoned = False

    def __init__(self, scheduler: Scheduler, claims: Mapping[Ref, str]) -> None:
        self._scheduler, self._claims = scheduler, claims
        self._check_at = time.monotonic() + CHECK_INTERVAL

    def call(self, callback: Callable[[], T]) -> T:
        try:
            return interrupted_at(self.remaining, callback)
        except Interrupted:
            raise Abandoned from None
        except SystemExit as error:
            if is_plumbing(compat.raising_module(error)):
                # One of the worker's signal handlers has raised it.
                raise
            raise CallbackError(Failure.of(error)) from error

    def remaining(self) -> float:
        """It runs in a signal handler or in gevent's hub, so it must not wait or take a lock."""
        now = time.monotonic()
        if now >= self._check_at and not self._is_checking:
            self._is_checking, self._check_at = True, now + CHECK_INTERVAL
            _thread.start_new_thread(self._check, ())
        return 0 if self._is_abandoned else max(self._check_at - now, 0) / 2 + 0.05

    def _check(self) -> None:
        # If the store cannot tell, the callback goes on.
        with suppress(Exception):
            self._is_abandoned = not is_awaited(self._scheduler, self._claims)
        self._is_checking = False
