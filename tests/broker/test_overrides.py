"""A task's own `apply_async` is honoured, with the real celery_once and celery_singleton."""

import pytest
from celery import Celery

from celery_tsumugi import Args, RunFailedError, Tsumugi
from tests.support.cluster import reaches, settle, unique
from tests.support.servers import Redis, eventually

KINDS = ["once", "graceful", "singleton", "raising", "file"]
LOCKS = ["once", "singleton", "file"]


@pytest.fixture(scope="module")
def c(new_shared_cluster, redis_server):
    c = new_shared_cluster("overrides", tsumugi_lease=2, lock_url=redis_server.url)
    c.main = c.worker("-c", "3")
    return c


def start(c, kind, key, how=None, *, is_open=True, **options):
    name = unique()
    if is_open:
        c.kit.open(name)
    run = c.tsumugi.start(kind, Args(key, name, how), **options)
    return run, name


def is_declined(run):
    return "declined to send it" in (run.node("main").waiting_for or "")


def consume(c, queue):
    c.app.control.add_consumer(queue, destination=[c.main.name])


@pytest.mark.parametrize("kind", KINDS)
def test_two_runs_with_one_key_take_turns(c, kind):
    key = unique()
    first, one = start(c, kind, key, is_open=False)
    second, two = start(c, kind, key, priority=5)
    assert is_declined(second)
    assert start(c, kind, unique())[0].wait(60)
    c.kit.open(one)
    assert (first.wait(60), second.wait(60)) == (one, two)
    assert c.kit.effects(key) == [(one, "in"), (one, "out"), (two, "in"), (two, "out")]


@pytest.mark.parametrize("how", ["retry", "sleep", "die"])
@pytest.mark.parametrize("kind", LOCKS)
def test_a_node_keeps_its_lock_between_its_messages(c, kind, how):
    key = unique()
    first, one = start(c, kind, key, how)
    second, two = start(c, kind, key)
    assert (first.wait(60), second.wait(60)) == (one, two)
    assert [name for name, _ in c.kit.effects(key)] == [one, one, one, two, two]


@pytest.mark.parametrize("kind", LOCKS)
def test_an_attempt_after_a_failure_takes_the_lock_anew(c, kind):
    key = unique()
    first, one = start(c, kind, key, "raise", is_open=False)
    eventually(lambda: len(c.kit.effects(key)) == 2)
    second, two = start(c, kind, key)
    assert is_declined(second)
    c.kit.open(one)
    assert (first.wait(60), second.wait(60)) == (one, two)


@pytest.mark.parametrize("kind", LOCKS)
def test_a_stalled_node_is_resumed_under_its_lock(c, kind):
    run, name = start(c, kind, unique(), "die", guarantee="at-most-once")
    reaches(run, "main", "STALLED")
    settle(run)
    run.resume()
    assert run.wait(60) == name


def test_a_purged_message_is_sent_again_despite_its_lock(c, redis_server):
    queue = unique()
    runs = [start(c, kind, unique(), queue=queue) for kind in KINDS]
    assert redis_server.client.delete(queue)
    consume(c, queue)
    assert [run.wait(60) for run, _ in runs] == [name for _, name in runs]


@pytest.mark.parametrize("kind", LOCKS)
def test_a_cancelled_node_frees_its_own_lock_and_no_other(c, kind, redis_server):
    key, queue = unique(), unique()
    queued, _ = start(c, kind, key, queue=queue)
    declined, _ = start(c, kind, key)
    declined.cancel()
    assert settle(declined).state == "CANCELLED"
    holder, one = start(c, kind, key, is_open=False)
    assert is_declined(holder)
    queued.cancel()
    reaches(holder, "main", "RUNNING")
    consume(c, queue)
    # It queues up behind the cancelled node's message.
    start(c, kind, unique(), queue=queue)[0].wait(60)
    last, two = start(c, kind, key)
    assert is_declined(last)
    c.kit.open(one)
    assert (holder.wait(60), last.wait(60)) == (one, two)


