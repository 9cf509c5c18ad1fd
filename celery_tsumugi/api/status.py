"""The read-only snapshots that the API returns. The REST API's replies have the same fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from celery_tsumugi.model.shape import AnyTrigger, Kind
from celery_tsumugi.model.states import NodeState, RunState

BoxRole = Literal["replacement", "added", "link", "errback", "child"]


class Counts(dict[NodeState, int]):
    def __missing__(self, state: NodeState) -> int:
        return 0


@dataclass(frozen=True)
class ActionStatus:
    # The method's name, such as "resume" or "pause_schedule".
    name: str
    # A run's id, a task's name, "<flow>:<schedule>", or "runs" for all that match some filters.
    subject: str
    # As given to `acting_as`.
    by: str | None
    # Its options. Never an input, a result or an event's value.
    details: Mapping[str, Any]
    at: datetime


@dataclass(frozen=True)
class EarlierInput:
    # The number of the resume that has replaced it.
    replaced_in: int
    input: Any


@dataclass(frozen=True)
class RunStatus:
    id: str
    flow: str
    state: RunState
    input: Any
    result: Any
    error: str | None
    # The node that `error` comes from.
    error_node: str | None
    # Of all its nodes: children too, and a canvas's chains and groups. An absent state counts 0.
    counts: Mapping[NodeState, int]
    # Children of fan-outs, links and errbacks that failed, which need not have failed the run.
    failed_children: int
    # Those that were cancelled.
    cancelled_children: int
    parent_id: str | None
    group: str | None
    # Why it is not moving, or that it is being aborted.
    waiting_for: str | None
    resumes: int
    # By `step.restart`.
    restarts: int
    # For `if_revision`. It changes when the run is resumed or cancelled, and when it ends.
    revision: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    scheduled_for: datetime | None
    tags: Mapping[str, str] = field(default_factory=dict)
    # Of a FAILED run: the exception's class, or "worker lost", "expired", "revoked", "cancelled",
    # "deadline" or "other".
    error_type: str | None = None
    # It is unfinished, and none of its nodes is queued or running.
    is_waiting: bool = False
    # How much of the time since `started_at` it has spent waiting for resumes.
    idle_seconds: float = 0
    # Both oldest first.
    actions: list[ActionStatus] = field(default_factory=list)
    earlier_inputs: list[EarlierInput] = field(default_factory=list)
    # It is a canvas, or its flow declares one. Those that its tasks start are not known here.
    has_canvas: bool = False


@dataclass(frozen=True)
class RunPage:
    runs: list[RunStatus]
    # The `before` of the next page, or None at the end. A short page need not be the last.
    next: str | None
    # How many runs were looked at.
    scanned: int = 0
    # If the scan has stopped at its bound: when the oldest of those was created.
    scanned_to: datetime | None = None
    # The runs that are too large for all their nodes to be searched for a task id.
    partly_scanned: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RunCount:
    # Within this piece.
    count: int
    # The `cursor` of the next piece, or None at the end.
    next: str | None
    # No more than this many runs match in all pieces together.
    at_most: int
    # Within this piece, the subflows that match. They are not counted, and not acted on.
    subflows: int = 0


@dataclass(frozen=True)
class Progress:
    """What one piece of an action on many runs has done."""

    done: list[str]
    # By run, the reason.
    refused: Mapping[str, str]
    # The `cursor` of the next piece, or None at the end.
    next: str | None


@dataclass(frozen=True)
class Awaited:
    # What some node waits for now.
    events: list[str]
    topics: list[str]
    # The events of a flow's nodes that have not been reached or sent yet.
    later_events: list[str]


@dataclass(frozen=True)
class PlannedNode:
    id: str
    # "complete", "retry", "retry children", "redo", "redo children", "decide" or "if needed".
    # With a new input, "retry as is" stands for children that it does not reach.
    work: str
    # The same as a phrase, such as "runs again from nothing".
    description: str
    # What it runs: a task, a workflow or a flow. A chain, a group and an event have none.
    task: str | None = None


@dataclass(frozen=True)
class ErrorCount:
    type: str
    count: int
    # Of the newest such run.
    message: str
    run_id: str


@dataclass(frozen=True)
class FlowSummary:
    flow: str
    active: int
    waiting: int
    # Running ones that were too many to be told apart into those two.
    unexamined: int
    failed: int
    # Among its newest failed runs, the commonest first.
    errors: list[ErrorCount]


@dataclass(frozen=True)
class Finding:
    # "store", "broker", "workers", "flows", "stalled" or "waiting".
    topic: str
    level: Literal["ok", "note", "warning", "problem"]
    message: str
    # For links: "no worker", "unserved queue", "missing flow", "missing task", "paused",
    # "paused schedule", "stalled", "limit" or "waits". The rest name what it is about.
    kind: str | None = None
    flow: str | None = None
    task: str | None = None
    queue: str | None = None
    run_id: str | None = None
    node_id: str | None = None


@dataclass(frozen=True)
class AttemptStatus:
    number: int
    # "running", "completed", "ignored", "failed", "retried", "timed out", "lost" or "cancelled".
    outcome: str
    worker: str | None
    error: str | None
    started_at: datetime
    finished_at: datetime | None
    # How often its run had been resumed when it began.
    resume: int = 0
    # The node's present result or error is this attempt's.
    stands: bool = False


@dataclass(frozen=True)
class StepStatus:
    name: str
    # "done", "raised", "uncaught", "failed", "timed out", "sleeping", "waiting", "child" or
    # "clean-up".
    state: str
    result: Any
    error: str | None
    # When it ended; for one that sleeps or waits, when it will at the latest.
    at: datetime | None


class LogLine(str):
    """A line's text, with the time and the attempt that wrote it."""

    at: datetime
    attempt: int


