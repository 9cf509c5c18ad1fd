"""The fields of a node's record, grouped by concern. `records.NodeRecord` has them all.

Each group has one module in the engine that writes it. Other modules read its fields, and may
`forget` them. A field with ``until`` is forgotten when the node changes state, or finishes.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.packing import Record, Until, stored
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState

_NEXT_STATE, _FINISHED = Until.NEXT_STATE, Until.FINISHED


# As the end of a grace: running bodies are killed. A worker of 0.1.0 gives them up at once.
TERMINATE = 0.0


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

    @property
    def terminates(self) -> bool:
        return self.grace_until == TERMINATE

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Abort":
        return cls(NodeState(data[0]), *data[1:])


class Holder(NamedTuple):
    """The worker boot, the message and the process that run an attempt."""

    boot: str
    dispatch_id: str
    pid: int


class Role(NamedTuple):
    """What a node is to the canvas around it."""

    has_next: bool = False
    takes_previous: bool = False
    has_errbacks: bool = False
    # It is the first task of a chord's body that has errbacks.
    has_header_errbacks: bool = False
    # By `add_to_chord`.
    is_added: bool = False


class Fault(StrEnum):
    FAILED = "failed"
    LOST = "lost"
    REVOKED = "revoked"
    # It has failed, and Celery has dealt with its errbacks.
    HANDLED = "handled"


class Blame(NamedTuple):
    """The failure that Celery's result backend shows for a node."""

    # The node that has failed, and how.
    node: str
    fault: Fault
    # The task that shows it: for a chain the last, and for a group the first that has failed.
    task_id: str
    # For each chord that it has passed, the member that the `ChordError` names.
    members: Sequence[str] = ()

    @classmethod
    def parse(cls, data: Sequence[Any]) -> "Blame":
        return cls(data[0], Fault(data[1]), data[2], tuple(data[3]))


def _lanes(data: Sequence[Any]) -> tuple[Lane, ...]:
    return tuple(map(Lane.parse, data))


class StateFields(Record):
    """Where the node is in its life. Written by `transitions`."""

    state: NodeState = stored("s", NodeState.PENDING, NodeState)
    created_at: float | None = stored("c", None)
    started_at: float | None = stored("b", None)
    finished_at: float | None = stored("z", None)
    # When the present state ends by itself, as a delay, a sleep or a timeout does.
    due: float | None = stored("du", None, until=_NEXT_STATE)
    error: Failure | None = stored("e", None, Failure._make)
    # Its own work has succeeded, so that only its children are left.
    work_done: bool = stored("pd", False)
    # The state that it takes once its children have ended, unless they overrule it.
    pending_state: NodeState | None = stored("vd", None, NodeState, _FINISHED)
    # It was skipped because of a failure upstream.
    upstream_failed: bool = stored("ta", False)
    # It had completed before a resume, and stays so unless it is wanted again.
    kept: bool = stored("kp", False)
    # Its body is replayed to run the clean-ups of its steps.
    undoing: bool = stored("ud", False, until=_FINISHED)
    # What depends on its success does not run: its task raised `Ignore`, or ended its chain.
    halts: bool = stored("ha", False)
    # It has its `pending_state`, and is in the stage of `canvas.endings`.
    is_ending: bool = stored("ed", False, until=_FINISHED)
    # It is a canvas's task that has got its result from an operator, and has yet to end with it.
    is_marked: bool = stored("mk", False, until=_FINISHED)
    # It was reopened, and Celery's result backend has yet to forget its failure.
    shows_failure: bool = stored("sf", False)
    # How often it was reopened after Celery had revoked its message.
    revocations: int = stored("rv", 0)


