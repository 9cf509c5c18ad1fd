"""A run's life: it is created, begins, may be aborted, and closes when its last node has finished.

A run is SCHEDULED until its delay has passed and its group has room. An *abort* is a cancel, a
missed deadline, too many nodes, or a failure under `fail_fast`; see `aborts`.

The `on_failure` nodes are not counted as open until all else has ended and the run's error is
settled. So they miss no cause of failure, and cannot change the error.
"""

from collections.abc import Sequence

from celery_tsumugi.engine.canvas import stale
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import groups, lanes
from celery_tsumugi.engine.nodes import assignments
from celery_tsumugi.engine.runs import aborts, restarts, retention, tags
from celery_tsumugi.errors import InvalidStateError, RunNotFoundError, StoreUnavailableError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import TERMINATE
from celery_tsumugi.model.records import CANCELLED, NodeRecord, RunRecord
from celery_tsumugi.model.shape import MAIN
from celery_tsumugi.model.states import FAILED, NodeState, RunState
from celery_tsumugi.model.transaction import Like, Next

DEADLINE = "run deadline exceeded"

# This close to `tsumugi_max_nodes`, commits that add nodes take turns.
_NEAR_THE_LIMIT = 100_000
_NODES_NAMED = 10


def existing(draft: Draft, run_id: str) -> RunRecord:
    run = draft.records.run(run_id)
    if run is None or run.deleting:
        raise RunNotFoundError(f"no run {run_id!r}: the id is wrong, or its keep time has passed")
    return run


def start(draft: Draft, run_id: str, launch: Launch) -> RunRecord:
    """Gives the run with this id. It is new if it has the draft's nonce; it may be `deleting`."""
    draft.data.assume(keys.run(run_id), None)
    if (run := draft.records.run(run_id)) is None:
        return create(draft, run_id, launch)
    if run.deleting:
        draft.timers.wake(run.ref)
    return run


def start_once(draft: Draft, run_id: str, launch: Launch) -> RunRecord:
    """Starts a run for a caller, and refuses where a second try could start it twice."""
    if (
        retention.is_brief(draft, launch.keep)
        and draft.records.run(run_id) is None
        and draft.in_doubt
    ):
        raise StoreUnavailableError(
            f"the store did not answer when {run_id!r} was started, so it may or may not run. "
            "With a keep time of 15 minutes or more, the start could be repeated safely."
        )
    draft.calls.started_run = run_id
    return start(draft, run_id, launch)


def create(
    draft: Draft, run_id: str, launch: Launch, parent: NodeRecord | None = None
) -> RunRecord:
    shape = launch.shape
    run = RunRecord(
        flow=shape.name,
        version=shape.version,
        nonce=draft.nonce,
        created_at=draft.now,
        due=draft.now + launch.delay if launch.delay else launch.at,
        deadline=launch.deadline,
        keep=launch.keep,
        group=launch.group,
        group_concurrency=launch.group_concurrency,
        priority=launch.priority,
        headers=launch.headers,
        scheduled_for=launch.scheduled_for,
        plan=launch.plan,
    )
    run.id, run.shape = run_id, shape
    if parent:
        run.parent, run.depth = (parent.run.id, parent.id), parent.run.depth + 1
        run.under = () if parent.is_exempt else (*parent.run.under, parent.run.id)
        if run.group is not None:
            run.group_lane = groups.lent_lane(draft, parent, groups.lane_of(run))
        draft.data.insert(keys.child_runs(parent.run.id), run_id, 0)
    draft.records.create_run(run)
    retention.hold_shape(draft, shape)
    draft.data.put(keys.run(run_id, "input"), launch.input)
    draft.counters.reset(keys.run(run_id, "total"), len(shape.nodes))
    draft.counters.add(keys.count(run_id, NodeState.PENDING), len(shape.nodes))
    count_open(draft, run, list(shape.by_id))
    draft.data.insert(keys.index(), run_id, Next())
    for index in retention.indexes(run):
        draft.data.insert(index, run_id, Like(keys.index()))
    inherited = tags.passed_down(draft, parent.run) if parent else {}
    if any(own := tags.Tags(inherited, launch.defined_tags or {}, launch.tags or {})):
        tags.write(draft, run, own)
    if launch.job:
        assignments.assign(draft, draft.records.node(run, MAIN), launch.job)
    reconcile(draft, run.ref)
    return run


def count_open(draft: Draft, run: RunRecord, node_ids: Sequence[str]) -> None:
    draft.counters.reset(keys.run(run.id, "open"), len(set(node_ids) - set(run.shape.handlers)))
    if run.shape.finalizers:
        draft.counters.reset(keys.run(run.id, "work"), len(run.shape.work.intersection(node_ids)))


