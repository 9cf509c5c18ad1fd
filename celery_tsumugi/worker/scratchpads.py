"""Shared memory in which each process of a prefork pool notes what it is doing.

The worker's main process reads the notes when a process has died or is stuck, and needs no store
for that. A note also keeps a body's result safe while its process calls the callbacks of the next
nodes, which may hang or kill it. So the result and those nodes can go into one commit.
"""

import json
import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

from celery.utils.log import current_process_index

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.model.keys import Ref

SCRATCHPAD_SIZE = 2**18
# The main process stores a result that has been on a scratchpad for this many seconds.
RESULT_WAIT = 0.2
# The writer's process id, and the length and checksum of the note, which may be read half-written.
_HEADER = struct.Struct("III")
_BLANK = bytes(_HEADER.size)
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
        self._memory = memory[8:]
        self._pid = pid

    @property
    def writer(self) -> int:
        return int(_HEADER.unpack_from(self._memory)[0])

    def write(self, note: Note) -> bool:
        """Returns False if the note does not fit, or that of a dead process is yet to be read."""
        data = dumps(tuple(note)).encode()
        size = _HEADER.size + len(data)
        if size > len(self._memory) or self.writer not in (0, self._pid):
            return False
        self._memory[:size] = _HEADER.pack(self._pid, len(data), crc32(data)) + data
        return True

    def read(self) -> Note | None:
        pid, size, checksum = _HEADER.unpack_from(self._memory)
        data = bytes(self._memory[_HEADER.size : _HEADER.size + size])
        return Note(*json.loads(data)) if pid and size and crc32(data) == checksum else None

    def wipe(self) -> None:
        if self.writer == self._pid:
            self._memory[: _HEADER.size] = _BLANK
            self.callback_began[0] = 0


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
