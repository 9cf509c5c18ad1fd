"""`Scheduler` holds what all sessions of a process share: the store, the publisher and the clock.

All times in a run are the store's. Each reply carries that time, and between replies our own clock
carries it forward. A jump of the store's clock is noted, so that it expires no lease.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from celery_tsumugi.engine.world import Definitions
from celery_tsumugi.model.canvas import BackendWrite
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Kept, Message, Notice, Receipt
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.shape import Shape
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.scheduler.durations import Durations
from celery_tsumugi.store import OUTAGES, Store

logger = logging.getLogger("celery_tsumugi")

# How long a reading of the store's clock is carried forward by our own.
_CLOCK_TRUST = 10.0
# Two sound clocks drift apart by less than this share of the time.
_DRIFT = 0.001
_MAX_SHAPES = 1000


class Publisher(Protocol):
    """What the scheduler needs from the broker's side.

    No method raises in an outage: timers make up for whatever is not sent.
    Several threads may call it at once, and a call that is stuck must not hold up the others.
    """

    def send(
        self, messages: Sequence[Message], has_time: Callable[[], bool] = ...
    ) -> list[Receipt]:
        """Asks ``has_time`` before it makes each message, and postpones those that get a no."""

    def keep(self, message: Message) -> Kept | None:
        """Makes a message for this process to run, and sends nothing. None if it cannot."""
        return None

    def advance(self, refs: Sequence[Ref], queue: str | None = None) -> None:
        """Asks a worker on a queue, by default the scheduler's, to reconcile these."""

    def send_probe(self, queue: str, sent_at: float) -> None:
        """Sends a probe down a queue, or down the `Destination` of that name."""

    def send_event(self, kind: str, hostname: str, fields: dict[str, Any]) -> None:
        """Sends one of Celery's events to its monitors."""
        return None

    def write_to_backend(self, writes: Sequence[BackendWrite]) -> list[Ref]:
        """Writes to Celery's result backend, and says for which nodes and runs that is done."""
        return [write.ref for write in writes]

    def backlog(self, queue: str) -> int | None:
        """How many messages wait in a queue. The reading may be up to half a lease old.

        None means that there is no answer right now, so the caller looks again soon.
        `UNKNOWN` means that the transport can never tell.
        """


class Relay(Publisher, Protocol):
    """Takes over a commit's messages, signals and logging, for a session that must not wait."""

    def announce(self, notice: Notice) -> None: ...

    def log_failure(self, work: str, error: BaseException) -> None: ...


class _Reading(NamedTuple):
    """The store's time at some moment between two times of our own."""

    time: float
    asked_at: float
    answered_at: float

    def jump_since(self, earlier: "_Reading") -> float:
        """Returns how far the store's clock must have jumped, negative if backward."""
        least, most = self.asked_at - earlier.answered_at, self.answered_at - earlier.asked_at
        if least <= (passed := self.time - earlier.time) <= most:
            return 0
        drift = abs(most) * _DRIFT
        return passed - min(max(passed, least - drift), most + drift)


class _Shapes(dict[str, Shape]):
    def __setitem__(self, version: str, shape: Shape) -> None:
        if len(self) >= _MAX_SHAPES:
            self.clear()
        super().__setitem__(version, shape)


@dataclass(eq=False)
class Scheduler:
    store: Store
    publisher: Publisher
    definitions: Definitions
    settings: Settings
    announce: Callable[[Notice], None]
    # Tests replace these three.
    elapsed: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    nonce: Callable[[], str] = field(default=lambda: os.urandom(8).hex())
    is_eager: bool = False

    shapes: dict[str, Shape] = field(default_factory=_Shapes, init=False)
    durations: Durations = field(default_factory=Durations, init=False)
    # Both are times of `elapsed`.
    last_outage: float | None = field(default=None, init=False)
    _last_jump: float | None = field(default=None, init=False)
    # The latest forward jumps of the store's clock: its time after each, and the seconds skipped.
    clock_jumps: list[tuple[float, float]] = field(default_factory=list, init=False)
    _reading: _Reading | None = field(default=None, init=False)

    def transact(self, transaction: Transaction) -> Reply:
        asked_at = self.elapsed()
        try:
            reply = self.store.transact(transaction)
        except OUTAGES:
            self.last_outage = self.elapsed()
            raise
        reading = _Reading(reply.now, asked_at, self.elapsed())
        jump = reading.jump_since(self._reading or reading)
        if abs(jump) > min(self.settings.lease / 4, 1):
            # Noted before the new time can be seen, by which every lease may have run out.
            self._last_jump = reading.answered_at
            if jump > 0:
                self.clock_jumps = [*self.clock_jumps[-15:], (reading.time, jump)]
            logger.warning("The store's clock has jumped by %+.0f s.", jump)
        self._reading = reading
        return reply

    def has_clock_jumped(self) -> bool:
        """Tells whether the store's clock has jumped within the last lease."""
        return (
            self._last_jump is not None and self.elapsed() - self._last_jump < self.settings.lease
        )

    def now(self) -> float:
        """Returns the store's time, and asks for it if the last reading is old."""
        if self._reading is None or self.elapsed() - self._reading.answered_at > _CLOCK_TRUST:
            self.transact(Transaction())
        return self.estimated_now()

    def estimated_now(self) -> float:
        """Returns the store's time without asking. Some transaction must have come before."""
        then, _, elapsed_then = self._reading or (0.0, 0.0, 0.0)
        # Round times are shorter to store. Never before the reading, though: a timer that the
        # store calls due must be due here too.
        return max(then, math.ceil((then + self.elapsed() - elapsed_then) * 10_000) / 10_000)
