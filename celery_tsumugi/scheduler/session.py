"""A session is how all code changes or reads the store: it hands a rule to `Session.commit`.

Once a commit has held, the session sends its messages and signals, and keeps the work that did not
fit into it as *follow-ups*. Each has a timer in the store too, so dropping one only delays it.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from celery_tsumugi.engine.canvas import endings
from celery_tsumugi.engine.children import expansion, staging
from celery_tsumugi.engine.cluster import delivery, messages
from celery_tsumugi.engine.data import Missing
from celery_tsumugi.engine.decide import reconcile, reconcile_woken
from celery_tsumugi.engine.draft import Draft, Expansion, Soon
from celery_tsumugi.engine.runs import late_starts
from celery_tsumugi.engine.world import Abandoned, CallbackError, World
from celery_tsumugi.errors import StoreFormatError
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Cell
from celery_tsumugi.scheduler.commits import Committer, ReadCache
from celery_tsumugi.scheduler.commits import Rule as Rule
from celery_tsumugi.scheduler.core import Relay, Scheduler
from celery_tsumugi.scheduler.retries import Retries, brief_retries, no_retries
from celery_tsumugi.store import OUTAGES

logger = logging.getLogger("celery_tsumugi")

T = TypeVar("T")

_FOLLOW_UPS_HERE = 20


class Expander:
    """Scans a fan-out's items, one chunk for each commit, so that memory stays flat."""

    def __init__(self, world: World, work: Expansion) -> None:
        self.work = work
        self._world = world
        self._chunks: Iterator[list[Job]] = staging.chunks(
            world.definitions.children(work.flow, work.node, work.inputs)
        )
        self._ahead: list[Job] | None = None
        self._count = 0
        self._number = -1

    def __str__(self) -> str:
        return self.work.ref.name

    def next_rule(self) -> Callable[[Draft], bool | None]:
        """Calls the callbacks for one chunk. The rule stores it, and tells whether more follow."""
        try:
            chunk = self._world.supervise(self.work.ref, self._next_chunk)
        except CallbackError as error:
            return partial(expansion.fail, work=self.work, error=error)
        self._count += len(chunk)
        self._number += 1
        return partial(
            expansion.stage,
            work=self.work,
            number=self._number,
            chunk=chunk,
            count=self._count,
            last=not self._ahead,
        )

    def _next_chunk(self) -> list[Job]:
        chunk = next(self._chunks, []) if self._ahead is None else self._ahead
        self._ahead = next(self._chunks, [])
        return chunk


class ClaimedCallbacks(NamedTuple):
    # By node or schedule.
    tokens: Mapping[Ref, str]


class Stored(NamedTuple):
    """The nodes and runs that no longer wait for Celery's result backend."""

    refs: Sequence[Ref]


FollowUp = Ref | ClaimedCallbacks | Expander | Stored


