"""Applies a transaction through a few primitive operations, for the memory and SQLite stores."""

from abc import ABC, abstractmethod
from typing import Any

from celery_tsumugi.model.transaction import (
    BAND,
    READ_BYTES,
    Cell,
    Exists,
    Like,
    Member,
    Next,
    Range,
    Read,
    Reply,
    Size,
    Transaction,
)


class Tables(ABC):
    """The caller must keep other transactions out while `apply` runs."""

    @abstractmethod
    def text(self, cell: Cell) -> str | None: ...

    @abstractmethod
    def score(self, member: Member) -> float | None: ...

    @abstractmethod
    def size(self, key: str, most: int) -> int: ...

    @abstractmethod
    def range(self, span: Range) -> list[tuple[str, float]]: ...

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def clear(self, key: str) -> None: ...

    @abstractmethod
    def put(self, cell: Cell, text: str | None) -> None: ...

    @abstractmethod
    def place(self, member: Member, score: float | None) -> None: ...

    def read(self, read: Read) -> Any:
        match read:
            case Cell():
                return self.text(read)
            case Member():
                return self.score(read)
            case Size():
                return max(read.least, self.size(read.key, read.most))
            case Range():
                return self.range(read)
            case Exists():
                return self.exists(read.key)

    def apply(self, transaction: Transaction, now: float) -> Reply:
        found = [self.read(guard) for guard in transaction.guards]
        if found != list(transaction.guards.values()):
            return Reply(False, now, found, [])
        for key in transaction.clears:
            self.clear(key)
        for cell, text in transaction.cells.items():
            self.put(cell, text)
        for member, score in transaction.members.items():
            self.place(member, self._resolve(member, score))
        totals = []
        for cell, add in transaction.counters.items():
            totals.append(int(self.text(cell) or add.start) + add.amount)
            self.put(cell, str(totals[-1]))
            if add.alarm and totals[-1] <= 0:
                self.place(add.alarm, add.alarm_at)
        return Reply(True, now, self._answers(transaction), totals)

    def _answers(self, transaction: Transaction) -> list[Any]:
        answers, size = [], 0
        for read in transaction.reads:
            answers.append(answer := self.read(read))
            size += len(answer) if isinstance(answer, str) else 0
            if transaction.may_cut and size >= READ_BYTES:
                break
        return answers

    def _resolve(self, member: Member, score: float | Next | Like | None) -> float | None:
        if isinstance(score, Like):
            return self.score(Member(score.key, member.name)) or 0
        if isinstance(score, Next):
            last = self.range(Range(member.key, 1, score.base, score.base + BAND - 1, True))
            return (last[0][1] if last else score.base) + 1
        return score
