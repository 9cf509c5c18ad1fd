"""A series of commits that share what they have read."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

from celery_tsumugi.engine import delivery, messages
from celery_tsumugi.engine.decide import decide, tend
from celery_tsumugi.engine.draft import (
    PAGE,
    Backlog,
    Draft,
    Missing,
    Question,
    Sight,
    Slice,
    Soon,
    World,
)
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Cell, Guard, Range, Read, Reply, Transaction
from celery_tsumugi.scheduler import leaving
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.expander import Expander

logger = logging.getLogger("celery_tsumugi")

T = TypeVar("T")
Rule = Callable[[Draft], T]
FollowUp = Ref | Expander

# The pauses between tries while the store is away.
Patience = Callable[[], Iterable[float]]

_READS_PER_CALL = 1000
_CELLS_KEPT = 300
_FOLLOW_UPS_HERE = 20
_FAILURES_BEFORE_WARNING = 3


def no_patience() -> Iterable[float]:
    return ()


def brief_patience() -> Iterable[float]:
    return 0.05, 0.25


def endless_patience() -> Iterable[float]:
    """Until the store is back, or the worker has to stop."""
    return leaving.limited(chain((0.05, 0.1, 0.2, 0.4), repeat(0.5)))


class Session:
    """Not thread-safe."""

    def __init__(
        self,
        scheduler: Scheduler,
        patience: Patience = brief_patience,
        *,
        sight: Sight = Sight.NONE,
        may_expand: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.world = World(scheduler.settings, scheduler.code, scheduler.shapes, sight, may_expand)
        self.known: Slice = {}
        # What commits have left to do. Each has a timer, so dropping one only delays it.
        self.follow_ups: deque[FollowUp] = deque()
        self._patience = patience
        # What the store said in its latest answer.
        self._fresh: Iterable[Question] = ()
        # Apart from `known`, which any refusal resets: by then the run may be gone.
        self._fetched: Slice = {}

    def commit(self, rule: Rule[T], patience: Patience | None = None) -> T:
        """Runs the rule, as often as it takes, until its guards hold."""
        nonce = self.scheduler.nonce()
        pauses: Iterator[tuple[int, float]] | None = None
        doubts: list[tuple[Draft, T]] = []
        self._fresh = ()
        while True:
            try:
                draft, value = self._commit(rule, nonce, doubts)
                break
            except StoreUnavailableError as error:
                pauses = pauses or enumerate((patience or self._patience)(), 1)
                failures, pause = next(pauses, (0, 0))
                if not failures:
                    raise
                if failures == _FAILURES_BEFORE_WARNING:
                    logger.warning("The store is unavailable; waiting for it. %s", error)
                self.scheduler.sleep(pause)
        self._carry_out(draft)
        return value

    def view(self, rule: Rule[T]) -> T:
        """Reads what the last claim brought along, with no round trip if that is enough."""
        try:
            return rule(Draft(self.world, self._fetched, 0, ""))
        except Missing:
            return self.commit(rule)

    def follow_up(self, rider: Rule[T | None] = lambda draft: None) -> T | None:
        """Does a fair share of what is left, and passes the rest on by message.

        The rider ends each commit. When it gives something, the rest is left for a later call.
        """
        budget = _FOLLOW_UPS_HERE
        passed_on = []
        while self.follow_ups:
            work = self.follow_ups.popleft()
            if isinstance(work, Ref):
                budget -= 1
                if budget < 0:
                    passed_on.append(work)
                    continue
            try:
                if found := self.work_on(work, rider):
                    return found
            except StoreUnavailableError:
                self.follow_ups.clear()
            except Exception:
                logger.exception("Could not go on with %s; its timer will try again.", work)
        if passed_on:
            self.scheduler.publisher.advance(passed_on)
        return None

    def work_on(self, work: FollowUp, rider: Rule[T | None] = lambda draft: None) -> T | None:
        def rule(ref: Ref, draft: Draft) -> T | None:
            decide(draft, partial(tend, ref=ref))
            return rider(draft)

        if isinstance(work, Ref):
            return self.commit(partial(rule, work))
        if self.commit(work.next_rule()):
            self.follow_ups.append(work)
        return None

    def will_expand(self, draft: Draft) -> bool:
        """Whether a fan-out's items, which have no bound, are to be listed after this commit."""
        return bool(draft.expansions) or Expander in map(type, self.follow_ups)

    def _commit(self, rule: Rule[T], nonce: str, doubts: list[tuple[Draft, T]]) -> tuple[Draft, T]:
        """``doubts`` holds the tries that got no reply. They may yet arrive."""
        while not (doubts and (landed := self._find_landed(doubts, nonce))):
            if decided := self._try(rule, nonce, doubts):
                return decided
        return landed

    def _try(
        self, rule: Rule[T], nonce: str, doubts: list[tuple[Draft, T]]
    ) -> tuple[Draft, T] | None:
        """None if the rule was wrong about the store."""
        # Taken before the reads, so that what they show is never older than the draft's time.
        now = self.scheduler.now()
        set_aside: set[Ref] = set()
        answers: dict[object, tuple[object, Any]] = {}
        while True:
            draft = Draft(self.world, self.known, now, nonce, set_aside)
            draft.in_doubt, draft.answers = bool(doubts), answers
            try:
                value = decide(draft, rule)
                break
            except Missing as missing:
                self._load(missing.questions)
            except Exception:
                # The error is only true if what the rule saw is.
                if not self._holds(Transaction(draft.transaction.guards)):
                    return None
                if draft.tending is None:
                    raise
                logger.exception("Could not tend %s; going on without it.", draft.tending.name)
                set_aside.add(draft.tending)
        transaction = draft.seal()
        if self._is_settled(transaction):
            return draft, value
        try:
            reply = self.scheduler.transact(transaction)
        except StoreUnavailableError:
            doubts.append((draft, value))
            raise
        if not reply.committed:
            self._refresh(transaction.guards, reply)
            return None
        self._remember(draft, reply)
        return draft, value

    def _holds(self, check: Transaction) -> bool:
        if self._is_settled(check) or (reply := self.scheduler.transact(check)).committed:
            return True
        self._refresh(check.guards, reply)
        return False

    def _find_landed(self, doubts: list[tuple[Draft, T]], nonce: str) -> tuple[Draft, T] | None:
        """Deciding anew would not tell what was stored, since time has passed.

        A try that wrote its nonce nowhere is simply repeated: the rule then finds its work done.
        """
        written = [
            {cell: text for cell, text in draft.transaction.cells.items() if nonce in (text or "")}
            for draft, _ in doubts
        ]
        marked = list(dict.fromkeys(chain.from_iterable(written)))
        if not marked:
            return None
        reads = [*marked, *(read for draft, _ in doubts for read in draft.transaction.reads)]
        reply = self.scheduler.transact(Transaction(reads=reads))
        found: Slice = dict(zip(reads, reply.values, strict=True))
        if not any(nonce in (found[cell] or "") for cell in marked):
            return None
        matches = [sum(found[cell] == text for cell, text in cells.items()) for cells in written]
        draft, value = doubts[max(reversed(range(len(doubts))), key=matches.__getitem__)]
        self.known = found
        self._fetched = {read: found[read] for read in draft.transaction.reads} or self._fetched
        return draft, value

    def _is_settled(self, transaction: Transaction) -> bool:
        if transaction.writes or transaction.reads:
            return False
        return transaction.guards.keys() <= set(self._fresh)

    def _load(self, questions: Iterable[Question]) -> None:
        reads: list[Read] = []
        for question in dict.fromkeys(questions):
            if isinstance(question, Backlog):
                self.known[question] = self.scheduler.publisher.backlog(question.queue)
            else:
                reads.append(question)
        for part in _calls(reads):
            while part:
                values = self.scheduler.transact(Transaction(reads=part, may_cut=True)).values
                self._fresh, part = part[: len(values)], part[len(values) :]
                self.known.update(zip(self._fresh, values, strict=True))

    def _refresh(self, guards: dict[Guard, Any], reply: Reply) -> None:
        """What was read without a guard may be stale as well, so it is forgotten."""
        self.known = dict(zip(guards, reply.values, strict=True))
        self._fresh = guards

    def _remember(self, draft: Draft, reply: Reply) -> None:
        """Keeps cells only: sets change with every commit of anyone."""
        transaction = draft.transaction
        # A claim fetches all that its node needs, so what earlier nodes needed can go.
        afresh = transaction.reads or len(self.known) >= _CELLS_KEPT
        known = transaction.guards if afresh else self.known
        self.known = (
            {} if transaction.clears else {q: v for q, v in known.items() if type(q) is Cell}
        )
        if len(transaction.cells) < _CELLS_KEPT:
            self.known.update(transaction.cells.items())
        else:
            self.known.clear()
        for (cell, add), total in zip(transaction.counters.items(), reply.totals, strict=True):
            self.known[cell] = str(total)
            # Whoever took it to zero answers the alarm. Later ones would only race with that.
            is_late = add.amount < 0 and total - add.amount <= 0
            if add.alarm and total <= 0 and not is_late:
                draft.later(draft.alarms[cell])
        if transaction.reads:
            self._fetched = dict(zip(transaction.reads, reply.values, strict=True))
            self.known.update(self._fetched)

    def _carry_out(self, draft: Draft) -> None:
        scheduler = self.scheduler
        receipts = scheduler.publisher.send(list(messages.of(draft))) if draft.outbox else []
        by_message = []
        for ref, time in draft.timers.items():
            if time is Soon.BY_MESSAGE:
                by_message.append(ref)
            elif time is Soon.HERE and ref not in self.follow_ups:
                self.follow_ups.append(ref)
        if by_message:
            scheduler.publisher.advance(by_message)
        for queue in draft.markers:
            scheduler.publisher.mark(queue, draft.now)
        for work in draft.expansions:
            self.follow_ups.append(Expander(scheduler.code, work))
        for notice in draft.notices:
            scheduler.announce(notice)
        if receipts:
            # If it fails, the nodes' timers will find them unclaimed.
            with suppress(StoreUnavailableError):
                self.commit(partial(delivery.after_send, receipts=receipts), no_patience)


def _calls(reads: Iterable[Read]) -> Iterator[list[Read]]:
    """Splits reads so that no call keeps the store for long."""
    part: list[Read] = []
    weight = 0
    for read in reads:
        part.append(read)
        weight += min(read.limit, PAGE) if isinstance(read, Range) else 1
        if weight >= _READS_PER_CALL:
            yield part
            part, weight = [], 0
    if part:
        yield part
