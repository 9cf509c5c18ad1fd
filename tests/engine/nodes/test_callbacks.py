"""Who calls the user's callbacks, and what follows when a call is lost."""

import logging
import sys

import pytest

from celery_tsumugi import Args, RunNotFoundError, signals
from celery_tsumugi.engine.nodes.callbacks import MAX_LOST
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Transaction
from tests.support.cluster import states


class Killed(BaseException):
    """Ends the call of the rig, as the death of its process would."""


def die(*_):
    raise Killed


def pass_time_through_deaths(rig, seconds):
    deaths, end = 0, rig.clock.now + seconds
    while rig.clock.now < end:
        try:
            rig.pass_time(end - rig.clock.now)
        except Killed:
            deaths += 1
    return deaths


def errors(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("kind", ["input", "when", "over", "queue", "subflow", "backoff"])
def test_a_keeper_calls_no_callback(memory_rig, kind):
    rig, called = memory_rig, []

    def noting(value):
        return lambda *_: called.append(kind) or value

    @rig.workflow(group=lambda i: noting("g")())
    def child(i, step): ...

    @rig.flow
    def flow(f):
        if kind == "over":
            f.fan_out("a", rig.echo, over=noting([1]))
        elif kind == "subflow":
            f.subflow("a", child)
        elif kind == "backoff":
            f.node(
                "a",
                rig.echo,
                timeout=5,
                max_attempts=2,
                guarantee="at-least-once",
                backoff=noting(1),
            )
        else:
            f.node(
                "a", rig.echo, **{kind: noting({"input": Args(), "queue": "celery"}.get(kind, 1))}
            )

    run = flow.start(delay=1)
    rig.pass_time(2, work=False)
    if kind == "backoff":
        rig.claim()
    rig.pass_time(10, work=False)
    assert called == []
    assert "a pool process" in run.node("a").waiting_for
    rig.pass_time(10)
    assert (run.status().state, bool(called)) == ("COMPLETED", True)


def test_a_keeper_decides_a_node_that_has_no_callback(memory_rig):
    @memory_rig.flow
    def flow(f):
        late = f.wait_for_event("late", timeout=5)
        f.node("alert", memory_rig.echo, after=[late], trigger="failure")

    flow.start()
    memory_rig.pass_time(6, work=False)
    assert (memory_rig.queued, memory_rig.broker.refs) == (["alert"], [])


@pytest.mark.parametrize("kind", ["input", "over"])
def test_a_callback_that_kills_its_process_fails_its_node_and_no_other(rig, kind):
    rig.scratchpad = None

    @rig.flow
    def flow(f):
        first = f.node("first", rig.echo)
        declare = f.node if kind == "input" else f.fan_out
        declare("deadly", rig.echo, after=[first], **{kind: die})
        f.node("sibling", rig.echo, after=[first], input=lambda i, d: Args("sibling"))

    run = flow.start()
    assert pass_time_through_deaths(rig, 300) == MAX_LOST
    assert states(run) == {"first": "COMPLETED", "deadly": "FAILED", "sibling": "COMPLETED"}
    assert "the process that called them was lost" in run.status().error
    assert rig.calls == [None, "sibling"]


def test_one_deadly_subflow_of_a_fan_out_spares_its_siblings(memory_rig):
    rig = memory_rig

    @rig.flow(group=lambda number: number)
    def leaf(f):
        f.node("a", rig.echo, input=lambda i, d: die() if i == 3 else Args(i))

    @rig.flow
    def flow(f):
        f.fan_out("each", leaf, over=lambda i, d: range(6))

    run = flow.start()
    pass_time_through_deaths(rig, 400)
    assert [node.id for node in run.children("each", failed=True)] == ["each:3"]
    assert run.status().counts == {"COMPLETED": 5, "FAILED": 2}


def claim_callbacks(rig):
    """As a pool process that then hangs in them."""
    session = rig.pool_session()
    session.work_on(rig.broker.refs.pop())
    rig.dispatch_ids.add("advance")
    return session


def test_a_callback_that_hangs_is_not_called_again_and_times_out(rig, caplog):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: rig.calls.append("over") or [])

    run = flow.start()
    claim_callbacks(rig)
    rig.pass_time(299)
    assert (states(run), rig.calls) == ({"each": "PENDING"}, [])
    rig.pass_time(2)
    assert "300 s (tsumugi_callback_timeout)" in run.status().error
    assert len(errors(caplog)) == 1


