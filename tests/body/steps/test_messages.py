"""``run.post``, ``step.receive`` and ``step.restart``."""

import pytest

from celery_tsumugi import (
    EventTimeoutError,
    InvalidInputError,
    InvalidStateError,
    Message,
    StoreUnavailableError,
    context,
)
from celery_tsumugi.engine.runs import mail
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Exists, Range, Transaction


def cart(rig):
    @rig.workflow
    def shopping(i, step):
        items = []
        while (message := step.receive(f"message {len(items)}", "add", "pay")).topic == "add":
            items.append(message.value)
        return items

    return shopping


def test_messages_of_the_topics_are_taken_oldest_first(rig):
    run = cart(rig).start()
    assert [run.post("add", (1,)), run.post("other"), run.post("add", 2, id=7)] == [True] * 3
    rig.drain()
    assert run.node("main").waiting_for == "a message of 'add' or a message of 'pay'"
    assert run.post("add", 2, id=7) is False
    for topic, value in ("add", 3), ("pay", None), ("add", 4):
        run.post(topic, value)
    rig.drain()
    assert run.status().result == [(1,), 2, 3]
    assert run.post("add", 2, id=7) is False
    with pytest.raises(InvalidStateError, match="only a live run"):
        run.post("add", 5)


@pytest.mark.parametrize("lost", range(1, 14))
def test_a_lost_reply_neither_loses_nor_repeats_a_message(memory_rig, monkeypatch, lost):
    rig, run = memory_rig, cart(memory_rig).start()
    transact, calls = rig.store.transact, iter(range(1, 10**6))

    def losing(transaction):
        reply = transact(transaction)
        if next(calls) == lost:
            raise StoreUnavailableError("no reply")
        return reply

    monkeypatch.setattr(rig.store, "transact", losing)
    rig.runtime.scheduler.sleep = lambda seconds: None
    assert [run.post("add", 1, id="a"), run.post("add", 2), run.post("pay")] == [True] * 3
    rig.pass_time(100)
    assert run.status().result == [1, 2]


def test_a_message_after_the_timeout_is_left_for_the_next_step(memory_rig):
    @memory_rig.workflow
    def waiting(i, step):
        with pytest.raises(EventTimeoutError, match="a message of 'a'"):
            step.receive("reply", "a", timeout=60)
        return step.receive("reply", "a", timeout=60) == Message("a", 1)

    run = waiting.start()
    memory_rig.drain()
    memory_rig.clock.now += 61
    run.post("a", 1)
    memory_rig.pass_time(1)
    assert run.status().result is True


def test_two_nodes_never_take_the_same_message(memory_rig):
    @memory_rig.task
    def taker():
        return context().step.receive("take", "job").value

    @memory_rig.flow
    def takers(f):
        return f.fan_out("each", taker, over=lambda i, d: [{}] * 3, input=dict_of, collect=True)

    run = takers.start()
    for value in range(3):
        memory_rig.drain()
        run.post("job", value)
    memory_rig.drain()
    assert sorted(run.status().result.results.values()) == [0, 1, 2]


def dict_of(item, i, d):
    return item


def test_posts_are_refused_past_the_limit(memory_rig, monkeypatch):
    monkeypatch.setattr(mail, "MAX_UNREAD", 2)
    run = cart(memory_rig).start()
    run.post("add", 1), run.post("add", 2)
    with pytest.raises(InvalidStateError, match="unread messages"):
        run.post("pay", id="refused")
    with pytest.raises(InvalidInputError, match="topic"):
        run.post("")
    memory_rig.drain()
    assert run.post("pay", id="refused")


def counter(rig, **options):
    @rig.workflow(**options)
    def counting(total: int, step):
        step.do("child", rig.echo, total)
        rig.calls.append(context().idempotency_key) if not context().replaying else None
        message = step.receive("next", "add", "stop")
        if message.topic == "add":
            step.restart(total + message.value)
        return total

    return counting


def test_a_restart_keeps_the_id_the_groups_place_and_unread_messages(rig):
    workflow = counter(rig, group="g")
    run, behind = workflow.start(0), workflow.start(100)
    for number in 1, 2, 3:
        run.post("add", number, id=number)
    rig.drain()
    status = run.status()
    assert (status.state, status.input, status.restarts) == ("RUNNING", 6, 3)
    assert dict(status.counts) == {"WAITING": 1, "COMPLETED": 1}
    assert [step.name for step in run.node("main").steps] == ["child", "next"]
    assert (behind.status().state, run.post("add", 1, id=1)) == ("SCHEDULED", False)
    assert rig.calls[::2] == [0, 1, 3, 6]
    assert len(set(rig.calls[1::2])) == 4
    run.post("stop")
    rig.drain()
    assert (run.wait(0), behind.status().state) == (6, "RUNNING")


def test_a_workflow_that_restarts_takes_bounded_space_and_leaves_nothing(memory_rig):
    rig = memory_rig
    run = counter(rig, deadline=10 * 86400).start(0)
    sizes = []
    for number in range(30):
        run.post("add", 1, id=number)
        rig.pass_time(86400)
        read = [Range(keys.posted(run.id), 100), Range(keys.owned(run.id), 100)]
        sizes.append(list(map(len, rig.store.transact(Transaction(reads=read)).values)))
    assert (run.status().restarts, sizes[-1]) == (30, sizes[15])
    run.cancel()
    rig.pass_time(2 * 86400)
    left = keys.posted(run.id), keys.message(run.id, "").key, keys.nodes(run.id)
    assert not any(rig.store.transact(Transaction(reads=list(map(Exists, left)))).values)


@pytest.mark.parametrize("meanwhile", ["cancel", "send"])
def test_what_comes_during_a_restart_reaches_the_fresh_run(memory_rig, monkeypatch, meanwhile):
    rig = memory_rig

    @rig.workflow
    def again(is_fresh, step):
        return step.wait_for_event("go") if is_fresh else step.restart(True)

    run = again.start(False)
    with monkeypatch.context() as patch:
        patch.setattr("celery_tsumugi.scheduler.session._FOLLOW_UPS_HERE", 0)
        rig.deliver()
    assert run.status().restarts == 0
    run.cancel() if meanwhile == "cancel" else run.send("go", 1)
    rig.pass_time(10)
    expected = ("CANCELLED", None) if meanwhile == "cancel" else ("COMPLETED", 1)
    assert (run.status().state, run.status().result) == expected


def test_a_restart_with_a_bad_input_or_in_a_node_fails_at_once(memory_rig):
    @memory_rig.workflow(max_attempts=3)
    def restarting(i: int, step):
        step.restart("many")

    @memory_rig.flow
    def around(f):
        f.node("inner", restarting, input=lambda i, d: 1)

    alone, inner = restarting.start(1), around.start()
    memory_rig.drain()
    assert "valid integer" in alone.status().error
    assert "f.subflow" in inner.status().error
