"""What a worker tells monitoring: ids on log records, durations and gauges."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from celery_tsumugi import telemetry
from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.body.context import current_context
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.messages import UNKNOWN, Entry
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import RunState
from celery_tsumugi.model.transaction import PAGE, Range, Size
from celery_tsumugi.runtime import Runtime

Readings = list[tuple[dict[str, str], int]]


@cache
def tag_log_records() -> None:
    """Adds the run's and the node's ids. Without a prefix they could clash with an ``extra``."""
    make_record = logging.getLogRecordFactory()

    def make_tagged_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record, node = make_record(*args, **kwargs), current_context.get()
        record.tsumugi_run_id = node.run_id if node else ""
        record.tsumugi_node_id = node.node_id if node else ""
        return record

    logging.setLogRecordFactory(make_tagged_record)


def durations(attempt: Attempt, entries: Iterable[Entry]) -> tuple[float, float]:
    """Returns how long a node was queued, and how long it ran. An `inline` one was never queued."""
    node, claimed_at = attempt.node, attempt.node.claimed_at or 0
    own = (entry for entry in entries if (entry.run_id, entry.node_id) == (node.run.id, node.id))
    sent_at = next((NodeRecord.unpack(entry.node_record).sent_at for entry in own), None)
    return claimed_at - (sent_at or claimed_at), attempt.now - claimed_at


def offer_gauges(runtime: Runtime, queues: Callable[[], Iterable[str]]) -> None:
    if (metrics := telemetry.metrics(set_up=False)) is None:
        return
    pid = os.getpid()

    def only_here(read: Callable[[], Readings]) -> Callable[[], Readings]:
        # Pool processes inherit the callbacks.
        return lambda: read() if os.getpid() == pid else []

    def runs(state: RunState) -> Callable[[], Readings]:
        return only_here(
            partial(runtime.read, partial(_runs, list(runtime.registry.runnables), state))
        )

    def waiting() -> Readings:
        backlogs = {queue: runtime.scheduler.publisher.backlog(queue) for queue in queues()}
        known = {q: n for q, n in backlogs.items() if n is not None and n != UNKNOWN}
        queued = [({"for": "worker", "queue": q}, n) for q, n in known.items()]
        return [*queued, ({"for": "limit"}, runtime.read(_parked))]

    metrics.observe(
        {
            "tsumugi.work.waiting": only_here(waiting),
            "tsumugi.runs.delayed": runs(RunState.SCHEDULED),
            "tsumugi.runs.active": runs(RunState.RUNNING),
            "tsumugi.runs.failed": runs(RunState.FAILED),
        }
    )


def _runs(flows: list[str], state: RunState, draft: Draft) -> Readings:
    sizes = {flow: Size(keys.index(flow, state)) for flow in flows}
    everything = Size(keys.index(None, state))
    draft.data.need((everything, *sizes.values()))
    counts = {flow: draft.data.peek(size) for flow, size in sizes.items()}
    # Single tasks, and flows that this worker does not know.
    counts[""] = draft.data.peek(everything) - sum(counts.values())
    return [({"flow": flow}, count) for flow, count in counts.items()]


def _parked(draft: Draft) -> int:
    lanes = draft.data.peek(Range(keys.LANES, 5 * PAGE))
    sizes = [Size(keys.lane(name, "waiting")) for name, _ in lanes]
    draft.data.need(sizes)
    return sum(map(draft.data.peek, sizes))
