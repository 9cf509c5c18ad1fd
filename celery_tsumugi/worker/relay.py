"""Sends the keeper's messages and signals from background threads, so that it never waits."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import LOG, Message, Notice, Receipt
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.ports import Relay
from celery_tsumugi.scheduler.session import Rule, log_failure
from celery_tsumugi.worker.background import Background

logger = logging.getLogger("celery_tsumugi")

# A backlog is measured again when it is asked for and its reading is older than this.
_FRESH = 0.1


class BackgroundRelay(Relay):
    """If too many jobs are waiting, a message is dropped, and its timer has it sent again."""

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

    def send(self, messages: Sequence[Message]) -> list[Receipt]:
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

    def _measure(self, queue: str) -> None:
        asked_at = self._scheduler.elapsed()
        try:
            self._backlogs[queue] = asked_at, self._publisher.backlog(queue)
        finally:
            self._measuring.discard(queue)
