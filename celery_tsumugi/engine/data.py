"""The cells and sets of the store, as one commit sees and changes them.

A rule never waits for the store. It reads from a snapshot, and if that lacks an answer, `Missing`
unwinds the rule. The scheduler then loads the answer and runs the rule again from the top.

What a rule has `read` becomes a guard of the commit, so the commit is refused if the store has
changed. What it has only `peek`ed at does not.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from celery_tsumugi.model.transaction import (
    Cell,
    Guard,
    Like,
    Member,
    Next,
    Read,
    Size,
    Transaction,
)

T = TypeVar("T")
U = TypeVar("U")

# A commit takes on no further work once it writes this much.
BYTES_PER_COMMIT = 2**22


class Backlog(NamedTuple):
    """A question to the broker. It reads as a queue's length, or as None in an outage."""

    queue: str


Question = Read | Backlog
Snapshot = dict[Question, Any]


class Missing(BaseException):
    def __init__(self, questions: Iterable[Question]) -> None:
        self.questions = list(questions)


def each(items: Iterable[T], read: Callable[[T], U]) -> list[U]:
    """Works like ``map``, but asks in one round trip for all that the calls lack."""
    found: list[U] = []
    lacking: list[Question] = []
    for item in items:
        try:
            found.append(read(item))
        except Missing as missing:
            lacking += missing.questions
    if lacking:
        raise Missing(lacking)
    return found


class Data:
    __slots__ = ("_bytes", "_inserted", "known", "new", "transaction")

    def __init__(self, known: Snapshot) -> None:
        self.known = known
        self.transaction = Transaction()
        # The keys and cells that this commit creates. They hold nothing else, so they need no read.
        self.new: set[str | Cell] = set()
        self._inserted: dict[str, int] = {}
        self._bytes = 0

    def need(self, questions: Iterable[Question]) -> None:
        """Asks for several things in one round trip."""
        missing = []
        for question in questions:
            if question not in self.known and not self.is_own(question):
                missing.append(question)
        if missing:
            raise Missing(missing)

    def assume(self, guard: Guard, value: Any) -> None:
        """Guesses a value to save a round trip. `read` it afterwards, so that it is checked."""
        self.known.setdefault(guard, value)

    def peek(self, question: Question) -> Any:
        """Reads with no guard: for hints, and for what a guarded record keeps from changing."""
        if type(question) is Cell:
            if question in self.transaction.cells:
                return self.transaction.cells[question]
            if question.key in self.new:
                return None
        try:
            return self.known[question]
        except KeyError:
            raise Missing([question]) from None

    def read(self, guard: Guard) -> Any:
        """Reads with a guard, unless this commit has written the cell itself."""
        if type(guard) is Cell and (guard in self.transaction.cells or guard.key in self.new):
            return self.transaction.cells.get(guard)
        try:
            value = self.transaction.guards[guard] = self.known[guard]
        except KeyError:
            raise Missing([guard]) from None
        return value

    def expect(self, guard: Member | Size, value: Any) -> Any:
        """Reads with a guard, and guesses ``value`` if the snapshot has none."""
        value = self.transaction.guards[guard] = self.known.setdefault(guard, value)
        return value

    def is_own(self, question: Question) -> bool:
        """Tells whether this commit writes or creates the cell, so that the store has no say."""
        return type(question) is Cell and (
            question in self.transaction.cells or question.key in self.new or question in self.new
        )

    def size(self, key: str, most: int = 2**31 - 1, *, exact: bool = True) -> int:
        """Counts a set's members, with this commit's insertions but without its removals."""
        stored: int = (self.read if exact else self.peek)(Size(key, 0, most))
        return stored + self._inserted.get(key, 0)

    def has_room(self, key: str, limit: int) -> bool:
        """Guards on the answer alone, so that other members may come and go meanwhile."""
        room = limit - self._inserted.get(key, 0)
        if room <= 0:
            return False
        return bool(self.expect(Size(key, room - 1, room), room - 1) < room)

    def touched(self, key: str) -> bool:
        """Tells whether this commit changes the set. A `Range` does not show such changes."""
        return key in self._inserted

    def has_removed(self, key: str, name: str) -> bool:
        return self.transaction.members.get(Member(key, name), 0) is None

    def put(self, cell: Cell, text: str | None) -> None:
        self.transaction.cells[cell] = text
        self._bytes += len(text or "")

    @property
    def is_full(self) -> bool:
        return self._bytes >= BYTES_PER_COMMIT

    def insert(self, key: str, name: str, score: float | Next | Like) -> None:
        member = Member(key, name)
        if self.transaction.members.get(member) is None:
            self._inserted[key] = self._inserted.get(key, 0) + 1
        self.transaction.members[member] = score

    def remove(self, key: str, name: str) -> None:
        member = Member(key, name)
        was_inserted = self.transaction.members.get(member) is not None
        self._inserted[key] = self._inserted.get(key, 0) - was_inserted
        self.transaction.members[member] = None