def test_a_lock_outlasts_an_outage_of_the_broker_and_the_loss_of_a_whole_worker(
    new_cluster, redis_server
):
    with Redis() as broker:
        c = new_cluster("overrides", broker=broker.url, tsumugi_lease=1, lock_url=redis_server.url)
        broker.kill()
        keys = [unique() for _ in LOCKS]
        firsts = [start(c, *each, is_open=False) for each in zip(LOCKS, keys, strict=True)]
        seconds = [start(c, *each) for each in zip(LOCKS, keys, strict=True)]
        assert {run.node("main").waiting_for for run, _ in firsts} == {"the broker to come back"}
        broker.start()
        doomed = c.worker("-c", "3")
        eventually(lambda: all(map(c.kit.effects, keys)))
        doomed.kill()
        for _, name in firsts:
            c.kit.open(name)
        c.worker()
        for key, (_, one), (second, two) in zip(keys, firsts, seconds, strict=True):
            second.wait(60)
            assert [name for name, _ in c.kit.effects(key)] == [one, one, one, two, two]


@pytest.mark.parametrize("kind", ["once", "singleton"])
def test_a_node_whose_lock_has_passed_to_another_waits_for_that(c, kind, redis_server):
    key, queue = unique(), unique()
    before = set(redis_server.client.keys("qo_*") + redis_server.client.keys("SINGLETON*"))
    first, one = start(c, kind, key, queue=queue)
    after = set(redis_server.client.keys("qo_*") + redis_server.client.keys("SINGLETON*"))
    redis_server.client.delete(queue, *(after - before))
    second, two = start(c, kind, key, is_open=False)
    eventually(lambda: is_declined(first))
    consume(c, queue)
    c.kit.open(two)
    assert (first.wait(60), second.wait(60)) == (one, two)
    assert [name for name, _ in c.kit.effects(key)] == [two, two, one, one]


def test_a_hard_time_limit_leaves_the_key_free(c):
    key = unique()
    assert settle(c.tsumugi.start("too_slow", Args(key))).state == "FAILED"
    run = c.tsumugi.start("too_slow", Args(key))
    reaches(run, "main", "RUNNING")


@pytest.mark.parametrize("kind", ["once", "singleton"])
def test_the_worker_asks_the_override_for_a_sender_that_lacks_the_task(c, kind):
    key, two = unique(), unique()
    first, one = start(c, kind, key, is_open=False)
    c.kit.open(two)
    with Celery(set_as_current=False) as app:
        app.conf.update(c.config)
        remote = Tsumugi(app)
        app.tasks.pop(kind, None)
        second = remote.start(kind, Args(key, two))
        eventually(lambda: is_declined(second))
        c.kit.open(one)
        assert (first.wait(60), second.wait(60)) == (one, two)
        remote.close()


@pytest.mark.parametrize(
    "how", ["connection", "producer", "no options", "send_task", "delay", "another too", "thread"]
)
def test_however_an_override_sends_the_body_runs_once_as_the_node(c, how):
    mark = unique()
    run = c.tsumugi.start("odd", Args(mark, how))
    run.wait(60)
    assert c.kit.effects(mark) == [(run.id,)]
    if how == "another too":
        assert eventually(lambda: c.kit.effects("audit", mark)) == [("outside",)]


def test_the_body_has_the_task_id_that_the_override_chose(c):
    mark = unique()
    assert c.tsumugi.start("odd", Args(mark, "own id")).wait(60) == f"own-{mark}"


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("twice", "sends the task more than once"),
        ("another instead", "sends another task in its place"),
        ("inline", "runs the task itself"),
        ("outbox", "leaves the sending to another process"),
        ("raise", "PermissionError: not allowed"),
    ],
)
def test_an_override_that_cannot_be_honoured_fails_the_node_and_runs_no_body(c, how, error):
    mark = unique()
    with pytest.raises(RunFailedError, match=error):
        c.tsumugi.start("odd", Args(mark, how)).wait(60)
    assert c.kit.effects(mark) == []


def test_call_gets_the_arguments_that_the_override_sent_also_in_a_retry(c):
    assert c.tsumugi.start("encoded", Args(1, second="two")).wait(60) == [1, "two"]