class AssignmentFields(Record):
    """What the node is to do. Written by `assignments`."""

    # The shape tells these two for a declared node and for a fan-out's child.
    own_kind: Kind | None = stored("k", None, Kind)
    own_task: str | None = stored("t", None)
    # Empty if the task's route names an exchange and no queue.
    queue: str = stored("q", "")
    # The options that were given to this node alone, or computed for it.
    options: Mapping[str, Any] | None = stored("o", None)
    # The performer's options as the claimant knew them, for workers that lack the task.
    policy: Mapping[str, Any] | None = stored("po", None, until=_FINISHED)
    # The performer has option functions, which the process that first sent the node lacked.
    lacks_options: bool = stored("lt", False, until=_NEXT_STATE)
    group_lane: Lane | None = stored("gl", None, Lane.parse)


class CanvasFields(Record):
    """Its place in a canvas. Written by `assignments`."""

    role: Role | None = stored("ro", None, Role._make)
    # The node that it follows.
    source: str | None = stored("so", None)
    # Its task has called `replace()`.
    is_replaced: bool = stored("rp", False)
    # It is a link or an errback, which its parent does not wait for; or it is one or lies below.
    is_detached: bool = stored("dt", False)
    is_aside: bool = stored("as", False)
    # Its canvas is a flow's node, a child or a step, and not what its run was started for.
    is_embedded: bool = stored("em", False)


class BlameFields(Record):
    """Written by `failures`."""

    blame: Blame | None = stored("bl", None, Blame.parse)


class BackendFields(Record):
    """What Celery's result backend shows for its task. Written by `endings`."""

    # Some state that is not its last, such as PROGRESS.
    has_state: bool = stored("bs", False, until=_FINISHED)
    is_stored: bool = stored("bf", False, until=_FINISHED)
    store_tries: int = stored("bt", 0, until=_FINISHED)


class PlaceFields(Record):
    """The places that it has or waits for in lanes and windows. Written by `places`."""

    lanes: tuple[Lane, ...] = stored("la", (), _lanes, _FINISHED)
    # The name of the lane that it waits in.
    parked: str | None = stored("pk", None, until=_FINISHED)
    # It has its places in all the lanes that are held for life.
    placed: bool = stored("pl", False, until=_FINISHED)
    # The run and the fan-out in whose window it has a slot.
    window_slot: Sequence[str] | None = stored("se", None)


class DispatchFields(Record):
    """What a queued node is claimed by. Written by `dispatch`."""

    # A message that is sent again has the same one.
    dispatch_id: str | None = stored("tk", None, until=_NEXT_STATE)
    # It is in its task's set of nodes with a priority.
    urgent: bool = stored("ur", False, until=_NEXT_STATE)
    # The last commit in which its message claimed a more urgent node.
    yielded_in: str | None = stored("gw", None, until=_NEXT_STATE)


class MessageFields(Record):
    """The last message that was sent for it. Written by `messages`."""

    # None if the message has not left.
    sent_at: float | None = stored("sa", None, until=_NEXT_STATE)
    resends: int = stored("rs", 0, until=_NEXT_STATE)
    # When it first seemed lost.
    suspected_at: float | None = stored("su", None, until=_NEXT_STATE)
    # That message is a `tsumugi.advance`, which asks for a pool process with the right code.
    advance_sent: bool = stored("df", False, until=_NEXT_STATE)


class RoutingFields(Record):
    """Since when the workers that should have its code have lacked it. Written by `routing`."""

    unroutable_since: float | None = stored("or", None, until=_NEXT_STATE)


class HolderFields(Record):
    """The claim of the process that runs its body or its callbacks. Written by `holders`."""

    token: str | None = stored("to", None, until=_NEXT_STATE)
    holder: Holder | None = stored("ho", None, Holder._make, _NEXT_STATE)
    claimed_at: float | None = stored("cl", None, until=_NEXT_STATE)
    # How often its callbacks were cut short.
    lost_calls: int = stored("lc", 0, until=_FINISHED)


class AttemptFields(Record):
    """The latest attempt. Written by `history`."""

    attempts: int = stored("a", 0)
    # It stays set through sleeps, and after a success.
    attempt_at: float | None = stored("at", None)
    worker: str | None = stored("w", None)


