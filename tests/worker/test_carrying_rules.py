"""Nodes that ride on another's message, by `inline` and `batch`."""

import sys
from functools import partial

import pytest
from celery import signals

from celery_tsumugi import Args, Rate, compat, context
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.engine.cluster import deaths, delivery
from celery_tsumugi.engine.nodes import claims
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Lost
from celery_tsumugi.worker.announcing import AlreadyReported
from tests.support.cluster import states

LIMITS = [{"rate_limit": "9/s"}, {"time_limit": 9}, {"soft_time_limit": 9}]


@pytest.fixture
def rig(memory_rig):
    return memory_rig


def batch(rig, task, count=3, **options):
    @rig.flow
    def flow(f):
        return f.fan_out("each", task, over=lambda i, d: range(count), batch=count, **options)

    return flow.start()


def pair(rig, task, **options):
    @rig.flow
    def flow(f):
        return f.node("b", task, after=[f.node("a", rig.echo)], inline=True, **options)

    return flow.start()


@pytest.mark.parametrize("limit", LIMITS, ids=str)
def test_a_task_with_a_celery_limit_is_not_inlined(rig, limit):
    @rig.task(**limit)
    def limited():
        pass

    pair(rig, limited)
    rig.deliver()
    assert rig.queued == ["b"]


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"rate": Rate(1)}, {"delay": 5}], ids=str)
def test_inline_gives_way_to_a_cap_a_rate_and_a_delay(rig, options):
    run = pair(rig, rig.echo, **options)
    rig.deliver()
    assert run.node("b").attempts == 0


def test_a_message_with_a_limit_carries_no_inline_successor(rig):
    pair(rig, rig.echo)
    rig.deliver(limited=True)
    assert rig.queued == ["b"]


@pytest.mark.parametrize(("is_late", "queued"), [(False, ["b"]), (True, [])])
def test_only_a_task_with_acks_late_rides_on_an_unacknowledged_message(rig, is_late, queued):
    @rig.task(acks_late=is_late)
    def second():
        pass

    rig.echo.acks_late = True
    pair(rig, second)
    rig.deliver()
    assert rig.queued == queued


@pytest.mark.parametrize("reason", ["rate_limit", "a control command"])
def test_priorities_hold_for_a_task_that_is_never_carried(rig, reason):
    if reason == "rate_limit":
        rig.echo.rate_limit = "9/s"
    else:
        rig.runtime.scheduler.durations.rule_out("echo")
    for priority in 0, 1, 2:
        rig.start(rig.echo, priority, priority=priority)
    while rig.queued:
        rig.deliver(limited=reason == "rate_limit")
    assert rig.calls == [2, 1, 0]


def test_the_main_process_frees_a_node_that_has_given_way_to_a_slow_one(rig):
    @rig.task
    def work(is_urgent):
        if is_urgent:
            rig.clock.now += 1
            waiting = rig.scratchpad.hand.read().waiting(message.entries)
            rig.commit(partial(deaths.free_waiting, process=None, entries=waiting))
            rig.calls += [each.entries[0].run_id for each in rig.broker.messages]

    plain, urgent = rig.start(work, False), rig.start(work, True, priority=1)
    rig.deliver(message=(message := rig.take_message()))
    assert rig.calls == [urgent.id, plain.id]


@pytest.mark.parametrize("how", ["slow", "dead"])
def test_a_thread_with_a_copy_of_the_message_keeps_its_at_most_once_node(rig, how):
    run = batch(rig, rig.echo)
    first, second, _ = entries = rig.take_message().entries
    # The threads of a worker have one process id.
    claimant = claims.Claimant(Holder(rig.boot, first.dispatch_id, 1), rig.boot)
    for entry in first, second:
        rig.commit(partial(claims.claim, entry=entry, claimant=claimant))
    process = rig.boot, first.dispatch_id, None
    if how == "slow":
        rig.commit(partial(deaths.free_waiting, process=process, entries=entries[1:]))
    else:
        rig.commit(partial(deaths.report, death=deaths.Death(*process, Lost("it died"), entries)))
    assert run.node("each:1").state == "RUNNING"


@pytest.mark.parametrize("reason", ["its message", "its task", "a spawned process"])
def test_a_batch_that_cannot_be_carried_is_taken_apart_at_once(rig, reason):
    batch(rig, rig.echo, 4)
    if reason == "its task":
        rig.runtime.scheduler.durations.rule_out("echo")
    elif reason == "a spawned process":
        rig.scratchpad = None
    rig.deliver(limited=reason == "its message")
    assert [len(message.entries) for message in rig.broker.messages] == [1, 1, 1]


