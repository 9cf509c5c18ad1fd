"""From "may run" to a message: through the delay, the backoff and the lanes."""

from celery_tsumugi.engine.children import parents, subflows
from celery_tsumugi.engine.cluster import messages, routing
from celery_tsumugi.engine.definitions import CallbackError
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import groups, lanes, places
from celery_tsumugi.engine.nodes import callbacks, deadlines, transitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.records import Hold, Lane, NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import BAND, Next


def begin(draft: Draft, node: NodeRecord) -> None:
    """For a PENDING node that has its job."""
    if node.group_lane:
        node.group_lane = groups.lent_lane(draft, node, node.group_lane) or node.group_lane
    options = places.options_of(draft, node)
    if due := end_of_delay(node, options):
        transitions.free_window_slot(draft, node)
        transitions.schedule(draft, node, due)
    else:
        _through_lanes(draft, node, options)


def end_of_delay(node: NodeRecord, options: Options) -> float | None:
    if options.delay and node.started_at is None and node.kind is Kind.TASK:
        return max(node.created_at or 0, node.run.started_at or 0) + options.delay
    return None


def reconcile(draft: Draft, node: NodeRecord) -> None:
    """For a SCHEDULED node."""
    if node.parked:
        if lanes.is_parked(draft, node.ref, node.parked):
            draft.set_timer(node.ref)
            return
    elif node.due is None and not _ask_backoff(draft, node):
        return
    if node.due is not None and draft.now < node.due:
        draft.set_timer(node.ref, node.due)
    elif _ask_late_options(draft, node):
        _through_lanes(draft, node, places.options_of(draft, node))


def _ask_late_options(draft: Draft, node: NodeRecord) -> bool:
    """Calls the performer's option functions, which the process that first sent the node lacked."""
    if node.policy is None or not (names := draft.definitions.late_options(node)):
        return True
    if not callbacks.may_call(draft, node, routing.task(node.task)):
        return False
    payload = draft.peek(keys.payload(node.run.id, node.id))
    try:
        late = draft.ask(node.ref, draft.definitions.compute_options, node.task, names, payload)
    except CallbackError as error:
        transitions.fail(draft, node, error.failure, error.__cause__)
        return False
    node.options = {**(node.options or {}), **dict.fromkeys(names), **late}
    return True


def _ask_backoff(draft: Draft, node: NodeRecord) -> bool:
    source = node.declared or node.fan_out
    in_flow = source and "backoff" in source.options
    need = routing.flow_node(node) if in_flow else routing.task(node.task)
    if (backoff := draft.definitions.backoff(node)) is None:
        routing.defer(draft, node, need)
        return False
    if not callbacks.may_call(draft, node, need):
        return False
    try:
        with draft.world.supervise(node.ref):
            seconds = backoff(node.failures)
    except CallbackError as error:
        transitions.fail(draft, node, error.failure, error.__cause__)
        return False
    transitions.move(draft, node, NodeState.SCHEDULED)
    node.due = draft.now + seconds
    return True


def _through_lanes(draft: Draft, node: NodeRecord, options: Options) -> None:
    ahead = node.lanes if node.parked else places.lanes_of(draft, node, options, to_send=True)
    if ahead:
        node.lanes = tuple(lane for lane in ahead if lane.hold is not Hold.NEVER)
        if node.parked:
            # The lane that it waited in has let it in.
            ahead = ahead[[lane.name for lane in ahead].index(node.parked) + 1 :]
        ahead = tuple(lane for lane in ahead if not (node.placed and lane.hold is Hold.LIFE))
        full = lanes.enter(draft, node.ref, ahead, options.priority)
        node.placed = full is None or full.hold is not Hold.LIFE
        node.parked = None
        if full:
            park(draft, node, full)
            return
    if node.work_done:
        parents.revive(draft, node)
    elif node.kind is Kind.SUBFLOW:
        subflows.launch(draft, node)
    else:
        _enqueue(draft, node, options)


def _enqueue(draft: Draft, node: NodeRecord, options: Options) -> None:
    transitions.move(draft, node, NodeState.QUEUED)
    node.dispatch_id = draft.mint()
    deadlines.start(draft, node)
    if options.priority:
        node.urgent = True
        urgent = keys.urgent(node.task, node.queue)
        draft.insert(urgent, node.ref.name, Next(-options.priority * BAND))
    messages.send(draft, node)


def park(draft: Draft, node: NodeRecord, lane: Lane) -> None:
    transitions.move(draft, node, NodeState.SCHEDULED)
    transitions.free_window_slot(draft, node)
    node.parked, node.note = lane.name, lane.label
    draft.set_timer(node.ref)
