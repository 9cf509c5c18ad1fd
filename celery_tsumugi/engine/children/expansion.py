"""Lists a fan-out's children: they are staged chunk by chunk under a claim, and then sealed.

`over` is called outside any commit, so that a refused commit does not call it again. A listing
that is cancelled, refused or lost gives back the room that its chunks took.
"""

from collections.abc import Sequence

from celery_tsumugi.engine.children import parents
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.definitions import CallbackError
from celery_tsumugi.engine.draft import Draft, Expansion
from celery_tsumugi.engine.nodes import callbacks, transitions
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Inputs, Job
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.states import NodeState

_CHUNKS_DELETED_PER_COMMIT = 20


def begin(draft: Draft, node: NodeRecord, shape: NodeShape, inputs: Inputs) -> None:
    transitions.move(draft, node, NodeState.WAITING)
    node.created_at = node.started_at = draft.now
    node.note = "its items to be listed"
    workers.hold(draft, node)
    _renew(draft, node)
    draft.expansions.append(Expansion(node.ref, node.token or "", node.run.flow, shape, inputs))


def stage(
    draft: Draft, work: Expansion, number: int, chunk: Sequence[Job], count: int, *, last: bool
) -> bool:
    """``count`` includes the chunk. Tells whether to go on."""
    if (node := _held(draft, work)) is None:
        return False
    if node.chunks > number:
        # An earlier try has landed, though its reply was lost.
        return True
    if not lifecycle.has_room(draft, node.run, count):
        abandon(draft, node)
        transitions.conclude(
            draft, node, NodeState.FAILED, Failure(lifecycle.too_many_nodes(draft))
        )
        return False
    if chunk:
        parents.stage(draft, node, chunk)
    if last:
        node.work_done = True
        parents.seal(draft, node, count)
        transitions.conclude(draft, node, NodeState.COMPLETED)
    else:
        _renew(draft, node)
    return not last


def _renew(draft: Draft, node: NodeRecord) -> None:
    """Each chunk restarts the time that the callbacks have. A worker of 0.1.0 goes by ``due``."""
    node.claimed_at, node.due = draft.now, draft.now + draft.settings.callback_seconds


def fail(draft: Draft, work: Expansion, error: CallbackError) -> None:
    if node := _held(draft, work):
        abandon(draft, node)
        transitions.fail(draft, node, error.failure, error.__cause__)


def give_way(draft: Draft, work: Expansion, refusal: str) -> None:
    """The store takes no more chunks. If they are what has filled it, all other runs are stuck."""
    draft.transaction.frees_space = True
    if node := _held(draft, work):
        abandon(draft, node)
        if failure := callbacks.lose(node, f"the store refused the fan-out's items ({refusal})"):
            transitions.fail(draft, node, failure)
        elif not node.leftovers:
            draft.set_timer(node.ref, draft.now + draft.settings.stand_in)


def abandon(draft: Draft, node: NodeRecord) -> None:
    if node.chunks and not node.work_done:
        node.leftovers, node.chunks = node.chunks, 0
        delete_leftovers(draft, node)


def delete_leftovers(draft: Draft, node: NodeRecord) -> None:
    left = max(0, node.leftovers - _CHUNKS_DELETED_PER_COMMIT)
    for number in range(left, node.leftovers):
        draft.put(keys.chunk(node.run.id, node.id, number), None)
    node.leftovers = left
    draft.transaction.frees_space = True
    draft.later(node.ref)


def _held(draft: Draft, work: Expansion) -> NodeRecord | None:
    node = draft.locate(work.ref.owner, work.ref.part)
    return node if node and node.token == work.token else None
