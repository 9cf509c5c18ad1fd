"""Says what a run or a node waits for. It reads a bounded amount, however large the run."""

from collections.abc import Mapping

from celery_tsumugi.api.status import Awaited
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import within_calendar
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState, RunState
from celery_tsumugi.model.transaction import PAGE, Range

AT_WORK = NodeState.QUEUED, NodeState.RUNNING
_BEGUN = NodeState.SCHEDULED, NodeState.QUEUED, NodeState.WAITING
# For a line in a list of runs.
_NODES_READ, _CAUSES_NAMED = 25, 3
_WAITERS_READ = 5
_CHILDREN = "its children"


def is_waiting(draft: Draft, run: RunRecord) -> bool:
    if run.state is not RunState.RUNNING:
        return not run.finished
    draft.data.need(cells := [keys.count(run.id, state) for state in AT_WORK])
    return not any(draft.counters.value(cell, exact=False) for cell in cells)


def of_run(draft: Draft, run: RunRecord, counts: Mapping[NodeState, int]) -> str | None:
    if run.finished:
        return None
    if run.pending_state is RunState.FAILED and not run.is_cancelled:
        return "its on_failure nodes to end"
    if run.abort:
        return f"its nodes to end, since {run.abort.reason}"
    if run.parked:
        return f"group {run.group!r}"
    if run.state is RunState.SCHEDULED:
        return f"its start, at {_time_text(run.due)}" if run.due else "its resume to take effect"
    return None if counts[NodeState.RUNNING] else _of_its_nodes(draft, run, counts)


def _of_its_nodes(draft: Draft, run: RunRecord, counts: Mapping[NodeState, int]) -> str | None:
    causes = [cause for node in _likely_open(draft, run, counts) if (cause := of_node(node))]
    if not causes or _CHILDREN in causes:
        others = {
            NodeState.QUEUED: "a worker",
            NodeState.SCHEDULED: "a delay, a retry or a limit",
        }
        causes = [cause for cause in causes if cause != _CHILDREN]
        causes += [cause for state, cause in others.items() if counts[state]]
    if not causes and counts[NodeState.WAITING]:
        return "a sleep, an event or a subflow in one of its nodes"
    named = list(dict.fromkeys(causes))
    return "; ".join(named[:_CAUSES_NAMED] + ["more"] * (len(named) > _CAUSES_NAMED)) or None


def _likely_open(draft: Draft, run: RunRecord, counts: Mapping[NodeState, int]) -> list[NodeRecord]:
    def read(first: int, count: int) -> list[NodeRecord]:
        shapes = run.shape.nodes[first : first + count]
        return list(filter(None, each(shapes, lambda shape: draft.records.peek(run, shape.id))))

    # As many have ended as come before the first open one, unless it has branches or children.
    ended = counts[NodeState.COMPLETED] + counts[NodeState.SKIPPED]
    if 0 < (begun := sum(counts[state] for state in _BEGUN)) <= _NODES_READ:
        nodes = read(ended, begun)
        if sum(node.state in _BEGUN for node in nodes) == begun:
            return nodes
    first = max(0, min(ended - _NODES_READ // 2, len(run.shape.nodes) - _NODES_READ))
    return read(first, _NODES_READ)


def of_node(node: NodeRecord) -> str | None:
    if node.note or node.finished:
        return node.note
    if node.state is NodeState.SCHEDULED:
        return f"its next attempt, at {_time_text(node.due)}" if node.due else None
    if node.state is NodeState.QUEUED:
        # A canvas's task has none if only the router of its sender can tell.
        return f"a worker on queue {node.queue!r}" if node.queue else "a worker"
    if node.state is not NodeState.WAITING:
        return None
    if node.pending_state or node.child_run:
        return _CHILDREN if node.pending_state else f"run {node.child_run!r}"
    causes = [f"the event {name!r}" for name in node.awaits_events]
    causes += [f"a message of {topic!r}" for topic in node.awaits_topics]
    causes += [f"node {child_id!r}" for child_id in node.awaits_children]
    causes += [f"the time {_time_text(node.due)}"] if node.due else []
    return " or ".join(causes)


def awaited(draft: Draft, run: RunRecord) -> Awaited:
    """Children are found through the sets of waiters, whose keys are among the last it owns."""
    if run.finished:
        return Awaited([], [], [])
    owned = draft.data.peek(Range(keys.owned(run.id), PAGE, until=0, descending=True))
    prefix = keys.event_waiters(run.id, "")
    sets = [Range(key, _WAITERS_READ) for key, _ in owned if key.startswith(prefix)]
    waiters = [node_id for page in each(sets, draft.data.peek) for node_id, _ in page]
    found = each([*run.shape.by_id, *waiters], lambda node_id: draft.records.peek(run, node_id))
    nodes = [node for node in found if node]
    events = dict.fromkeys(name for node in nodes for name in node.awaits_events)
    later = [n.id for n in nodes if n.kind is Kind.EVENT and n.state is NodeState.PENDING]
    names = [*events, *later]
    values = each(names, lambda name: draft.data.peek(keys.event(run.id, name)))
    sent = {name for name, value in zip(names, values, strict=True) if value}
    return Awaited(
        [name for name in events if name not in sent],
        list(dict.fromkeys(topic for node in nodes for topic in node.awaits_topics)),
        [name for name in later if name not in sent],
    )


def _time_text(seconds: float | None) -> str:
    return f"{within_calendar(seconds or 0):%Y-%m-%d %H:%M:%S} UTC"