def set_state(draft: Draft, run: RunRecord, state: RunState) -> None:
    for flow in None, run.flow:
        draft.data.remove(keys.index(flow, run.state), run.id)
        draft.data.insert(keys.index(flow, state), run.id, Like(keys.index()))
    run.state = state


def reconcile(draft: Draft, ref: Ref) -> None:
    run = draft.records.run(ref.owner)
    if run is None:
        draft.timers.set(ref)
    elif run.finished:
        retention.reconcile_run(draft, run)
    elif run.is_restarting:
        restarts.reconcile(draft, run)
    elif run.state is RunState.SCHEDULED and not run.abort:
        _reconcile_scheduled(draft, run)
    else:
        _reconcile_begun(draft, run)


def _reconcile_scheduled(draft: Draft, run: RunRecord) -> None:
    if run.epoch and stale.forget(draft, run):
        return
    if run.due is not None and draft.now < run.due:
        groups.expect_arrival(draft, run, run.due)
        draft.timers.set(run.ref, run.due)
        return
    ahead, more = groups.ahead_of(draft, run)
    for other in ahead:
        _arrive(draft, other)
    if more:
        groups.expect_arrival(draft, run, draft.now)
        draft.timers.soon(run.ref)
    else:
        _arrive(draft, run)


def _arrive(draft: Draft, run: RunRecord) -> None:
    groups.forget_arrival(draft, run)
    run.due = None
    if run.group is not None:
        lane = groups.lane_of(run)
        if run.parked:
            run.parked = lanes.is_parked(draft, run.ref, lane.name)
        else:
            run.parked = lanes.enter(draft, run.ref, [lane]) is not None
    if run.parked:
        draft.timers.set(run.ref)
    else:
        _begin(draft, run)


def _begin(draft: Draft, run: RunRecord) -> None:
    set_state(draft, run, RunState.RUNNING)
    run.started_at = run.started_at or draft.now
    run.due = run.deadline and draft.now + run.deadline
    draft.timers.set(run.ref, run.due)
    draft.effects.signal("run_started", run)
    if len(run.shape.nodes) > draft.settings.max_nodes:
        abort_for_size(draft, run)
    elif run.epoch:
        nodes = {node.id: node for node in draft.records.nodes(run, run.shape.by_id)}
        for shape in run.shape.nodes:
            if not nodes[shape.id].finished and all(nodes[d].finished for d in shape.after):
                draft.timers.wake(nodes[shape.id].ref)
        # A resume may have left nothing to do.
        draft.timers.wake(run.ref)
    else:
        for shape in run.shape.nodes:
            if not shape.after:
                draft.timers.wake(Ref("node", run.id, shape.id))


def _reconcile_begun(draft: Draft, run: RunRecord) -> None:
    check_deadline(draft, run)
    if draft.counters.reached_zero(keys.run(run.id, "open"), run.ref):
        _conclude(draft, run)
        return
    draft.timers.set(run.ref, run.due)
    waiting = run.abort and run.shape.finalizers and not run.finalizing
    if waiting and draft.counters.reached_zero(keys.run(run.id, "work"), run.ref):
        run.finalizing = True
        for node_id in run.shape.finalizers:
            draft.timers.wake(Ref("node", run.id, node_id))


def _conclude(draft: Draft, run: RunRecord) -> None:
    """No node is open."""
    if run.pending_state and not run.is_cancelled:
        _close(draft, run, run.pending_state)
        return
    failures = draft.counters.value(keys.run(run.id, "failed"))
    if run.wants_restart and not (run.abort or failures):
        restarts.begin(draft, run)
    elif run.shape.handlers and not run.pending_state:
        _open_handlers(draft, run, _settle(draft, run, failures))
    else:
        _close(draft, run, _settle(draft, run, failures))


def _open_handlers(draft: Draft, run: RunRecord, state: RunState) -> None:
    """They are woken whatever the state, since a resume may have left them children to delete."""
    run.pending_state, run.due = state, None
    draft.timers.set(run.ref)
    draft.counters.reset(keys.run(run.id, "open"), len(run.shape.handlers))
    for node_id in run.shape.handlers:
        if not run.epoch:
            draft.data.assume(keys.node(run.id, node_id), None)
        draft.timers.wake(Ref("node", run.id, node_id))


