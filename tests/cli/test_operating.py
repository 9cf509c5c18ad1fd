"""The commands that find and repair runs."""

import getpass

import pytest

from celery_tsumugi import context
from celery_tsumugi.model.outcomes import Lost
from tests.cli.conftest import invoke


@pytest.fixture
def shop(memory_rig):
    rig = memory_rig

    @rig.task
    def charge(amount: int) -> int:
        return 100 // amount

    @rig.workflow
    def report(i, step):
        pass

    def cli(*arguments, **options):
        result = invoke(rig.app, *arguments, **options)
        rig.drain()
        return result.stdout + result.stderr

    for number in range(3):
        cli("start", "charge", "--input", "[0]", "--id", number, "--tag", f"order=o{number}")
    return cli


def test_a_run_is_found_and_put_right(shop):
    assert "charge:1" in (found := shop("runs", "--tag", "order=o1", "--since", "2026-01-01"))
    assert "charge:2" not in found and "order=o1" in found
    assert "No runs" in shop("runs", "--search", "o1", "--until", "2025-12-31T23:00+01:00")
    assert "90m" in shop("runs", "--since", "yesterday", code=2)
    assert "ZeroDivisionError (3)" in shop("summary")

    assert "runs again" in shop("resume", "charge:0", "--dry-run")
    assert "valid integer" in shop("resume", "charge:0", "--complete", 'main="x"', code=2)
    shop("resume", "charge:0", "--complete", "main=7")
    shown = " ".join(shop("show", "charge:0").split())
    assert f'{getpass.getuser()} resume complete=["main"]' in shown
    assert "marked as completed" in shown and "result 7" in shown
    shop("resume", "charge:1", "--input", "[50]")
    assert 'input before resume 1  {"amount": 0}' in shop("show", "charge:1")
    assert "resume 1  stands" in shop("show", "charge:1", "--node", "main")
    shop("delete", "charge:1")
    assert "charge:1" in shop("actions") and "charge:1" not in shop("runs")


def test_many_are_counted_and_asked_about_first(shop):
    for wrong in (), ("charge:0", "--state", "failed"), ("--search", " "), ("--flow", ""):
        shop("delete", "--yes", *wrong, code=2)
    for answer in "", "n\n":
        assert "3 runs match" in shop("delete", "--state", "failed", stdin=answer, code=2)
    for command in "runs", "resume":
        assert "`summary` lists" in shop(command, "--error-type", "Zero")
    assert "`summary`" not in shop("runs", "--error-type", "zerodivisionerror")
    assert "`runs --state failed`" in shop("resume", "--flow", "charge", "--dry-run", code=2)
    assert "Resumed 3 runs." in shop("resume", "--error-type", "ZeroDivisionError", stdin="y\n")
    shop("start", "charge", "--input", "[1]", "--delay", 60)
    assert "1 run matches" in shop("cancel", "--flow", "charge", stdin="n\n", code=2)
    assert "Deleted 3 runs." in shop("delete", "--flow", "charge", "--yes")
    assert "Deleted 0 runs; 1 refused." in shop("delete", "--state", "scheduled", "-y", code=1)
    assert "Cancelled 1 run." in shop("cancel", "--waiting", "--yes")
    assert "No runs match" in shop("cancel", "--active")


def test_a_resume_of_many_redoes_completed_runs_only_if_told_to(shop):
    shop("start", "charge", "--input", "[1]")
    redo = "resume", "--flow", "charge", "--from-node", "main", "--yes"
    assert "Resumed 3 runs." in shop(*redo)
    assert "Resumed 1 run." in shop(*redo, "--state", "completed")


def test_subflows_that_match_are_said_to_be_left_out(shop, memory_rig):
    @memory_rig.flow
    def outer(f):
        f.subflow("sub", memory_rig.tsumugi.flows["report"])

    shop("start", "outer")
    said = shop("delete", "--state", "completed", "--yes")
    assert "Leaving out 1 subflow" in said and "Deleted 1 run." in said


def test_schedules(shop, memory_rig):
    memory_rig.tsumugi.flows["report"].upsert_schedule("daily", cron="@daily", tz="Europe/Paris")
    shop("pause-schedule", "report", "daily")
    assert "paused" in shop("schedules")
    started = shop("backfill", "report", "daily", "2025-12-01", "2025-12-02").split()
    assert started[:2] == ["report:daily-20251130T230000Z", "report:daily-20251201T230000Z"]
    assert "backfill" in shop("actions")
    assert "is no time" in shop("backfill", "report", "daily", "May", "June", code=2)
    assert "no schedule" in shop("backfill", "report", "weekly", "2d", "1d", code=2)
    assert "Unpaused" in shop("unpause-schedule", "report", "daily")
    assert "no schedule" in shop("pause-schedule", "report", "weekly", code=2)


def test_a_canvas_whose_worker_was_lost_is_found_counted_and_previewed(shop, memory_rig):
    rig = memory_rig
    run = rig.tsumugi.start(rig.boom.si() | rig.echo.s())
    rig.claim().report(Lost("its worker was lost"))
    rig.drain()
    assert run.id in shop("runs", "--error-type", "WorkerLostError")
    assert "1 skipped  (chains and groups count too)" in shop("show", run.id)
    assert "chains and groups" in shop("watch", run.id, code=1)
    assert "chains and groups" not in shop("show", "charge:0")
    lines = [line.split()[:4] for line in shop("resume", run.id, "--dry-run").splitlines()]
    assert lines[2:] == [["main:0", "boom", "runs", "again"], ["main:1", "echo", "runs", "if"]]


def test_the_counts_of_a_run_that_has_spawned_a_canvas_say_what_they_hold(shop, memory_rig):
    rig = memory_rig

    @rig.task
    def parent():
        context().spawn("pair", rig.echo.si(1) | rig.echo.s())

    run = rig.start(parent)
    rig.drain()
    assert "4 completed  (chains and groups count too)" in shop("show", run.id)
