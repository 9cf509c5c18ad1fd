"""Bugs that the simulator, the model or a reading of the engine has found."""

import pytest

from celery_tsumugi import Args, context
from celery_tsumugi.engine.nodes import claims
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.transaction import Range
from celery_tsumugi.scheduler.session import Session


@pytest.fixture
def rig(memory_rig):
    memory_rig.runtime.scheduler.sleep = lambda seconds: None
    return memory_rig


def lose_next_reply(rig, meanwhile=lambda: None):
    """That of the next commit that writes."""
    transact = rig.store.transact

    def losing(transaction):
        reply = transact(transaction)
        if reply.committed and transaction.writes:
            del rig.store.transact
            meanwhile()
            raise StoreUnavailableError("the reply was lost")
        return reply

    rig.store.transact = losing


def spoil(rig, run, node_id="main"):
    rig.store.inner.put(keys.node(run.id, node_id), '{"s":"NO SUCH STATE"}')


def test_a_lost_reply_gives_the_claim_that_was_stored(rig):
    run = rig.start(rig.echo, "x", deadline=5)
    lose_next_reply(rig, lambda: setattr(rig.clock, "now", rig.clock.now + 6))
    claimed = rig.claim()
    assert run.node("main").state == "RUNNING"
    assert claimed is not None


def test_a_start_whose_run_is_gone_before_the_retry_does_not_run_again(rig):
    @rig.flow(keep=1)
    def flow(f):
        f.node("only", rig.echo, input=lambda i, d: Args(i))

    lose_next_reply(rig, lambda: rig.pass_time(200))
    with pytest.raises(StoreUnavailableError, match="may or may not run"):
        flow.start("once")
    rig.pass_time(200)
    assert rig.calls.count("once") == 1


@pytest.mark.parametrize("keep", [1, 3600])
def test_a_start_finds_its_own_run_after_a_lost_reply(rig, keep):
    flow = rig.flow(name="flow", keep=keep)(lambda f: f.node("only", rig.echo))
    lose_next_reply(rig)
    assert flow.start().created


def test_a_lost_reply_does_not_lose_the_payload(rig):
    run = rig.start(rig.echo, "x")
    transact = rig.store.transact

    def sweep_before_a_bare_read_of_it(transaction):
        if transaction.reads == [keys.payload(run.id, "main")]:
            rig.store.inner.clear(keys.nodes(run.id))
        return transact(transaction)

    lose_next_reply(rig, lambda: setattr(rig.store, "transact", sweep_before_a_bare_read_of_it))
    rig.deliver()
    assert run.status().result == "x"


def test_a_late_claim_and_its_retry_do_not_take_a_node_each(rig):
    own, transact = rig.start(rig.echo), rig.store.transact
    message, late = rig.take_message(), []

    def delay_and_start_an_urgent_run(transaction):
        del rig.store.transact
        late.append(transaction)
        rig.start(rig.echo, priority=1)
        raise StoreUnavailableError("the request timed out, and is still on its way")

    rig.store.transact = delay_and_start_an_urgent_run
    assert rig.claim(message=message).node.run.id != own.id
    assert not transact(late[0]).committed


def test_children_are_sent_after_a_lost_reply(rig):
    rig.start(rig.echo)
    claimed = rig.claim()
    lose_next_reply(rig)
    claimed.succeed(spawn=[("child", rig.echo, Args(1))])
    rig.advance()
    assert rig.queued == ["main:child"]

    @rig.flow
    def wide(f):
        f.fan_out("each", rig.echo, over=lambda i, d: lose_next_reply(rig) or [1, 2])

    wide.start()
    rig.advance()
    assert rig.queued == ["main:child", "each:0", "each:1"]


def test_a_bad_record_does_not_block_its_lane(rig):
    @rig.performer(concurrency=1)
    def capped(value):
        return value

    rig.keeper_errors = []
    first, bad, last = (rig.start(capped, number) for number in range(3))
    spoil(rig, bad)
    rig.pass_time(100)
    assert first.status().state == last.status().state == "COMPLETED"


def test_a_bad_urgent_record_does_not_block_other_claims(rig):
    spoil(rig, rig.start(rig.echo, "urgent", priority=5))
    run = rig.start(rig.echo, "plain")
    rig.deliver(run=run)
    assert run.status().state == "COMPLETED"


def test_a_bad_successor_does_not_cost_a_result(rig):
    @rig.flow
    def chain(f):
        f.node("b", rig.echo, after=[f.node("a", rig.echo)])

    run = chain.start()
    spoil(rig, run, "b")
    rig.claim("a").succeed("kept")
    assert run.node("a").result == "kept"


@pytest.fixture
def alerting(rig):
    """A failed run whose handler, a fan-out, has completed with one failed child of two."""

    @rig.flow
    def alerting(f):
        work = f.node("work", rig.echo)
        f.fan_out(
            "alert",
            rig.echo,
            over=lambda i, d: ["a", "b"],
            after=[work],
            trigger="failure",
            max_failures=None,
        )
        f.node("other", rig.boom)

    run = alerting.start()
    rig.claim("work").fail()
    rig.claim("alert:0").fail()
    rig.drain()
    assert run.node("alert").state == "COMPLETED"
    rig.calls.clear()
    return run


