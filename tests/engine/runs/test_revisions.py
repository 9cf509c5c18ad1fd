"""`if_revision`, and a schedule's extra run with a suffix."""

import pytest

from celery_tsumugi import InvalidInputError, RunChangedError
from tests.support.races import during_commit


@pytest.fixture
def pay(rig):
    @rig.flow(keep=60)
    def pay(f):
        f.node("charge", rig.echo)

    return pay


def redo(rig, run, revision):
    run.resume("charge", if_revision=revision)
    rig.drain()


def test_a_redo_applies_once(rig, pay):
    run = pay.start()
    rig.drain()
    seen = run.status().revision
    redo(rig, run, seen)
    with pytest.raises(RunChangedError, match=r"has been resumed since.*now COMPLETED"):
        redo(rig, run, seen)
    assert len(rig.calls) == 2
    redo(rig, run, run.status().revision)
    assert len(rig.calls) == 3


def test_the_check_is_part_of_the_commit(rig, pay):
    run = pay.start()
    rig.drain()
    seen = run.status().revision
    during_commit(rig, lambda: redo(rig, run, seen))
    with pytest.raises(RunChangedError):
        redo(rig, run, seen)
    assert (len(rig.calls), run.status().resumes) == (2, 1)


def test_progress_keeps_the_revision_and_a_cancel_changes_it(rig, pay):
    run = pay.start(delay=1)
    seen = run.status().revision
    rig.pass_time(2, work=False)
    rig.claim()
    run.send("note", if_revision=seen)
    run.cancel(if_revision=seen)
    with pytest.raises(RunChangedError, match="has been cancelled since"):
        run.cancel(0, if_revision=seen)
    assert run.node("charge").state == "RUNNING"


def test_a_run_that_was_seen_live_is_not_redone(rig, pay):
    run = pay.start()
    seen = run.status().revision
    rig.drain()
    with pytest.raises(RunChangedError, match="has ended since"):
        redo(rig, run, seen)


def test_a_later_run_of_the_id_is_left_alone(rig, pay):
    seen = pay.start(id=1).status().revision
    rig.pass_time(100)
    run = pay.start(id=1)
    assert run.created
    with pytest.raises(RunChangedError, match="is a new run"):
        run.cancel(if_revision=seen)
    with pytest.raises(RunChangedError, match="is a new run"):
        run.send("note", if_revision=seen)


def test_what_is_no_revision_is_refused(pay):
    run = pay.start()
    with pytest.raises(RunChangedError, match="has no revision ''"):
        run.cancel(if_revision="")
    with pytest.raises(InvalidInputError, match="if_revision must be"):
        run.cancel(if_revision=0)


def test_a_suffix_names_one_extra_run(rig, pay):
    pay.upsert_schedule("daily", cron="@daily")
    runs = [pay.run_schedule("daily", suffix="a") for _ in range(2)]
    assert [(run.id, run.created) for run in runs] == [("pay:daily-a", c) for c in (True, False)]
    with pytest.raises(InvalidInputError, match="suffix must be"):
        pay.run_schedule("daily", suffix="a/b")


def test_each_pause_has_a_revision_of_its_own(rig):
    tsumugi = rig.tsumugi
    assert tsumugi.pause("echo")
    seen = tsumugi.pause_revisions()["echo"]
    assert not tsumugi.pause("echo")
    assert tsumugi.unpause("echo", if_revision=seen)
    assert not tsumugi.unpause("echo")
    assert tsumugi.pause("echo")
    assert not tsumugi.unpause("echo", if_revision=seen)
    assert tsumugi.paused() == ["echo"]
