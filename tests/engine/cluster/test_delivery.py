"""What the rules make of the publisher's answers."""

import pytest

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import UNKNOWN, Declined, Deferred, Destination, Receipt, Sent


@pytest.fixture
def rig(memory_rig):
    memory_rig.configure(lease=10)
    return memory_rig


def answer_with(rig, result):
    """Gives the times at which a message was handed over. None of them reaches the broker."""
    times = []

    def send(messages, has_time):
        times.append(rig.clock.now)
        rig.broker.sent += messages
        return [Receipt(message, result) for message in messages]

    rig.broker.send = send
    return times


def pass_probes(rig):
    while rig.broker.probes:
        name, sent_at = rig.broker.probes.pop()
        rig.commit(lambda d, n=name, at=sent_at: delivery.probe_passed(d, n, at))


def test_a_declined_node_is_asked_ever_more_rarely_and_never_fails(rig):
    times = answer_with(rig, Declined("declined to send it"))
    run = rig.start(rig.echo, 1)
    rig.pass_time(3600)
    assert run.node("main").waiting_for == "the apply_async of 'echo', which declined to send it"
    assert times[1] - times[0] < 1
    assert 60 <= times[-1] - times[-2] <= 91
    del rig.broker.send
    rig.pass_time(91)
    assert run.wait(0) == 1


def test_an_override_that_goes_on_raising_fails_the_node_after_a_lease(rig):
    answer_with(rig, Declined("raised KeyError", Failure("tenant", "KeyError")))
    run = rig.start(rig.echo)
    rig.pass_time(9)
    assert run.node("main").state == "QUEUED"
    rig.pass_time(6)
    assert (run.node("main").state, run.node("main").error) == ("FAILED", "KeyError: tenant")


def test_a_message_that_waits_for_a_commit_is_never_sent_by_a_worker(rig):
    times = answer_with(rig, Deferred())
    run = rig.start(rig.echo)
    rig.pass_time(3601)
    assert len(times) == 1
    assert "no commit was reported" in run.node("main").error


def test_a_message_that_is_sent_again_keeps_its_expiry(rig):
    answer_with(rig, Sent(Destination("celery"), expires_in=40))
    run = rig.start(rig.echo)
    rig.pass_time(39)
    assert [m.expires_in for m in rig.broker.sent] == [None, pytest.approx(25, abs=0.1)]
    rig.pass_time(2)
    assert run.node("main").error == "its message expired"


def test_a_message_with_an_eta_is_not_missed_before_it(rig):
    times = answer_with(rig, Sent(Destination("celery"), due_in=100))
    rig.start(rig.echo)
    rig.pass_time(120)
    assert [round(time - times[0]) for time in times] == [0, 115]


@pytest.mark.parametrize(
    "destination",
    [Destination("celery"), Destination("celery", 9), Destination("", 0, "topics", "jobs.small")],
)
def test_in_a_queue_of_unknown_length_only_a_probe_shows_a_loss(rig, destination):
    rig.broker.backlog = lambda queue: UNKNOWN
    times = answer_with(rig, Sent(destination))
    rig.start(rig.echo)
    rig.pass_time(1000)
    assert len(times) == 1
    assert {Destination.parse(name) for name, _ in rig.broker.probes} == {destination}
    pass_probes(rig)
    rig.pass_time(90)
    assert len(times) == 2


def test_with_no_answer_from_the_broker_a_suspicion_is_kept(rig):
    rig.start(rig.echo)
    rig.broker.messages.clear()
    rig.pass_time(11)
    rig.broker.backlog = lambda queue: None
    rig.pass_time(30)
    assert len(rig.broker.sent) == 1
    del rig.broker.backlog
    rig.pass_time(2.6)
    assert len(rig.broker.sent) == 2
