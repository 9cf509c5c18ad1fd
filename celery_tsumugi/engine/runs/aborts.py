"""Aborts a run: marks it and wakes every node, and each then stops itself.

`lifecycle` calls this for a cancel, a missed deadline or too many nodes, and `transitions` for the
first failure of a `fail_fast` flow.
"""

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import groups
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Abort
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.states import NodeState


def abort(
    draft: Draft, run: RunRecord, state: NodeState, reason: str, give_up_at: float | None
) -> None:
    """If the run is aborted already, the cause stays and the grace can only shrink."""
    if run.abort:
        state, reason, earlier = run.abort
        if give_up_at is None or (earlier is not None and earlier <= give_up_at):
            if not run.is_sparing:
                return
            give_up_at = earlier
    run.abort, run.due, run.is_sparing = Abort(state, reason, give_up_at), None, False
    groups.forget_arrival(draft, run)
    draft.data.put(keys.run(run.id, "aborted"), "1")
    for node_id in run.shape.by_id:
        draft.timers.wake(Ref("node", run.id, node_id))
    draft.timers.wake(Ref("links", run.id))
    draft.timers.wake(run.ref)


def fail_fast(draft: Draft, failed: NodeRecord) -> None:
    """Stops the other branches. The deadline still applies to the handlers that are spared."""
    run, deadline = failed.run, failed.run.due
    reason = f"node {failed.id!r} has failed (fail_fast)"
    abort(draft, run, NodeState.CANCELLED, reason, grace_until(draft))
    run.first_failed, run.is_sparing, run.due = failed.id, True, deadline


def grace_until(draft: Draft, grace: float | None = None) -> float | None:
    grace = draft.settings.cancel_grace if grace is None else grace
    return None if grace is None else draft.now + grace
