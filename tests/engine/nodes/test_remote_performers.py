"""Options that only the worker which claims a node knows of."""

from functools import partial

import pytest
from pydantic import BaseModel

from celery_tsumugi import Args
from celery_tsumugi.engine.nodes import claims
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.scheduler.session import Session
from tests.support.cluster import states


@pytest.fixture
def remote(rig):
    return rig.twin()


def start_payments(rig, *accounts, **options):
    @rig.flow
    def flow(f):
        for number, account in enumerate(accounts):
            f.node(number, "pay", input=lambda i, d, a=account: Args(a), **options)

    return flow.start()


def call_functions(remote):
    """A node's first message only brings it to a worker that has the functions."""
    for message in list(remote.broker.messages):
        remote.broker.messages.remove(message)
        assert remote.claim(message=message) is None


def test_a_key_function_keeps_nodes_of_one_key_apart(rig, remote):
    @remote.performer(concurrency_key=lambda account: account)
    def pay(account): ...

    run = start_payments(rig, "a", "a", "b")
    call_functions(remote)
    first, _ = remote.claim(), remote.claim()
    assert states(run) == {"0": "RUNNING", "1": "SCHEDULED", "2": "RUNNING"}
    assert "concurrency_key 'a'" in run.node("1").waiting_for
    first.succeed()
    remote.drain()
    assert run.node("1").state == "COMPLETED"


def test_the_nodes_own_key_beats_the_function(rig, remote):
    @remote.performer(concurrency_key=lambda account: 1 / 0)
    def pay(account): ...

    run = start_payments(rig, "a", concurrency_key="own")
    remote.drain()
    assert run.status().state == "COMPLETED"


def test_a_timeout_function_applies(rig, remote):
    @remote.performer(timeout=lambda account: len(account))
    def pay(account): ...

    run = start_payments(rig, "abc", "abcdefgh")
    call_functions(remote)
    remote.claim(), remote.claim()
    remote.pass_time(4)
    assert states(run) == {"0": "FAILED", "1": "RUNNING"}


def test_a_function_that_raises_fails_the_node_before_its_body(rig, remote):
    @remote.performer(concurrency_key=lambda account: 1 / 0, max_attempts=3)
    def pay(account):
        remote.calls.append(account)

    run = start_payments(rig, "a")
    remote.pass_time(60)
    assert "ZeroDivisionError" in run.status().error
    assert remote.calls == []


def test_a_delay_counts_from_when_the_node_was_ready(rig, remote):
    @remote.performer(delay=10, concurrency=1)
    def pay(account): ...

    run = start_payments(rig, "a", "b")
    rig.clock.now += 4
    remote.pass_time(5)
    assert set(states(run).values()) == {"SCHEDULED"}
    remote.pass_time(2)
    assert [node.attempts for node in run.nodes()] == [1, 1]
    assert run.status().state == "COMPLETED"


def test_a_workflows_key_function_takes_the_input(rig, remote):
    class Order(BaseModel):
        account: str

    @remote.workflow(concurrency_key=lambda order: order.account)
    def pay(order: Order, step): ...

    run = start_payments(rig, {"account": "a"}, {"account": "a"})
    call_functions(remote)
    remote.claim()
    assert states(run) == {"0": "RUNNING", "1": "SCHEDULED"}


def test_a_batch_stays_one_message_though_its_functions_are_called_late(rig, remote):
    @remote.performer(timeout=lambda account: 5)
    def pay(account): ...

    @rig.flow
    def flow(f):
        f.fan_out("each", "pay", over=lambda i, d: range(6), batch=3)

    run = flow.start()
    rig.advance()
    remote.drain()
    assert (run.status().state, len(rig.broker.sent)) == ("COMPLETED", 2)


def test_a_node_that_lacks_its_options_waits_for_a_worker_with_the_functions(rig, remote):
    @remote.performer(timeout=lambda account: 5)
    def pay(account): ...

    run = start_payments(rig, "a")
    entry = rig.take_message().entries[0]
    claimant = claims.Claimant(Holder("second", entry.dispatch_id, 1), "second")
    # As under a time limit, where a process may not claim callbacks.
    Session(remote.runtime.scheduler).commit(partial(claims.claim, entry=entry, claimant=claimant))
    rig.advance()
    assert (rig.queued, states(run)) == ([], {"0": "SCHEDULED"})
    remote.pass_time(60)
    assert run.status().state == "COMPLETED"
