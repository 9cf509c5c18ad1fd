"""Starts the runs of schedules.

The commit that moves on to the next occurrence notes this one, so each fires once. Starting the run
may call the user's code, which only a pool process does. Until then the occurrence waits in a
`FiringRecord`, which has a timer of its own.
"""

from collections.abc import Sequence
from datetime import UTC, datetime

from celery_tsumugi.codec.values import Stored
from celery_tsumugi.engine.cluster import routing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import callbacks
from celery_tsumugi.engine.runs import cron, lifecycle
from celery_tsumugi.engine.world import CallbackError
from celery_tsumugi.errors import InvalidInputError, NotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Notice
from celery_tsumugi.model.records import FiringRecord, RunRecord, ScheduleRecord

# Occurrences that wait for a free pool process. Beyond that, the oldest are skipped.
_MAX_WAITING = 100
_TIME_IN_ID = "%Y%m%dT%H%M%SZ"


def load(draft: Draft, flow: str, schedule_id: str) -> ScheduleRecord | None:
    text = draft.data.read(keys.schedule(flow, schedule_id))
    return ScheduleRecord.unpack(text) if text else None


def upsert(draft: Draft, flow: str, schedule_id: str, wanted: ScheduleRecord) -> None:
    if (schedule := load(draft, flow, schedule_id)) is None:
        # Release 0.1.0 leaves it behind when it removes a schedule.
        draft.data.put(keys.schedule_pause(flow, schedule_id), None)
        schedule = ScheduleRecord()
    # An unchanged pattern keeps an occurrence that is overdue.
    is_changed = (schedule.cron, schedule.tz) != (wanted.cron, wanted.tz)
    if is_changed and not _is_paused(draft, flow, schedule_id):
        schedule.next_run_at = cron.next_time(wanted.cron, wanted.tz, draft.now)
    schedule.__dict__.update(wanted.__dict__)
    draft.data.insert(keys.schedules(flow), schedule_id, 0)
    draft.data.put(keys.schedule(flow, schedule_id), schedule.pack())
    draft.timers.set(Ref("schedule", flow, schedule_id), schedule.next_run_at)


def remove(draft: Draft, flow: str, schedule_id: str) -> bool:
    existed = load(draft, flow, schedule_id) is not None
    draft.data.put(keys.schedule(flow, schedule_id), None)
    draft.data.put(keys.firing(flow, schedule_id), None)
    draft.data.put(keys.schedule_pause(flow, schedule_id), None)
    draft.data.remove(keys.schedules(flow), schedule_id)
    for kind in "schedule", "firing":
        draft.timers.set(Ref(kind, flow, schedule_id))
    return existed


def existing(draft: Draft, flow: str, schedule_id: str) -> ScheduleRecord:
    if (schedule := load(draft, flow, schedule_id)) is None:
        raise NotFoundError(f"{flow!r} has no schedule {schedule_id!r}")
    return schedule


def set_paused(draft: Draft, flow: str, schedule_id: str, *, paused: bool) -> bool:
    """Tells whether that is a change. With no next time, workers of 0.1.0 do not fire it either."""
    schedule = existing(draft, flow, schedule_id)
    is_change = _is_paused(draft, flow, schedule_id) != paused
    if paused:
        schedule.next_run_at = None
        draft.data.put(keys.firing(flow, schedule_id), None)
        draft.timers.set(Ref("firing", flow, schedule_id))
    elif is_change:
        schedule.next_run_at = cron.next_time(schedule.cron, schedule.tz, draft.now)
    if is_change:
        draft.data.put(keys.schedule_pause(flow, schedule_id), draft.nonce if paused else None)
    draft.data.put(keys.schedule(flow, schedule_id), schedule.pack())
    draft.timers.set(Ref("schedule", flow, schedule_id), schedule.next_run_at)
    return is_change


def _is_paused(draft: Draft, flow: str, schedule_id: str) -> bool:
    draft.data.assume(cell := keys.schedule_pause(flow, schedule_id), None)
    return draft.data.read(cell) is not None


def reconcile(draft: Draft, ref: Ref) -> None:
    schedule = load(draft, ref.owner, ref.part)
    due = schedule.next_run_at if schedule else None
    if due is not None and draft.now >= due:
        # It stays due until a worker with the flow notes it, so missed occurrences count as one.
        due = draft.now + draft.settings.lease / 2
        draft.timers.wake(Ref("firing", ref.owner, ref.part))
    draft.timers.set(ref, due)


def reconcile_firing(draft: Draft, ref: Ref) -> None:
    """Notes an occurrence that is due, and fires it once the flow's code may be called."""
    draft.timers.set(ref)
    if (schedule := load(draft, ref.owner, ref.part)) is None:
        return
    if _is_paused(draft, ref.owner, ref.part):
        # An upsert by 0.1.0 has given it a next time.
        set_paused(draft, ref.owner, ref.part, paused=True)
        return
    cell = keys.firing(ref.owner, ref.part)
    draft.data.assume(cell, None)
    firing = FiringRecord.unpack(draft.data.read(cell) or "{}")
    firing.ref, due = ref, schedule.next_run_at
    is_due = due is not None and draft.now >= due
    if due is not None and is_due and draft.definitions.version(ref.owner):
        _note_occurrence(draft, schedule, firing, due)
        draft.timers.set(Ref("schedule", ref.owner, ref.part), schedule.next_run_at)
        is_due = False
    if firing.occurrences or is_due:
        _go_on(draft, schedule, firing)
    draft.data.put(cell, firing.pack() if firing.occurrences or is_due else None)
    draft.data.put(keys.schedule(ref.owner, ref.part), schedule.pack())


