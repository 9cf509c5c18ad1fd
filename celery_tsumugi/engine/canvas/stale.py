"""Has Celery's result backend forget the states that a resume makes untrue.

This is for a run that is a canvas, whose `async_result` may be read right after the resume. The run
keeps a set of task ids, and stays SCHEDULED until they are forgotten, a page at a time. An id
leaves the set only once the backend has answered, so a lost write is made again.

That is sound because such a resume reopens every failed task, even if it is aborted. Elsewhere a
failed task may never be reached again, so `endings` has its failure forgotten only once it is.
"""

from collections.abc import Sequence

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import StaleStates
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import MAIN
from celery_tsumugi.model.transaction import PAGE, Cell, Range

# In leases. A backend that stays away must not keep the run from going on.
_PATIENCE = 20
# The score of a task that starts over under the same id, so that even its success must go.
_DISCARDED = -1
_FAILED = 0


def note_failure(draft: Draft, node: NodeRecord) -> None:
    if node.is_runs_own_task and not node.is_aside:
        _note(draft, node.run, node.task_id, _FAILED)


def note_discarded(draft: Draft, node: NodeRecord) -> None:
    # In a flow, a canvas that starts over is planned anew, with other ids.
    if node.run.plan and node.is_canvas_task:
        _note(draft, node.run, node.task_id, _DISCARDED)


def _note(draft: Draft, run: RunRecord, task_id: str, score: int) -> None:
    draft.data.insert(keys.stale_states(run.id), task_id, score)
    draft.data.insert(keys.owned(run.id), keys.stale_states(run.id), 0)


def forget(draft: Draft, run: RunRecord) -> bool:
    """Tells whether the run must wait. If so, something will wake it."""
    if not run.plan:
        return False
    if (main := draft.records.node(run, MAIN)).discarding:
        # That finds the ids, and wakes the run when it is done.
        draft.timers.wake(main.ref)
        draft.timers.set(run.ref)
        return True
    if not (page := _page(draft, run)):
        return False
    since = float(draft.data.peek(_since(run)) or draft.now)
    if draft.now > since + _PATIENCE * draft.settings.lease:
        failure = Failure("Celery's result backend could not forget the run's earlier states")
        draft.effects.log(run, "at its resume", failure)
        return False
    draft.data.put(_since(run), repr(since))
    ref, is_discarded = _ref_of(run, page), page[0][1] == _DISCARDED
    draft.effects.backend_writes[ref] = StaleStates(ref, list(dict(page)), is_discarded)
    draft.timers.set(run.ref, draft.now + draft.settings.lease / 2)
    return True


def forgotten(draft: Draft, ref: Ref) -> None:
    run = draft.records.run(ref.owner)
    if run and not run.finished and ref == _ref_of(run, page := _page(draft, run)):
        for task_id, _ in page:
            draft.data.remove(keys.stale_states(run.id), task_id)
        draft.data.put(_since(run), None)
        # A `Range` would not show the removal in this commit.
        draft.timers.soon(run.ref)


def _page(draft: Draft, run: RunRecord) -> Sequence[tuple[str, float]]:
    """Gives ids of one score."""
    page = draft.data.peek(Range(keys.stale_states(run.id), PAGE))
    return [member for member in page if member[1] == page[0][1]]


def _ref_of(run: RunRecord, page: Sequence[tuple[str, float]]) -> Ref:
    """Names the page, since the answer to an earlier one may come twice."""
    return Ref("run", run.id, digest(f"{run.nonce} {run.epoch} {list(dict(page))}"))


def _since(run: RunRecord) -> Cell:
    return keys.run(run.id, f"forgetting {run.epoch}")
