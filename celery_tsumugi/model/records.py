"""The stored records. Times are seconds since the epoch, by the store's clock."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.model import node_fields as fields
from celery_tsumugi.model import node_ids, task_ids
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Abort, Claimable, Lane
from celery_tsumugi.model.packing import Record, stored
from celery_tsumugi.model.shape import CONTAINERS, ON_FAILURE, Kind, NodeShape, Shape
from celery_tsumugi.model.states import FAILED, FINISHED, RUN_FINISHED, RunState

CANCELLED = "the run was cancelled"
RELEASE_SCAN, STOP_SCAN = "release", "stop"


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


class RunRecord(Record):
    """Every commit of the run guards on this, so it changes only when the run's phase does."""

    versioned = True

    # These two are not stored.
    __slots__ = ("id", "shape")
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
    # The runs above it whose abort cancels it: all, up to a node that is exempt.
    under: Sequence[str] = stored("u", ())
    abort: Abort | None = stored("ab", None, Abort.parse)
    # The node that has aborted it under `fail_fast`. Until a second abort, that spares the node's
    # errbacks and `failure` handlers.
    first_failed: str | None = stored("ff", None)
    is_sparing: bool = stored("sp", False)
    # Set once an aborted run's other nodes have ended, so that `finally` nodes may start.
    finalizing: bool = stored("fi", False)
    # How it ends unless it is cancelled. Set once only its `on_failure` nodes are left.
    pending_state: RunState | None = stored("vd", None, RunState)
    error: Failure | None = stored("e", None, Failure._make)
    error_node: str | None = stored("en", None)
    deleting: bool = stored("x", False)
    # `step.restart` has ended it. Once all its nodes have ended too, their data is deleted.
    wants_restart: bool = stored("wr", False)
    is_restarting: bool = stored("ir", False)
    restarts: int = stored("rs", 0)
    # The plan that was stored before the run of a canvas.
    plan: str | None = stored("pl", None)

    @property
    def format(self) -> int:
        return self.shape.format

    @property
    def is_cancelled(self) -> bool:
        return self.abort is not None and self.abort.reason == CANCELLED

    @property
    def plan_id(self) -> str:
        return self.plan or digest(f"{self.nonce} {self.id}")

    @property
    def ref(self) -> Ref:
        return Ref("run", self.id)

    @property
    def finished(self) -> bool:
        return self.state in RUN_FINISHED