def _settle(draft: Draft, run: RunRecord, failures: int) -> RunState:
    """Gives the state that the run ends in, and sets its error."""
    if run.first_failed and not run.is_cancelled:
        run.error, run.error_node = (
            draft.records.node(run, run.first_failed).error,
            run.first_failed,
        )
        return RunState.FAILED
    state, run.error_node = RunState.COMPLETED, None
    if run.abort:
        state, run.error = RunState(run.abort.state), Failure(run.abort.reason)
    elif failures:
        state = RunState.FAILED
    if state is RunState.FAILED and failures:
        failed = [
            node for node in draft.records.nodes(run, run.shape.by_id) if node.state in FAILED
        ]
        # After an abort, blame the node that it caught at work.
        first = min(
            (node for node in failed if not run.abort or was_stopped(node)),
            key=lambda node: (bool(run.abort) and not node.created_at, node.finished_at),
            default=None,
        )
        if first:
            run.error, run.error_node = first.error, first.id
            if first.blame and not run.shape.is_flow:
                run.error_node = first.blame.node
    return state


def _close(draft: Draft, run: RunRecord, state: RunState) -> None:
    if run.group is not None:
        lanes.leave(draft, run.ref, [groups.lane_of(run)])
    set_state(draft, run, state)
    run.finished_at, run.parked, run.pending_state = draft.now, False, None
    retention.keep(draft, run)
    draft.data.transaction.notify.append(run.id)
    draft.effects.signal(
        "run_finished", run, state=state, error=run.error.text if run.error else None
    )
    if run.parent:
        draft.timers.wake(Ref("node", *run.parent))


def was_stopped(node: NodeRecord) -> bool:
    """Tells whether the node ended because its run was aborted."""
    abort = node.run.abort
    return abort is not None and node.error is not None and node.error[:2] == (abort.reason, "")


def cancel(draft: Draft, run: RunRecord, grace: float | None, terminate: bool = False) -> None:
    if run.finished:
        raise InvalidStateError(f"run {run.id!r} is {run.state}; only a live run can be cancelled")
    run.request = draft.nonce
    overrule(draft, run)
    give_up_at = TERMINATE if terminate else aborts.grace_until(draft, grace)
    aborts.abort(draft, run, NodeState.CANCELLED, CANCELLED, give_up_at)


def overrule(draft: Draft, run: RunRecord) -> None:
    """Whoever cancels has the last word, even after a missed deadline."""
    if run.abort and not run.is_cancelled:
        run.abort = run.abort._replace(state=NodeState.CANCELLED, reason=CANCELLED)
        # The first abort has left the `on_failure` nodes at work, in its subflows too.
        for node in draft.records.nodes(run, run.shape.by_id):
            if node.is_stopping_children:
                node.forget({"scan"})
            draft.timers.wake(node.ref)


def check_deadline(draft: Draft, run: RunRecord) -> None:
    if run.state is RunState.RUNNING and run.due is not None and draft.now >= run.due:
        _abort_as_failed(draft, run, DEADLINE)


def inherit_abort(draft: Draft, run: RunRecord) -> None:
    """Aborts a subflow whose parent is aborted, since the abort itself may take a while to come."""
    for run_id in () if run.abort else run.under:
        draft.data.assume(keys.run(run_id, "aborted"), None)
        if draft.data.read(keys.run(run_id, "aborted")):
            aborts.abort(draft, run, NodeState.CANCELLED, CANCELLED, None)


def has_room(draft: Draft, run: RunRecord, more: int) -> bool:
    """Tells whether the run may have so many more nodes. If not, it aborts the run."""
    cell = keys.run(run.id, "total")
    room = draft.settings.max_nodes - more - draft.counters.value(cell, exact=False)
    if room < _NEAR_THE_LIMIT:
        draft.data.read(cell)
    if room < 0:
        abort_for_size(draft, run)
    return room >= 0


def too_many_nodes(draft: Draft) -> str:
    return f"the run would have more than {draft.settings.max_nodes} nodes (tsumugi_max_nodes)"


def abort_for_size(draft: Draft, run: RunRecord) -> None:
    _abort_as_failed(draft, run, too_many_nodes(draft))


def _abort_as_failed(draft: Draft, run: RunRecord, reason: str) -> None:
    if not run.abort:
        draft.data.need(keys.node(run.id, node_id) for node_id in run.shape.by_id)
        unfinished = [
            n for i in run.shape.by_id if (n := draft.records.peek(run, i)) and not n.finished
        ]
        at_work = [node for node in unfinished if node.state is not NodeState.PENDING]
        names = ", ".join(repr(node.id) for node in (at_work or unfinished[:1])[:_NODES_NAMED])
        draft.effects.log(run, f"node {names}" if names else "at its end", Failure(reason))
    aborts.abort(draft, run, NodeState.FAILED, reason, aborts.grace_until(draft))
