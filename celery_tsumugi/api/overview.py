"""Reads what spans many runs, for `Tsumugi`: lists of runs, schedules, limits and workers."""

import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery_tsumugi.api.readers import Detail, run_status
from celery_tsumugi.api.run import MAX_PAGE, check_run_id
from celery_tsumugi.api.status import LimitStatus, RunPage, RunStatus, ScheduleStatus, WorkerStatus
from celery_tsumugi.codec.secret_fields import wrap_secrets
from celery_tsumugi.codec.values import decode
from celery_tsumugi.definition.flows import FlowDefinition
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.errors import InvalidInputError, RunNotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.names import as_datetime, check_count, check_text, suggestion
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.records import ScheduleRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import RunState
from celery_tsumugi.model.transaction import PAGE, Member, Range, Size
from celery_tsumugi.runtime import Runtime

_MAX_PAUSES = 10_000


def runs(
    runtime: Runtime,
    flow: str | Runnable[Any, Any] | None,
    state: RunState | str | None,
    group: str | int | None,
    limit: int,
    before: str | None,
    detail: Detail,
    max_scanned: float,
) -> RunPage:
    """Newest first. No index combines a group with other filters, so a group's runs are scanned."""
    with refusing(InvalidInputError):
        check_count(limit, "limit", most=MAX_PAGE)
        flow = None if flow is None else check_text(runtime.registry.name_of(flow), "flow")
        group = None if group is None else check_text(group, "group")
        if state is not None and state not in list(RunState):
            hint = suggestion(str(state).upper(), map(str, RunState))
            raise ValueError(f"unknown state {state!r}{hint}")
    state = None if state is None else RunState(state)
    index = keys.index(flow, state) if group is None else keys.group_index(group)
    below = math.inf
    if before is not None:
        cursor = Member(keys.index(), check_run_id(before))
        below = runtime.read(lambda draft: draft.data.peek(cursor))
        if below is None:
            raise RunNotFoundError(f"no run {before!r} to list the runs before; it may be deleted")

    size = min(limit + 1, PAGE)

    def page(draft: Draft) -> tuple[list[tuple[str, float]], list[RunStatus]]:
        members = draft.data.peek(Range(index, size, until=below - 1, descending=True))
        draft.data.need(keys.run(run_id) for run_id, _ in members)
        # Unguarded, since some run of the page is nearly always changing.
        texts = {run_id: draft.data.peek(keys.run(run_id)) for run_id, _ in members}
        records = each(
            (r for r in texts if texts[r]), lambda r: draft.records.parse_run(r, texts[r])
        )
        wanted = [r for r in records if flow in (None, r.flow) and state in (None, r.state)]
        live = (run for run in wanted if not run.deleting)
        return members, each(live, partial(run_status, draft, runtime.registry, detail=detail))

    found: list[RunStatus] = []
    while True:
        members, statuses = runtime.read(page)
        found += statuses
        if len(found) > limit:
            return RunPage(found[:limit], found[limit - 1].id)
        if len(members) < size:
            return RunPage(found, None)
        last, below = members[-1]
        if (max_scanned := max_scanned - size) <= 0:
            return RunPage(found, last)


def schedules(draft: Draft, runnable: Runnable[Any, Any]) -> list[ScheduleStatus]:
    flow = runnable.name
    ids = [
        schedule_id for schedule_id, _ in draft.data.peek(Range(keys.schedules(flow), 2**31 - 1))
    ]
    draft.data.need(keys.schedule(flow, schedule_id) for schedule_id in ids)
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
