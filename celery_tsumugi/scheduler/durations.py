"""How long each task has lately taken on this worker.

The executor notes every body's time. That decides whether a process runs a node itself, and how
many children share a message. The figures lie in shared memory, so what one process of a forked
pool learns, the others and their successors know too.
"""

import math
import mmap
from functools import lru_cache
from zlib import crc32

# Two names may share a slot. Then one task is misjudged, which costs only time.
_SLOTS = 2**15
# One very long body must not keep its task from counting as short for long.
_LONGEST = 1.0
# What a node costs beside its body, and about how long the nodes of one message should take.
_OVERHEAD = 0.0007
_MESSAGE_SECONDS = 0.05
# While no process is idle, up to this many slower nodes share a message. More would save little.
_FEW = 8
# The last of them should begin within this time.
_LAST_BEGINS = 0.08


class Durations:
    def __init__(self) -> None:
        self._seconds = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("d")

    def note(self, task: str, seconds: float) -> None:
        """The estimate rises quickly and falls slowly, so an uneven task counts as a slow one."""
        slot, seconds = _slot(task), min(seconds, _LONGEST) + _OVERHEAD
        if (known := self._seconds[slot] or seconds) < math.inf:
            self._seconds[slot] = known + (seconds - known) / (2 if seconds > known else 8)

    def expected(self, task: str) -> float:
        """The seconds that a node of the task will take. Infinite if that is not known."""
        return self._seconds[_slot(task)] or math.inf

    def batch_sizes(self, task: str) -> tuple[int, int]:
        """How many nodes may share a message: at any time, and while all processes have work."""
        seconds = self.expected(task)
        usual = int(_MESSAGE_SECONDS / seconds) or 1
        return usual, max(usual, min(1 + int(_LAST_BEGINS / seconds), _FEW))

    def rule_out(self, task: str) -> None:
        """From now on, each node of the task needs a message of its own."""
        self._seconds[_slot(task)] = math.inf

    def is_ruled_out(self, task: str) -> bool:
        return self._seconds[_slot(task)] == math.inf


@lru_cache(maxsize=1024)
def _slot(task: str) -> int:
    return crc32(task.encode(errors="replace")) % _SLOTS
