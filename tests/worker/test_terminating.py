"""`cancel(terminate=True)`."""

import os
from contextlib import suppress

import pytest

from celery_tsumugi import Args, InvalidInputError
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Range, Transaction
from tests.support import features
from tests.support.carrying import is_in, ran
from tests.support.cluster import settle, states
from tests.support.servers import eventually


def is_gone(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return False
    return True


def test_it_kills_the_runs_tasks_and_no_other(new_cluster):
    c = new_cluster("carrying", tsumugi_lease=3600)
    c.worker("-c", "3")
    own, carried, other = (
        c.tsumugi.start("inlined", value) for value in ({"0": "a"}, {"1": "a"}, {"1": "b"})
    )
    pids = is_in(c, own, "0"), is_in(c, carried, "1")
    is_in(c, other, "1")
    for run, node_id, pid in zip((own, carried), "01", pids, strict=True):
        run.cancel(terminate=True)
        assert (settle(run).state, run.node(node_id).state) == ("CANCELLED", "CANCELLED")
        eventually(lambda pid=pid: is_gone(pid))
        task_id = run.node(node_id).task_id
        assert eventually(lambda i=task_id: c.kit.effects("task_revoked", i)) == [(True, ["a"])]
    c.kit.open("b")
    other.wait(60)
    assert ran(c, other) == ["0", "1", "2"]


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_other_pools_kill_the_task_or_give_it_up(new_cluster, pool):
    c = new_cluster("carrying", tsumugi_lease=3600)
    c.worker("-P", pool)
    run = c.tsumugi.start("inlined", {"1": "never"})
    is_in(c, run, "1")
    run.cancel(terminate=True)
    assert settle(run).state == "CANCELLED"
    assert states(run)["0"] == "COMPLETED"
    if pool == "gevent" and features.gevent_terminates():
        assert eventually(lambda: c.kit.effects("task_revoked", run.node("1").task_id))


def test_a_spawned_pool_gives_the_task_up(new_cluster):
    features.require_settings("worker_pool_start_method")
    c = new_cluster("carrying", tsumugi_lease=3600)
    c.worker("-c", "1", worker_pool_start_method="spawn")
    run = c.tsumugi.start("inlined", {"0": "a"})
    is_in(c, run, "0")
    run.cancel(terminate=True)
    assert settle(run).state == "CANCELLED"
    c.kit.open("a")


def asked(rig):
    read = Transaction(reads=[Range(keys.inbox(rig.boot), 9)])
    return [keys.Ref.parse(name).part for name, _ in rig.store.inner.transact(read).values[0]]


def test_it_asks_for_one_attempt_in_subflows_too_and_waits_for_its_end(rig):
    inner = rig.flow(name="inner")(lambda f: f.fan_out("each", rig.echo, over=lambda i, d: [1, 2]))
    run = rig.flow(name="outer")(lambda f: f.subflow("sub", inner)).start()
    rig.worker_lease()
    running = rig.claim()
    run.cancel(terminate=True)
    rig.advance()
    assert (asked(rig), run.status().state) == ([running.node.token], "RUNNING")
    running.fail()
    rig.drain()
    assert (run.status().state, rig.calls) == ("CANCELLED", [])


def test_the_node_of_a_lost_worker_is_given_up_at_once(rig):
    run = rig.start(rig.echo)
    rig.claim()
    run.cancel(terminate=True)
    assert (run.status().state, asked(rig)) == ("CANCELLED", [])


def test_so_is_one_whose_live_worker_no_longer_holds_it(memory_rig):
    run = memory_rig.start(memory_rig.echo)
    memory_rig.claim()
    memory_rig.dispatch_ids.clear()
    memory_rig.worker_lease()
    run.cancel(terminate=True)
    memory_rig.pass_time(3 * memory_rig.runtime.scheduler.settings.lease)
    assert run.status().state == "CANCELLED"


def test_it_may_follow_a_gentle_cancel_and_spares_finally_nodes(memory_rig):
    rig = memory_rig

    @rig.flow
    def flow(f):
        f.node("tidy", rig.echo, after=[f.node("a", rig.echo)], trigger="finally", input=Args(1))

    run = flow.start()
    rig.worker_lease()
    running = rig.claim()
    run.cancel()
    with pytest.raises(InvalidInputError, match="without a grace"):
        run.cancel(5, terminate=True)
    assert asked(rig) == []
    run.cancel(terminate=True)
    running.fail()
    tidy = rig.claim()
    assert asked(rig) == [running.node.token]
    tidy.succeed()
    assert states(run) == {"a": "CANCELLED", "tidy": "COMPLETED"}
