"""A series of commits that share what they have read."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from celery_tsumugi.engine.children import expansion
from celery_tsumugi.engine.cluster import delivery, messages
from celery_tsumugi.engine.data import Backlog, Missing, Question, Snapshot
from celery_tsumugi.engine.decide import decide, reconcile, reconcile_woken
from celery_tsumugi.engine.definitions import Abandoned
from celery_tsumugi.engine.draft import Draft, Soon
from celery_tsumugi.engine.world import Confidence, World
from celery_tsumugi.errors import StoreFormatError, StoreUnavailableError
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import PAGE, Cell, Guard, Range, Read, Reply, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.expander import Expander
from celery_tsumugi.scheduler.ports import Relay
from celery_tsumugi.scheduler.retries import Retries, brief_retries, no_retries
from celery_tsumugi.store import OUTAGES

logger = logging.getLogger("celery_tsumugi")

T = TypeVar("T")
Rule = Callable[[Draft], T]

_READS_PER_CALL = 1000
_CELLS_KEPT = 300
_FOLLOW_UPS_HERE = 20
_FAILURES_BEFORE_WARNING = 3


class Calls(NamedTuple):
    """The nodes or the schedule whose callbacks this session has claimed, with the tokens."""

    tokens: Mapping[Ref, str]


FollowUp = Ref | Calls | Expander


class Session:
    """Not thread-safe. ``process`` holds the fields of `World` that describe this process."""

    def __init__(
        self,
        scheduler: Scheduler,
        retries: Retries = brief_retries,
        *,
        relay: Relay | None = None,
        **process: Any,
    ) -> None:
        self.scheduler = scheduler
        self.world = World(scheduler.settings, scheduler.definitions, scheduler.shapes, **process)
        self.known: Snapshot = {}
        # What commits have left to do. Each has a timer, so dropping one only delays it.
        self.follow_ups: deque[FollowUp] = deque()
        # The claims under which callbacks are being called. Once none stands, nobody waits.
        self.stakes: Mapping[Ref, str] = {}
        self._retries = retries
        self._publisher = relay or scheduler.publisher
        self._announce = relay.announce if relay else scheduler.announce
        self._log_failure = relay.log_failure if relay else log_failure
        # What the store said in its latest answer.
        self._fresh: Iterable[Question] = ()
        # Apart from `known`, which any refusal resets: by then the run may be gone.
        self._fetched: Snapshot = {}

    def commit(self, rule: Rule[T], retries: Retries | None = None) -> T:
        """Runs the rule, as often as it takes, until its guards hold."""
        nonce = self.scheduler.nonce()
        pauses: Iterator[tuple[int, float]] | None = None
        doubts: list[tuple[Draft, T]] = []
        self._fresh = ()
        while True:
            try:
                draft, value = self._commit(rule, nonce, doubts)
                break
            except OUTAGES as error:
                pauses = pauses or enumerate((retries or self._retries)(), 1)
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
            except OUTAGES:
                self.follow_ups.clear()
            except Abandoned:
                logger.warning("Interrupted a callback of %s, which nobody waits for.", work)
            except Exception as error:
                log_failure(str(work), error)
        if passed_on:
            self._publisher.advance(passed_on, self.world.home_queue)
        return None

    def work_on(self, work: FollowUp, rider: Rule[T | None] = lambda draft: None) -> T | None:
        def rule(draft: Draft) -> T | None:
            if isinstance(work, Ref):
                reconcile(draft, work)
            elif isinstance(work, Calls):
                draft.timers.woken.update(dict.fromkeys(work.tokens))
            reconcile_woken(draft)
            return rider(draft)

        if isinstance(work, Expander):
            self.stakes = {work.work.ref: work.work.token}
            if self._stage(work):
                self.follow_ups.appendleft(work)
            return None
        if isinstance(work, Calls):
            self.stakes = work.tokens
        return self.commit(rule)

    def _stage(self, expander: Expander) -> bool | None:
        """Tells whether the listing goes on."""
        rule = expander.next_rule()
        try:
            return self.commit(rule, brief_retries)
        except OUTAGES as error:
            # A store that takes this is not away, but full.
            with suppress(*OUTAGES):
                give_way = partial(expansion.give_way, work=expander.work, refusal=str(error))
                return self.commit(give_way, no_retries)
        return self.commit(rule)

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
        self.world.leaps = tuple(self.scheduler.leaps)
        if self.scheduler.has_stepped_lately():
            # The confidence may have been judged just before the step.
            self.world.confidence = Confidence.NONE
        set_aside: set[Ref] = set()
        answers: dict[object, tuple[object, Any]] = {}
        while True:
            draft = Draft(self.world, self.known, now, nonce, set_aside)
            draft.in_doubt, draft.calls.answers = bool(doubts), answers
            try:
                value = decide(draft, rule)
                break
            except Missing as missing:
                self._load(missing.questions)
            except Exception as error:
                # The error is only true if what the rule saw is.
                if not self._holds(Transaction(draft.data.transaction.guards)):
                    return None
                if draft.reconciling is None:
                    raise
                self._log_failure(draft.reconciling.name, error)
                set_aside.add(draft.reconciling)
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
            {
                cell: text
                for cell, text in draft.data.transaction.cells.items()
                if nonce in (text or "")
            }
            for draft, _ in doubts
        ]
        marked = list(dict.fromkeys(chain.from_iterable(written)))
        if not marked:
            return None
        reads = [*marked, *(read for draft, _ in doubts for read in draft.data.transaction.reads)]
        reply = self.scheduler.transact(Transaction(reads=reads))
        found: Snapshot = dict(zip(reads, reply.values, strict=True))
        if not any(nonce in (found[cell] or "") for cell in marked):
            return None
        matches = [sum(found[cell] == text for cell, text in cells.items()) for cells in written]
        draft, value = doubts[max(reversed(range(len(doubts))), key=matches.__getitem__)]
        self.known = found
        self._fetched = {
            read: found[read] for read in draft.data.transaction.reads
        } or self._fetched
        return draft, value

    def _is_settled(self, transaction: Transaction) -> bool:
        if transaction.writes or transaction.reads:
            return False
        return transaction.guards.keys() <= set(self._fresh)

    def _load(self, questions: Iterable[Question]) -> None:
        reads: list[Read] = []
        for question in dict.fromkeys(questions):
            if isinstance(question, Backlog):
                self.known[question] = self._publisher.backlog(question.queue)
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
        transaction = draft.data.transaction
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
                draft.timers.soon(draft.counters.alarms[cell])
        if transaction.reads:
            self._fetched = dict(zip(transaction.reads, reply.values, strict=True))
            self.known.update(self._fetched)

    def _carry_out(self, draft: Draft) -> None:
        publisher = self._publisher
        receipts = publisher.send(list(messages.of(draft))) if draft.effects.outbox else []
        for queue in dict.fromkeys(draft.effects.advances.values()):
            publisher.advance(
                [ref for ref, to in draft.effects.advances.items() if to == queue], queue
            )
        for queue in draft.effects.probes:
            publisher.send_probe(queue, draft.now)
        for ref, time in draft.timers.due.items():
            if time is Soon.HERE and ref not in self.follow_ups:
                self.follow_ups.append(ref)
        # A claim's time is running, so it goes first.
        if draft.effects.expansions:
            self.follow_ups.extendleft(
                Expander(self.world, work) for work in draft.effects.expansions
            )
        elif draft.calls.claims:
            self.world.claims.update(draft.calls.claims.values())
            self.follow_ups.appendleft(Calls(draft.calls.claims))
        for notice in draft.effects.notices:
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
