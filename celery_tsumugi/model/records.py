"""The stored records. Times are seconds since the epoch, by the store's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.packing import Record, packed, stored
from celery_tsumugi.model.shape import Kind, NodeShape, Shape
from celery_tsumugi.model.states import FINISHED, RUN_FINISHED, NodeState, RunState


class Hold(StrEnum):
    """How long a member keeps its place in a lane."""

    ATTEMPT = "attempt"
    PERIOD = "period"
    LIFE = "life"
    # A pause has no places.
    NEVER = "never"


class Lane(NamedTuple):
    name: str
    limit: int
    hold: Hold
    # What a parked member says that it waits for.
    label: str
    period: float = 0

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Lane":
        return cls(data[0], data[1], Hold(data[2]), *data[3:])


class Abort(NamedTuple):
    """Why a run is being stopped, and what becomes of its unfinished nodes."""

    state: NodeState
    reason: str
    # When nodes that still run are given up.
    grace_until: float | None

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Abort":
        return cls(NodeState(data[0]), *data[1:])


class Holder(NamedTuple):
    """The worker boot, the message and the process that run an attempt."""

    boot: str
    dispatch_id: str
    pid: int


class Attempt(NamedTuple):
    """An entry of a node's history."""

    number: int
    outcome: str
    worker: str | None
    started_at: float
    finished_at: float | None
    error: str | None


class StepRecord(NamedTuple):
    name: str
    # See docs/stored-format.md.
    kind: str
    at: float
    # An encoded value.
    value: str | None = None


@packed
@dataclass(init=False, eq=False)
class RunRecord(Record):
    """Every commit guards on it, so it changes only when the run's phase does."""

    versioned = True

    id: str
    shape: Shape

    flow: str = stored("f", "")
    version: str = stored("sh", "")
    state: RunState = stored("s", RunState.SCHEDULED, RunState)
    # Tells this run from an earlier one of the same id.
    nonce: str = stored("n", "")
    epoch: int = stored("ep", 0)
    # The last resume or cancel, so that its caller knows its own commit after a lost reply.
    request: str | None = stored("rq", None)
    created_at: float = stored("c", 0.0)
    started_at: float | None = stored("b", None)
    finished_at: float | None = stored("z", None)
    # By state: the end of its delay, its deadline, or the end of its keep time.
    due: float | None = stored("du", None)
    deadline: float | None = stored("dl", None)
    keep: float | None = stored("k", None)
    group: str | None = stored("g", None)
    group_concurrency: int = stored("gc", 1)
    # In place of its group's lane, if something above it holds a place in that; see `groups`.
    group_lane: Lane | None = stored("gl", None, Lane.parse)
    # Its number among the group's runs that are due at one time, until it joins the group.
    arrival: str | None = stored("ar", None)
    parked: bool = stored("pk", False)
    priority: int | None = stored("pr", None)
    headers: Mapping[str, Any] | None = stored("h", None)
    scheduled_for: float | None = stored("sf", None)
    # The run and the node that this run is the subflow of.
    parent: Sequence[str] | None = stored("p", None)
    depth: int = stored("d", 0)
    # The runs above it whose abort cancels it: all, up to a `finally` node.
    under: Sequence[str] = stored("u", ())
    abort: Abort | None = stored("ab", None, Abort.parse)
    # Set once an aborted run's other nodes have ended, so that `finally` nodes may start.
    finalizing: bool = stored("fi", False)
    error: Failure | None = stored("e", None, Failure._make)
    error_node: str | None = stored("en", None)
    deleting: bool = stored("x", False)

    @property
    def ref(self) -> Ref:
        return Ref("run", self.id)

    @property
    def finished(self) -> bool:
        return self.state in RUN_FINISHED


def _lanes(data: Sequence[Any]) -> tuple[Lane, ...]:
    return tuple(map(Lane.parse, data))


