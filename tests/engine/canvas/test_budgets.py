"""What a canvas costs, in calls and bytes."""

import tracemalloc
from collections import deque

import pytest
from celery import chain, chord, group

from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.children import parents
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Range


@pytest.fixture
def shapes(memory_rig):
    rig = memory_rig

    @rig.task
    def count(given=0):
        return len(given) if isinstance(given, list) else given + 1

    @rig.task(bind=True)
    def loop(self, left, total):
        return self.replace(loop.s(left - 1, total)) if left else total

    return {
        "members": lambda size: chord([count.s() for _ in range(size)], count.s(), app=rig.app),
        "steps": lambda size: chain([count.s() for _ in range(size)]),
        "replacements": lambda size: loop.s(size, size),
    }


def cost(rig, canvas):
    """Gives the store calls, the bytes that they send and get, and the largest message."""
    calls, size, transact = 0, 0, rig.store.inner.transact

    def counting(transaction):
        nonlocal calls, size
        reply = transact(transaction)
        calls, size = calls + 1, size + len(repr((transaction, reply.values)))
        return reply

    rig.broker.sent.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.store.inner, "transact", counting)
        run = rig.tsumugi.start(canvas)
        rig.drain()
    return run, calls, size, max(len(repr(message.entries)) for message in rig.broker.sent)


@pytest.mark.parametrize(("what", "few"), [("members", 50), ("steps", 50), ("replacements", 12)])
def test_ten_times_as_many_cost_ten_times_as_much(memory_rig, shapes, what, few):
    _, *small = cost(memory_rig, shapes[what](few))
    run, calls, size, message = cost(memory_rig, shapes[what](10 * few))
    assert run.wait(0) == 10 * few
    assert calls <= 11 * small[0]
    assert size <= 12 * small[1]
    # Ids have more digits, and a member of a wide group names its window.
    assert message <= small[2] + 60


def test_a_step_costs_two_round_trips_and_one_publish(rig):
    rig.tsumugi.start(chain([rig.part(name) for name in "abcde"]))
    rig.deliver("main:0")
    for node_id in "main:1", "main:2", "main:3":
        rig.store.calls.clear()
        rig.broker.sent.clear()
        rig.deliver(node_id)
        assert (len(rig.store.calls), len(rig.broker.sent), rig.broker.refs) == (2, 1, [])


def test_six_chained_chords_of_ten_are_66_tasks(memory_rig, shapes):
    rig = memory_rig
    run, _, _, message = cost(rig, chain([shapes["members"](10) for _ in range(6)], app=rig.app))
    assert run.wait(0) == 10
    assert sum(node.kind == "task" for node in run.nodes()) == len(rig.broker.sent) == 66
    assert message <= cost(rig, shapes["members"](10))[3] + 100


def test_members_do_not_retry_against_each_other(rig):
    rig.tsumugi.start(chord([rig.part(str(n)) for n in range(8)], rig.part("body")))
    claimed = [rig.claim() for _ in range(8)]
    transact, replies = rig.store.inner.transact, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.store, "transact", lambda t: replies.append(t) or transact(t))
        for attempt in claimed[:-1]:
            replies.clear()
            attempt.succeed()
            (commit,) = (each for each in replies if each.writes)
            fields = {guard.field for guard in commit.guards}
            # The run's record and its own, neither of which a sibling writes.
            assert fields == {"record", f"|{attempt.node.id}"}


def test_added_members_are_read_in_pages(rig, monkeypatch):
    for module in values, parents:
        monkeypatch.setattr(module, "PAGE", 3)
    monkeypatch.setattr(values, "_SHORT_LIST", 2)

    @rig.task(bind=True)
    def adder(self, name):
        for number in range(4):
            self.add_to_chord(rig.part(f"{name}{number}"))
        return name

    run = rig.tsumugi.start(chord([adder.s("a"), adder.s("b")], rig.echo.s()))
    rig.drain()
    assert run.wait(0) == [f"{name}{n}" for name in "ab" for n in ("", 0, 1, 2, 3)]
    reads = [read for call in rig.store.calls for read in call.reads if isinstance(read, Range)]
    assert {read.limit for read in reads if read.key.startswith("added:")} == {3}


def peak_of(rig, canvas, node_id):
    """Gives the most memory that the node's message takes, in bytes."""
    rig.tsumugi.start(canvas)
    while (message := rig.take_message()).entries[0].node_id != node_id:
        rig.deliver(message=message)
    tracemalloc.start()
    try:
        rig.deliver(message=message)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        rig.broker.messages.clear()
        rig.broker.refs.clear()


@pytest.mark.parametrize(
    ("what", "node_id", "per_task"),
    # A body has its list, and the text that it is made from.
    [("members", "main:1", 150), ("members", "main:0:9", 10), ("steps", "main:9", 10)],
)
def test_a_tasks_memory_does_not_grow_with_its_canvas(
    memory_rig, shapes, monkeypatch, what, node_id, per_task
):
    monkeypatch.setattr(values, "_MEMBERS_PER_READ", 50)
    # Its cache is bounded, but these sizes do not fill it.
    monkeypatch.setattr(keys, "result", keys.result.__wrapped__)
    memory_rig.store.calls = deque(maxlen=0)
    # The first fills caches.
    _, small, large = (peak_of(memory_rig, shapes[what](n), node_id) for n in (30, 250, 750))
    assert large - small < 500 * per_task


def test_long_lists_within_a_list_come_in_order(memory_rig, monkeypatch):
    rig = memory_rig
    monkeypatch.setattr(values, "_MEMBERS_PER_READ", 3)
    monkeypatch.setattr(values, "_SHORT_LIST", 2)

    def inner(count):
        return rig.echo.s() | group([rig.echo.si(n) for n in range(count)])

    counts = 7, 2, 3, 4
    run = rig.tsumugi.start(chord([inner(count) for count in counts], rig.echo.s()))
    rig.drain()
    assert run.wait(0) == [list(range(count)) for count in counts]
