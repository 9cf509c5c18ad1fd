"""A node that starts a run of its own, and ends as that run does.

The child run wakes the node when it ends. An abort of the node is passed on to the child run.
"""

from dataclasses import replace
from itertools import count

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.cluster import routing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import callbacks, transitions
from celery_tsumugi.engine.runs import aborts, lifecycle, resume
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import only_argument
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.records import CANCELLED, NodeRecord, RunRecord
from celery_tsumugi.model.states import NodeState, RunState

_MAX_LOCAL_ID = 400


def launch(draft: Draft, node: NodeRecord) -> None:
    if node.child_run:
        child = lifecycle.existing(draft, node.child_run)
        if child.state is not RunState.COMPLETED:
            resume.reopen_run(draft, child)
    elif (created := _create(draft, node)) is None:
        return
    else:
        child = created
        _pass_window_slot(draft, node, child)
    transitions.move(draft, node, NodeState.WAITING)
    node.child_run = child.id
    follow(draft, node)


def _create(draft: Draft, node: NodeRecord) -> RunRecord | None:
    run, limit = node.run, draft.settings.max_depth
    if run.depth >= limit:
        message = f"subflows would be nested more than {limit} deep (tsumugi_max_depth)"
        transitions.fail(draft, node, Failure(message))
        return None
    # It may have to wait for another process.
    if node.state is not NodeState.SCHEDULED:
        transitions.move(draft, node, NodeState.SCHEDULED)
    transitions.set_due(node, node.due or draft.now)
    if need := routing.launcher(draft, node.task):
        routing.defer(draft, node, need)
        return None
    calls_back = draft.definitions.launch_calls_back(node.task)
    if calls_back and not callbacks.may_call(draft, node, routing.flow(node.task)):
        return None
    value = only_argument(draft.data.peek(keys.payload(run.id, node.id)))
    plan = callbacks.call(draft, node.ref, draft.definitions.launch, node.task, value)
    plan = replace(
        plan, priority=run.priority, headers=run.headers, scheduled_for=run.scheduled_for
    )
    return lifecycle.create(draft, _free_id(draft, node), plan, node)


def _free_id(draft: Draft, node: NodeRecord) -> str:
    local = f"{node.run.id.removeprefix(node.run.flow + ':')}-{node.id}"
    if len(local) > _MAX_LOCAL_ID:
        local = f"{local[: _MAX_LOCAL_ID // 2]}-{digest(local)}"
    wanted = f"{node.task}:{local}"
    draft.data.assume(keys.run(wanted), None)
    candidates = (wanted if n == 1 else f"{wanted}-{n}" for n in count(1))
    return next(run_id for run_id in candidates if draft.records.run(run_id) is None)


def _pass_window_slot(draft: Draft, node: NodeRecord, child: RunRecord) -> None:
    """The child's first message counts against the window, as a task's would."""
    if node.window_slot and child.state is RunState.RUNNING:
        first = draft.records.node(child, child.shape.nodes[0].id)
        places.take_window_slot(first, node.window_slot)
        node.forget({"window_slot"})


def follow(draft: Draft, node: NodeRecord) -> None:
    child = lifecycle.existing(draft, node.child_run or "")
    draft.timers.set(node.ref)
    if child.state is RunState.COMPLETED:
        transitions.end_work(draft, node, NodeState.COMPLETED)
    elif child.finished and node.abort:
        transitions.stop(draft, node)
    elif child.finished:
        failure = child.error or Failure(child.state)
        place = f" at node {child.error_node!r}" if child.error_node else ""
        message = f"{failure.message} (in run {child.id!r}{place})"
        transitions.end_work(draft, node, NodeState(child.state), failure._replace(message=message))
    elif abort := node.abort:
        if node.run.is_cancelled:
            lifecycle.overrule(draft, child)
        aborts.abort(draft, child, NodeState.CANCELLED, CANCELLED, abort.grace_until)