class Session:
    """It is not thread-safe. ``process`` holds the fields of `World` that describe this process."""

    def __init__(
        self,
        scheduler: Scheduler,
        retries: Retries = brief_retries,
        *,
        relay: Relay | None = None,
        **process: Any,
    ) -> None:
        self.scheduler = scheduler
        shared = scheduler.settings, scheduler.definitions, scheduler.shapes
        self.world = World(*shared, scheduler.durations.batch_sizes, scheduler.is_eager, **process)
        self.follow_ups: deque[FollowUp] = deque()
        # The tokens under which callbacks are being called. Once all are stale, nobody waits.
        self.active_claims: Mapping[Ref, str] = {}
        # Whether it may make one more message. Handlers of the publish signals may be slow.
        self.has_time: Callable[[], bool] = lambda: True
        self._retries = retries
        self._publisher = relay or scheduler.publisher
        self._announce = relay.announce if relay else scheduler.announce
        self.cache = ReadCache(scheduler, self._publisher.backlog)
        log = relay.log_failure if relay else log_failure
        self._committer = Committer(scheduler, self.world, self.cache, log)

    def commit(self, rule: Rule[T], retries: Retries | None = None) -> T:
        draft, value = self._committer.commit(rule, retries or self._retries)
        self._after_commit(draft)
        return value

    def view(self, rule: Rule[T]) -> T:
        """Reads what the last claim brought along, with no round trip if that is enough."""
        try:
            return rule(Draft(self.world, self.cache.fetched, 0, ""))
        except Missing:
            return self.commit(rule)

    def peek(self, cell: Cell) -> Any:
        """As `view`, for one cell."""
        fetched = self.cache.fetched
        return fetched[cell] if cell in fetched else self.commit(lambda d: d.data.peek(cell))

    def follow_up(self, then: Rule[T | None] = lambda draft: None) -> T | None:
        """Does a fair share of the follow-ups, and passes the rest on by message.

        ``then`` runs at the end of each commit. Once it returns something, so does this method, and
        the rest is left for a later call.
        """
        budget = _FOLLOW_UPS_HERE
        passed_on: list[Ref] = []
        while self.follow_ups:
            work = self.follow_ups.popleft()
            if isinstance(work, Ref | Stored):
                budget -= 1
                # A write to the backend that is not noted is made again, so notes get more room.
                if budget < (0 if isinstance(work, Ref) else -_FOLLOW_UPS_HERE):
                    passed_on += [work] if isinstance(work, Ref) else work.refs
                    continue
            try:
                if found := self.work_on(work, then):
                    return found
            except OUTAGES:
                self.follow_ups.clear()
            except Abandoned:
                logger.warning("Interrupted a callback of %s, which nobody waits for.", work)
            except Exception as error:
                log_failure(str(work), error)
        if passed_on:
            self._publisher.advance(passed_on, self.world.home_queue)
        return None

    def work_on(self, work: FollowUp, then: Rule[T | None] = lambda draft: None) -> T | None:
        if isinstance(work, Expander):
            self.active_claims = {work.work.ref: work.work.token}
            if self._store_chunk(work):
                self.follow_ups.appendleft(work)
            return None
        if isinstance(work, ClaimedCallbacks):
            self.active_claims = work.tokens

        def rule(draft: Draft) -> T | None:
            if isinstance(work, Ref):
                reconcile(draft, work)
            elif isinstance(work, Stored):
                endings.stored(draft, work.refs)
            else:
                draft.timers.woken.update(dict.fromkeys(work.tokens))
            reconcile_woken(draft)
            return then(draft)

        return self.commit(rule)

    def _store_chunk(self, expander: Expander) -> bool | None:
        """Stores the next items of a fan-out, and tells whether more will follow."""
        rule = expander.next_rule()
        try:
            return self.commit(rule, brief_retries)
        except OUTAGES as error:
            # A store that takes this is not away, but full.
            with suppress(*OUTAGES):
                give_way = partial(expansion.give_way, work=expander.work, refusal=str(error))
                return self.commit(give_way, no_retries)
        return self.commit(rule)

    def _after_commit(self, draft: Draft) -> None:
        publisher, effects = self._publisher, draft.effects
        if draft.data.new and (
            late := late_starts.of_commit(draft, self.scheduler.estimated_now())
        ):
            with suppress(*OUTAGES):
                self._committer.commit(partial(late_starts.note, run_ids=late), no_retries)
        receipts = publisher.send(list(messages.of(draft)), self.has_time) if effects.outbox else []
        for queue in dict.fromkeys(effects.advances.values()):
            publisher.advance([ref for ref, to in effects.advances.items() if to == queue], queue)
        for queue in effects.probes:
            publisher.send_probe(queue, draft.now)

        writes = effects.backend_writes
        if writes and (refs := publisher.write_to_backend(list(writes.values()))):
            self.follow_ups.append(Stored(refs))
        for ref, time in draft.timers.due.items():
            if time is Soon.HERE and ref not in self.follow_ups:
                self.follow_ups.append(ref)
        # A claim's time is running, so it goes first.
        if effects.expansions:
            self.follow_ups.extendleft(Expander(self.world, work) for work in effects.expansions)
        elif draft.calls.claims:
            self.world.claims.update(draft.calls.claims.values())
            self.follow_ups.appendleft(ClaimedCallbacks(draft.calls.claims))

        for notice in effects.notices:
            self._announce(notice)
        if receipts:
            # If it fails, the nodes' timers will find them unclaimed.
            with suppress(*OUTAGES):
                self.commit(partial(delivery.after_send, receipts=receipts), no_retries)


def log_failure(work: str, error: BaseException) -> None:
    if isinstance(error, StoreFormatError):
        logger.warning("Leaving %s to a newer worker: %s", work, error)
    else:
        logger.error("Could not go on with %s; its timer will try again.", work, exc_info=error)