class NodeRecord(
    Claimable,
    fields.StateFields,
    fields.AssignmentFields,
    fields.CanvasFields,
    fields.BlameFields,
    fields.BackendFields,
    fields.PlaceFields,
    fields.DispatchFields,
    fields.RoutingFields,
    fields.AttemptFields,
    fields.RetryFields,
    fields.StagingFields,
    fields.ChildrenFields,
    fields.SubflowFields,
    fields.WaitFields,
    fields.StepFields,
    fields.DeadlineFields,
    fields.RedoFields,
):
    """A declared node has no stored record until something happens to it."""

    # These follow from the run's shape, and are not stored.
    __slots__ = ("declared", "fan_out", "id", "is_handler", "kind", "parent_id", "run", "task")
    id: str
    run: RunRecord
    parent_id: str | None
    declared: NodeShape | None
    # The fan-out that it is a child of.
    fan_out: NodeShape | None
    kind: Kind
    # It is an `on_failure` node.
    is_handler: bool
    # Empty for an event.
    task: str

    def place(self, run: RunRecord, node_id: str) -> Self:
        self.run, self.id, self.ref = run, node_id, Ref("node", run.id, node_id)
        self.parent_id = self.deep_below or node_id.rpartition(":")[0] or None
        self.declared = declared = run.shape.by_id.get(node_id)
        self.fan_out = fan_out = None if declared else run.shape.fan_outs.get(self.parent_id)
        self.is_handler = declared is not None and declared.trigger == ON_FAILURE
        if declared:
            self.kind, self.task = declared.kind, declared.task or ""
        elif fan_out:
            self.kind, self.task = fan_out.child_kind, fan_out.task or ""
        else:
            self.kind, self.task = self.own_kind or Kind.TASK, self.own_task or ""
        return self

    def place_as_child(self, parent: "NodeRecord", key: str | int) -> Self:
        """Places a new node."""
        node_id = parent.child_id(key)
        if node_ids.level(node_id) >= node_ids.DEEP:
            self.deep_below = parent.id
        return self.place(parent.run, node_id)

    def child_id(self, key: str | int) -> str:
        # A node that release 0.1.0 has made may have children with long ids at any level.
        return node_ids.child(self.id, key) if self.deep_below else f"{self.id}:{key}"

    @property
    def next_id(self) -> str:
        """Of the step after it in its chain."""
        return node_ids.sibling(self.id, self.index + 1)

    @property
    def finished(self) -> bool:
        return self.state in FINISHED

    @property
    def is_batched(self) -> bool:
        """It is the child of a fan-out that has a `batch`."""
        return self.fan_out is not None and self.fan_out.batch > 1

    @property
    def is_broken(self) -> bool:
        """It has failed, or was not reached because of a failure."""
        return self.state in FAILED or self.upstream_failed

    @property
    def has_failed_members(self) -> bool:
        return self.kind is Kind.GROUP and self.state in FAILED

    @property
    def is_canvas_task(self) -> bool:
        return self.role is not None and self.kind is Kind.TASK

    @property
    def is_runs_own_task(self) -> bool:
        """It is a task of the canvas that its run was started for."""
        return self.is_canvas_task and not self.is_embedded

    @property
    def holds_canvas(self) -> bool:
        """The children that it waits for are parts of a canvas."""
        return self.kind in CONTAINERS or self.role is not None or self.is_replaced

    @property
    def is_shown(self) -> bool:
        """Its task has a place in Celery's result backend."""
        return self.is_canvas_task or self.has_state or self.is_stored

    @property
    def owes_state(self) -> bool:
        """Celery's result backend must yet learn how its task has ended."""
        is_open = self.has_state or self.is_marked or (self.is_canvas_task and not self.work_done)
        return is_open and not self.is_stored

    @property
    def task_id(self) -> str:
        """Its id in Celery, on every attempt. A canvas gives its own; any other is derived."""
        if self.role and self.options and "celery_options" in self.options:
            return str(self.options["celery_options"]["task_id"])
        return self._derived_id()

    @property
    def message_id(self) -> str:
        """Workers discard a revoked id for hours, so a resume sends the task under another."""
        return self._derived_id() if self.revocations else self.task_id

    def _derived_id(self) -> str:
        run = self.run
        return task_ids.derive(
            run.id, run.created_at, run.nonce, self.id, self.step_generation, self.revocations
        )

    @property
    def is_on_first_pass(self) -> bool:
        """Of a running node: no earlier pass can have stored a step."""
        return self.attempts == 1 and not (self.has_slept or self.undoing)

    @property
    def abort(self) -> Abort | None:
        """The abort that applies: exempt nodes, their children and clean-ups go on."""
        if self.undoing:
            return None
        if self.run.abort is None:
            return self.own_abort
        # A run that never began has nothing to clean up.
        exempt = self.is_exempt and self.run.state is not RunState.SCHEDULED
        return self.own_abort if exempt else self.run.abort

    @property
    def deadline_ref(self) -> Ref:
        return Ref("deadline", self.run.id, self.id)

    @property
    def declared_id(self) -> str:
        """Of the declared node that it is, or lies below."""
        return self.id.partition(":")[0]

    @property
    def is_exempt(self) -> bool:
        """It is a node that outlasts its run's abort, or lies below one."""
        run, top = self.run, self.run.shape.by_id[self.declared_id]
        if top.trigger == ON_FAILURE:
            return not run.is_cancelled
        handles_it = top.trigger == "failure" and run.first_failed in top.after
        is_spared = run.is_sparing and (handles_it or top.id == run.first_failed)
        return is_spared or top.trigger == "finally"

    @property
    def is_stopping_children(self) -> bool:
        return not self.finished and (self.scan or "").startswith(STOP_SCAN)

    @property
    def is_main(self) -> bool:
        """It is the workflow, the task or the canvas that its run was started for."""
        return not (self.run.shape.is_flow or self.parent_id or self.is_handler)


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


class FiringRecord(Claimable):
    """A schedule's occurrences that wait for a pool process to call the flow's callbacks."""

    occurrences: Sequence[float] = stored("oc", ())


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
