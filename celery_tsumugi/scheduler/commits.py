"""The commit loop, which runs a rule until the store accepts what the rule has decided.

A rule is run again when it lacks a read, when a guard fails, and after an outage. A try that got no
reply may have been stored all the same, so the next one first looks for the commit's nonce.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from celery_tsumugi.engine.data import Backlog, Missing, Question, Snapshot
from celery_tsumugi.engine.decide import decide
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Confidence, World
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import ONLY_CELLS, PAGE, Cell, Range, Read, Reply, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.retries import Retries
from celery_tsumugi.store import OUTAGES

logger = logging.getLogger("celery_tsumugi")

T = TypeVar("T")
Rule = Callable[[Draft], T]
# A draft, and what its rule returned.
Decision = tuple[Draft, T]

_FAILURES_BEFORE_WARNING = 3
_READS_PER_CALL = 1000
_CELLS_KEPT = 300


class ReadCache:
    """What a session has read from the store, kept so that its next commit needs fewer round trips.

    Anything in it may be stale. That is safe, since a commit is guarded by what its rule has read,
    and the store's refusal brings the true values.
    """

    def __init__(self, scheduler: Scheduler, backlog: Callable[[str], int | None]) -> None:
        self._scheduler = scheduler
        self._backlog = backlog
        self.known: Snapshot = {}
        # What the store said in its latest answer.
        self.fresh: Iterable[Question] = ()
        # What the latest claim brought along. Unlike `known`, it outlasts a refusal.
        self.fetched: Snapshot = {}

    def load(self, questions: Iterable[Question]) -> None:
        reads: list[Read] = []
        for question in dict.fromkeys(questions):
            if isinstance(question, Backlog):
                self.known[question] = self._backlog(question.queue)
            else:
                reads.append(question)
        for part in _split_reads(reads):
            while part:
                values = self._scheduler.transact(Transaction(reads=part, may_cut=True)).values
                self.fresh, part = part[: len(values)], part[len(values) :]
                self.known.update(zip(self.fresh, values, strict=True))

    def write_through(self, transaction: Transaction) -> Reply | None:
        """Sends a transaction to the store. Returns None if it only checks what was just read."""
        has_effect = transaction.writes or transaction.reads
        if not has_effect and transaction.guards.keys() <= set(self.fresh):
            return None
        reply = self._scheduler.transact(transaction)
        if not reply.committed:
            # What was read without a guard may be stale as well, so it is forgotten.
            self.known = dict(zip(transaction.guards, reply.values, strict=True))
            self.fresh = transaction.guards
        return reply

    def remember(self, transaction: Transaction, reply: Reply) -> None:
        """Takes in a commit. It keeps cells only, since sets change with everyone's commits."""
        # A claim fetches all that its node needs, so what earlier nodes needed can go.
        afresh = transaction.reads or len(self.known) >= _CELLS_KEPT
        known = transaction.guards if afresh else self.known
        self.known = {}
        if len(transaction.cells) < _CELLS_KEPT:
            if not transaction.clears:
                self.known = _cells_in(known)
            self.known.update(transaction.cells.items())
        if transaction.counters:
            self.known.update(zip(transaction.counters, map(str, reply.totals), strict=True))
        if transaction.reads:
            self.fetched = dict(zip(transaction.reads, reply.values, strict=True))
            self.known.update(self.fetched)


