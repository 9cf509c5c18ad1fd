"""A task that the workers lack ends its run, unless one that has it may yet get the message."""

from functools import partial

import pytest
from celery import chord

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model.messages import UNKNOWN, Destination, Receipt, Sent
from celery_tsumugi.scheduler.session import Session
from tests.engine.canvas.conftest import equip
from tests.engine.canvas.results import Results

LEASE = 10


@pytest.fixture
def rig(memory_rig):
    memory_rig.configure(lease=LEASE)
    return memory_rig


def route(rig, destination):
    """The sender lacks the task, so only its router tells where the message has gone."""
    send = rig.broker.send

    def send_and_tell(messages, has_time):
        send(messages)
        return [Receipt(each, Sent(destination)) for each in messages if each.task == "new"]

    rig.broker.send = send_and_tell


def newer(rig, queue="celery"):
    new = equip(rig.twin(lease=LEASE))
    new.queues = [queue]

    @new.task(name="new")
    def task(*given):
        return "new"

    return new


def work(rig, leases, others=()):
    """The worker takes all messages, and discards those whose task it lacks."""
    for _ in range(4 * leases):
        rig.pass_time(LEASE / 4, work=False, others=others)
        rig.advance()
        keeper = Session(rig.runtime.scheduler, confidence=Confidence.SURE, is_keeper=True)
        for message in list(rig.broker.messages):
            rig.broker.messages.remove(message)
            if message.task in rig.app.tasks:
                rig.deliver(message=message)
            else:
                keeper.commit(partial(delivery.discarded, entries=message.entries))
                keeper.follow_up()
        while rig.broker.probes:
            name, sent_at = rig.broker.probes.pop()
            rig.commit(partial(delivery.probe_passed, queue=name, sent_at=sent_at))


def test_it_fails_as_not_registered_and_goes_on_with_a_resume(rig):
    r = Results(rig)
    route(rig, Destination("celery"))
    unknown = rig.app.signature("new", link_error=[rig.called.s()])
    r.ids["new"] = unknown.freeze().id
    run = rig.tsumugi.start(chord([r.part("a"), unknown | r.part("b")], r.part("body")))
    work(rig, 6)
    assert (run.status().state, run.status().error_node) == ("FAILED", "main:0:1:0")
    for name in "new", "b":
        assert (r.error(name), r[name]["result"].args) == ("NotRegistered", ("new",))
    assert (r.error("body"), rig.errors) == ("ChordError", [(r.ids["new"], "NotRegistered")])
    new = newer(rig)
    run.resume()
    new.drain()
    assert run.wait(0) == ["body", ["a", ["b", "new"]]]


@pytest.mark.parametrize(("option", "end"), [("link", "COMPLETED"), ("link_error", "FAILED")])
def test_a_link_or_an_errback_does_not_hold_its_run(rig, option, end):
    route(rig, Destination("celery"))
    rig.failing.add("link_error")
    run = rig.tsumugi.start(rig.part(option, **{option: [rig.app.signature("new")]}))
    work(rig, 6)
    assert (run.status().state, run.status().failed_children) == (end, 1)


@pytest.mark.parametrize("is_canvas", [True, False])
def test_a_worker_on_another_queue_does_not_keep_it_going_round(rig, is_canvas):
    route(rig, Destination("celery"))

    @rig.flow
    def flow(f):
        f.node("a", rig.app.signature("new"))

    run = rig.tsumugi.start(rig.app.signature("new")) if is_canvas else flow.start()
    work(rig, 6, others=[newer(rig, "elsewhere")])
    assert "no live worker's code has task 'new'" in run.status().error


def test_it_fails_though_nobody_knows_which_queue_its_exchange_leads_to(rig, monkeypatch):
    route(rig, Destination("", 0, "topics", "key"))
    monkeypatch.setattr(rig.broker, "backlog", lambda queue: UNKNOWN)
    run = rig.tsumugi.start(rig.app.signature("new"))
    work(rig, 10)
    assert "NotRegistered" in run.status().error


def test_an_older_worker_does_not_fail_what_a_newer_one_on_its_queue_has(rig):
    route(rig, Destination("celery"))
    run, new = rig.tsumugi.start(rig.app.signature("new")), newer(rig)
    work(rig, 10, others=[new])
    new.drain()
    assert run.wait(0) == "new"


@pytest.mark.parametrize(("queue", "leases"), [("unserved", 150), ("celery", 20)])
def test_a_message_that_no_worker_has_taken_waits(rig, queue, leases):
    run = rig.tsumugi.start(rig.app.signature("new", queue=queue))
    rig.pass_time(leases * LEASE, work=False)
    newer(rig, queue).drain()
    assert run.wait(0) == "new"
