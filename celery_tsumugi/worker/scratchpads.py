"""Shared memory in which each process of a prefork pool notes what it is doing.

The worker's main process reads the notes when a process has died or is stuck, and needs no store
for that. A note also keeps a body's result safe while its process calls the callbacks of the next
nodes, which may hang or kill it. So the result and those nodes can go into one commit.
"""

import json
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

from celery.utils.log import current_process_index

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.model.keys import Ref

SCRATCHPAD_SIZE = 2**18
# The main process stores a result that has been on a scratchpad for this many seconds.
RESULT_WAIT = 0.2
# For processes that `pool_grow` adds.
_SPARE = 16


class Note(NamedTuple):
    # The name of the node that the process runs, or of whatever it calls a callback for.
    subject: str
    # Empty for a callback.
    task_id: str = ""
    # The claims that the process works under, each as a `Ref` and a token.
    claims: Sequence[tuple[Sequence[str], str]] = ()
    # The rest is set once the body has returned.
    token: str = ""
    result: str = ""
    undoable: bool = False
    saved_at: float = 0
    # The node's flow, and its id in the flow's definition.
    definition: str = ""

    @property
    def ref(self) -> Ref:
        return Ref.parse(self.subject)


class Scratchpad:
    def __init__(self, memory: memoryview, pid: int = 0) -> None:
        """``pid`` is that of the process which may write it."""
        # Its one item is the time at which the current callback began, or zero.
        self.callback_began = memory[:8].cast("d")
        # The writer's process id, and the note's length and checksum. It may be read half-written.
        self._header = memory[8:20].cast("I")
        self._body = memory[20:]
        self._pid = pid

    def write(self, note: Note) -> bool:
        """Returns False if the note does not fit, or that of a dead process is yet to be read."""
        data = dumps(tuple(note)).encode()
        if len(data) > len(self._body) or self._header[0] not in (0, self._pid):
            return False
        self._body[: len(data)] = data
        self._header[2], self._header[1], self._header[0] = crc32(data), len(data), self._pid
        return True

    @property
    def writer(self) -> int:
        return self._header[0]

    def read(self) -> Note | None:
        pid, size, checksum = self._header
        data = bytes(self._body[:size]) if pid else b""
        return Note(*json.loads(data)) if data and crc32(data) == checksum else None

    def wipe(self) -> None:
        if self._header[0] == self._pid:
            self._header[0] = self.callback_began[0] = 0


class Scratchpads:
    """Those of one worker. Processes inherit them, so a spawned process has none."""

    def __init__(self, processes: int) -> None:
        memory = memoryview(mmap.mmap(-1, (processes + _SPARE) * SCRATCHPAD_SIZE))
        self._parts = [
            memory[at : at + SCRATCHPAD_SIZE] for at in range(0, len(memory), SCRATCHPAD_SIZE)
        ]
        self.all = [Scratchpad(part) for part in self._parts]

    def own(self, pid: int, index: int | None = None) -> Scratchpad | None:
        index = current_process_index(base=0) if index is None else index
        has_one = index is not None and index < len(self._parts)
        return Scratchpad(self._parts[index], pid) if has_one else None

    def take(self, pid: int) -> Note | None:
        """Removes and returns the last note of a process that is dead, or about to be killed."""
        for scratchpad in (Scratchpad(part, pid) for part in self._parts):
            if scratchpad.writer == pid:
                note = scratchpad.read()
                scratchpad.wipe()
                return note
        return None


# A forked pool process inherits them.
by_boot: dict[str, Scratchpads] = {}


def of_this_process(boot: str) -> Scratchpad | None:
    return by_boot[boot].own(os.getpid()) if boot in by_boot else None
