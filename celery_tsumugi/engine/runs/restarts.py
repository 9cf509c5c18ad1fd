"""Begins a workflow's run afresh, under the same id, for ``step.restart``.

The commit that ends the body stores the new input, so from then on the restart is certain. The run
stays RUNNING and keeps its place in its group. Once its last node has finished, it deletes their
data piece by piece, so that a workflow which never ends takes up bounded space, and begins again.
"""

import json

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import assignments, redo
from celery_tsumugi.engine.runs import events, retention
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Job, Launch
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import MAIN
from celery_tsumugi.model.states import NodeState


def request(draft: Draft, node: NodeRecord, launch: Launch) -> None:
    """The options that ``start()`` was given go on to apply."""
    job = launch.job or Job("")
    job = job._replace(queue=node.queue, options={**(node.options or {}), **(job.options or {})})
    draft.data.put(keys.run(node.run.id, "restart"), dumps([launch.input, job.data()]))
    node.run.wants_restart = True


def begin(draft: Draft, run: RunRecord) -> None:
    run.wants_restart, run.is_restarting, run.due = False, True, None
    draft.timers.soon(run.ref)


def reconcile(draft: Draft, run: RunRecord) -> None:
    cell = keys.run(run.id, "restart")
    draft.data.need((cell, keys.run(run.id, "early events"), keys.node(run.id, MAIN)))
    if not retention.clear_piece(draft, run, 0):
        return
    run.is_restarting, run.restarts, run.started_at = False, run.restarts + 1, draft.now
    # The old one is being deleted.
    run.plan = draft.nonce
    run.due = None if run.abort else run.deadline and draft.now + run.deadline
    draft.timers.set(run.ref, run.due)
    declared = len(run.shape.nodes)
    for state in NodeState:
        draft.counters.reset(keys.count(run.id, state), declared * (state is NodeState.PENDING))
    draft.counters.reset(keys.run(run.id, "total"), declared)
    draft.counters.reset(keys.run(run.id, "open"), 1)
    for counter in *failed.run_counters(run.id), keys.run(run.id, "idle"):
        draft.counters.reset(counter, None)
    text, job = json.loads(draft.data.peek(cell))
    draft.data.put(cell, None)
    draft.data.put(keys.run(run.id, "input"), text)
    events.deliver_early(draft, run)
    main = draft.records.node(run, MAIN)
    redo.drop(draft, main, new_keys=True)
    assignments.assign(draft, main, Job.parse(job))
    draft.timers.wake(main.ref)
