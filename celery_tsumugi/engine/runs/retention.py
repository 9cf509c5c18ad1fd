"""Deletes a finished run when its keep time has passed, and a shape when no run uses it.

A run may be huge. So one commit marks it as deleted, and later ones remove its data piece by piece.
"""

from celery_tsumugi.engine.canvas import plans
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import tags
from celery_tsumugi.errors import InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.shape import Shape
from celery_tsumugi.model.states import RunState
from celery_tsumugi.model.transaction import PAGE, Exists, Range

# Each may cost the store `CLEAR_LIMIT` rows, but all except a few sets are tiny.
_SETS_PER_COMMIT = 10
_CHILD_RUNS_PER_COMMIT = PAGE // 10
# For about this long, TCP goes on trying to deliver a request.
_LATEST_ARRIVAL = 900
# The score of a key in the set of those that a run owns, if a restart keeps it. Others have 0.
OUTLASTS_RESTART = 1


def indexes(run: RunRecord) -> list[str]:
    """Names the lists that the run is in, besides that of all runs."""
    found = [keys.index(run.flow), keys.index(None, run.state), keys.index(run.flow, run.state)]
    return found if run.group is None else [*found, keys.group_index(run.group)]


def keep(draft: Draft, run: RunRecord) -> None:
    """Starts the keep time. A child run goes with its parent."""
    settings = draft.settings
    default = settings.keep_failed if run.state is RunState.FAILED else settings.keep_finished
    run.due = None if run.parent else draft.now + (default if run.keep is None else run.keep)
    draft.timers.set(run.ref, run.due)


def is_brief(draft: Draft, own_keep: float | None) -> bool:
    """Whether such a run may be over and deleted while a request to start it is on its way."""
    shortest = min(draft.settings.keep_failed, draft.settings.keep_finished)
    return (shortest if own_keep is None else own_keep) < _LATEST_ARRIVAL


def reconcile_run(draft: Draft, run: RunRecord) -> None:
    if run.deleting:
        _delete_piece(draft, run)
    elif run.due is not None and draft.now >= run.due:
        _mark_deleted(draft, run)
    else:
        draft.timers.set(run.ref, run.due)


def delete(draft: Draft, run: RunRecord) -> None:
    """Ends the keep time now."""
    if run.parent:
        raise InvalidStateError(
            f"run {run.id!r} is a subflow of {run.parent[0]!r}; delete it with its root run"
        )
    if not run.finished:
        raise InvalidStateError(
            f"run {run.id!r} is {run.state}; only a finished run can be deleted. Cancel it first."
        )
    run.request = draft.nonce
    _mark_deleted(draft, run)


def _mark_deleted(draft: Draft, run: RunRecord) -> None:
    """From here on the run does not exist, for readers and for resumes alike."""
    run.deleting = True
    for index in keys.index(), keys.LATE_STARTS, *indexes(run):
        draft.data.remove(index, run.id)
    tags.forget(draft, run.id)
    draft.data.transaction.clears.append(keys.nodes(run.id))
    draft.timers.soon(run.ref)


def _delete_piece(draft: Draft, run: RunRecord) -> None:
    if clear_piece(draft, run, OUTLASTS_RESTART):
        draft.data.transaction.clears.append(keys.run(run.id).key)
        draft.counters.add(keys.shape(run.version, "runs"), -1, alarm=Ref("shape", run.version))
        draft.timers.set(run.ref)


def clear_piece(draft: Draft, run: RunRecord, highest_score: int) -> bool:
    """Deletes some of what the run's nodes have stored. Gives True once nothing is left."""
    child_runs = Range(keys.child_runs(run.id), _CHILD_RUNS_PER_COMMIT)
    owned = Range(keys.owned(run.id), _SETS_PER_COMMIT, until=highest_score)
    nodes = Exists(keys.nodes(run.id))
    draft.data.need((child_runs, owned, nodes, keys.plan(run.plan_id)))
    draft.timers.soon(run.ref)
    if children := draft.data.peek(child_runs):
        draft.data.need(keys.run(child_id) for child_id, _ in children)
        for child_id, _ in children:
            child = draft.records.run(child_id)
            if child and child.parent and child.parent[0] == run.id and not child.deleting:
                _mark_deleted(draft, child)
            draft.data.remove(child_runs.key, child_id)
    elif sets := draft.data.peek(owned):
        draft.data.need(Exists(key) for key, _ in sets)
        for key, _ in sets:
            if draft.data.peek(Exists(key)):
                draft.data.transaction.clears.append(key)
            else:
                draft.data.remove(owned.key, key)
    elif draft.data.peek(nodes):
        draft.data.transaction.clears.append(nodes.key)
    else:
        plans.release(draft, run)
        return True
    return False


def hold_shape(draft: Draft, shape: Shape) -> None:
    draft.world.shapes[shape.version] = shape
    present = keys.shape(shape.version, "present")
    draft.data.assume(present, "1")
    if draft.data.read(present) is None:
        draft.data.put(present, "1")
        draft.data.put(keys.shape(shape.version), shape.text)
    draft.counters.add(keys.shape(shape.version, "runs"), 1)


def reconcile_shape(draft: Draft, ref: Ref) -> None:
    if draft.counters.value(keys.shape(ref.owner, "runs")) <= 0:
        draft.data.transaction.clears.append(keys.shape(ref.owner).key)
    draft.timers.set(ref)
