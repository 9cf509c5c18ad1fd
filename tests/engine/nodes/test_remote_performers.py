"""Options that only the worker which claims a node knows of."""

import pytest
from pydantic import BaseModel

from celery_tsumugi import Args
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