@packed
@dataclass(init=False, eq=False)
class NodeRecord(Record):
    """A declared node has no record until something happens to it."""

    # Set by `place`, and not stored.
    __slots__ = ("declared", "fan_out", "id", "kind", "parent_id", "ref", "run", "task")
    id: str
    run: RunRecord
    ref: Ref
    parent_id: str | None
    declared: NodeShape | None
    # The fan-out that it is a child of.
    fan_out: NodeShape | None
    kind: Kind
    # Empty for an event.
    task: str

    state: NodeState = stored("s", NodeState.PENDING, NodeState)
    created_at: float | None = stored("c", None)
    started_at: float | None = stored("b", None)
    finished_at: float | None = stored("z", None)
    error: Failure | None = stored("e", None, Failure._make)
    # Skipped because of a failure upstream.
    tainted: bool = stored("ta", False)
    # Why the node does not move, where its state does not tell.
    note: str | None = stored("no", None)
    # The end of a delay, a backoff, a sleep or a timeout.
    due: float | None = stored("du", None)

    # What a child is. For a declared node or a fan-out's child, the shape says it.
    own_kind: Kind | None = stored("k", None, Kind)
    own_task: str | None = stored("t", None)
    index: int = stored("i", 0)
    # A workflow's step waits for this child, and deals with its failure.
    awaited: bool = stored("aw", False)
    # The attempt of the parent that last started it.
    started_in: int = stored("si", 0)
    # Options given to this node alone, or computed for it.
    options: Mapping[str, Any] | None = stored("o", None)
    # The performer's options as the claimant knew them, for workers that lack the task.
    policy: Mapping[str, Any] | None = stored("po", None)
    group_lane: Lane | None = stored("gl", None, Lane.parse)

    # The message. Re-sent ones carry the same dispatch id.
    # Empty if the task's route names an exchange and no queue.
    queue: str = stored("q", "")
    dispatch_id: str | None = stored("tk", None)
    # None after a publish that failed.
    sent_at: float | None = stored("sa", None)
    resends: int = stored("rs", 0)
    suspected_at: float | None = stored("su", None)
    urgent: bool = stored("ur", False)
    # The last commit in which its message claimed a more urgent node.
    gave_way: str | None = stored("gw", None)
    # The run and the fan-out in whose window this node sits.
    window_slot: Sequence[str] | None = stored("se", None)

    # The attempt. Its start stays set through sleeps, and after a success.
    attempts: int = stored("a", 0)
    attempt_at: float | None = stored("at", None)
    claimed_at: float | None = stored("cl", None)
    worker: str | None = stored("w", None)
    token: str | None = stored("to", None)
    holder: Holder | None = stored("ho", None, Holder._make)
    failures: int = stored("fa", 0)
    stalls: int = stored("st", 0)
    retries: int = stored("re", 0)

    # Lanes.
    lanes: tuple[Lane, ...] = stored("la", (), _lanes)
    parked: str | None = stored("pk", None)
    placed: bool = stored("pl", False)

    # Children.
    children: int = stored("n", 0)
    failed_children: int = stored("nf", 0)
    # The body has succeeded, or the fan-out is sealed.
    work_done: bool = stored("pd", False)
    # The state that the node takes once its children have ended, unless they overrule it.
    pending_state: NodeState | None = stored("vd", None, NodeState)
    chunks: int = stored("ch", 0)
    built: int = stored("bu", 0)
    # The scan over the children that is under way, and the last index that it passed.
    scan: str | None = stored("wk", None)
    cursor: int = stored("cu", -1)
    window: int = stored("wi", 0)
    # The size of the largest payload among them.
    largest_payload: int = stored("we", 0)
    child_run: str | None = stored("cr", None)

    # Steps.
    has_slept: bool = stored("hs", False)
    awaits_events: Sequence[str] = stored("ae", ())
    awaits_children: Sequence[str] = stored("ac", ())
    events: Sequence[str] = stored("ev", ())
    has_undo: bool = stored("un", False)
    undoing: bool = stored("ud", False)

    # The deadline of a workflow in another run, and what then stops it and all below it.
    deadline_at: float | None = stored("da", None)
    own_abort: Abort | None = stored("oa", None, Abort.parse)

    # Resumes. A new step generation forgets the steps; a new idempotency salt changes the
    # idempotency keys.
    step_generation: str = stored("ge", "")
    idempotency_salt: str = stored("sl", "")
    # A completed handler, or fan-out with failed children. It stays so unless it is wanted again.
    kept: bool = stored("kp", False)
    # The node in its tree whose children are being deleted.
    discarding: str | None = stored("di", None)
    redo_failed: bool = stored("rf", False)

    # How often its callbacks were cut short. A claim on them has a token and a holder too.
    lost_calls: int = stored("lc", 0)
    # Chunks of a listing that was given up, which are yet to be deleted.
    leftovers: int = stored("lo", 0)
    # Set while the node waits for a pool process that has its code.
    deferred: bool = stored("df", False)
    orphaned_at: float | None = stored("or", None)

    def place(self, run: RunRecord, node_id: str) -> Self:
        self.run, self.id, self.ref = run, node_id, Ref("node", run.id, node_id)
        self.parent_id = node_id.rpartition(":")[0] or None
        self.declared = run.shape.by_id.get(node_id)
        parent = run.shape.by_id.get(self.parent_id or "")
        self.fan_out = parent if parent and parent.kind is Kind.FAN_OUT else None
        if self.declared:
            self.kind, self.task = self.declared.kind, self.declared.task or ""
        elif self.fan_out:
            self.kind, self.task = self.fan_out.child_kind, self.fan_out.task or ""
        else:
            self.kind, self.task = self.own_kind or Kind.TASK, self.own_task or ""
        return self

    @property
    def finished(self) -> bool:
        return self.state in FINISHED

    @property
    def is_on_first_pass(self) -> bool:
        """Of a running node: no earlier pass can have stored a step."""
        return self.attempts == 1 and not (self.has_slept or self.undoing)

    @property
    def abort(self) -> Abort | None:
        """The abort that applies: `finally` nodes, their children and clean-ups go on."""
        if self.undoing:
            return None
        if self.run.abort is None:
            return self.own_abort
        # A run that never began has nothing to clean up.
        exempt = self.is_finalizer and self.run.state is not RunState.SCHEDULED
        return self.own_abort if exempt else self.run.abort

    @property
    def deadline_ref(self) -> Ref:
        return Ref("deadline", self.run.id, self.id)

    @property
    def declared_id(self) -> str:
        """Of the declared node that it is, or lies below."""
        return self.id.partition(":")[0]

    @property
    def is_finalizer(self) -> bool:
        """It is a `finally` node, or lies below one."""
        return self.run.shape.by_id[self.declared_id].trigger == "finally"


