"""Reads what spans many runs, for `Tsumugi`: schedules, pauses, limits and workers."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from celery_tsumugi.api.status import LimitStatus, ScheduleStatus, WorkerStatus
from celery_tsumugi.codec.secret_fields import wrap_secrets
from celery_tsumugi.codec.values import decode
from celery_tsumugi.definition.flows import FlowDefinition
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.definition.runnable import Runnable
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.names import as_datetime
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.records import ScheduleRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.transaction import PAGE, Range, Size

_MAX_PAUSES = 10_000


def schedules(draft: Draft, runnable: Runnable[Any, Any]) -> list[ScheduleStatus]:
    flow = runnable.name
    ids = [
        schedule_id for schedule_id, _ in draft.data.peek(Range(keys.schedules(flow), 2**31 - 1))
    ]
    draft.data.need(keys.schedule(flow, schedule_id) for schedule_id in ids)
    draft.data.need(keys.schedule_pause(flow, schedule_id) for schedule_id in ids)
    texts = {schedule_id: draft.data.peek(keys.schedule(flow, schedule_id)) for schedule_id in ids}
    records = {i: ScheduleRecord.unpack(text) for i, text in texts.items() if text}
    return [
        ScheduleStatus(
            id=schedule_id,
            flow=flow,
            cron=record.cron,
            tz=record.tz,
            # Version 0.1.0 stored some secrets' defaults as plain text.
            input=wrap_secrets(decode(record.input), runnable.input_type),
            group=record.group,
            next_run_at=as_datetime(record.next_run_at),
            last_fired_at=as_datetime(record.last_fired_at),
            last_run_id=record.last_run_id,
            skipped=record.skipped,
            is_paused=draft.data.peek(keys.schedule_pause(flow, schedule_id)) is not None,
        )
        for schedule_id, record in records.items()
    ]


def pause_revisions(draft: Draft) -> dict[str, str]:
    members = sorted(draft.data.peek(Range(keys.PAUSED, _MAX_PAUSES)))
    return {name: lanes.pause_revision(score) for name, score in members}


def limit_statuses(draft: Draft, registry: Registry) -> list[LimitStatus]:
    """The caps and rates that this process's code declares, and lanes that have waiters."""
    cells = [keys.lane_limit(name) for name, _ in draft.data.peek(Range(keys.LANES, PAGE))]
    draft.data.need(cells)
    waited_for = (Lane.parse(json.loads(text)) for text in map(draft.data.peek, cells) if text)
    lanes = {lane.name: lane for lane in (*_declared_lanes(registry), *waited_for)}
    sizes = {name: [Size(keys.lane(name, part)) for part in ("taken", "waiting")] for name in lanes}
    draft.data.need(size for pair in sizes.values() for size in pair)
    return [
        LimitStatus(lane.label, lane.limit, *map(draft.data.peek, sizes[name]))
        for name, lane in lanes.items()
    ]


def _declared_lanes(registry: Registry) -> Iterator[Lane]:
    if registry.settings.concurrency:
        yield lanes.namespace(registry.settings.concurrency)
    for name in (*registry.performers, *filter(registry.workflow, registry.runnables)):
        options = registry.options(name).values
        if concurrency := options.get("concurrency"):
            yield lanes.concurrency(name, concurrency)
        if rate := options.get("rate"):
            yield lanes.rate(name, *rate)


def worker_statuses(draft: Draft) -> list[WorkerStatus]:
    live = workers.live(draft)
    return [
        WorkerStatus(
            live[boot].hostname,
            datetime.fromtimestamp(live[boot].seen_at, UTC),
            list(live[boot].queues),
            list(capabilities.tasks),
            list(capabilities.flows),
        )
        for boot, capabilities in workers.capabilities_of(draft, live).items()
    ]


def queues(registry: Registry, flow: Runnable[Any, Any]) -> dict[str, str | None]:
    found = {}
    for node in flow.shape.nodes:
        if node.task and Kind.SUBFLOW not in (node.kind, node.child_kind):
            options = registry.options(node.task)
            if isinstance(flow, FlowDefinition):
                options = flow.declarations[node.id].options.over(options)
            computed = "queue" in options.functions
            queue = options.values.get("queue")
            found[node.id] = None if computed else _routed(registry, node.task, queue)
    return found


def _routed(registry: Registry, task: str, queue: str | None) -> str | None:
    try:
        return registry.queue_of(task, Args(), queue) or None
    except (LookupError, TypeError, ValueError):
        # A router that reads the task's arguments.
        return None
