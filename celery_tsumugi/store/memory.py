"""Implements the store in memory, for eager mode and for tests."""

import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from operator import itemgetter

from celery_tsumugi.model.transaction import CLEAR_LIMIT, Cell, Member, Range, Reply, Transaction
from celery_tsumugi.store.tables import Tables
from celery_tsumugi.store.waiting import poller

_SCORE = itemgetter(0)


class MemoryStore(Tables):
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.cells: dict[str, dict[str, str]] = {}
        self.sets: dict[str, dict[str, float]] = {}
        self._sorted: dict[str, list[tuple[float, str]]] = {}
        self._clock = clock
        self._lock = threading.Lock()

    def transact(self, transaction: Transaction) -> Reply:
        with self._lock:
            return self.apply(transaction, self._clock())

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        return nullcontext(poller())

    def describe(self) -> tuple[str, dict[str, str | None]]:
        return "memory", {}

    def close(self) -> None:
        """There is nothing to release."""

    def text(self, cell: Cell) -> str | None:
        return self.cells.get(cell.key, {}).get(cell.field)

    def score(self, member: Member) -> float | None:
        return self.sets.get(member.key, {}).get(member.name)

    def size(self, key: str, most: int) -> int:
        return min(len(self.sets.get(key, ())), most)

    def range(self, span: Range) -> list[tuple[str, float]]:
        entries = self._sorted.get(span.key, [])
        first = bisect_right(entries, span.after, key=_SCORE)
        end = bisect_right(entries, span.until, key=_SCORE)
        if span.descending:
            page = entries[max(first, end - span.limit) : end][::-1]
        else:
            page = entries[first : min(end, first + span.limit)]
        return [(name, score) for score, name in page]

    def exists(self, key: str) -> bool:
        return key in self.cells or key in self.sets

    def clear(self, key: str) -> None:
        for field in list(islice(self.cells.get(key, ()), CLEAR_LIMIT)):
            self.put(Cell(key, field), None)
        for name in list(islice(self.sets.get(key, ()), CLEAR_LIMIT)):
            self.place(Member(key, name), None)

    def put(self, cell: Cell, text: str | None) -> None:
        fields = self.cells.setdefault(cell.key, {})
        if text is None:
            fields.pop(cell.field, None)
        else:
            fields[cell.field] = text
        if not fields:
            del self.cells[cell.key]

    def place(self, member: Member, score: float | None) -> None:
        scores = self.sets.setdefault(member.key, {})
        entries = self._sorted.setdefault(member.key, [])
        if (old := scores.pop(member.name, None)) is not None:
            del entries[bisect_left(entries, (old, member.name))]
        if score is not None:
            scores[member.name] = score
            insort(entries, (score, member.name))
        if not scores:
            del self.sets[member.key], self._sorted[member.key]
