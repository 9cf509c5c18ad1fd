"""One commit in the making: what it has read becomes its guards, what it changes its writes."""

from collections.abc import Callable, Container, Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeVar

from celery_tsumugi.engine.definitions import CallbackError, Definitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import TROUBLE, Inputs, Notice
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import Holder, NodeRecord, RunRecord
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.shape import NodeShape, Shape
from celery_tsumugi.model.transaction import (
    Add,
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

# How many children, waiters or steps one commit or one read deals with.
PAGE = 200
# A commit takes on no further work once it writes this much.
BYTES_PER_COMMIT = 2**22


class Backlog(NamedTuple):
    """Asked of the broker. Reads as the number of messages in a queue, or None in an outage."""

    queue: str


Question = Read | Backlog
Slice = dict[Question, Any]


class Missing(BaseException):
    """The rule needs more than the slice holds. It is run again, from the top, with that read."""

    def __init__(self, questions: Iterable[Question]) -> None:
        self.questions = list(questions)


def each(items: Iterable[T], read: Callable[[T], U]) -> list[U]:
    """Like ``map``, but asks at once for all that the calls lack."""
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


class Confidence(IntEnum):
    """How far this process may conclude from silence."""

    # Not a keeper, or one that has lately lost the store: others may have results to report.
    NONE = 0
    # May act on timeouts and on messages that seem lost.
    STEADY = 1
    # Has renewed its own lease without a break for a whole lease, so may expire those of others.
    SURE = 2


@dataclass(slots=True)
class World:
    """All that a rule knows of the process that it runs in."""

    settings: Settings
    definitions: Definitions
    # By version. Shapes never change, so they outlive slices.
    shapes: MutableMapping[str, Shape]
    confidence: Confidence = Confidence.NONE
    # Forward steps of the store's clock: its time after each, and the seconds skipped.
    leaps: tuple[tuple[float, float], ...] = ()
    is_keeper: bool = False
    # The rest says whose callbacks it may call; see `callbacks`.
    trusted_run: str | None = None
    # Set in a pool process that has the time to claim callbacks, with the tokens of its claims.
    holder: Holder | None = None
    claims: set[str] = field(default_factory=set)
    # Where a pool process sends callbacks that it has no time for.
    home_queue: str | None = None
    # Is put around each call of the user's code.
    supervise: Callable[[Ref], AbstractContextManager[object]] = nullcontext

    def skipped_since(self, time: float | None) -> float:
        """Seconds that the store's clock has skipped do not count against a time limit."""
        return sum(seconds for at, seconds in self.leaps if at > (time or 0))


class Soon(Enum):
    """Instead of a time: reconcile it right after the commit. A timer stands in if that fails."""

    HERE = "here"


class Expansion(NamedTuple):
    """A fan-out whose children are to be listed after the commit."""

    ref: Ref
    token: str
    flow: str
    node: NodeShape
    inputs: Inputs


class Draft:
    def __init__(
        self, world: World, known: Slice, now: float, nonce: str, set_aside: Container[Ref] = ()
    ) -> None:
        self.world = world
        self.settings = world.settings
        self.definitions = world.definitions
        self.known = known
        self.now = now
        # Unique to this commit: finding it in the store shows that the commit happened.
        self.nonce = nonce
        # An earlier try of this commit got no reply. It may have happened, or may yet.
        self.in_doubt = False
        # Shared by the drafts that one rule needs until it has all its reads.
        self.answers: dict[object, tuple[object, Any]] = {}
        self.transaction = Transaction()
        self.timers: dict[Ref, float | Soon | None] = {}
        self.agenda: dict[Ref, None] = {}
        # What raised when it was woken gets a commit of its own, so that it holds up no other.
        self.set_aside = set_aside
        self.reconciling: Ref | None = None
        self.alarms: dict[Cell, Ref] = {}
        # Whose callbacks this commit claims, with the tokens, and what the claims have in common.
        self.claims: dict[Ref, str] = {}
        self.company: object = None
        # Whose callbacks an earlier commit has claimed for this one to call.
        self.permitted: set[Ref] = set()
        # The run that the caller of `start()` asked for.
        self.started_run: str | None = None
        self.lost_holder: Holder | None = None
        # Effects, for after the commit.
        self.outbox: dict[Ref, tuple[NodeRecord, str]] = {}
        self.expansions: list[Expansion] = []
        # Who is to be reconciled by a pool process, and on which queue.
        self.advances: dict[Ref, str] = {}
        self.probes: list[str] = []
        self.notices: list[Notice] = []
        self._records: dict[Cell, tuple[RunRecord | NodeRecord | None, str | None]] = {}
        # The fields of each as it was read. Most are never changed, and need no packing.
        self._as_read: dict[Cell, dict[str, Any]] = {}
        self._new_keys: set[str] = set()
        self._inserted: dict[str, int] = {}
        self._added: dict[Cell, int] = {}
        self._starts: dict[Cell, int] = {}
        self._minted = 0
        self._bytes = 0

    def mint(self) -> str:
        """A new token or dispatch id."""
        self._minted += 1
        return f"{self.nonce}{self._minted:x}"

    def ask(self, subject: Ref, callback: Callable[..., T], *given: object) -> T:
        """Calls user code once. Were its key random, each rerun would lack another lane's reads."""
        earlier = self.answers.get((subject, callback))
        if earlier is None or earlier[0] != given:
            try:
                with self.world.supervise(subject):
                    earlier = given, callback(*given)
            except CallbackError as error:
                earlier = given, error
            self.answers[subject, callback] = earlier
        if isinstance(earlier[1], CallbackError):
            raise earlier[1]
        return earlier[1]

    # Reading.

    def need(self, questions: Iterable[Question]) -> None:
        """Asks for several things in one round trip."""
        if missing := [q for q in questions if q not in self.known and not self._is_local(q)]:
            raise Missing(missing)

    def presume(self, guard: Guard, value: Any) -> None:
        """Spares a read by a guess. It must then be `read`, so that the commit checks it."""
        self.known.setdefault(guard, value)

    def peek(self, question: Question) -> Any:
        """A read with no guard: for hints, and for what a guarded record keeps from changing."""
        if type(question) is Cell:
            if question in self.transaction.cells:
                return self.transaction.cells[question]
            if question.key in self._new_keys:
                return None
        try:
            return self.known[question]
        except KeyError:
            raise Missing([question]) from None

    def read(self, guard: Guard) -> Any:
        value = self.peek(guard)
        if not self._is_local(guard):
            self.transaction.guards[guard] = value
        return value

    def size(self, key: str, most: int = 2**31 - 1, *, exact: bool = True) -> int:
        """Counts this draft's insertions, but not its removals."""
        stored: int = (self.read if exact else self.peek)(Size(key, 0, most))
        return stored + self._inserted.get(key, 0)

    def has_room(self, key: str, limit: int) -> bool:
        """Guards on the answer alone, so that others may come and go meanwhile."""
        room = limit - self._inserted.get(key, 0)
        if room <= 0:
            return False
        question = Size(key, room - 1, room)
        self.presume(question, room - 1)
        return bool(self.read(question) < room)

    def fetch(self, reads: Iterable[Read]) -> None:
        """Has the commit bring along what the next one will need."""
        self.transaction.reads.extend(reads)

    def touched(self, key: str) -> bool:
        """Whether this draft changes the set. Ranges do not show such changes."""
        return key in self._inserted

    def has_removed(self, key: str, name: str) -> bool:
        return self.transaction.members.get(Member(key, name), 0) is None

    def _is_local(self, question: Question) -> bool:
        return type(question) is Cell and (
            question in self.transaction.cells
            or question.key in self._new_keys
            or (question in self._records and question not in self.transaction.guards)
        )

    # Records. They are changed in place, and written if they differ in the end.

    def run(self, run_id: str) -> RunRecord | None:
        cell = keys.run(run_id)
        if cell not in self._records:
            text = self.read(cell)
            self._track(cell, self.parse_run(run_id, text) if text else None, text)
        return self._records[cell][0]  # type: ignore[return-value]

    def parse_run(self, run_id: str, text: str) -> RunRecord:
        run = RunRecord.unpack(text)
        run.id = run_id
        shapes = self.world.shapes
        if (shape := shapes.get(run.version)) is None:
            shape = shapes[run.version] = Shape.parse(self.peek(keys.shape(run.version)))
        run.shape = shape
        return run

    def find(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        cell = keys.node(run.id, node_id)
        if cell not in self._records:
            text = self.read(cell)
            self._track(cell, parse_node(run, node_id, text), text)
        return self._records[cell][0]  # type: ignore[return-value]

    def node(self, run: RunRecord, node_id: str) -> NodeRecord:
        if (node := self.find(run, node_id)) is None:
            raise LookupError(f"run {run.id!r} has lost its node {node_id!r}")
        return node

    def nodes(self, run: RunRecord, node_ids: Iterable[str]) -> list[NodeRecord]:
        node_ids = list(node_ids)
        self.need(keys.node(run.id, node_id) for node_id in node_ids)
        return [self.node(run, node_id) for node_id in node_ids]

    def look(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        """A node with no guard, and not to be changed."""
        cell = keys.node(run.id, node_id)
        if cell in self._records:
            return self.find(run, node_id)
        return parse_node(run, node_id, self.peek(cell))

    def locate(self, run_id: str, node_id: str) -> NodeRecord | None:
        try:
            run = self.run(run_id)
        except Missing as missing:
            missing.questions.append(keys.node(run_id, node_id))
            raise
        return self.find(run, node_id) if run and not run.deleting else None

    def locate_all(self, refs: Iterable[Ref]) -> list[NodeRecord]:
        return [node for node in each(refs, lambda r: self.locate(r.owner, r.part)) if node]

    def create_run(self, run: RunRecord) -> None:
        """The caller has read that there is none."""
        self._records[keys.run(run.id)] = run, None
        self._new_keys |= {keys.run(run.id).key, keys.nodes(run.id)}

    def create_node(self, node: NodeRecord) -> None:
        """The guard on the parent's record shows that there is none."""
        self._records[keys.node(node.run.id, node.id)] = node, None

    def delete_node(self, node: NodeRecord) -> None:
        cell = keys.node(node.run.id, node.id)
        self._records[cell] = None, self._records[cell][1]

    def _track(self, cell: Cell, record: RunRecord | NodeRecord | None, text: str | None) -> None:
        self._records[cell] = record, text
        if record:
            self._as_read[cell] = record.__dict__.copy()

    def text_of(self, cell: Cell) -> str:
        """A loaded record as it stands after `seal`."""
        return self.transaction.cells.get(cell) or self._records[cell][1] or ""

    # Writing.

    def put(self, cell: Cell, text: str | None) -> None:
        self.transaction.cells[cell] = text
        self._added.pop(cell, None)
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

    # Counters. Adding needs no guard, so siblings never retry against each other.

    def add(self, cell: Cell, amount: int, start: int = 0, alarm: Ref | None = None) -> None:
        """At zero or less, ``alarm`` gets a timer; the first commit to see that reconciles it."""
        self._added[cell] = self._added.get(cell, 0) + amount
        if start:
            self._starts[cell] = start
        if alarm:
            self.alarms[cell] = alarm

    def counter(self, cell: Cell, start: int = 0, *, exact: bool = True) -> int:
        text = self.read(cell) if exact else self.peek(cell)
        return int(start if text is None else text) + self._added.get(cell, 0)

    def count_down(self, cell: Cell, waiter: Ref, start: int = 0) -> None:
        """Whoever is known to be the last goes on in this commit; else an alarm does it."""
        self.add(cell, -1, start, waiter)
        if (cell in self.known or self._is_local(cell)) and self.reached_zero(cell, waiter, start):
            self.wake(waiter)

    def reached_zero(self, cell: Cell, waiter: Ref, start: int = 0) -> bool:
        """If it has not, the commit looks again and sets the alarm."""
        if self.counter(cell, start, exact=False) > 0:
            self.add(cell, 0, start, waiter)
            return False
        self.read(cell)
        self.alarms.pop(cell, None)
        return True

    # Timers.

    def wake(self, ref: Ref) -> None:
        """Reconciles it in this commit, if there is room, or else soon."""
        self.agenda[ref] = None

    def later(self, ref: Ref) -> None:
        self.timers[ref] = Soon.HERE

    def set_timer(self, ref: Ref, *times: float | None) -> None:
        """To the earliest of the times; with none, the timer is deleted."""
        earliest = None
        for time in times:
            if time is not None and (earliest is None or time < earliest):
                earliest = time
        self.timers[ref] = earliest

    def notice(self, signal: str, run: RunRecord, **details: Any) -> None:
        self.notices.append(Notice(signal, run.flow, {"run_id": run.id, **details}))

    def complain(
        self, run: RunRecord, place: str, failure: Failure, cause: BaseException | None = None
    ) -> None:
        """Logs a failure that Celery does not log, because no task has raised it."""
        self.notice(TROUBLE, run, place=place, failure=failure, cause=cause)

    def seal(self) -> Transaction:
        transaction = self.transaction
        for cell, (record, before) in self._records.items():
            if type(record) is RunRecord and (record.abort or record.deleting):
                transaction.frees_space = True
            if record and record.__dict__ == self._as_read.get(cell):
                continue
            text = record.pack() if record else None
            if text != before and (before or text != "{}"):
                transaction.cells[cell] = text
        stand_in = self.now + self.settings.stand_in
        for ref, time in self.timers.items():
            transaction.members[ref.timer] = stand_in if isinstance(time, Soon) else time
        for cell, amount in self._added.items():
            if (alarm := self.alarms.get(cell)) or amount:
                start = self._starts.get(cell, 0)
                transaction.counters[cell] = Add(amount, start, alarm and alarm.timer, stand_in)
        return transaction


def parse_node(run: RunRecord, node_id: str, text: str | None) -> NodeRecord | None:
    if text is None and node_id not in run.shape.by_id:
        return None
    return (NodeRecord.unpack(text) if text else NodeRecord()).place(run, node_id)
