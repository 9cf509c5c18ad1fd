"""Schedules. Firing and moving on to the next occurrence are one commit, so each fires once."""

from dataclasses import replace
from datetime import UTC, datetime

from celery_tsumugi.engine import cron, handover, runs
from celery_tsumugi.engine.code import CallbackError
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.handover import Need
from celery_tsumugi.errors import FlowNotFoundError, InvalidInputError, NotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Launch, Notice
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import RunRecord, ScheduleRecord
from celery_tsumugi.model.values import Stored


def load(draft: Draft, flow: str, schedule_id: str) -> ScheduleRecord | None:
    text = draft.read(keys.schedule(flow, schedule_id))
    return ScheduleRecord.unpack(text) if text else None


def upsert(draft: Draft, flow: str, schedule_id: str, wanted: ScheduleRecord) -> None:
    schedule = load(draft, flow, schedule_id) or ScheduleRecord()
    # An unchanged pattern keeps an occurrence that is overdue.
    if (schedule.cron, schedule.tz) != (wanted.cron, wanted.tz):
        schedule.next_run_at = cron.next_time(wanted.cron, wanted.tz, draft.now)
    schedule.__dict__.update(wanted.__dict__)
    draft.insert(keys.schedules(flow), schedule_id, 0)
    _save(draft, Ref("schedule", flow, schedule_id), schedule)


def remove(draft: Draft, flow: str, schedule_id: str) -> bool:
    existed = load(draft, flow, schedule_id) is not None
    draft.put(keys.schedule(flow, schedule_id), None)
    draft.remove(keys.schedules(flow), schedule_id)
    draft.set_timer(Ref("schedule", flow, schedule_id))
    return existed


def tend(draft: Draft, ref: Ref) -> None:
    schedule = load(draft, ref.owner, ref.part)
    due = schedule.next_run_at if schedule else None
    if schedule is None or due is None or draft.now < due:
        draft.set_timer(ref, due)
        return
    due = cron.latest_time(schedule.cron, schedule.tz, due, draft.now)
    try:
        launch = _launch(draft, ref, schedule, due)
    except CallbackError as error:
        # The stored input no longer fits today's code.
        problem = InvalidInputError(f"schedule {ref.part!r} of {ref.owner!r}: {error}")
        draft.notices.append(
            Notice("keeper_error", ref.owner, {"exception": problem, "timer": ref.name})
        )
        schedule.skipped += 1
    else:
        if isinstance(launch, Need):
            handover.offer(draft, ref, launch)
            return
        if not _fire(draft, ref, schedule, launch, due):
            schedule.skipped += 1
    schedule.next_run_at = cron.next_time(schedule.cron, schedule.tz, draft.now)
    _save(draft, ref, schedule)


def fire_now(draft: Draft, flow: str, schedule_id: str, suffix: str = "") -> RunRecord:
    """An extra run, beside the pattern. Calls with the same ``suffix`` give the same run."""
    if (schedule := load(draft, flow, schedule_id)) is None:
        raise NotFoundError(f"{flow!r} has no schedule {schedule_id!r}")
    try:
        launch = _launch(draft, Ref("schedule", flow, schedule_id), schedule, draft.now)
    except CallbackError as error:
        raise InvalidInputError(str(error)) from None
    if isinstance(launch, Need):
        raise FlowNotFoundError(f"this process lacks {launch.what}")
    return runs.start_once(draft, f"{flow}:{schedule_id}-{suffix or draft.nonce}", launch)


def _launch(draft: Draft, ref: Ref, schedule: ScheduleRecord, due: float) -> Launch | Need:
    launch = handover.launch(draft, ref, ref.owner, Stored(schedule.input))
    if isinstance(launch, Need):
        return launch
    return replace(launch, group=schedule.group, priority=schedule.priority, scheduled_for=due)


def _fire(draft: Draft, ref: Ref, schedule: ScheduleRecord, launch: Launch, due: float) -> bool:
    if schedule.skip_if_running and schedule.last_run_id:
        last = draft.run(schedule.last_run_id)
        if last and not last.finished:
            return False
    run_id = f"{ref.owner}:{ref.part}-{datetime.fromtimestamp(due, UTC):%Y%m%dT%H%M%SZ}"
    runs.start(draft, run_id, launch)
    schedule.last_fired_at, schedule.last_run_id = draft.now, run_id
    return True


def _save(draft: Draft, ref: Ref, schedule: ScheduleRecord) -> None:
    draft.put(keys.schedule(ref.owner, ref.part), schedule.pack())
    draft.set_timer(ref, schedule.next_run_at)