def test_a_spawned_process_makes_no_batches(rig):
    rig.is_automatic, rig.scratchpad = True, None
    rig.start(rig.echo)
    rig.drain()
    rig.flow(name="wide")(lambda f: f.fan_out("each", rig.echo, over=lambda i, d: [0] * 9)).start()
    rig.drain()
    assert {len(message.entries) for message in rig.broker.sent} == {1}


def test_a_thread_whose_body_exits_sends_the_rest_of_its_batch(rig):
    @rig.task
    def exits(code):
        sys.exit(code)

    batch(rig, exits)
    with pytest.raises(SystemExit):
        rig.deliver()
    assert rig.queued == ["each:1", "each:2"]


@pytest.mark.parametrize("before", ["fan-out", "subflow", "spawn", "workflow", "join"])
def test_a_node_is_inlined_after(rig, before):
    @rig.task
    def parent():
        context().spawn("child", rig.echo, Args())

    @rig.task
    def last():
        pass

    inner = rig.flow(name="inner")(lambda f: f.node("only", rig.echo))
    workflow = rig.workflow(name="workflow")(lambda i, step: 1)

    @rig.flow
    def flow(f):
        declare = {
            "fan-out": lambda: [f.fan_out("a", rig.echo, over=lambda i, d: [1, 2])],
            "subflow": lambda: [f.subflow("a", inner)],
            "spawn": lambda: [f.node("a", parent)],
            "workflow": lambda: [f.node("a", workflow)],
            "join": lambda: [f.node("a", rig.echo), f.node("b", rig.echo)],
        }
        f.node("last", last, after=declare[before](), inline=True)

    run = flow.start()
    rig.drain()
    assert run.status().state == "COMPLETED"
    assert "last" not in [message.task for message in rig.broker.sent]


@pytest.mark.parametrize("reconciles", [1, 9], ids=["decided later", "decided with it"])
def test_an_inline_nodes_timeout_is_not_spent_on_a_siblings_items(rig, monkeypatch, reconciles):
    monkeypatch.setattr("celery_tsumugi.engine.decide._RECONCILES_PER_COMMIT", reconciles)

    def slowly(i, d):
        rig.clock.now += 3
        return [1]

    @rig.flow
    def flow(f):
        a = f.node("a", rig.echo)
        f.node("hurried", rig.echo, after=[a], inline=True, timeout=2)
        f.fan_out("lister", rig.echo, after=[a], over=slowly)

    run = flow.start()
    rig.drain()
    assert run.status().state == "COMPLETED"


def test_an_inline_node_retries_on_its_own_queue(rig):
    @rig.task(bind=True)
    def flaky(self, fails):
        if fails:
            raise self.retry(countdown=1)

    @rig.flow
    def flow(f):
        a = f.node("a", flaky, input=lambda i, d: Args(False))
        f.node("b", flaky, after=[a], input=lambda i, d: Args(True), queue="other", inline=True)

    rig.queues.append("other")
    run = flow.start()
    rig.deliver()
    rig.pass_time(2, work=False)
    assert (run.node("b").attempts, [m.queue for m in rig.broker.messages]) == (1, ["other"])


def test_a_batch_yields_to_the_broker_after_its_turn(rig):
    @rig.task
    def slow(number):
        rig.calls.append(number)
        rig.clock.now += 0.04

    batch(rig, slow, 5)
    rig.deliver()
    assert (rig.calls, rig.queued, len(rig.broker.messages)) == ([0, 1, 2], ["each:3", "each:4"], 1)


def test_each_child_of_a_batch_has_its_own_pass_through_the_tracer(rig):
    seen = []

    def note(task_id, args, state="STARTED", **_):
        seen.append((task_id, *args, state))

    @rig.task
    def invert(number):
        return 1 / (number - 1)

    batch(rig, invert)
    signals.task_prerun.connect(note)
    signals.task_postrun.connect(note)
    rig.deliver()
    signals.task_prerun.disconnect(note)
    signals.task_postrun.disconnect(note)
    assert [entry[1:] for entry in seen[1::2]] == [(0, "SUCCESS"), (1, "FAILURE"), (2, "SUCCESS")]
    assert len(seen) == 6
    assert len({entry[0] for entry in seen}) == 3


def test_each_child_of_a_batch_has_its_own_celery_retries(rig):
    @rig.task(bind=True)
    def flaky(self, number):
        if self.request.retries < number:
            raise self.retry(countdown=1)
        return number, self.request.retries

    run = batch(rig, flaky, collect=True)
    rig.pass_time(5)
    assert list(run.wait(0).results.values()) == [(0, 0), (1, 1), (2, 2)]


