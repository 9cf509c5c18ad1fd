"""The states of runs and nodes, and the transitions between them."""

from enum import StrEnum


class RunState(StrEnum):
    SCHEDULED = "SCHEDULED"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


class NodeState(StrEnum):
    PENDING = "PENDING"
    SCHEDULED = "SCHEDULED"
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    WAITING = "WAITING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    STALLED = "STALLED"
    CANCELLED = "CANCELLED"
    SKIPPED = "SKIPPED"


_N = NodeState

RUN_FINISHED = frozenset({RunState.COMPLETED, RunState.FAILED, RunState.CANCELLED})
FAILED = frozenset({_N.FAILED, _N.STALLED, _N.CANCELLED})
FINISHED = FAILED | {_N.COMPLETED, _N.SKIPPED}

_SENT_ON = frozenset({_N.SCHEDULED, _N.QUEUED, _N.WAITING})
_STOPPED = frozenset({_N.FAILED, _N.CANCELLED})

NODE_TRANSITIONS: dict[NodeState, frozenset[NodeState]] = {
    # COMPLETED: a node that a resume looked at again, and that is not needed again.
    _N.PENDING: _SENT_ON | _STOPPED | {_N.SKIPPED, _N.COMPLETED},
    _N.SCHEDULED: _SENT_ON | _STOPPED,
    _N.QUEUED: _SENT_ON | _STOPPED | {_N.RUNNING},
    _N.RUNNING: _SENT_ON | FINISHED,
    _N.WAITING: _SENT_ON | FINISHED,
    # Only a resume leaves a finished state.
    **dict.fromkeys(FINISHED, frozenset({_N.PENDING})),
}
