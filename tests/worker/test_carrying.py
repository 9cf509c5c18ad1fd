"""`batch` and `inline` on real workers."""

import re

import pytest

from tests.support.cluster import settle, states
from tests.support.servers import eventually


def messages(worker, task):
    return len(re.findall(rf"Task {task}\[.*\] received", worker.log))


@pytest.mark.parametrize(
    ("pool", "broker"), [("prefork", "rabbitmq"), ("threads", "redis"), ("gevent", "redis")]
)
def test_one_message_carries_a_batch_and_its_successor(new_cluster, pool, broker):
    c = new_cluster("carrying", broker=broker)
    worker = c.worker("-P", pool)
    c.tsumugi.start("plain").wait(60)
    assert (messages(worker, "first"), messages(worker, "second")) == (1, 0)


def test_a_task_with_a_celery_limit_is_not_batched_and_carries_no_successor(new_cluster):
    c = new_cluster("carrying")
    worker = c.worker()
    for count, option in enumerate(c.LIMITS, 1):
        c.tsumugi.start(f"with_{option}").wait(60)
        assert (messages(worker, option), messages(worker, "second")) == (3, count)


def test_a_workers_own_time_limit_rules_out_both(new_cluster):
    c = new_cluster("carrying")
    worker = c.worker("--time-limit", "50")
    c.tsumugi.start("plain").wait(60)
    assert (messages(worker, "first"), messages(worker, "second")) == (3, 1)


def test_a_rate_limit_from_a_control_command_rules_out_inline(new_cluster):
    c = new_cluster("carrying")
    worker = c.worker()
    assert c.app.control.rate_limit("second", "9/s", [worker.name], reply=True, timeout=60)
    c.tsumugi.start("plain").wait(60)
    assert messages(worker, "second") == 1


def test_a_killed_child_of_a_batch_stalls_alone(new_cluster):
    c = new_cluster("carrying", tsumugi_lease=3600)
    c.worker()
    run = c.deadly_batch.start()
    run.wait(60)
    assert [n.state for n in run.children("each")] == ["COMPLETED", "STALLED", *["COMPLETED"] * 2]
    assert c.kit.effects(run.id) == [(0,), (1,), (2,), (3,)]
    failures = eventually(lambda: c.kit.effects("task_failure"))
    assert failures == [(c.dies_at_one.name, [1])]


def test_a_killed_inline_node_stalls_and_its_predecessor_is_not_blamed(new_cluster):
    c = new_cluster("carrying", tsumugi_lease=4)
    worker = c.worker("-c", "1")
    run = c.deadly_successor.start()
    assert settle(run).error_node == "dies"
    assert states(run) == {"before": "COMPLETED", "dies": "STALLED"}
    eventually(lambda: "served a message for first" in worker.log)
    c.tsumugi.start("plain").wait(60)
    assert c.kit.effects("task_failure") == []
