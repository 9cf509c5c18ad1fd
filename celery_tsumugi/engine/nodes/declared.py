"""Decides a flow's node once everything in its ``after`` has finished.

The trigger and the `when` condition may skip it. Otherwise its `input` callback is called, and the
node starts in the way of its kind. The reconciler calls this for a PENDING node.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.engine.children import expansion, parents
from celery_tsumugi.engine.cluster import routing
from celery_tsumugi.engine.data import Missing, each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import assignments, callbacks, dispatch, redo, sleeps, transitions
from celery_tsumugi.engine.nodes.results import collected, result_of
from celery_tsumugi.engine.nodes.transitions import Skip
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import RunFailure
from celery_tsumugi.model.jobs import Inputs, Settled
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import AnyTrigger, Kind, NodeShape
from celery_tsumugi.model.states import FAILED, FINISHED, NodeState, RunState

_NO_INPUTS = Inputs(Stored(None), {}, None)
_state = attrgetter("state")


def decide(draft: Draft, node: NodeRecord, shape: NodeShape) -> None:
    run = node.run
    if node.is_handler and run.pending_state is not RunState.FAILED:
        transitions.skip(draft, node, Skip("the run has not failed"))
        return
    # Only a pool process has a holder. The keeper leaves callbacks, and so their values, to one.
    if len(shape.after) > 1 and draft.world.holder and reads_values(draft, run, shape):
        _read_ahead(draft, node, shape)
    after = draft.records.nodes(run, _readable(node, shape))
    is_finalizer = shape.trigger == "finally" and node.state is NodeState.PENDING
    held_back = is_finalizer and run.abort and not run.finalizing
    if held_back or not FINISHED.issuperset(map(_state, after)):
        draft.timers.set(node.ref)
    elif skip := _TRIGGERS[shape.trigger](after):
        transitions.skip(draft, node, skip)
    elif need := routing.lacking(draft, node, shape):
        routing.defer(draft, node, need)
    elif _has_unseen_children(draft, after):
        draft.timers.soon(node.ref)
    elif not draft.definitions.calls_back(run.flow, shape):
        _start(draft, node, shape, _NO_INPUTS)
    elif callbacks.may_call(draft, node):
        reads = draft.definitions.takes_values(run.flow, shape)
        _start(draft, node, shape, _inputs(draft, node, shape, after) if reads else _NO_INPUTS)


def _readable(node: NodeRecord, shape: NodeShape) -> Sequence[str]:
    """The nodes that its callbacks may read."""
    whole = node.run.shape
    return [n for n in whole.by_id if n not in whole.handlers] if node.is_handler else shape.after


def _has_unseen_children(draft: Draft, after: Sequence[NodeRecord]) -> bool:
    """A commit cannot list the children that it has added itself."""
    for node in after:
        if node.children and draft.data.touched(keys.children(node.run.id, node.id)):
            return True
    return False


def reads_values(draft: Draft, run: RunRecord, shape: NodeShape) -> bool:
    """Tells whether this process needs the run's input and results to decide the node."""
    definitions = draft.definitions
    return definitions.has(run.flow, shape) and definitions.takes_values(run.flow, shape)


def _read_ahead(draft: Draft, node: NodeRecord, shape: NodeShape) -> None:
    """Asks for what a join's callbacks take along with the records of its dependencies."""
    run = node.run
    try:
        draft.data.need(keys.node(run.id, node_id) for node_id in shape.after)
    except Missing as missing:
        lacking = set(missing.questions)
        missing.questions += [
            keys.result(run.id, n) for n in shape.after if keys.node(run.id, n) in lacking
        ]
        if keys.run(run.id, "input") not in draft.data.known:
            missing.questions.append(keys.run(run.id, "input"))
        raise


def _inputs(
    draft: Draft, node: NodeRecord, shape: NodeShape, after: Sequence[NodeRecord]
) -> Inputs:
    run, cell = node.run, keys.run(node.run.id, "input")
    settle = partial(_settled, draft, draft.definitions.collects(run.flow, shape))
    try:
        settled = dict(each(after, settle))
    except Missing as missing:
        missing.questions += [] if cell in draft.data.known else [cell]
        raise
    value, failure = Stored(draft.data.peek(cell)), None
    if node.is_handler and (error := run.error):
        failure = RunFailure(run.error_node, error.type, error.message, error.traceback)
    return Inputs(value, settled, run.scheduled_for, failure)


def _settled(draft: Draft, to_collect: Collection[str], node: NodeRecord) -> tuple[str, Settled]:
    error = node.error.text if node.error else None
    if node.state is not NodeState.COMPLETED:
        return node.id, Settled(node.state, error, None)
    is_collected = node.id in to_collect and node.kind is Kind.FAN_OUT
    result = result_of(draft, node)
    results = collected(draft, node) if is_collected else None
    return node.id, Settled(node.state, error, result, results)


def _start(draft: Draft, node: NodeRecord, shape: NodeShape, inputs: Inputs) -> None:
    flow = node.run.flow
    asks = node.state is NodeState.PENDING and draft.definitions.has_condition(flow, shape)
    if asks and not callbacks.call(draft, node.ref, draft.definitions.admits, flow, shape, inputs):
        transitions.skip(draft, node, Skip("its `when` condition is false"))
    elif node.kept:
        transitions.reopen(draft, node)
        if shape.trigger == "failure":
            redo.start_over(draft, node, new_keys=False)
        draft.timers.wake(node.ref)
    elif node.work_done and not expansion.is_outdated(draft, node):
        parents.retry_failed(draft, node)
    elif shape.kind is Kind.FAN_OUT:
        expansion.begin(draft, node, shape, inputs)
    elif shape.kind is Kind.EVENT:
        sleeps.begin_event(draft, node, shape.timeout)
    else:
        assignments.assign(
            draft, node, callbacks.call(draft, node.ref, draft.definitions.job, flow, shape, inputs)
        )
        dispatch.begin(draft, node)


def _upstream_failure(after: Sequence[NodeRecord]) -> Skip | None:
    for node in after:
        if node.state in FAILED:
            return Skip(f"{node.id!r} is {node.state}", upstream_failed=True)
        if node.upstream_failed:
            return Skip(
                f"{node.id!r} was skipped because of a failure upstream", upstream_failed=True
            )
    return None


def _success(after: Sequence[NodeRecord]) -> Skip | None:
    if skip := _upstream_failure(after):
        return skip
    for node in after:
        if node.state is NodeState.SKIPPED:
            return Skip(f"{node.id!r} was skipped")
        if node.halts:
            skip = skip or Skip(f"{node.id!r} has emptied its request's chain")
    return skip


def _failure(after: Sequence[NodeRecord]) -> Skip | None:
    return None if any(node.state in FAILED for node in after) else Skip("no dependency failed")


def _none_failed(after: Sequence[NodeRecord]) -> Skip | None:
    completed = any(node.state is NodeState.COMPLETED and not node.halts for node in after)
    return _upstream_failure(after) or (None if completed else Skip("no dependency completed"))


# Each says why a node is skipped, given how the nodes in its `after` ended, or gives None.
_TRIGGERS: dict[AnyTrigger, Callable[[Sequence[NodeRecord]], Skip | None]] = {
    "success": _success,
    "failure": _failure,
    "none_failed": _none_failed,
    "always": lambda after: None,
    "finally": lambda after: None,
    "on_failure": lambda after: None,
}
