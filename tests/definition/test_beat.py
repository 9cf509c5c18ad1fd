"""A crontab and a timedelta mean what they mean to Celery beat."""

from datetime import UTC, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.schedules import crontab

from celery_tsumugi import InvalidInputError, context
from celery_tsumugi.definition.beat import pattern_of
from celery_tsumugi.engine.runs import cron

START = datetime(2027, 1, 2, 12, tzinfo=UTC)


def test_a_crontab_needs_both_days_and_text_either():
    both = pattern_of(crontab("0", "9", day_of_month="1-7", day_of_week="mon"))
    days = [
        datetime.fromtimestamp(cron.next_time(pattern, "UTC", START.timestamp()), UTC).day
        for pattern in (both, "0 9 1-7 * MON")
    ]
    assert (both, days) == ("0 9 1-7 * +1", [4, 3])


def test_random_crontabs_are_due_when_beat_says():
    random, app = Random(1), Celery(broker="memory://", set_as_current=False)
    choices = {
        "minute": ["*", "*/20", "5,6,7,40", 0],
        "hour": ["*", "*/5", "22-2", 9],
        "day_of_week": ["*", "sun", "mon-fri", "*/2", "fri-mon"],
        "day_of_month": ["*", "1-7", "*/2", "31", "2-30/9"],
        "month_of_year": ["*", "*/3", "1,12"],
    }
    for _ in range(200):
        now = START + timedelta(seconds=random.randrange(400 * 86400))
        fields = {name: random.choice(each) for name, each in choices.items()}
        schedule = crontab(**fields, app=app, nowfun=lambda now=now: now)
        last, delta, _ = schedule.remaining_delta(now)
        ours = cron.next_time(pattern_of(schedule), "UTC", now.timestamp())
        assert ours == (last + delta).timestamp(), (fields, now)


@pytest.fixture
def report(memory_rig):
    @memory_rig.workflow
    def report(i, step):
        memory_rig.calls.append(context().scheduled_for.timestamp())

    return report


def test_an_interval_counts_from_the_last_run_and_a_boot_does_not_restart_it(memory_rig, report):
    rig, start = memory_rig, memory_rig.clock.now
    for _ in range(4):
        report.upsert_schedule("often", cron=timedelta(seconds=100))
        rig.pass_time(60)
    assert [time - start for time in rig.calls] == pytest.approx([100, 200], abs=1)
    assert report.schedules()[0].cron == "@every 100s"


def test_missed_intervals_make_one_run_and_a_whole_interval_follows():
    assert cron.latest_time("@every 100s", "UTC", 100, 199) == 100
    assert cron.latest_time("@every 100s", "UTC", 100, 595) == 595
    assert cron.next_time("@every 100s", "UTC", 596, last=595) == 695


def test_a_crontab_with_a_zone_of_its_own_keeps_it(report):
    class Zoned(crontab):
        def __init__(self):
            super().__init__(minute=0)
            self.tz = ZoneInfo("Asia/Tokyo")

    report.upsert_schedule("zoned", cron=Zoned())
    assert (report.schedules()[0].cron, report.schedules()[0].tz) == ("0 * * * *", "Asia/Tokyo")


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (timedelta(milliseconds=5), "at least one second"),
        ("@every 0s", "once a second"),
        ("0 0 30 2 +1", "never matches"),
        (60, "a crontab, a timedelta or text"),
    ],
)
def test_what_cannot_be_a_schedule_is_refused(report, schedule, message):
    with pytest.raises(InvalidInputError, match=message):
        report.upsert_schedule("bad", cron=schedule)