@packed
@dataclass(init=False, eq=False)
class ScheduleRecord(Record):
    versioned = True

    cron: str = stored("cr", "")
    tz: str = stored("tz", "")
    input: str = stored("in", "null")
    group: str = stored("g", "")
    priority: int | None = stored("pr", None)
    skip_if_running: bool = stored("sk", True)
    next_run_at: float | None = stored("nx", None)
    last_fired_at: float | None = stored("lf", None)
    last_run_id: str | None = stored("lr", None)
    skipped: int = stored("sd", 0)


@packed
@dataclass(init=False, eq=False)
class FiringRecord(Record):
    """A schedule's occurrences that wait for its callbacks. The other fields are as in a node."""

    # Not stored.
    __slots__ = ("note", "ref")
    ref: Ref
    note: str | None

    occurrences: Sequence[float] = stored("oc", ())
    token: str | None = stored("to", None)
    holder: Holder | None = stored("ho", None, Holder._make)
    claimed_at: float | None = stored("cl", None)
    lost_calls: int = stored("lc", 0)
    deferred: bool = stored("df", False)
    sent_at: float | None = stored("sa", None)
    resends: int = stored("rs", 0)


@packed
@dataclass(init=False, eq=False)
class WorkerLease(Record):
    """What a worker writes at each renewal of its lease."""

    versioned = informs_only = True

    hostname: str = stored("h", "")
    seen_at: float = stored("s", 0.0)
    lease: float = stored("l", 0.0)
    # How many messages it can hold.
    capacity: int = stored("c", 0)
    queues: Sequence[str] = stored("q", ())
    dispatch_ids: Sequence[str] = stored("t", ())

    @property
    def expires_at(self) -> float:
        return self.seen_at + self.lease


class Capabilities(NamedTuple):
    """The code that a worker has: its tasks, and each flow's kinds of nodes and version."""

    tasks: Sequence[str]
    flows: Mapping[str, Mapping[str, str]]
    versions: Mapping[str, str]
    # By task, a digest of its parameters. They are stored apart, and read only where needed.
    signatures: Mapping[str, str | None] = {}