@dataclass
class Committer:
    scheduler: Scheduler
    world: World
    cache: ReadCache
    log_failure: Callable[[str, BaseException], None]

    def commit(self, rule: Rule[T], retries: Retries) -> Decision[T]:
        nonce, delays = self.scheduler.nonce(), None
        unanswered: list[Decision[T]] = []
        self.cache.fresh = ()
        while True:
            try:
                stored = self._find_stored(unanswered, nonce) if unanswered else None
                if stored := stored or self._try(rule, nonce, unanswered):
                    return stored
            except OUTAGES as error:
                delays = delays or enumerate(retries(), 1)
                failures, delay = next(delays, (0, 0))
                if not failures:
                    raise
                if failures == _FAILURES_BEFORE_WARNING:
                    logger.warning("The store is unavailable; waiting for it. %s", error)
                self.scheduler.sleep(delay)

    def _try(self, rule: Rule[T], nonce: str, unanswered: list[Decision[T]]) -> Decision[T] | None:
        """Returns None if the rule has seen stale values."""
        if (decision := self._decide(rule, nonce, in_doubt=bool(unanswered))) is None:
            return None
        draft = decision[0]
        transaction = draft.seal()
        try:
            reply = self.cache.write_through(transaction)
        except StoreUnavailableError:
            unanswered.append(decision)
            raise
        if reply is None:
            return decision
        if not reply.committed:
            return None
        self.cache.remember(transaction, reply)
        for (cell, add), total in zip(transaction.counters.items(), reply.totals, strict=True):
            # Whoever took it to zero answers the alarm. Later ones would only race with that.
            is_late = add.amount < 0 and total - add.amount <= 0
            if add.alarm and total <= 0 and not is_late:
                draft.timers.soon(draft.counters.alarms[cell])
        return decision

    def _decide(self, rule: Rule[T], nonce: str, *, in_doubt: bool) -> Decision[T] | None:
        """Runs the rule until it has all its reads. Returns None if stale ones made it raise."""
        # Taken before the reads, so that what they show is never older than the draft's time.
        now = self.scheduler.now()
        self.world.clock_jumps = tuple(self.scheduler.clock_jumps)
        if self.world.confidence and self.scheduler.has_clock_jumped():
            # The confidence may have been judged just before the jump.
            self.world.confidence = Confidence.NONE
        set_aside: set[Ref] = set()
        answers: dict[object, tuple[object, Any]] = {}
        while True:
            draft = Draft(self.world, self.cache.known, now, nonce, set_aside)
            draft.in_doubt, draft.calls.answers = in_doubt, answers
            try:
                return draft, decide(draft, rule)
            except Missing as missing:
                self.cache.load(missing.questions)
            except Exception as error:
                reply = self.cache.write_through(Transaction(draft.data.transaction.guards))
                if reply and not reply.committed:
                    return None
                if draft.reconciling is None:
                    raise
                self.log_failure(draft.reconciling.name, error)
                set_aside.add(draft.reconciling)

    def _find_stored(self, unanswered: list[Decision[T]], nonce: str) -> Decision[T] | None:
        """Finds the try that the store took. Deciding anew would not tell, since time has passed.

        A try that wrote its nonce nowhere is simply repeated: the rule then finds its work done.
        """
        tries = [draft.data.transaction for draft, _ in unanswered]
        written = [
            {cell: text for cell, text in tried.cells.items() if nonce in (text or "")}
            for tried in tries
        ]
        marked = list(dict.fromkeys(chain.from_iterable(written)))
        if not marked:
            return None
        reads = [*marked, *(read for tried in tries for read in tried.reads)]
        reply = self.scheduler.transact(Transaction(reads=reads))
        found: Snapshot = dict(zip(reads, reply.values, strict=True))
        if not any(nonce in (found[cell] or "") for cell in marked):
            return None
        matches = [sum(found[cell] == text for cell, text in cells.items()) for cells in written]
        best = max(reversed(range(len(tries))), key=matches.__getitem__)
        self.cache.known = found
        self.cache.fetched = {read: found[read] for read in tries[best].reads} or self.cache.fetched
        return unanswered[best]


def _cells_in(known: Mapping[Any, Any]) -> Snapshot:
    if ONLY_CELLS.issuperset(map(type, known)):
        return dict(known)
    return {cell: text for cell, text in known.items() if type(cell) is Cell}


def _split_reads(reads: Iterable[Read]) -> Iterator[list[Read]]:
    """Splits reads so that no call keeps the store for long."""
    part: list[Read] = []
    cost = 0
    for read in reads:
        part.append(read)
        cost += min(read.limit, PAGE) if isinstance(read, Range) else 1
        if cost >= _READS_PER_CALL:
            yield part
            part, cost = [], 0
    if part:
        yield part
