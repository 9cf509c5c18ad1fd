"""Adds carried nodes to the totals of ``inspect stats`` and of heartbeats. Celery counts messages.

Each process of a pool counts in its own part of shared memory, so none waits for another, and no
count dies with its process. The main process adds them up whenever it is about to show its totals.
"""

import mmap
import threading
from collections import Counter
from collections.abc import Iterable

from celery.utils.log import current_process_index

from celery_tsumugi import compat

# Tasks beyond these are counted by their messages alone.
_MOST_TASKS = 2**14


class Totals:
    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._counts = memoryview(mmap.mmap(-1, 8 * processes * _MOST_TASKS)).cast("Q")
        # By task, where its counts begin.
        self._places: dict[str, int] = {}
        self._published: Counter[str] = Counter()

    def add_tasks(self, names: Iterable[str]) -> None:
        """Only processes that are forked afterwards count them."""
        for name in names:
            if len(self._places) < _MOST_TASKS:
                self._places.setdefault(name, len(self._places) * self._processes)

    def count(self, task: str) -> None:
        if (place := self._places.get(task)) is not None:
            place += (current_process_index(base=0) or 0) % self._processes
            # Threads share a place. The GIL is not given up within this statement.
            self._counts[place] += 1

    def publish(self) -> None:
        for task, place in list(self._places.items()):
            total = sum(self._counts[place : place + self._processes])
            if more := total - self._published[task]:
                self._published[task] = total
                compat.add_to_totals(task, more)


# A forked pool process inherits them.
by_boot: dict[str, Totals] = {}
# With some pools, heartbeats have a thread of their own.
_publishing = threading.Lock()


def count(boot: str, task: str) -> None:
    if totals := by_boot.get(boot):
        totals.count(task)


def publish_all(**_: object) -> None:
    with _publishing:
        for totals in list(by_boot.values()):
            totals.publish()