def _note_occurrence(
    draft: Draft, schedule: ScheduleRecord, firing: FiringRecord, due: float
) -> None:
    latest = cron.latest_time(schedule.cron, schedule.tz, due, draft.now)
    occurrences = [*firing.occurrences, latest]
    firing.occurrences = occurrences[-_MAX_WAITING:]
    schedule.skipped += len(occurrences) - len(firing.occurrences)
    schedule.next_run_at = cron.next_time(schedule.cron, schedule.tz, draft.now, latest)


def _go_on(draft: Draft, schedule: ScheduleRecord, firing: FiringRecord) -> None:
    ref, flow = firing.ref, firing.ref.owner
    if firing.holder and (found := callbacks.review(draft, firing)):
        if isinstance(found, Failure):
            _skip_all(draft, schedule, firing, found)
    elif need := routing.launcher(draft, flow):
        routing.ask(draft, firing, need)
    elif ref in draft.calls.permitted or not draft.definitions.launch_calls_back(flow):
        _fire_all(draft, schedule, firing)
    elif not callbacks.claim(draft, firing):
        routing.ask(draft, firing, routing.flow(flow))


def _fire_all(draft: Draft, schedule: ScheduleRecord, firing: FiringRecord) -> None:
    try:
        while firing.occurrences and not draft.data.is_full:
            due, *rest = firing.occurrences
            if not _fire(
                draft, firing.ref, schedule, _launch(draft, firing.ref, schedule, due), due
            ):
                schedule.skipped += 1
            firing.occurrences = rest
    except CallbackError as error:
        # The stored input no longer fits today's code.
        _skip_all(draft, schedule, firing, error.failure)
    if firing.occurrences:
        draft.timers.soon(firing.ref)


def _skip_all(draft: Draft, schedule: ScheduleRecord, firing: FiringRecord, why: Failure) -> None:
    ref = firing.ref
    problem = InvalidInputError(f"schedule {ref.part!r} of {ref.owner!r}: {why.summary}")
    details = {"exception": problem, "timer": ref._replace(kind="schedule").name}
    draft.effects.notices.append(Notice("keeper_error", ref.owner, details))
    schedule.skipped += len(firing.occurrences)
    firing.occurrences = ()


def fire_now(draft: Draft, flow: str, schedule_id: str, suffix: str = "") -> RunRecord:
    """Starts an extra run. Calls with the same ``suffix`` give the same run."""
    return _start_extra(draft, Ref("schedule", flow, schedule_id), draft.now, suffix or draft.nonce)


def fire_late(draft: Draft, flow: str, schedule_id: str, due: float) -> RunRecord:
    """Starts the run of a past occurrence, or gives the one that it has."""
    return _start_extra(draft, Ref("schedule", flow, schedule_id), due, _suffix(due))


def _start_extra(draft: Draft, ref: Ref, due: float, suffix: str) -> RunRecord:
    try:
        launch = _launch(draft, ref, existing(draft, ref.owner, ref.part), due)
    except CallbackError as error:
        raise InvalidInputError(str(error)) from None
    return lifecycle.start_once(draft, f"{ref.owner}:{ref.part}-{suffix}", launch)


def _suffix(due: float) -> str:
    return datetime.fromtimestamp(due, UTC).strftime(_TIME_IN_ID)


def time_in_id(flow: str, schedule_id: str, run_id: str) -> float | None:
    """Gives the second of the occurrence that the run is for, if it is for one."""
    if not run_id.startswith(prefix := f"{flow}:{schedule_id}-"):
        return None
    try:
        time = datetime.strptime(run_id.removeprefix(prefix), _TIME_IN_ID)
    except ValueError:
        return None
    return time.replace(tzinfo=UTC).timestamp()


def waiting_times(draft: Draft, flow: str, schedule_id: str) -> Sequence[float]:
    text = draft.data.peek(keys.firing(flow, schedule_id))
    return FiringRecord.unpack(text or "{}").occurrences


def _launch(draft: Draft, ref: Ref, schedule: ScheduleRecord, due: float) -> Launch:
    launch = callbacks.call(draft, ref, draft.definitions.launch, ref.owner, Stored(schedule.input))
    return launch._replace(group=schedule.group, priority=schedule.priority, scheduled_for=due)


def _fire(draft: Draft, ref: Ref, schedule: ScheduleRecord, launch: Launch, due: float) -> bool:
    if schedule.skip_if_running and schedule.last_run_id:
        last = draft.records.run(schedule.last_run_id)
        if last and not last.finished:
            return False
    run_id = f"{ref.owner}:{ref.part}-{_suffix(due)}"
    lifecycle.start(draft, run_id, launch)
    schedule.last_fired_at, schedule.last_run_id = draft.now, run_id
    return True