@dataclass(frozen=True)
class NodeStatus:
    id: str
    kind: Kind
    task: str | None
    # Its id in Celery, for a node that runs a task.
    task_id: str | None
    state: NodeState
    parent: str | None
    payload: dict[str, Any] | None
    result: Any
    error: str | None
    waiting_for: str | None
    queue: str | None
    attempts: int
    history: list[AttemptStatus]
    logs: list[LogLine]
    progress: Any
    steps: list[StepStatus]
    child_run_id: str | None
    # Its direct children: all, and the unfinished, failed and cancelled ones. The last three leave
    # out links and errbacks, which it does not wait for. For a completed subflow, the last two
    # are those of its run.
    children: int
    open_children: int
    failed_children: int
    cancelled_children: int
    # Of a fan-out, a chain or a group: those that raised `Ignore`, or were not reached.
    skipped_children: int
    created_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    # How much of the time since `started_at` it has spent waiting to be run again.
    idle_seconds: float = 0
    # Its result was given to `resume(complete=...)`.
    is_marked: bool = False
    awaited_events: list[str] = field(default_factory=list)
    awaited_topics: list[str] = field(default_factory=list)


def counts_of_children(node: NodeStatus) -> dict[str, int]:
    """By "completed", "skipped", "failed", "cancelled" and "unfinished", where that is not 0."""
    if not node.children:
        return {}
    others = {
        "skipped": node.skipped_children,
        "failed": node.failed_children,
        "cancelled": node.cancelled_children,
        "unfinished": node.open_children,
    }
    counts = {"completed": node.children - sum(others.values()), **others}
    return {word: count for word, count in counts.items() if count > 0}


@dataclass(frozen=True)
class Box:
    """A part of `Run.outline`: a node, or a *fold* of a group's members or a chain's steps."""

    # The node's; for some steps of a chain, such as "main:2..97".
    id: str
    # For a fold, the group or the chain.
    node: NodeStatus
    state: NodeState
    # For a folded group, that of its first member.
    task: str | None
    # The boxes that it follows, and what it is to them if it is not just the next step.
    after: tuple[str, ...]
    role: BoxRole | None
    trigger: AnyTrigger
    # What it folds, or else the node's children, as `counts_of_children` gives them.
    counts: Mapping[str, int] = field(default_factory=dict)
    # The members that `add_to_chord` has added to a folded group.
    added: int = 0
    # For some steps of a chain: the `after` of the page that begins with them.
    page_after: str | None = None
    # Its group has not begun, so `Run.node` does not find it yet.
    is_planned: bool = False
    # Those of `after` whose values its references read, and whether it has a `when`.
    reads: tuple[str, ...] = ()
    has_condition: bool = False


@dataclass(frozen=True)
class ScheduleStatus:
    id: str
    flow: str
    cron: str
    tz: str
    input: Any
    group: str
    next_run_at: datetime | None
    last_fired_at: datetime | None
    last_run_id: str | None
    skipped: int
    is_paused: bool = False


@dataclass(frozen=True)
class LimitStatus:
    # Such as "concurrency of shop.charge".
    name: str
    limit: int
    in_use: int
    waiting: int


@dataclass(frozen=True)
class WorkerStatus:
    hostname: str
    seen_at: datetime
    queues: list[str]
    tasks: list[str]
    flows: list[str]


@dataclass(frozen=True)
class StoreStatus:
    # "Redis", "PostgreSQL", "SQLite" or "memory".
    kind: str
    # Those that decide whether it keeps its data, by the server's names. A hidden one is None.
    settings: Mapping[str, str | None]
