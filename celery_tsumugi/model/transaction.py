"""The one operation of a store.

A store holds *cells*, which are texts at a key and a field, and *ordered sets*, whose members
have scores. A transaction checks its guards, and if all hold, it writes and then reads. A guard
is a read with the answer that it must give.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# How many children, waiters or steps one commit or one read deals with.
PAGE = 200

# `Next` numbers the members of a set within a band of this width.
BAND = 2**32

# The most that `Transaction.clears` must remove from one key.
CLEAR_LIMIT = 2000

# With `Transaction.may_cut`, a reply ends with the cell that takes it to this size.
READ_BYTES = 2 * 2**20


class Cell(NamedTuple):
    """Reads as its text, or None."""

    key: str
    field: str


class Member(NamedTuple):
    """Reads as its score, or None."""

    key: str
    name: str


class Size(NamedTuple):
    """Reads as the number of a set's members, clamped, so that a guard can mean "fewer than"."""

    key: str
    least: int = 0
    most: int = 2**31 - 1


class Range(NamedTuple):
    """Reads as up to ``limit`` ``(name, score)`` pairs with ``after < score <= until``."""

    key: str
    limit: int
    after: float = -math.inf
    until: float = math.inf
    descending: bool = False


class Exists(NamedTuple):
    """Reads as whether the key has any cell or member."""

    key: str


Read = Cell | Member | Size | Range | Exists
Guard = Cell | Member | Size
# For the quick test `ONLY_CELLS.issuperset(map(type, reads))`.
ONLY_CELLS = frozenset({Cell})


class Next(NamedTuple):
    """As a score: one more than the highest in the band above ``base``."""

    base: int = 0


class Like(NamedTuple):
    """As a score: the one that the same name has in another set, or 0."""

    key: str


class Add(NamedTuple):
    """Adds to a counter, which begins at ``start``.

    If the total is zero or less, the ``alarm`` member is set to the score ``alarm_at``.
    """

    amount: int
    start: int = 0
    alarm: Member | None = None
    alarm_at: float = 0


@dataclass(slots=True)
class Transaction:
    """Its parts take effect in this order. None as a value deletes."""

    guards: dict[Guard, Any] = field(default_factory=dict)
    clears: list[str] = field(default_factory=list)
    cells: dict[Cell, str | None] = field(default_factory=dict)
    members: dict[Member, float | Next | Like | None] = field(default_factory=dict)
    counters: dict[Cell, Add] = field(default_factory=dict)
    notify: list[str] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    # Only for one that just reads: the reply may answer the first few reads alone, at least one.
    may_cut: bool = False
    # It leads to less data, so a store that is full takes it all the same.
    frees_space: bool = False

    @property
    def writes(self) -> bool:
        return bool(self.cells or self.members or self.counters or self.clears or self.notify)


class Reply(NamedTuple):
    """``values`` answer the reads; after a refusal they answer the guards instead."""

    committed: bool
    now: float
    values: list[Any]
    totals: list[int]