class RetryFields(Record):
    """How often it has failed, lost its worker and called ``retry()``. Written by `attempts`."""

    failures: int = stored("fa", 0, until=_FINISHED)
    stalls: int = stored("st", 0, until=_FINISHED)
    retries: int = stored("re", 0, until=_FINISHED)
    # Its task has raised `Reject(requeue=True)`.
    is_redelivered: bool = stored("rd", False, until=_FINISHED)


class StagingFields(Record):
    """Its children that are stored in chunks, before they get records. Written by `staging`."""

    chunks: int = stored("ch", 0, until=_FINISHED)
    # How many of the chunks have become records.
    built: int = stored("bu", 0, until=_FINISHED)
    largest_payload: int = stored("we", 0)
    # The chunks of a listing that was given up, which are yet to be deleted.
    stale_chunks: int = stored("lo", 0)
    # The chunks from this number on are the pages of this name in the run's plan.
    pages: Sequence[Any] | None = stored("pg", None, until=_FINISHED)


class ChildrenFields(Record):
    """Its children, and its position among its siblings. Written by `parents`."""

    index: int = stored("i", 0)
    # Its parent's id, if it is so deep that its children get short ids; see `node_ids`.
    deep_below: str | None = stored("db", None)
    children: int = stored("n", 0)
    # The cancelled ones too.
    failed_children: int = stored("nf", 0)
    skipped_children: int = stored("ns", 0)
    # The scan over the children that is under way, and the last index that it passed.
    scan: str | None = stored("wk", None, until=_FINISHED)
    cursor: int = stored("cu", -1, until=_FINISHED)
    # How many messages the children may have in the broker. 0 is no limit.
    window: int = stored("wi", 0, until=_FINISHED)


class SubflowFields(Record):
    """The run that a subflow node has started. Written by `subflows`."""

    child_run: str | None = stored("cr", None)


class WaitFields(Record):
    """What a suspended body or an event's node waits for. Written by `sleeps`."""

    has_slept: bool = stored("hs", False)
    awaits_events: Sequence[str] = stored("ae", (), until=_NEXT_STATE)
    awaits_topics: Sequence[str] = stored("am", (), until=_NEXT_STATE)
    awaits_children: Sequence[str] = stored("ac", (), until=_NEXT_STATE)
    # A step of the parent waits for this child, and last started it in this attempt.
    awaited: bool = stored("aw", False)
    started_in: int = stored("si", 0)


class StepFields(Record):
    """What its stored steps have done. Written by `journal`."""

    # The events that they have read.
    events: Sequence[str] = stored("ev", ())
    # They may have clean-ups, so an abort must replay the body.
    has_undo: bool = stored("un", False)


class DeadlineFields(Record):
    """The deadline of a workflow in another run, and its abort. Written by `deadlines`.

    A child that its fan-out has given up on gets such an abort too, as does an exempt node that
    grows past `tsumugi_max_nodes`.
    """

    deadline_at: float | None = stored("da", None, until=_FINISHED)
    own_abort: Abort | None = stored("oa", None, Abort.parse, _FINISHED)


class RedoFields(Record):
    """What a resume that starts the node over has changed. Written by `redo`."""

    # Steps are stored under it, so a new one forgets them.
    step_generation: str = stored("ge", "")
    idempotency_salt: str = stored("sl", "")
    # The node in its tree whose children are being deleted.
    discarding: str | None = stored("di", None)
    # Its failed children start over too.
    redo_failed: bool = stored("rf", False, until=_FINISHED)


class Claimable(MessageFields, HolderFields):
    """A node or a schedule: something whose code a pool process may have to run."""

    __slots__ = ("ref",)
    ref: Ref
    # Tells an operator what it waits for. Any rule may write it, and none depends on its words.
    note: str | None = stored("no", None, until=_NEXT_STATE)
