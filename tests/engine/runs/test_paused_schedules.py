"""Pausing a schedule, and starting the runs that it lacks."""

from datetime import UTC, datetime, timedelta

import pytest

from celery_tsumugi import InvalidInputError, NotFoundError, acting_as, context
from celery_tsumugi.api import backfills

HOUR = 3600


def hour(number):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=number)


@pytest.fixture
def report(rig):
    @rig.workflow
    def report(i, step):
        rig.calls.append(context().scheduled_for.hour)

    report.upsert_schedule("s", cron="@hourly", tz="UTC")
    return report


def test_a_pause_outlasts_upserts_and_a_backfill_starts_what_it_has_missed(rig, report):
    rig.pass_time(HOUR + 1)
    assert (report.pause_schedule("s"), report.pause_schedule("s")) == (True, False)
    report.upsert_schedule("s", cron="0 * * * *", tz="UTC")
    rig.pass_time(3 * HOUR)
    assert [(s.is_paused, s.next_run_at) for s in report.schedules()] == [(True, None)]
    assert (report.unpause_schedule("s"), report.unpause_schedule("s")) == (True, False)
    rig.pass_time(HOUR)
    assert rig.calls == [1, 5]

    runs = report.backfill("s", hour(0), hour(99))
    assert [run.status().scheduled_for for run in runs] == [hour(n) for n in (0, 2, 3, 4)]
    assert [run.status().state for run in runs] == ["RUNNING"] + ["SCHEDULED"] * 3
    rig.pass_time(HOUR)
    assert rig.calls == [1, 5, 0, 2, 3, 4, 6]
    assert report.backfill("s", hour(0), hour(6)) == report.backfill("s", hour(7), hour(9)) == []


def test_a_backfill_of_an_interval_fills_its_gaps_once(rig, report):
    def backfill(start, end):
        runs = report.backfill("s", hour(start), hour(end))
        return [(run.status().scheduled_for - hour(0)) / timedelta(hours=1) for run in runs]

    report.upsert_schedule("s", cron=timedelta(hours=1))
    rig.pass_time(2 * HOUR + 1)
    report.pause_schedule("s")
    rig.pass_time(3.5 * HOUR - 1)
    assert backfill(2.5, 3.5) == [3]
    report.unpause_schedule("s")
    rig.pass_time(2 * HOUR + 1)
    assert backfill(-1.5, 99) == [-1, 0, 4, 5]
    assert backfill(-1.2, 99) == backfill(4.7, 7) == []
    # No worker is up, and the one that returns makes up for the rest.
    rig.clock.now += 3 * HOUR
    assert backfill(0, 99) == []
    rig.pass_time(1)
    assert backfill(0, 99) == [8.5, 9.5]


def test_a_paused_interval_with_no_runs_counts_from_the_start_of_the_range(rig, report):
    report.upsert_schedule("s", cron=timedelta(hours=1))
    report.pause_schedule("s")
    runs = report.backfill("s", hour(-2.5), hour(0))
    assert [run.status().scheduled_for for run in runs] == [hour(n) for n in (-2.5, -1.5, -0.5)]


def test_the_pieces_of_a_backfill_keep_an_intervals_step(rig, report, monkeypatch):
    monkeypatch.setattr(backfills, "_PIECE", 2)
    report.upsert_schedule("s", cron=timedelta(hours=1))
    report.pause_schedule("s")
    with acting_as("ann"):
        first = report.backfill_piece("s", hour(-3.5), hour(0))
        rest = report.backfill_piece("s", hour(-3.5), hour(0), cursor=first.next)
    assert [run_id[-7:-3] for run_id in first.done + rest.done] == ["2030", "2130", "2230", "2330"]
    assert (len(first.done), rest.next) == (2, None)
    assert [(a.name, a.subject) for a in rig.tsumugi.actions()] == [("backfill", "report:s")]
    with pytest.raises(InvalidInputError, match="cursor"):
        report.backfill_piece("s", hour(-1), hour(0), cursor="soon")


def test_removing_a_schedule_ends_its_pause(rig, report):
    report.pause_schedule("s")
    report.remove_schedule("s")
    with pytest.raises(NotFoundError):
        report.pause_schedule("s")
    report.upsert_schedule("s", cron="@hourly")
    assert not report.schedules()[0].is_paused


def test_a_bad_backfill_starts_nothing(rig, report):
    report.upsert_schedule("often", cron=timedelta(hours=1))
    for arguments, why in (
        (("s", hour(-1001), hour(0)), "more than 1,000"),
        (("s", hour(0), hour(-1)), "not after end"),
        (("s", datetime(2025, 1, 1), hour(0)), "time zone"),
        (("often", hour(-5000), hour(0)), "more than 1,000"),
    ):
        with pytest.raises(InvalidInputError, match=why):
            report.backfill(*arguments)
    assert rig.tsumugi.runs() == []
