"""Listing a fan-out's children: staged chunk by chunk under a lease, and then sealed.

`over` is called outside any commit, so that a refused commit does not call it again.
"""

from collections.abc import Sequence

from celery_tsumugi.engine import children, moves, runs
from celery_tsumugi.engine.draft import Draft, Expansion
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.states import NodeState

# Each new try gets twice the time, so that a slow `over` gets through in the end.
MAX_TRIES = 8


def begin(draft: Draft, node: NodeRecord, shape: NodeShape, inputs: Inputs) -> None:
    if node.state is NodeState.WAITING:
        node.stalls += 1
    if node.stalls == MAX_TRIES:
        message = f"listing the fan-out's items was cut short {MAX_TRIES} times"
        moves.conclude(draft, node, NodeState.STALLED, Failure(message))
        return
    moves.move(draft, node, NodeState.WAITING)
    node.created_at = node.started_at = draft.now
    node.token, node.note = draft.mint(), "its items to be listed"
    _renew(draft, node)
    draft.expansions.append(Expansion(node.ref, node.token, node.run.flow, shape, inputs))


def abandon(node: NodeRecord) -> None:
    """What was staged is overwritten by the next try, or deleted with the run."""
    node.chunks = 0


def stage(draft: Draft, work: Expansion, chunk: Sequence[Job], count: int, *, last: bool) -> bool:
    """``count`` includes the chunk. Tells whether to go on."""
    node = _held(draft, work)
    if node is None:
        return False
    if not runs.has_room(draft, node.run, count):
        fail(draft, work, Failure(runs.too_many_nodes(draft)))
        return False
    if chunk:
        children.stage(draft, node, chunk)
    if last:
        node.produced = True
        children.seal(draft, node, count)
        moves.conclude(draft, node, NodeState.COMPLETED)
    else:
        # Makes this commit differ from its own repetition, and shows that it happened.
        node.ticket = draft.mint()
        _renew(draft, node)
    return not last


def fail(draft: Draft, work: Expansion, failure: Failure) -> None:
    if node := _held(draft, work):
        abandon(node)
        moves.conclude(draft, node, NodeState.FAILED, failure)


def _held(draft: Draft, work: Expansion) -> NodeRecord | None:
    node = draft.locate(work.ref.owner, work.ref.part)
    return node if node and node.token == work.token else None


def _renew(draft: Draft, node: NodeRecord) -> None:
    node.due = draft.now + draft.settings.lease * 2**node.stalls
    draft.set_timer(node.ref, node.due)
