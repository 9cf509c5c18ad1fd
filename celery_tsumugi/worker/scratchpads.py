"""Memory in which each process of a pool notes what it is doing, for the worker's main process.

That reads the notes when a process has died, is stuck or is to be terminated, and needs no store
for it. A forked pool shares the memory. There a note also keeps a body's result safe while its
process calls the callbacks of the next nodes, which may hang or kill it. So the result and those
nodes can go into one commit.
"""

import json
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar
from zlib import crc32

from celery.utils.log import current_process_index

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Entry

T = TypeVar("T", bound=tuple[Any, ...])

# The key under which a pool that has no processes of its own adds a scratchpad to the request.
SCRATCHPAD = "tsumugi_scratchpad"
SCRATCHPAD_SIZE = 2**18
_HAND_SIZE = 2**14
# The main process stores a result that has been on a scratchpad for this many seconds.
RESULT_WAIT = 0.2


class Note(NamedTuple):
    """Says for what a process is calling callbacks."""

    # The name of the node or the schedule that has them, or of the node that has just returned.
    subject: str
    # The claims that the process works under, each as a `Ref` and a token.
    claims: Sequence[tuple[Sequence[str], str]] = ()
    # The rest is set if it is a node that has returned.
    token: str = ""
    result: str = ""
    undoable: bool = False
    saved_at: float = 0
    # The node's flow, and its id in the flow's definition.
    definition: str = ""

    @property
    def ref(self) -> Ref:
        return Ref.parse(self.subject)


class Hand(NamedTuple):
    """The nodes that a process has taken while it serves one message."""

    dispatch_id: str
    # The node whose body it began last, if any. It is *carried* if it is not the message's own.
    node: str = ""
    token: str = ""
    task: str = ""
    task_id: str = ""
    is_carried: bool = False
    # The node that it is claiming now, and those that it has kept for later.
    next_node: str = ""
    kept: Sequence[Sequence[str]] = ()
    # The beginnings of the name, the `argsrepr` and the `kwargsrepr` that monitors show for the
    # node that it began last.
    shown: Sequence[str] = ("", "", "")

    @property
    def claimed(self) -> list[Ref]:
        return [Ref.parse(name) for name in (self.node, self.next_node) if name]

    @property
    def entries(self) -> list[Entry]:
        return list(map(Entry._make, self.kept))

    def waiting(self, of_message: Sequence[Entry]) -> list[Entry]:
        """Those whose bodies it has not begun."""
        names = [entry.ref.name for entry in of_message]
        begun = names.index(self.node) if self.node in names else 0
        later = *of_message[begun + 1 :], *self.entries
        return [entry for entry in later if entry.ref.name != self.node]


class Slot(Generic[T]):
    def __init__(self, memory: memoryview, pid: int, parse: Callable[[Any], T]) -> None:
        # The writer's process id, and the value's length and checksum. It may be read half-written.
        self._header = memory[:12].cast("I")
        self._body = memory[12:]
        self._pid, self._parse = pid, parse

    def write(self, value: T) -> bool:
        """Returns False if the value does not fit, or that of a dead process is yet to be read."""
        data, header = dumps(tuple(value)).encode(), self._header
        if len(data) > len(self._body) or header[0] not in (0, self._pid):
            return False
        self._body[: len(data)] = data
        header[2], header[1], header[0] = crc32(data), len(data), self._pid
        return True

    def replace(self, value: T) -> bool:
        """As `write`, but leaves no outdated value that a reader would take for the last."""
        if not (is_written := self.write(value)):
            self.wipe()
        return is_written

    @property
    def writer(self) -> int:
        return self._header[0]

    def read(self) -> T | None:
        pid, size, checksum = self._header
        data = bytes(self._body[:size]) if pid else b""
        return self._parse(json.loads(data)) if data and crc32(data) == checksum else None

    def wipe(self) -> None:
        if self._header[0] == self._pid:
            self._header[0] = 0

    def take(self) -> T | None:
        """For the main process: removes the value of a process that is dead, or about to be."""
        value = self.read() if self.writer == self._pid else None
        self.wipe()
        return value


class Scratchpad:
    def __init__(self, memory: memoryview, pid: int = 0, *, is_shared: bool = True) -> None:
        """``pid`` is that of the process which may write it."""
        # It outlives that process.
        self.is_shared = is_shared
        # The one item of each is the time at which the current callback or body began, or zero.
        self.callback_began, self.body_began = memory[:8].cast("d"), memory[8:16].cast("d")
        self.hand = Slot(memory[16:_HAND_SIZE], pid, Hand._make)
        self.note = Slot(memory[_HAND_SIZE:], pid, Note._make)

    @classmethod
    def for_one_message(cls) -> "Scratchpad":
        """For a pool of threads or greenlets."""
        return cls(memoryview(bytearray(_HAND_SIZE + 16)), os.getpid(), is_shared=False)


class Scratchpads:
    """Those of one worker. Processes inherit them, so a spawned process has none."""

    def __init__(self, processes: int) -> None:
        memory = memoryview(mmap.mmap(-1, processes * SCRATCHPAD_SIZE))
        self._parts = [
            memory[at : at + SCRATCHPAD_SIZE] for at in range(0, len(memory), SCRATCHPAD_SIZE)
        ]
        self.all = [Scratchpad(part) for part in self._parts]

    def own(self, pid: int, index: int | None = None) -> Scratchpad | None:
        index = current_process_index(base=0) if index is None else index
        has_one = index is not None and index < len(self._parts)
        return Scratchpad(self._parts[index], pid) if has_one else None

    def written_by(self, pid: int) -> Scratchpad | None:
        for index, each in enumerate(self.all):
            if pid in (each.hand.writer, each.note.writer):
                return self.own(pid, index)
        return None


# A forked pool process inherits them.
by_boot: dict[str, Scratchpads] = {}


def of_this_process(boot: str) -> Scratchpad | None:
    return by_boot[boot].own(os.getpid()) if boot in by_boot else None
