"""A node that starts a run of its own, and ends as that run does.

The child run wakes the node when it ends. An abort of the node is passed on to the child run.
"""

from itertools import count

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.cluster import routing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import callbacks, transitions
from celery_tsumugi.engine.runs import aborts, corrections, lifecycle, resume, tags
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import only_argument
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.records import CANCELLED, NodeRecord, RunRecord
from celery_tsumugi.model.states import NodeState, RunState

_MAX_LOCAL_ID = 400


def launch(draft: Draft, node: NodeRecord) -> None:
    if node.child_run:
        child = lifecycle.existing(draft, node.child_run)
        if child.state is not RunState.COMPLETED:
            if not _pass_on_correction(draft, node, child):
                return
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
    if (plan := _plan(draft, node)) is None:
        return None
    plan = plan._replace(
        priority=run.priority, headers=run.headers, scheduled_for=run.scheduled_for
    )
    return lifecycle.create(draft, _free_id(draft, node), plan, node)


def _pass_on_correction(draft: Draft, node: NodeRecord, child: RunRecord) -> bool:
    """Gives the child what a corrected input has changed. False if another process has to."""
    if not corrections.earlier_epochs(draft, node.run):
        return True
    draft.data.need((cell := keys.run(child.id, "input"), keys.payload(node.run.id, node.id)))
    # After a restart its input is its own progress, and going back would repeat its work.
    if not child.restarts and _input(draft, node).text != draft.data.peek(cell):
        if (plan := _plan(draft, node)) is None:
            return False
        if plan.input != draft.data.peek(cell):
            corrections.correct(draft, child, plan)
    inherited = tags.passed_down(draft, node.run)
    tags.write(draft, child, tags.read(draft, child)._replace(inherited=inherited))
    return True


def _input(draft: Draft, node: NodeRecord) -> Stored:
    return only_argument(draft.data.peek(keys.payload(node.run.id, node.id)))


def _plan(draft: Draft, node: NodeRecord) -> Launch | None:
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
    return callbacks.call(draft, node.ref, draft.definitions.launch, node.task, _input(draft, node))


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
        failed.count_subflow(draft, node, child.id)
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
