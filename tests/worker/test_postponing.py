"""A pool process leaves slow messages to the keeper, so that they cost no body its time."""

import pytest


@pytest.fixture
def rig(memory_rig):
    return memory_rig


def send_slowly(rig, patch, seconds=0.25):
    def send(messages, has_time, send_now=rig.broker.send):
        receipts = []
        for message in messages:
            receipts += send_now([message], has_time)
            rig.clock.now += seconds * (not receipts)
        return receipts

    patch.setattr(rig.broker, "send", send)


@pytest.mark.parametrize(
    ("limit", "seconds", "queued"),
    [
        (2, 0.5, "bc"),
        (2, 0.9, "b"),
        (2, 1.9, ""),
        (600, 560, "bc"),
        (600, 580, ""),
        (None, 580, "bc"),
    ],
)
def test_close_to_the_time_limit_slow_messages_are_left_to_the_keeper(
    rig, monkeypatch, limit, seconds, queued
):
    @rig.task
    def slow():
        rig.clock.now += seconds

    @rig.flow
    def flow(f):
        first = f.node("a", slow)
        for name in "bc":
            f.node(name, rig.echo, after=[first])

    run, began = flow.start(), rig.clock.now
    with monkeypatch.context() as patch:
        send_slowly(rig, patch)
        rig.deliver(limits=(limit, None))
    assert not limit or rig.clock.now - began < limit
    assert rig.queued == list(queued)
    rig.fire_timers()
    assert rig.queued == ["b", "c"]
    rig.drain()
    assert run.status().state == "COMPLETED"


@pytest.mark.parametrize(
    ("limit", "options", "sent"), [(600, {}, 2), (None, {"timeout": 600}, 2), (None, {}, 64)]
)
def test_a_timed_body_does_not_wait_for_its_siblings_slow_messages(
    rig, monkeypatch, limit, options, sent
):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: range(300), inline=False, **options)

    run = flow.start()
    for _ in range(63):
        rig.deliver(limits=(limit, None))
    with monkeypatch.context() as patch:
        send_slowly(rig, patch, 0.125)
        # Its claim frees half of the window.
        rig.deliver(limits=(limit, None))
    assert len(rig.queued) == 64 + sent
    rig.fire_timers()
    assert len(rig.queued) == 128
    rig.drain()
    assert (run.status().state, len(rig.calls)) == ("COMPLETED", 300)
