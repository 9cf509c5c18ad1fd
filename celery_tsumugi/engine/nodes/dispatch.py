"""Takes a node that has its job through its delay, its backoff and its lanes, and queues it.

The reconciler calls `begin` for a PENDING node and `reconcile` for a SCHEDULED one. A subflow goes
the same way, and starts its run where a task would be queued. A chain or a group opens there.
"""

from celery_tsumugi.engine.canvas import containers, values
from celery_tsumugi.engine.children import parents, subflows
from celery_tsumugi.engine.cluster import batches, messages, routing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes, places
from celery_tsumugi.engine.nodes import assignments, callbacks, deadlines, transitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import BAND, Next


def begin(draft: Draft, node: NodeRecord) -> None:
    if node.group_lane:
        assignments.borrow_group_lane(draft, node, node.group_lane)
    options = assignments.options_of(draft, node)
    if due := end_of_delay(node, options):
        places.free_window_slot(draft, node)
        transitions.schedule(draft, node, due)
    else:
        _through_lanes(draft, node, options)


def end_of_delay(node: NodeRecord, options: Options) -> float | None:
    if node.started_at is not None or node.kind is Kind.SUBFLOW:
        return None
    if options.delay:
        return max(node.created_at or 0, node.run.started_at or 0) + options.delay
    return options.not_before


def reconcile(draft: Draft, node: NodeRecord) -> None:
    if node.parked:
        if lanes.is_parked(draft, node.ref, node.parked):
            draft.timers.set(node.ref)
            return
    elif node.due is None and not _ask_backoff(draft, node):
        return
    if node.due is not None and draft.now < node.due:
        draft.timers.set(node.ref, node.due)
    elif not node.lacks_options or _ask_late_options(draft, node):
        _through_lanes(draft, node, assignments.options_of(draft, node))


def _ask_late_options(draft: Draft, node: NodeRecord) -> bool:
    """Calls the performer's option functions, which the process that first sent the node lacked."""
    if not draft.definitions.has_task(node.task):
        routing.defer(draft, node, routing.task(node.task))
        return False
    if not callbacks.may_call(draft, node, routing.task(node.task)):
        return False
    payload = values.whole_payload(draft, node)
    names = draft.definitions.late_options(node)
    late = callbacks.call(
        draft, node.ref, draft.definitions.compute_options, node.task, names, payload
    )
    assignments.add_options(node, {**dict.fromkeys(names), **late})
    return True


def _ask_backoff(draft: Draft, node: NodeRecord) -> bool:
    """Calls the node's backoff function. Gives False if another process has to."""
    source = node.declared or node.fan_out
    in_flow = source and "backoff" in source.options
    need = routing.flow_node(node) if in_flow else routing.task(node.task)
    if (backoff := draft.definitions.backoff(node)) is None:
        routing.defer(draft, node, need)
        return False
    if not callbacks.may_call(draft, node, need):
        return False
    seconds = callbacks.call(draft, node.ref, backoff, node.failures)
    transitions.move(draft, node, NodeState.SCHEDULED, draft.now + seconds)
    return True


def _through_lanes(draft: Draft, node: NodeRecord, options: Options) -> None:
    if full := places.enter(draft, node, options):
        park(draft, node, full)
    elif node.work_done:
        parents.retry_failed(draft, node)
    elif node.kind is Kind.SUBFLOW:
        subflows.launch(draft, node)
    elif node.kind in CONTAINERS:
        containers.begin(draft, node)
    else:
        _enqueue(draft, node, options)


def _enqueue(draft: Draft, node: NodeRecord, options: Options) -> None:
    transitions.move(draft, node, NodeState.QUEUED)
    node.dispatch_id = draft.new_id()
    deadlines.start(draft, node)
    if options.priority:
        node.urgent = True
        urgent = keys.urgent(node.task, node.queue)
        draft.data.insert(urgent, node.ref.name, Next(-options.priority * BAND))
    messages.send(draft, node, batches.size(draft, node, options))


def park(draft: Draft, node: NodeRecord, lane: Lane) -> None:
    transitions.move(draft, node, NodeState.SCHEDULED)
    places.free_window_slot(draft, node)
    node.note = lane.label
    draft.timers.set(node.ref)


def note_yield(draft: Draft, node: NodeRecord) -> None:
    """Notes that the node's message has claimed a more urgent node in its place.

    If the reply is lost, a second try might pick a third node. Since this changes the record that
    both tries guard on, only one of them can be stored.
    """
    node.yielded_in = draft.nonce