def test_a_callback_whose_loss_is_noticed_late_is_called_again_and_not_timed_out(rig):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: [1])

    run = flow.start()
    claim_callbacks(rig)
    # The only worker is killed, and another starts after the callback's time is up.
    rig.dispatch_ids.clear()
    rig.clock.now += 400
    rig.pass_time(1, confidence=Confidence.STEADY)
    rig.pass_time(60)
    assert (run.status().error, run.status().state) == (None, "COMPLETED")


def test_a_cancel_does_not_wait_for_a_callback(rig):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: [1])

    run = flow.start()
    session = claim_callbacks(rig)
    run.cancel()
    assert run.status().state == "CANCELLED"
    session.follow_up()
    assert (states(run), rig.queued) == ({"each": "CANCELLED"}, [])


def test_a_cancel_leaves_the_callbacks_of_other_nodes_and_runs_to_the_workers(memory_rig):
    deadly = []

    @memory_rig.flow(group="g")
    def flow(f):
        first = f.wait_for_event("go", when=lambda i, d: die() if deadly else True)
        f.node("tidy", memory_rig.echo, after=[first], trigger="finally", input=die)

    first, second = flow.start(), flow.start()
    deadly.append(True)
    first.cancel()
    assert states(first) == {"go": "CANCELLED", "tidy": "PENDING"}
    assert pass_time_through_deaths(memory_rig, 600) >= 3 * MAX_LOST
    assert (first.status().state, second.status().state) == ("CANCELLED", "FAILED")


def test_an_exit_inside_start_reaches_the_caller_and_stores_nothing(memory_rig):
    @memory_rig.flow
    def flow(f):
        f.node("a", memory_rig.echo, input=lambda i, d: sys.exit(143))

    with pytest.raises(SystemExit):
        flow.start(id="x")
    with pytest.raises(RunNotFoundError):
        memory_rig.tsumugi.run("flow:x")


@pytest.mark.parametrize("has_scratchpad", [True, False])
def test_an_outcome_with_a_timeout_is_stored_before_the_next_callback(rig, has_scratchpad):
    rig.scratchpad = rig.scratchpad if has_scratchpad else None

    def slow(i, d):
        rig.clock.now += 5
        rig.fire_timers()
        return Args("next")

    @rig.flow
    def flow(f):
        return f.node("b", rig.echo, after=[f.node("a", rig.echo, timeout=2)], input=slow)

    run = flow.start()
    rig.drain()
    assert (run.wait(0), run.node("a").attempts) == ("next", 1)


def test_callbacks_go_to_a_queue_that_their_worker_consumes(memory_rig):
    rig, asked = memory_rig, []
    rig.queues = ["reports"]
    rig.broker.advance = lambda refs, queue: asked.append(queue)

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: [])

    flow.start()
    rig.pass_time(3, work=False)
    assert asked == ["celery", "reports"]


def test_the_message_for_callbacks_is_not_repeated_behind_a_backlog(memory_rig):
    @memory_rig.flow
    def flow(f):
        f.fan_out("each", memory_rig.echo, over=lambda i, d: [])

    memory_rig.start(memory_rig.echo)
    flow.start()
    memory_rig.pass_time(100, work=False)
    assert len(memory_rig.broker.refs) == 1


def test_a_schedule_whose_callback_kills_is_skipped_and_goes_on(memory_rig):
    rig, deadly, heard = memory_rig, [], []

    @rig.workflow(queue=lambda n: die() if deadly else "celery")
    def report(n, step): ...

    def listen(exception, **_):
        heard.append(str(exception))

    report.upsert_schedule("hourly", cron="@hourly", input=1)
    deadly.append(True)
    signals.keeper_error.connect(listen)
    assert pass_time_through_deaths(rig, 3600 + 600) == MAX_LOST
    signals.keeper_error.disconnect(listen)
    deadly.clear()
    rig.pass_time(3600)
    assert (report.schedules()[0].skipped, len(rig.tsumugi.runs())) == (1, 1)
    assert ["cut short" in text for text in heard] == [True]


def staged(rig, run, chunks):
    cells = [keys.chunk(run.id, "each", number) for number in range(chunks)]
    return sum(map(bool, rig.store.transact(Transaction(reads=cells)).values))