def test_each_child_of_a_batch_has_its_own_timeout_key_logs_and_spawns(rig):
    @rig.task
    def child(number):
        rig.clock.now += 0.3
        context().log(str(number))
        if number == 1:
            context().spawn("extra", rig.echo, Args())
        return context().idempotency_key

    run = batch(rig, child, collect=True, timeout=0.5)
    rig.drain()
    assert len(set(run.wait(0).results.values())) == 3
    assert [len(node.logs) for node in run.children("each")] == [1, 1, 1]
    assert [name for name in states(run) if "extra" in name] == ["each:1:extra"]


def test_a_cancel_stops_the_rest_of_a_batch(rig):
    @rig.task
    def cancelling(number):
        rig.calls.append(number)
        run.cancel()

    run = batch(rig, cancelling)
    rig.drain()
    assert (rig.calls, run.status().state) == ([0], "CANCELLED")


def test_a_batch_that_comes_twice_repeats_no_child(rig):
    batch(rig, rig.echo)
    message = rig.take_message()
    rig.deliver(message=message, limited=True)
    rig.deliver(message=message)
    rig.drain()
    assert rig.calls == [0, 1, 2]


def test_a_batch_is_split_by_its_childrens_queues(rig):
    batch(rig, rig.echo, 4, queue=lambda n, i, d: f"q{n % 2}")
    rig.advance()
    assert [(m.queue, len(m.entries)) for m in rig.broker.messages] == [("q0", 2), ("q1", 2)]


def test_what_the_main_process_has_handed_back_is_not_sent_twice(rig):
    @rig.task
    def slow(number):
        if number == 0:
            rig.clock.now += 1
            rig.commit(partial(delivery.hand_back, entries=message.entries[1:]))

    batch(rig, slow)
    rig.deliver(message=(message := rig.take_message()))
    assert rig.queued == ["each:1", "each:2"]


@pytest.mark.parametrize(("limit", "options"), [(9, {}), (None, {"timeout": 9})], ids=str)
def test_a_body_that_would_start_late_gets_a_message_and_so_its_whole_time(
    rig, monkeypatch, limit, options
):
    @rig.task(time_limit=limit)
    def limited():
        pass

    def keep_slowly(message, keep=rig.broker.keep):
        rig.clock.now += 1
        return keep(message)

    monkeypatch.setattr(rig.broker, "keep", keep_slowly)
    run = pair(rig, limited, **options)
    rig.deliver(limits=(limit, None))
    assert (len(rig.broker.kept), rig.queued) == (1, ["b"])
    rig.drain()
    assert (run.status().state, run.node("b").attempts) == ("COMPLETED", 1)


@pytest.mark.parametrize(("limit", "queued"), [(3, []), (1, ["b"])])
def test_callbacks_need_a_message_only_under_a_very_short_time_limit(rig, limit, queued):
    @rig.task(time_limit=limit)
    def limited(value=None):
        pass

    @rig.flow
    def flow(f):
        f.node("b", limited, after=[f.node("a", limited)], input=lambda i, d: Args(1), inline=True)

    flow.start()
    rig.deliver(limits=(limit, None))
    rig.advance()
    assert rig.queued == queued


@pytest.mark.parametrize("is_stale", [False, True])
def test_monitors_hear_once_of_the_end_of_a_message_that_has_carried_others(rig, is_stale):
    run, rig.has_events = batch(rig, rig.echo), True
    rig.advance()
    message = rig.take_message()
    if is_stale:
        rig.claim(message=message).succeed()
    error = compat.error_in(rig.deliver(message=message))
    ended = [task_id for kind, task_id in rig.broker.events if kind == "task-succeeded"]
    assert ended == [node.task_id for node in run.children("each")][is_stale:]
    # For `NotNeeded` the main process sends the event.
    assert type(error) is (NotNeeded if is_stale else AlreadyReported)


def test_monitors_hear_of_no_end_of_a_node_that_has_given_way_and_is_sent_again(rig):
    @rig.task
    def slow():
        rig.clock.now += 1

    plain, urgent, rig.has_events = rig.start(slow), rig.start(slow, priority=1), True
    error = compat.error_in(rig.deliver())
    assert (plain.node("main").state, urgent.node("main").state) == ("QUEUED", "COMPLETED")
    assert plain.node("main").task_id not in [task_id for _, task_id in rig.broker.events]
    assert type(error) is AlreadyReported
