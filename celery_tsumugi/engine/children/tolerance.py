"""Has a `fail_fast` fan-out give up on the children that have not started.

A counter holds how many more failures it takes. Each child looks at it before it is sent and at
its claim, so none starts after the commit of the last failure. The parent only wakes them all.
"""

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Abort
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.states import NodeState

_GIVEN_UP = Abort(NodeState.CANCELLED, "too many of its siblings have failed (fail_fast)", None)
_BEFORE_START = frozenset({NodeState.PENDING, NodeState.SCHEDULED, NodeState.QUEUED})


def begin(draft: Draft, parent: NodeRecord) -> None:
    """After a resume too, since the earlier failures are tried again."""
    if parent.declared and parent.declared.fail_fast:
        draft.counters.reset(keys.tolerance(parent.run.id, parent.id), _fatal(parent.declared))


def note_failure(draft: Draft, child: NodeRecord) -> None:
    was_given_up = child.error is not None and child.error[:2] == (_GIVEN_UP.reason, "")
    if (fan_out := child.fan_out) and fan_out.fail_fast and not was_given_up:
        parent = Ref("node", child.run.id, fan_out.id)
        draft.counters.count_down(keys.tolerance(child.run.id, fan_out.id), parent)


def has_given_up(draft: Draft, run_id: str, fan_out: NodeShape | None) -> bool:
    if not (fan_out and fan_out.fail_fast):
        return False
    cell = keys.tolerance(run_id, fan_out.id)
    draft.data.assume(cell, str(_fatal(fan_out)))
    return draft.counters.value(cell) <= 0


def abort_for(draft: Draft, node: NodeRecord) -> Abort | None:
    """Gives the abort of a child that has not started, if its fan-out has given up."""
    may_stop = not (node.abort or _has_started(node))
    return _GIVEN_UP if may_stop and has_given_up(draft, node.run.id, node.fan_out) else None


def _has_started(child: NodeRecord) -> bool:
    """A child that waits for a retry has. So has one that a resume goes on with halfway."""
    is_retried = child.failures or child.stalls or child.retries or child.is_redelivered
    is_halfway = child.attempt_at is not None or child.has_undo or child.children
    return child.state not in _BEFORE_START or bool(is_retried or is_halfway)


def _fatal(fan_out: NodeShape) -> int:
    return (fan_out.max_failures or 0) + 1
