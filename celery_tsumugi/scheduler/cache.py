"""What a session has read from the store, kept so that its next commit needs fewer round trips.

Anything in it may be stale. That is safe, since a commit is guarded by what its rule has read, and
the store's refusal brings the true values.
"""

from collections.abc import Callable, Iterable, Iterator

from celery_tsumugi.engine.data import Backlog, Question, Snapshot
from celery_tsumugi.model.transaction import PAGE, Cell, Range, Read, Reply, Transaction
from celery_tsumugi.scheduler.core import Scheduler

_READS_PER_CALL = 1000
_CELLS_KEPT = 300


class ReadCache:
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
        for part in _split(reads):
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
                self.known = {cell: text for cell, text in known.items() if type(cell) is Cell}
            self.known.update(transaction.cells.items())
        self.known.update(zip(transaction.counters, map(str, reply.totals), strict=True))
        if transaction.reads:
            self.fetched = dict(zip(transaction.reads, reply.values, strict=True))
            self.known.update(self.fetched)


def _split(reads: Iterable[Read]) -> Iterator[list[Read]]:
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
