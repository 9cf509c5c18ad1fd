"""Stores a canvas's *plan*: the pages of its large chains and groups, and its task ids.

A plan may be too large for one commit. So the caller of ``start()`` stores it piece by piece, under
a lease, and the commit that creates the run keeps it. If the lease runs out first, a timer deletes
the pieces. Replacements and links add to the run's plan, and it is deleted with the run.
"""

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import Piece
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.transaction import PAGE, Exists, Range

_KEPT = "kept"
# In leases, for each piece.
_LEASE = 4


def stage(draft: Draft, plan: str, run_id: str, piece: Piece, *, is_first: bool) -> None:
    """Stores a piece of the plan of a run that does not exist yet."""
    if not is_first:
        _check_lease(draft, plan)
    until = draft.now + _LEASE * draft.settings.lease
    draft.data.put(keys.plan(plan), repr(until))
    draft.timers.set(Ref("plan", plan), until)
    _write(draft, plan, run_id, piece)


def _check_lease(draft: Draft, plan: str) -> None:
    if draft.data.read(keys.plan(plan)) is None:
        raise StoreUnavailableError(
            "storing the canvas was held up for so long that its first pieces were deleted. "
            "Nothing has run; start it again."
        )


def adopt(draft: Draft, run: RunRecord, last: Piece, *, was_staged: bool) -> None:
    if was_staged:
        _check_lease(draft, run.plan_id)
        draft.timers.set(Ref("plan", run.plan_id))
    keep(draft, run, last)


def keep(draft: Draft, run: RunRecord, piece: Piece) -> None:
    """Stores a piece, and has the plan last as long as the run."""
    draft.data.put(keys.plan(run.plan_id), _KEPT)
    _write(draft, run.plan_id, run.id, piece)


def release(draft: Draft, run: RunRecord) -> None:
    if draft.data.peek(keys.plan(run.plan_id)):
        draft.data.put(keys.plan(run.plan_id), None)
        draft.timers.soon(Ref("plan", run.plan_id))


def run_of(draft: Draft, task_id: str) -> RunRecord | None:
    plan, _, run_id = (draft.data.peek(keys.task(task_id)) or "").partition(" ")
    run = draft.records.run(run_id) if run_id else None
    return run if run and run.plan_id == plan and not run.deleting else None


def reconcile(draft: Draft, ref: Ref) -> None:
    lease = draft.data.read(keys.plan(ref.owner))
    if lease == _KEPT:
        draft.timers.set(ref)
    elif lease and draft.now < float(lease):
        draft.timers.set(ref, float(lease))
    else:
        draft.data.put(keys.plan(ref.owner), None)
        _delete_piece(draft, ref)


def _write(draft: Draft, plan: str, run_id: str, piece: Piece) -> None:
    for name, text in piece.pages.items():
        draft.data.put(keys.plan(plan, name), text)
    for task_id in piece.task_ids:
        cell = keys.task(task_id)
        draft.data.put(cell, f"{plan} {run_id}")
        draft.data.insert(keys.plan_tasks(plan), cell.field, 0)


def _delete_piece(draft: Draft, ref: Ref) -> None:
    tasks, pages = Range(keys.plan_tasks(ref.owner), PAGE), Exists(keys.plan(ref.owner).key)
    draft.data.need((tasks, pages))
    draft.data.transaction.frees_space = True
    cells = [keys.task("")._replace(field=name) for name, _ in draft.data.peek(tasks)]
    draft.data.need(cells)
    for cell in cells:
        # A frozen canvas may have been started again since.
        if (draft.data.read(cell) or "").startswith(f"{ref.owner} "):
            draft.data.put(cell, None)
        draft.data.remove(tasks.key, cell.field)
    if draft.data.peek(pages):
        draft.data.transaction.clears.append(pages.key)
    elif len(cells) < PAGE:
        draft.timers.set(ref)
        return
    draft.timers.soon(ref)
