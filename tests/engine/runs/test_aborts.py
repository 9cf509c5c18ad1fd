"""Cancel, deadlines and `finally`, with their races."""

import pytest

from celery_tsumugi import InvalidStateError, RunCancelledError
from celery_tsumugi.engine.world import Confidence
from tests.support.cluster import states
from tests.support.races import during_commit

C, F, X = "COMPLETED", "FAILED", "CANCELLED"


@pytest.fixture
def job(rig):
    @rig.flow(deadline=100)
    def job(f):
        work = f.node("work", rig.echo, max_attempts=3)
        more = f.node("more", rig.echo, after=[work])
        f.node("alert", rig.echo, after=[work], trigger="failure")
        f.node("unlock", rig.echo, after=[more], trigger="finally")

    return job


def test_a_queued_node_never_starts(rig, job):
    run = job.start()
    run.cancel()
    assert rig.claim("work") is None
    rig.drain()
    assert states(run) == {"work": X, "more": X, "alert": X, "unlock": C}
    with pytest.raises(RunCancelledError):
        run.wait(0)
    for call in run.cancel, run.resume:
        with pytest.raises(InvalidStateError, match="CANCELLED"):
            call()


@pytest.mark.parametrize(("ending", "state"), [("succeed", C), ("fail", X)])
def test_a_running_node_ends_by_itself_and_only_then_finally_runs(rig, job, ending, state):
    run = job.start()
    attempt = rig.claim()
    run.cancel()
    rig.pass_time(1000)
    assert states(run) == {"work": "RUNNING", "more": X, "alert": X, "unlock": "PENDING"}
    getattr(attempt, ending)()
    rig.drain()
    assert (states(run)["work"], states(run)["unlock"], run.status().state) == (state, C, X)


@pytest.mark.parametrize("source", ["call", "setting", "second call"])
def test_past_the_grace_a_late_report_is_dropped(rig, job, source):
    rig.configure(cancel_grace=5 if source == "setting" else None)
    run = job.start()
    attempt = rig.claim()
    run.cancel(grace=5 if source == "call" else None)
    if source == "second call":
        run.cancel(grace=5)
    rig.pass_time(4)
    assert states(run)["work"] == "RUNNING"
    rig.pass_time(2)
    attempt.succeed()
    assert (states(run)["work"], run.status().state) == (X, X)


def test_a_run_that_never_began_has_no_clean_up(rig, job):
    run = job.start(delay=50)
    run.cancel()
    rig.pass_time(100)
    assert (set(states(run).values()), rig.calls) == ({X}, [])


def test_the_deadline_counts_from_the_beginning_and_start_overrides_it(rig, job):
    run = job.start(delay=50, deadline=10)
    rig.pass_time(59, work=False)
    assert states(run)["work"] == "QUEUED"
    rig.pass_time(2, work=False)
    rig.drain()
    assert states(run) == {"work": F, "more": F, "alert": F, "unlock": C}
    assert run.node("more").error == run.status().error == "run deadline exceeded"


def test_race_cancel_against_claim(rig, job):
    run = job.start()
    claims = during_commit(rig, lambda: rig.twin().claim("work"))
    run.cancel()
    assert states(run)["work"] == "RUNNING"
    claims[0].succeed()
    rig.drain()
    assert run.status().state == X


def test_race_claim_against_cancel(rig, job):
    run = job.start()
    message = rig.take_message()
    during_commit(rig, run.cancel)
    assert rig.claim(message=message) is None


def test_race_cancel_against_the_last_completion(rig):
    run = rig.start(rig.echo)
    attempt = rig.claim()
    during_commit(rig, lambda: attempt.succeed(1))
    with pytest.raises(InvalidStateError, match=C):
        run.cancel()
    assert run.wait(0) == 1


def test_race_a_completion_against_cancel(rig, job):
    run = job.start()
    attempt = rig.claim()
    during_commit(rig, run.cancel)
    attempt.succeed()
    assert (rig.queued, states(run)["work"], states(run)["more"]) == (["unlock"], C, X)


@pytest.mark.parametrize("keeper", ["was first", "races", "is late"])
def test_race_deadline_against_success(rig, keeper):
    run = rig.start(rig.echo, deadline=10)
    attempt = rig.claim()
    rig.clock.now += 11
    if keeper == "was first":
        rig.fire_timers()
    elif keeper == "races":
        during_commit(rig, lambda: rig.fire_timers(Confidence.STEADY))
    attempt.succeed(1)
    assert (states(run), run.status().error) == ({"main": C}, "run deadline exceeded")
    run.resume()
    assert run.wait(0) == 1


def test_an_abort_reaches_every_descendant_in_bounded_pieces(rig):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: range(900))

    run = flow.start()
    rig.claim().succeed(spawn=[("kid", rig.echo, None)])
    run.cancel()
    rig.drain()
    assert (run.status().counts, rig.calls) == ({X: 902}, [])
    assert max(len(call.cells) for call in rig.store.calls) < 700


def test_no_subflow_starts_a_node_before_the_abort_has_reached_it(memory_rig, monkeypatch):
    rig = memory_rig

    @rig.flow
    def inner(f):
        f.node("work", rig.echo)

    @rig.flow
    def outer(f):
        each = f.fan_out("each", inner, over=lambda i, d: range(5))
        f.subflow("tidy", inner, after=[each], trigger="finally")

    run = outer.start()
    messages = [rig.take_message() for _ in range(5)]
    with monkeypatch.context() as patch:
        patch.setattr("celery_tsumugi.engine.decide._RECONCILES_PER_COMMIT", 1)
        patch.setattr("celery_tsumugi.scheduler.session._FOLLOW_UPS_HERE", 0)
        run.cancel()
    assert run.node("each:4").state == "WAITING"
    assert [rig.claim(message=message) for message in messages] == [None] * 5
    rig.drain()
    assert (run.status().state, run.node("tidy").state, len(rig.calls)) == (X, C, 1)
