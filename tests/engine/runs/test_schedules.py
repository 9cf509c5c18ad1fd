from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from celery_tsumugi import Args, InvalidInputError, context
from celery_tsumugi.model.keys import Ref
from tests.support.races import during_commit

HOUR = 3600
PARIS = ZoneInfo("Europe/Paris")


def define(rig):
    @rig.workflow
    def report(size: int | None, step):
        rig.calls.append(context().scheduled_for)

    return report


def test_a_schedule_fires_and_tells_its_state(rig):
    report = define(rig)
    report.upsert_schedule("hourly", cron="@hourly", input=3)
    rig.pass_time(2.5 * HOUR)
    (schedule,) = report.schedules()
    assert rig.calls == [datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in (1, 2)]
    assert (schedule.id, schedule.tz, schedule.next_run_at.hour, schedule.last_fired_at.hour) == (
        "hourly",
        "UTC",
        3,
        2,
    )
    last = rig.tsumugi.run(schedule.last_run_id)
    assert (last.group, last.status().input) == ("hourly", 3)
    assert report.remove_schedule("hourly")
    rig.pass_time(5 * HOUR)
    assert (len(rig.calls), report.schedules()) == (2, [])


def test_a_flow_sees_the_due_time_in_the_apps_zone(memory_rig):
    rig = memory_rig
    rig.app.conf.timezone = "Europe/Paris"

    @rig.flow
    def flow(f):
        f.node("a", rig.echo, input=lambda i, d: Args(d.scheduled_for))

    flow.upsert_schedule("s", cron="15 30 9 * * *")
    rig.pass_time(24 * HOUR)
    assert rig.calls == [datetime(2026, 1, 1, 9, 30, 15, tzinfo=PARIS)]


@pytest.mark.parametrize(("day", "hours"), [((2026, 3, 29), 23), ((2026, 10, 25), 25)])
@pytest.mark.parametrize("cron", ["30 2 * * *", "10 30 2 * * *", "30 * * * *", "10 30 * * * *"])
def test_daylight_saving(memory_rig, day, hours, cron):
    memory_rig.clock.now = datetime(*day, tzinfo=PARIS).timestamp()
    define(memory_rig).upsert_schedule("s", cron=cron, tz=PARIS)
    memory_rig.pass_time(hours * HOUR)
    assert len(memory_rig.calls) == (1 if " 2 " in cron else hours)


def test_missed_occurrences_collapse_and_an_upsert_at_boot_loses_none(rig):
    report = define(rig)
    report.upsert_schedule("s", cron="0 * * * *")
    rig.clock.now += (30 * 24 + 5.5) * HOUR
    report.upsert_schedule("s", cron="0 * * * *")
    rig.pass_time(HOUR)
    assert [(due.day, due.hour) for due in rig.calls] == [(31, 5), (31, 6)]


def test_race_two_workers_fire_one_occurrence(rig):
    report = define(rig)
    other = rig.twin()
    define(other)
    report.upsert_schedule("s", cron="@hourly", skip_if_running=False)
    rig.clock.now += HOUR

    def fire(worker):
        worker.commit(lambda draft: draft.timers.wake(Ref("schedule", "report", "s")))

    during_commit(rig, lambda: fire(other))
    fire(rig)
    assert (len(rig.tsumugi.runs()), len(rig.queued), report.schedules()[0].skipped) == (1, 1, 0)


@pytest.mark.parametrize(("skip", "runs", "skipped"), [(True, 1, 2), (False, 3, 0)])
def test_skip_if_running(rig, skip, runs, skipped):
    report = define(rig)
    report.upsert_schedule("s", cron="* * * * *", skip_if_running=skip)
    # The pool is busy, so the occurrences wait for it.
    rig.pass_time(190, work=False)
    rig.advance()
    assert (len(rig.tsumugi.runs()), report.schedules()[0].skipped, len(rig.queued)) == (
        runs,
        skipped,
        1,
    )


def test_a_worker_without_the_code_leaves_it_to_one_that_has_it(rig):
    define(rig).upsert_schedule("s", cron="@hourly")
    rig.twin().pass_time(1.5 * HOUR)
    assert rig.tsumugi.runs() == []
    rig.pass_time(30)
    assert len(rig.calls) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cron": "* * *"}, "five fields"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "99 * * * * *"}, "bad second"),
        ({"cron": "0 0 30 2 *"}, "bad day"),
        ({"cron": "@reboot"}, "@daily"),
        ({"tz": "Mars/Olympus"}, "unknown time zone"),
        ({"tz": "../etc"}, "unknown time zone"),
        ({"input": "many"}, "valid integer"),
        ({"priority": -1}, "priority"),
    ],
)
def test_bad_schedules_are_refused_at_the_call(memory_rig, given, message):
    report = define(memory_rig)
    with pytest.raises(InvalidInputError, match=message):
        report.upsert_schedule("s", **{"cron": "@daily", **given})
    assert report.schedules() == []


def test_a_schedules_group_and_priority_reach_its_runs(memory_rig):
    rig = memory_rig
    flow = rig.flow(name="f")(lambda f: f.node("a", rig.echo, input=lambda i, d: Args(i)))
    flow.upsert_schedule("s", cron="* * * * *", input="urgent", group="g", priority=5)
    flow.start("plain")
    rig.pass_time(61, work=False)
    rig.drain()
    assert rig.calls == ["urgent", "plain"]
    assert rig.tsumugi.run(flow.schedules()[0].last_run_id).group == "g"
