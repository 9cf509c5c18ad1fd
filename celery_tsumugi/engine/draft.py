"""One commit in the making. Every rule gets a `Draft`, and works through its parts.

Nothing in a draft has happened yet. The scheduler may throw it away and run the rule again, so a
rule has no other effects. Once the rule has returned, `seal` turns the draft into one transaction.
"""

from collections.abc import Container
from enum import Enum
from typing import Any, NamedTuple

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.data import Data, Snapshot
from celery_tsumugi.engine.records import Records
from celery_tsumugi.engine.world import World
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import BackendWrite
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import LOG, Notice
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.transaction import Add, Cell, Transaction


class Soon(Enum):
    """Stands for a timer's time: right after the commit, and in this process if it can."""

    HERE = "here"


class Timers:
    """Says when each node, run, lane and so on is next reconciled."""

    def __init__(self) -> None:
        self.due: dict[Ref, float | Soon | None] = {}
        self.woken: dict[Ref, None] = {}

    def wake(self, ref: Ref) -> None:
        """Has it reconciled in this commit if there is room, and otherwise `soon`."""
        self.woken[ref] = None

    def soon(self, ref: Ref) -> None:
        """Has it reconciled in the next commit. A real timer backs that up."""
        self.due[ref] = Soon.HERE

    def set(self, ref: Ref, *times: float | None) -> None:
        """Sets its timer to the earliest of the times. With none, the timer is deleted."""
        earliest = None
        for time in times:
            if earliest is None or (time is not None and time < earliest):
                earliest = time
        self.due[ref] = earliest


class Counters:
    """Adding to a counter needs no guard, so siblings never retry against each other.

    A counter may have an *alarm*: when it reaches zero, the store sets the timer of that node or
    run in the same transaction. That is how exactly one commit notices that it was the last.
    """

    def __init__(self, data: Data, timers: Timers) -> None:
        self._data, self._timers = data, timers
        self.alarms: dict[Cell, Ref] = {}
        self._added: dict[Cell, int] = {}
        self._starts: dict[Cell, int] = {}

    def reset(self, cell: Cell, value: int | None) -> None:
        self._data.put(cell, None if value is None else str(value))
        self._added.pop(cell, None)

    def add(self, cell: Cell, amount: int, start: int = 0, alarm: Ref | None = None) -> None:
        self._added[cell] = self._added.get(cell, 0) + amount
        if start:
            self._starts[cell] = start
        if alarm:
            self.alarms[cell] = alarm

    def shift(self, source: Cell, target: Cell) -> None:
        """Moves one from a counter to another."""
        added = self._added
        added[source] = added.get(source, 0) - 1
        added[target] = added.get(target, 0) + 1

    def value(self, cell: Cell, start: int = 0, *, exact: bool = True) -> int:
        text = self._data.read(cell) if exact else self._data.peek(cell)
        return int(start if text is None else text) + self._added.get(cell, 0)

    def count_down(self, cell: Cell, waiter: Ref, start: int = 0) -> None:
        """Wakes the waiter if this commit is known to be the last. Otherwise the alarm does."""
        self.add(cell, -1, start, waiter)
        is_known = cell in self._data.known or self._data.is_own(cell)
        if is_known and self.reached_zero(cell, waiter, start):
            self._timers.wake(waiter)

    def reached_zero(self, cell: Cell, waiter: Ref, start: int = 0) -> bool:
        """If it has not, this sets the alarm, in case the snapshot is out of date."""
        if self.value(cell, start, exact=False) > 0:
            self.add(cell, 0, start, waiter)
            return False
        self._data.read(cell)
        self.alarms.pop(cell, None)
        return True

    def seal(self, transaction: Transaction, alarm_at: float) -> None:
        for cell, amount in self._added.items():
            if (alarm := self.alarms.get(cell)) or amount:
                start = self._starts.get(cell, 0)
                transaction.counters[cell] = Add(
                    amount, start, alarm and keys.timer(alarm), alarm_at
                )


class Expansion(NamedTuple):
    """A fan-out whose children are to be listed after the commit."""

    ref: Ref
    token: str
    flow: str
    node: NodeShape
    inputs: Inputs


class Outgoing(NamedTuple):
    """A node to publish."""

    node: NodeRecord
    payload: str
    # How many nodes like it may share its message.
    batch: int


class Effects:
    """What the scheduler does once the commit has landed."""

    def __init__(self) -> None:
        self.outbox: dict[Ref, Outgoing] = {}
        # The `Kept.call` of each node whose message has been made already.
        self.made: dict[Ref, object] = {}
        self.expansions: list[Expansion] = []
        # What a pool process is to reconcile, and the queue that leads to one.
        self.advances: dict[Ref, str] = {}
        self.backend_writes: dict[Ref, BackendWrite] = {}
        self.probes: list[str] = []
        self.notices: list[Notice] = []

    def signal(self, name: str, run: RunRecord, **details: Any) -> None:
        self.notices.append(Notice(name, run.flow, {"run_id": run.id, **details}))

    def log(
        self, run: RunRecord, place: str, failure: Failure, cause: BaseException | None = None
    ) -> None:
        """Logs a failure that Celery does not log, because no task has raised it."""
        self.signal(LOG, run, place=place, failure=failure, cause=cause)


class Calls:
    """What `nodes.callbacks` keeps track of."""

    def __init__(self) -> None:
        # The callbacks that this commit claims, with the tokens, and the fan-out that shares them.
        self.claims: dict[Ref, str] = {}
        self.shared_by: object = None
        # The callbacks that an earlier commit has claimed for this one to call.
        self.permitted: set[Ref] = set()
        # The run that the caller of `start()` asked for.
        self.started_run: str | None = None
        # What they gave. The drafts that one rule needs until it has all its reads share this.
        self.answers: dict[object, tuple[object, Any]] = {}


class Draft:
    def __init__(
        self, world: World, known: Snapshot, now: float, nonce: str, set_aside: Container[Ref] = ()
    ) -> None:
        self.world, self.settings, self.definitions = world, world.settings, world.definitions
        self.now = now
        # Unique to this commit: finding it in the store shows that the commit happened.
        self.nonce = nonce
        self.data = Data(known)
        self.records = Records(self.data, world.shapes)
        self.timers = Timers()
        self.counters = Counters(self.data, self.timers)
        self.effects = Effects()
        self.calls = Calls()
        # An earlier try of this commit got no reply. It may have happened, or may yet.
        self.in_doubt = False
        # What raised when it was woken gets a commit of its own, so that it holds up no other.
        self.set_aside = set_aside
        self.reconciling: Ref | None = None
        # A pool process whose death this commit reports.
        self.lost_holder: Holder | None = None
        self._ids = 0

    def new_id(self) -> str:
        """Makes a token or a dispatch id."""
        self._ids += 1
        return f"{self.nonce}{self._ids:x}"

    def chance(self, subject: str = "") -> float:
        """Gives a number from 0 to 1 for jitter. It is the same in each try of this commit."""
        return int(digest(self.nonce + subject)[:8], 16) / 16**8

    def seal(self) -> Transaction:
        transaction, soon = self.data.transaction, self.now + self.settings.fallback_delay
        self.records.seal(transaction)
        self.counters.seal(transaction, soon)
        for ref, time in self.timers.due.items():
            transaction.members[keys.timer(ref)] = soon if isinstance(time, Soon) else time
        return transaction
