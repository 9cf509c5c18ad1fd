"""Priorities, exchanges and expiry: a backlog is not sent again, and a lost message is."""

import pytest

from celery_tsumugi import RunFailedError
from tests.support.servers import eventually

LEASE = 1
TASKS = "humble", "routed", "self_routed"


@pytest.fixture(params=["redis", "rabbitmq"])
def c(request, new_cluster):
    return new_cluster("tracks", broker=request.param, tsumugi_lease=LEASE)


def worker(c, *queues):
    names = ",".join(c.queue + suffix for suffix in queues)
    return c.worker("-c", "1", "--prefetch-multiplier", "1", "-Q", names)


def purge(c):
    with c.app.connection_for_write() as connection:
        return sum(connection.default_channel.queue_purge(c.queue + end) for end in ("", "-bound"))


def let_leases_pass(c, count):
    c.tsumugi.start(c.nothing, delay=count * LEASE, queue=f"{c.queue}-idle").wait(60)


def test_a_backlog_is_not_sent_again(c):
    worker(c, "-idle")
    busy = worker(c, "", "-bound")
    runs = [c.tsumugi.start(name) for name in TASKS for _ in range(15)]
    let_leases_pass(c, 5)
    c.kit.open("hurry")
    # Copies would be ahead of these.
    for run in runs:
        run.wait(60)
    for name in TASKS:
        c.tsumugi.start(name).wait(60)
    lines = [line for line in busy.log.splitlines() if line.endswith("] received")]
    assert [sum(f"Task {name}[" in line for line in lines) for name in TASKS] == [16] * 3


def test_a_lost_message_is_sent_again_and_an_expired_one_is_not(c):
    c.kit.open("hurry")
    runs = [c.tsumugi.start(name) for name in TASKS]
    purged = []
    eventually(lambda: purged.append(purge(c)) or sum(purged) == 3)
    expiring = c.tsumugi.start("perishable")
    worker(c, "-idle")
    with pytest.raises(RunFailedError, match="its message expired"):
        expiring.wait(60)
    worker(c, "", "-bound")
    for run in runs:
        run.wait(60)