def test_a_completed_fan_out_is_not_skipped_by_a_resume(rig, alerting):
    alerting.resume()
    rig.drain()
    assert alerting.node("alert").state == "COMPLETED"


def test_a_handler_with_failed_children_runs_again_in_full(rig, alerting):
    alerting.resume()
    rig.claim("work").fail()
    rig.drain()
    assert sorted(rig.calls) == ["a", "b", "boom"]


def test_resuming_from_a_node_keeps_an_event_that_nothing_has_used(rig):
    @rig.flow
    def approval(f):
        return f.wait_for_event("approved", after=[f.node("prepare", rig.echo)])

    run = approval.start()
    run.send("approved", "early")
    rig.claim("prepare").fail()
    run.resume("prepare")
    rig.drain()
    assert run.status().result == "early"


def test_a_claim_keeps_its_payload_through_other_commits(rig):
    run = rig.start(rig.echo, "x")
    session = Session(rig.runtime.scheduler)
    entry = rig.take_message().entries[0]
    claimant = claims.Claimant(Holder("boot", entry.dispatch_id, 1), "host")
    session.commit(lambda draft: claims.claim(draft, entry, claimant))
    # The worker freezes, and the run is given up and swept.
    run.cancel(grace=0)
    rig.store.inner.clear(keys.nodes(run.id))
    session.work_on(Ref("run", run.id))
    payload = session.view(lambda draft: draft.data.peek(keys.payload(run.id, "main")))
    assert payload is not None


@pytest.mark.parametrize("silence", ["lost", "timed out"])
@pytest.mark.parametrize("place", ["step", "spawned", "subflow"])
def test_a_workflows_retry_does_not_repeat_what_is_at_most_once(rig, place, silence):
    @rig.performer(guarantee="at-most-once", timeout=1 if silence == "timed out" else None)
    def pay():
        rig.calls.append("paid")

    @rig.task
    def spawner():
        context().spawn("pay", pay)

    @rig.flow
    def payment(f):
        f.node("pay", pay)

    @rig.workflow(max_attempts=3)
    def order(i, step):
        step.do("charge", {"step": pay, "spawned": spawner, "subflow": payment}[place])

    run = order.start()
    while rig.broker.messages[0].task != "pay":
        rig.deliver()
    rig.claim()
    rig.dispatch_ids.clear()
    rig.pass_time(200)
    assert (run.status().state, rig.calls) == ("FAILED", [])
    run.resume()
    rig.pass_time(10)
    assert (run.status().state, rig.calls) == ("COMPLETED", ["paid"])


def once_before(rig, is_next, meanwhile):
    """Has something happen just before the store gets a certain transaction."""
    transact = rig.store.transact

    def waiting(transaction):
        if is_next(transaction):
            del rig.store.transact
            meanwhile()
        return transact(transaction)

    rig.store.transact = waiting


def test_a_second_post_of_an_id_gives_false_after_a_lost_request(rig):
    def lose():
        raise StoreUnavailableError("the request was lost")

    run = rig.start(rig.echo)
    assert run.post("topic", id="hook")
    once_before(rig, lambda transaction: transaction.writes, lose)
    assert run.post("topic", id="hook") is False


def test_a_slow_wake_leaves_the_timer_of_a_later_post(rig, monkeypatch):
    @rig.workflow
    def twice(i, step):
        return [step.receive(name, "topic").value for name in "ab"]

    def wait_again_and_post_and_die():
        rig.drain()
        rig.clock.now += 0.01
        with monkeypatch.context() as patch:
            patch.setattr(Session, "work_on", lambda *_: None)
            run.post("topic", 2)

    run = twice.start()
    timer = keys.timer(Ref("event", run.id, "@topic"))
    once_before(rig, lambda tried: tried.members.get(timer, 0) is None, wait_again_and_post_and_die)
    run.post("topic", 1)
    rig.pass_time(100)
    assert run.status().result == [1, 2]


def test_a_message_in_time_counts_though_the_look_for_it_was_slow(rig):
    @rig.workflow
    def waiting(i, step):
        def post_and_lag():
            run.post("topic", "in time")
            rig.clock.now += 2

        def after_the_look(transaction):
            calls.append(transaction)
            return any(Range(keys.unread(run.id, "topic"), 1) in c.reads for c in calls[:-1])

        if not calls:
            once_before(rig, after_the_look, post_and_lag)
        return step.receive("reply", "topic", timeout=1).value

    calls, run = [], waiting.start()
    rig.pass_time(100)
    assert run.status().result == "in time"


def test_a_cancel_does_not_bring_back_the_canvas_that_a_resume_has_discarded(rig):
    @rig.flow(group="g")
    def flow(f):
        f.node("canvas", rig.echo.si(1) | rig.echo.si(2))

    run = flow.start()
    rig.drain()
    flow.start()
    run.resume("canvas")
    run.cancel()
    rig.pass_time(100)
    assert [(node.id, node.state) for node in run.nodes()] == [("canvas", "CANCELLED")]
