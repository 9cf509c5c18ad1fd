"""Claims, retries, timeouts and leases."""

from datetime import timedelta
from functools import partial
from itertools import pairwise

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from celery_tsumugi import (
    Args,
    Backoff,
    Rate,
    StoreFormatError,
    StoreUnavailableError,
    context,
    signals,
)
from celery_tsumugi.engine.decide import reconcile
from celery_tsumugi.engine.nodes import history, journal
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Transaction
from celery_tsumugi.telemetry.meters import Metrics
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.keeper import Keeper
from tests.support.cluster import states


def gaps(run, node="main"):
    attempts = run.node(node).history
    return [round((b.started_at - a.finished_at).total_seconds(), 1) for a, b in pairwise(attempts)]


def test_a_duplicate_or_late_message_does_nothing(rig):
    run = rig.start(rig.boom, max_attempts=2, backoff=Backoff.fixed(0))
    message = rig.take_message()
    attempt = rig.claim(message=message)
    assert rig.claim(message=message) is None
    attempt.fail()
    assert rig.claim(message=message) is None
    attempt.succeed()
    assert (states(run), run.node("main").attempts) == ({"main": "QUEUED"}, 1)


@pytest.mark.parametrize("lost", range(1, 8))
def test_a_lost_reply_changes_nothing(rig, lost):
    @rig.flow
    def flow(f):
        first = f.node("first", rig.echo, input=lambda i, d: Args(1))
        return f.node("second", rig.echo, after=[first], input=lambda i, d: Args(2))

    transact = rig.store.transact

    def forgetful(transaction):
        reply = transact(transaction)
        if len(rig.store.calls) == lost:
            raise StoreUnavailableError("the reply was lost")
        return reply

    rig.store.transact = forgetful
    run = flow.start()
    rig.drain()
    assert len(rig.store.calls) > lost
    assert (run.created, run.wait(0), rig.calls) == (True, 2, [1, 2])


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (Backoff.fixed(7), [7, 7, 7]),
        (Backoff.exponential(base=2, factor=3, cap=10, jitter=False), [2, 6, 10]),
        (lambda attempt: attempt * 5, [5, 10, 15]),
    ],
)
def test_backoff(rig, backoff, expected):
    @rig.flow
    def flow(f):
        f.node("main", rig.boom, max_attempts=4, backoff=backoff)

    runs = flow.start(), rig.start(rig.boom, max_attempts=4, backoff=backoff)
    rig.pass_time(60)
    assert [gaps(run) for run in runs] == [expected, expected]


def test_the_default_backoff_doubles_with_jitter(memory_rig):
    runs = [memory_rig.start(memory_rig.boom, max_attempts=6) for _ in range(10)]
    memory_rig.pass_time(60)
    assert all(2**n / 2 <= gap <= 2**n for run in runs for n, gap in enumerate(gaps(run)))
    assert len({gaps(run)[4] for run in runs}) > 1


def test_a_timer_that_the_store_calls_due_fires(memory_rig):
    rig = memory_rig
    # One float step past a round time, where rounding up gives the round time itself.
    due = 1_767_225_601.5988002
    run = rig.start(rig.echo, delay=due - rig.clock.now)
    (timer,) = [Ref.parse(name) for name, at in rig.timers.items() if at == due]
    rig.clock.now = due
    rig.worker_lease()
    rig.commit(partial(reconcile, ref=timer))
    assert run.status().state == "RUNNING"


def test_the_node_beats_the_performer_which_beats_the_defaults(memory_rig):
    rig = memory_rig
    rig.configure(defaults={"max_attempts": 2, "backoff": Backoff.fixed(1)})

    @rig.performer(max_attempts=3)
    def performer():
        raise ValueError

    runs = [rig.start(rig.boom), rig.start(performer), rig.start(performer, max_attempts=4)]
    rig.pass_time(60)
    assert [gaps(run) for run in runs] == [[1], [1, 1], [1, 1, 1]]


