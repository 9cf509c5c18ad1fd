import pytest

from celery_tsumugi import Args, InvalidInputError, ResultExpiredError, RunNotFoundError, context
from celery_tsumugi.engine.cluster import workers

DAY = 86400


def test_keep_times_and_that_a_live_run_never_expires(rig):
    @rig.flow(keep=60)
    def brief(f):
        f.node("a", rig.boom)

    @rig.flow
    def waiting(f):
        f.wait_for_event("never")

    runs = brief.start(), rig.start(rig.echo), rig.start(rig.boom), waiting.start()
    for seconds, gone in (59, 0), (2, 1), (DAY, 2), (6 * DAY, 3), (1000 * DAY, 3):
        rig.pass_time(seconds)
        assert [status.id for status in rig.tsumugi.runs()][::-1] == [run.id for run in runs[gone:]]
    with pytest.raises(ResultExpiredError):
        runs[0].wait(0)
    with pytest.raises(RunNotFoundError):
        rig.tsumugi.run(runs[0].id)


def test_deletion_leaves_nothing_and_a_child_goes_with_its_parent(rig, opened):
    @rig.performer(concurrency=1, priority=1)
    def parent(number):
        context().log("hello")
        context().spawn("kid", rig.boom if number else rig.echo)

    @rig.workflow(keep=1, group="g")
    def child(i, step):
        step.do("task", rig.echo)
        step.wait_for_event("never", timeout=1)

    @rig.flow
    def flow(f):
        each = f.fan_out("each", parent, over=lambda i, d: range(30), max_parallel=5)
        f.node("join", rig.echo, after=[each, f.subflow("sub", child)], trigger="finally")

    run = flow.start(id="x")
    rig.pass_time(100)
    run.resume(from_node="sub")
    rig.pass_time(6 * DAY)
    assert rig.tsumugi.run("child:x-sub").status().state == "FAILED"
    rig.pass_time(2 * DAY)
    rig.commit(lambda draft: workers.remove(draft, rig.boot))
    # What stays is the cluster's: the versions that workers have had, and their capacity.
    assert opened.keys() <= {"served", "cluster"}


def test_an_expired_runs_id_is_free_even_while_it_is_being_deleted(rig):
    old = rig.tsumugi.start(rig.echo, Args(1), id="same")
    rig.drain()
    rig.clock.now += 2 * DAY
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("celery_tsumugi.scheduler.session._FOLLOW_UPS_HERE", 0)
        rig.commit(lambda draft: draft.timers.wake(draft.records.run(old.id).ref))
    new = rig.tsumugi.start(rig.echo, Args(2), id="same")
    rig.drain()
    assert (new.created, new.wait(0)) == (True, 2)
    with pytest.raises(ResultExpiredError):
        old.wait(0)


def test_listing_filters_and_pages_newest_first(rig):
    tasks = [rig.echo, rig.boom] * 3
    runs = [rig.start(task, id=n, group="a" if n < 4 else None) for n, task in enumerate(tasks)]
    rig.drain()

    def listed(**filters):
        return [int(status.id[-1]) for status in rig.tsumugi.runs(**filters)]

    assert listed() == [5, 4, 3, 2, 1, 0]
    assert listed(limit=2, before=runs[4].id) == [3, 2]
    assert listed(flow="echo") == listed(state="COMPLETED") == [4, 2, 0]
    assert listed(flow="boom", state="FAILED", before=runs[4].id) == [3, 1]
    assert listed(group="a", state="FAILED", limit=1) == [3]
    assert listed(flow="echo", state="FAILED") == listed(group="*") == []
    with pytest.raises(InvalidInputError, match="did you mean"):
        listed(state="failed")