@pytest.mark.parametrize("end", ["cancel", "raise", "too many", "lost"])
def test_a_listing_that_ends_early_gives_back_what_it_staged(memory_rig, end):
    rig, seen = memory_rig, []
    rig.configure(max_nodes=10_100 if end == "too many" else 10**6)

    def over(i, d):
        yield from range(10_000)
        seen.append(staged(rig, run, 60))
        if end == "cancel":
            run.cancel()
        elif end != "too many":
            raise Killed if end == "lost" else ValueError
        yield from range(1000)

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=over)

    run = flow.start()
    pass_time_through_deaths(rig, 300)
    assert (min(seen) > 40, staged(rig, run, 60), rig.calls) == (True, 0, [])
    assert run.status().state == ("CANCELLED" if end == "cancel" else "FAILED")


@pytest.mark.parametrize("trouble", ["callback", "event", "deadline"])
def test_a_failure_that_no_task_raised_is_logged_once(memory_rig, caplog, trouble):
    @memory_rig.flow(deadline=5 if trouble == "deadline" else None)
    def flow(f):
        first = f.node("first", memory_rig.echo)
        when = (lambda i, d: 1 / 0) if trouble == "callback" else None
        f.wait_for_event("second", after=[first], when=when, timeout=10)

    run = flow.start()
    memory_rig.pass_time(20)
    (record,) = errors(caplog)
    assert run.id in record.getMessage() and "'second'" in record.getMessage()
    assert (record.exc_info or [None])[0] is (ZeroDivisionError if trouble == "callback" else None)


def test_an_outcome_whose_commit_raises_is_tried_again(memory_rig):
    rig, transact, failures = memory_rig, memory_rig.store.transact, [1, 2]
    rig.runtime.scheduler.sleep = lambda seconds: None

    def failing(transaction):
        if keys.result(run.id, "main") in transaction.cells and failures and failures.pop():
            raise RuntimeError("an odd error")
        return transact(transaction)

    run = rig.start(rig.echo, "kept")
    rig.store.transact = failing
    rig.drain()
    assert (run.wait(0), rig.calls) == ("kept", ["kept"])

    failures += [1] * 100
    run = rig.start(rig.echo, "lost", max_attempts=3)
    rig.drain()
    assert "could not be stored: an odd error" in run.status().error
    assert rig.calls == ["kept", "lost"]


@pytest.mark.parametrize("has_scratchpad", [True, False])
@pytest.mark.parametrize("kind", ["inline", "remote"])
def test_a_callbacks_time_does_not_count_against_the_body(memory_rig, kind, has_scratchpad):
    rig = memory_rig
    rig.scratchpad = rig.scratchpad if has_scratchpad else None

    def slow(key):
        rig.clock.now += 5
        return key

    @rig.performer(timeout=2, concurrency_key=slow if kind == "remote" else None)
    def quick(key):
        rig.clock.now += 0.2
        rig.fire_timers()

    @rig.flow
    def flow(f):
        first = f.node("a", rig.echo)
        f.node("b", quick, after=[first], input=lambda i, d: Args(slow("k")), inline=True)

    began = rig.clock.now
    run = flow.start() if kind == "inline" else rig.twin().tsumugi.start("quick", Args("k"))
    rig.drain()
    assert (run.status().state, rig.clock.now - began > 5) == ("COMPLETED", True)


def test_a_remote_performers_deadly_function_fails_its_node(memory_rig):
    rig = memory_rig

    @rig.performer(concurrency_key=lambda account: die())
    def pay(account): ...

    run = rig.twin().tsumugi.start("pay", Args("a"))
    assert pass_time_through_deaths(rig, 600) == MAX_LOST
    assert "may be killing it" in run.status().error


@pytest.mark.parametrize("call", ["send", "cancel"])
def test_a_caller_calls_no_callback_of_a_subflow_that_it_did_not_start(memory_rig, call):
    rig = memory_rig

    @rig.flow
    def deadly(f):
        f.node("a", rig.echo, input=die)

    @rig.flow
    def flow(f):
        f.subflow("sub", deadly, after=[f.wait_for_event("go")], trigger="finally")

    run = flow.start()
    run.send("go") if call == "send" else run.cancel()
    with pytest.raises(Killed):
        rig.drain()