def test_a_nodes_delay(rig):
    @rig.flow
    def flow(f):
        f.node("late", rig.echo, delay=10)

    run = flow.start()
    rig.pass_time(9)
    assert states(run) == {"late": "SCHEDULED"}
    rig.pass_time(2)
    assert states(run) == {"late": "COMPLETED"}


@pytest.mark.parametrize(
    ("guarantee", "state"), [("at-least-once", "QUEUED"), ("at-most-once", "FAILED")]
)
def test_a_timeout_fails_the_attempt_and_drops_its_result(rig, guarantee, state):
    run = rig.start(rig.echo, timeout=5, max_attempts=2, guarantee=guarantee)
    attempt = rig.claim()
    rig.pass_time(7, work=False)
    attempt.succeed("late")
    node = run.node("main")
    assert (node.state, node.result, node.history[0].outcome) == (state, None, "timed out")


def test_a_lost_workers_node_runs_again_within_two_leases_until_max_stalls(rig):
    run = rig.start(rig.echo, guarantee="at-least-once", max_stalls=2)
    for boot in "abc":
        doomed = rig.twin(boot)
        doomed.claim()
        doomed.worker_lease()
        rig.pass_time(29, work=False)
        assert states(run) == {"main": "RUNNING"}
        rig.pass_time(2, work=False)
    assert states(run) == {"main": "STALLED"}
    assert [attempt.outcome for attempt in run.node("main").history] == ["lost"] * 3


def test_a_live_worker_keeps_its_node_only_while_it_holds_the_message(rig):
    run = rig.start(rig.echo)
    rig.claim()
    for _ in range(10):
        rig.pass_time(20)
    assert states(run) == {"main": "RUNNING"}
    rig.dispatch_ids.clear()
    rig.pass_time(31)
    assert states(run) == {"main": "STALLED"}


def test_a_keeper_that_was_out_of_contact_expires_nothing(rig):
    run = rig.start(rig.echo, timeout=10)
    attempt = rig.twin().claim()
    rig.pass_time(40, confidence=Confidence.NONE)
    attempt.succeed("kept")
    assert run.wait(0) == "kept"


def test_a_bad_record_stops_no_other_run(rig):
    rig.keeper_errors = []
    newer, broken, sound = (rig.start(rig.echo, n, delay=1) for n in range(3))
    rig.store.transact(Transaction(cells={keys.run(newer.id): '{"v":3}', keys.run(broken.id): "]"}))
    rig.pass_time(2)
    assert sound.wait(0) == 2
    assert {timer for timer, _ in rig.keeper_errors} == {f"run||{newer.id}", f"run||{broken.id}"}
    with pytest.raises(StoreFormatError, match="Upgrade"):
        newer.status()


def test_context(rig):
    @rig.task
    def introduce():
        node = context()
        rig.calls.append((node.run_id, node.node_id, node.attempt, node.idempotency_key))
        raise ValueError

    runs = [rig.start(introduce, max_attempts=2), rig.start(introduce)]
    rig.pass_time(5)
    runs[0].resume()
    rig.drain()
    mine = [call[1:] for call in rig.calls if call[0] == runs[0].id]
    assert [call[:2] for call in mine] == [("main", 1), ("main", 2), ("main", 3)]
    assert (len({call[2] for call in mine}), len({call[3] for call in rig.calls})) == (1, 2)


def test_what_a_node_stores_is_bounded(memory_rig):
    @memory_rig.task
    def chatty():
        for number in range(10):
            context().log(f"{context().attempt}.{number} redis://user:hunter2@host " + "x" * 9000)
        raise ValueError("y" * 10**6)

    run = memory_rig.start(chatty, max_attempts=60, backoff=Backoff.fixed(0))
    memory_rig.drain()
    node = run.node("main")
    assert (len(node.logs), len(node.history)) == (journal.MAX_LOG_LINES, history.MAX_HISTORY)
    assert (node.history[0].number, node.history[-1].number, node.logs[-1].attempt) == (1, 60, 60)
    assert node.logs[-1].startswith("60.9 redis://user:***@host")
    assert (len(node.logs[-1]) < 2100, len(node.error) < 21_000) == (True, True)


