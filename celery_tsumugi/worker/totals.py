"""Adds carried nodes to the totals of ``inspect stats`` and of heartbeats. Celery counts messages.

Each process of a pool counts in its own part of shared memory, so none waits for another, and no
count dies with its process. The main process adds them up whenever it is about to show its totals.
"""

import mmap
import threading
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from operator import not_
from struct import Struct

from celery.utils.log import current_process_index

from celery_tsumugi import compat

# A count and a name. A row whose count is zero is free, and so are all after it.
_ROW = Struct("Q248s")
# For each process. Shadow names may differ from call to call, so they get at most half.
_ROWS = 4096


class _Tally:
    """The counts of one process, and of those that it has replaced."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _ROWS * _ROW.size)
        self._counts = memoryview(self._memory).cast("Q")[:: _ROW.size // 8]
        # This process's own index of the rows.
        self._rows: dict[str, int] = {}
        self._lock = threading.Lock()

    def count(self, task: str, name: str) -> None:
        with self._lock:
            if not self._rows:
                self._rows = {known: row for row, (known, _) in enumerate(self.items())}
            if name not in self._rows and self._counts[_ROWS // 2 - 1]:
                name = task
            if name not in self._rows and not self._counts[-1]:
                self._add(name)
            if (row := self._rows.get(name)) is not None:
                self._counts[row] += 1

    def _add(self, name: str) -> None:
        """Takes the first free row."""
        row = self._rows[name] = bisect(self._counts, False, key=not_)
        _ROW.pack_into(self._memory, row * _ROW.size, 0, name.encode(errors="replace"))

    def items(self) -> Iterator[tuple[str, int]]:
        for count, name in _ROW.iter_unpack(self._memory):
            if not count:
                return
            yield name.rstrip(b"\0").decode(errors="ignore"), count


class Totals:
    def __init__(self, processes: int) -> None:
        self._tallies = [_Tally() for _ in range(processes)]
        self._published: Counter[str] = Counter()
        # With some pools, heartbeats have a thread of their own.
        self._lock = threading.Lock()

    def count(self, task: str, name: str) -> None:
        """``name`` is the shadow name, or ``task`` if there is none."""
        self._tallies[(current_process_index(base=0) or 0) % len(self._tallies)].count(task, name)

    def publish(self) -> None:
        with self._lock:
            counted: Counter[str] = Counter()
            for tally in self._tallies:
                for name, count in tally.items():
                    counted[name] += count
            compat.add_to_totals(counted - self._published)
            self._published = counted


# A forked pool process inherits them.
by_boot: dict[str, Totals] = {}


def publish_all(**_: object) -> None:
    for totals in list(by_boot.values()):
        totals.publish()
