"""A process's way to the store: its clock, its shapes and its sessions."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from celery_tsumugi.engine.code import Code
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.jobs import Notice
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.shape import Shape
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.scheduler.ports import Publisher
from celery_tsumugi.store import Store

# How long a reading of the store's clock is carried forward by our own.
_CLOCK_TRUST = 10.0
_MAX_SHAPES = 1000


class _Shapes(dict[str, Shape]):
    def __setitem__(self, version: str, shape: Shape) -> None:
        if len(self) >= _MAX_SHAPES:
            self.clear()
        super().__setitem__(version, shape)


@dataclass(eq=False)
class Scheduler:
    store: Store
    publisher: Publisher
    code: Code
    settings: Settings
    announce: Callable[[Notice], None]
    # Tests replace these three.
    elapsed: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    nonce: Callable[[], str] = field(default=lambda: os.urandom(8).hex())

    shapes: dict[str, Shape] = field(default_factory=_Shapes, init=False)
    last_outage: float | None = field(default=None, init=False)
    _reading: tuple[float, float] | None = field(default=None, init=False)

    def transact(self, transaction: Transaction) -> Reply:
        try:
            reply = self.store.transact(transaction)
        except StoreUnavailableError:
            self.last_outage = self.elapsed()
            raise
        self._reading = reply.now, self.elapsed()
        return reply

    def now(self) -> float:
        """The store's time."""
        if self._reading is None or self.elapsed() - self._reading[1] > _CLOCK_TRUST:
            self.transact(Transaction())
        return self.estimated_now()

    def estimated_now(self) -> float:
        """The store's time without asking it. There must have been contact."""
        then, elapsed_then = self._reading or (0.0, 0.0)
        # Round times are shorter to store. Never before the reading, though: a timer that the
        # store calls due must be due here too.
        return max(then, math.ceil((then + self.elapsed() - elapsed_then) * 10_000) / 10_000)