def test_signals_follow_the_commit(rig):
    heard = []

    def listen(signal, sender, run_id, **details):
        seen = rig.tsumugi.run(run_id).status().state
        heard.append((signal.name, sender, details.get("state") or details.get("attempt"), seen))

    watched = [
        signals.run_started,
        signals.attempt_failed,
        signals.node_finished,
        signals.run_finished,
    ]
    for signal in watched:
        signal.connect(listen)
    try:
        rig.start(rig.boom, max_attempts=2)
        rig.pass_time(5)
    finally:
        for signal in watched:
            signal.disconnect(listen)
    assert heard == [
        ("run_started", "boom", None, "RUNNING"),
        ("attempt_failed", "boom", 1, "RUNNING"),
        ("attempt_failed", "boom", 2, "FAILED"),
        ("node_finished", "boom", "FAILED", "FAILED"),
        ("run_finished", "boom", "FAILED", "FAILED"),
    ]


def test_a_deleted_runs_message_does_not_start_its_namesake(rig):
    rig.configure(keep_finished=0)
    rig.tsumugi.start(rig.echo, Args("old"), id="same").cancel()
    old = rig.take_message()
    rig.pass_time(1)
    rig.tsumugi.start(rig.echo, Args("new"), id="same")
    assert rig.claim(message=old) is None


def test_a_lost_worker_is_counted_as_a_stall(memory_rig, monkeypatch):
    reader = InMemoryMetricReader()
    metrics = Metrics(MeterProvider([reader]).get_meter("test"))
    monkeypatch.setattr("celery_tsumugi.telemetry.metrics", lambda: metrics)
    memory_rig.start(memory_rig.echo)
    memory_rig.twin().claim()
    memory_rig.pass_time(31)
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [m.data.data_points[0].value for m in found if m.name == "tsumugi.attempts.lost"] == [1]


def test_a_message_that_a_lost_worker_had_prefetched_is_sent_again_within_two_leases(rig):
    rig.start(rig.echo)
    doomed = rig.twin()
    doomed.dispatch_ids.add(rig.take_message().entries[0].dispatch_id)
    for _ in range(100):
        doomed.worker_lease()
        rig.pass_time(10, work=False)
    assert rig.queued == []
    rig.pass_time(50, work=False)
    assert rig.queued == ["main"]


def test_a_timeout_may_be_a_function(memory_rig):
    rig = memory_rig

    @rig.flow
    def flow(f):
        f.node("a", rig.echo, timeout=lambda i, d: timedelta(seconds=i))

    run = flow.start(5)
    rig.claim()
    rig.pass_time(4)
    assert states(run) == {"a": "RUNNING"}
    rig.pass_time(2)
    assert "timed out" in run.node("a").error


def test_every_duration_may_be_a_timedelta(memory_rig):
    rig, minute = memory_rig, timedelta(minutes=1)

    @rig.flow(deadline=10 * minute, keep=minute)
    def flow(f):
        options = {"backoff": Backoff.fixed(minute), "rate": Rate(1, per=minute)}
        f.node("a", rig.boom, delay=minute, timeout=minute, max_attempts=2, **options)
        f.wait_for_event("e", timeout=4 * minute)

    run = flow.start(delay=minute)
    rig.pass_time(301)
    assert (states(run), len(rig.calls)) == ({"a": "FAILED", "e": "FAILED"}, 2)
    rig.pass_time(61)
    assert rig.tsumugi.runs() == []


def test_the_keeper_signals_its_errors(memory_rig):
    rig, heard = memory_rig, []

    def listen(exception, timer, **_):
        heard.append(timer)

    run = rig.start(rig.echo, delay=1)
    rig.store.transact(Transaction(cells={keys.run(run.id): "]"}))
    rig.clock.now += 2
    signals.keeper_error.connect(listen)
    background = Background()
    Keeper(rig.runtime.scheduler, rig.boot, rig.boot, lambda: Confidence.SURE, background)._turn()
    background.finish(60)
    signals.keeper_error.disconnect(listen)
    assert heard == [f"run||{run.id}"]
