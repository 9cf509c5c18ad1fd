"""Store round trips and messages for each node."""

from itertools import count
from unittest.mock import Mock

import pytest

from celery_tsumugi import Args


def chain(rig, length, **options):
    @rig.flow(name=f"chain{length}")
    def flow(f):
        node = f.node(0, rig.echo, input=lambda i, d: Args(0))
        for number in range(1, length):
            node = f.node(
                number, rig.echo, after=[node], input=lambda i, d, n=node: Args(d[n] + 1), **options
            )
        return node

    return flow


def cost(rig, flow, value=None):
    rig.runtime.scheduler.now()
    trips, messages = len(rig.store.calls), len(rig.broker.sent)
    run = flow.start(value)
    rig.drain()
    spent = len(rig.store.calls) - trips, len(rig.broker.sent) - messages
    run.wait(0)
    return spent


def test_a_node_of_a_chain_costs_two_round_trips_and_one_message(rig):
    # Starting costs one, and one more the first time, to store the shape.
    assert cost(rig, chain(rig, 100)) == (2 * 100 + 2, 100)


def test_an_inline_node_costs_one_round_trip_and_no_message(memory_rig, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.worker.turns.TURN", 3600)
    assert cost(memory_rig, chain(memory_rig, 100, inline=True)) == (100 + 3, 1)


def test_a_pause_of_this_process_changes_no_count(memory_rig, monkeypatch):
    """A callback that seems slow costs its node a round trip in all later runs of the process."""
    monkeypatch.setattr("celery_tsumugi.worker.pool.time", Mock(monotonic=count().__next__))
    flow = chain(memory_rig, 3)
    assert [cost(memory_rig, flow)[0] for _ in range(2)] == [2 * 3 + 2, 2 * 3 + 1]


def test_a_message_stops_carrying_inline_nodes_after_a_while(memory_rig, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.worker.turns.TURN", 0)
    assert cost(memory_rig, chain(memory_rig, 5, inline=True))[1] == 5


@pytest.mark.parametrize(("batch", "each", "messages"), [(1, 2, 1000), (20, 1.05, 50)])
def test_a_child_of_a_fan_out(rig, monkeypatch, batch, each, messages):
    monkeypatch.setattr("celery_tsumugi.worker.turns.TURN", 3600)

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: range(1000), batch=batch)

    trips, sent = cost(rig, flow)
    # The rest goes to building the children and refilling the window, in pages.
    assert 1000 * each <= trips <= 1000 * (each + 0.1)
    assert sent == messages


def test_siblings_do_not_retry_against_each_other(rig):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: range(3))

    flow.start()
    first, second = rig.claim(), rig.claim()
    first.succeed()
    written = {*rig.store.calls[-1].cells, *rig.store.calls[-1].counters}
    second.succeed()
    assert written.isdisjoint(rig.store.calls[-1].guards)


def test_a_step_costs_one_round_trip(rig, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.body.steps.replay._FRESH_ENOUGH", 3600)

    @rig.workflow
    def steps(count, step):
        for number in range(count):
            step.do(str(number), int)

    cost(rig, steps, 0)
    assert cost(rig, steps, 100)[0] - cost(rig, steps, 0)[0] == 100


def test_messages_do_not_grow_with_the_graph(memory_rig):
    for length in (10, 999):
        chain(memory_rig, length).start(id="x")
    small, large = (len(str(message.entries)) for message in memory_rig.broker.messages)
    assert large - small <= 5


def test_a_huge_run_is_cancelled_resumed_and_deleted_in_bounded_calls(memory_rig):
    rig = memory_rig

    @rig.flow(keep=60)
    def flow(f):
        f.fan_out("each", rig.boom, over=lambda i, d: range(2000), max_failures=0, batch=100)

    run = flow.start()
    rig.drain()
    run.resume()
    run.cancel()
    rig.pass_time(100)
    assert rig.tsumugi.runs() == []
    assert max(len(call.cells) for call in rig.store.calls) <= 1000
