"""Workers die, freeze and stop."""

import os
import signal

import pytest

from celery_tsumugi import Args
from tests.support import features
from tests.support.cluster import reaches, settle, states
from tests.support.servers import eventually

LEASE = 2


@pytest.fixture
def c(new_cluster):
    return new_cluster("faults", tsumugi_lease=LEASE)


def pids(c, run, count=1):
    """Of the processes that have begun the run's body."""
    eventually(lambda: len(c.kit.effects(run.id)) >= count)
    return [pid for _, pid in c.kit.effects(run.id)]


def outcomes(run):
    return [attempt.outcome for attempt in run.node("main").history]


@pytest.mark.parametrize("store", ["redis", "sqlite"])
def test_a_killed_pool_process_is_noticed_without_waiting_for_the_lease(new_cluster, store):
    c = new_cluster("faults", store, tsumugi_lease=3600)
    c.worker("-c", "3")
    safe, late, payment = (
        c.tsumugi.start(t, Args("gate")) for t in (c.safe, c.late_acked, c.payment)
    )
    for pid in [pids(c, run)[0] for run in (safe, late, payment)]:
        os.kill(pid, signal.SIGKILL)
    assert "at-most-once" in settle(payment).error
    c.kit.open("gate")
    assert (safe.wait(60), late.wait(60)) == (2, 2)
    assert outcomes(safe) == ["lost", "completed"]
    assert (states(payment), len(pids(c, payment))) == ({"main": "STALLED"}, 1)
    payment.resume()
    assert payment.wait(60) == 2


@pytest.mark.parametrize("set_up", [("redis", "redis"), ("postgres", "rabbitmq")], ids="-".join)
def test_fifty_chords_finish_after_a_sigkill_of_the_worker(new_cluster, set_up):
    c = new_cluster("faults", *set_up, tsumugi_lease=LEASE)
    worker = c.worker()
    runs = [c.chord.start() for _ in range(50)]
    eventually(lambda: len(c.kit.effects()) > 100)
    worker.kill()
    c.worker()
    assert [run.wait(90) for run in runs] == [45] * 50


def test_a_worker_frozen_past_its_lease_stores_nothing_and_starts_no_step(c):
    frozen = c.worker()
    run = c.tsumugi.start(c.outlived_by_its_rerun, Args("gate"))
    eventually(lambda: c.kit.effects(run.id, "began"))
    frozen.signal_all(signal.SIGSTOP)
    other = c.worker()
    assert run.wait(60) == 2
    c.kit.open("gate")
    frozen.signal_all(signal.SIGCONT)
    other.stop()
    # It rejoins, and serves again.
    assert c.chord.start().wait(60) == 45
    assert c.kit.effects(run.id, "effect") == [(2,)]
    assert (run.wait(), outcomes(run)) == (2, ["lost", "completed"])
    assert [worker.hostname for worker in c.tsumugi.workers()] == [frozen.name]


def test_a_task_that_always_kills_its_process_ends_stalled(c):
    c.worker()
    run = c.tsumugi.start(c.killer)
    assert "max_stalls" in settle(run, 90).error
    assert (states(run), len(c.kit.effects(run.id))) == ({"main": "STALLED"}, 3)


def test_a_workflow_killed_between_steps_and_in_its_sleep_repeats_no_step(c):
    worker = c.worker()
    run = c.journey.start({"gate": "gate", "sleep": 3})
    eventually(lambda: c.kit.effects(run.id, "between"))
    worker.kill()
    c.kit.open("gate")
    worker = c.worker()
    eventually(lambda: c.kit.effects(run.id, "two") and run.node("main").state != "RUNNING")
    worker.kill()
    c.worker()
    run.wait(60)
    assert [name for (name,) in c.kit.effects(run.id) if name != "between"] == [
        "one",
        "two",
        "three",
    ]


def test_a_group_whose_head_was_lost_moves_on(c):
    worker = c.worker()
    head = c.tsumugi.start(c.payment, Args("gate"), group="g")
    behind = c.tsumugi.start(c.payment, Args("gate"), group="g")
    pids(c, head)
    assert behind.status().waiting_for == "group 'g'"
    worker.kill()
    c.kit.open("gate")
    c.worker()
    assert behind.wait(60) == 1
    assert states(head) == {"main": "STALLED"}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_warm_shutdown_keeps_the_lease_until_the_body_has_ended(c, pool):
    leaving = c.worker("-P", pool)
    run = c.gated_pair.start("gate")
    pids(c, run)
    c.worker()
    leaving.process.send_signal(signal.SIGTERM)
    c.sleeper.start(2 * LEASE).wait(60)
    c.kit.open("gate")
    assert run.wait(60) == 1
    leaving.process.wait(60)
    assert leaving.name not in [worker.hostname for worker in c.tsumugi.workers()]


@pytest.mark.parametrize("soft_timeout", [0, 1], ids=["cold", "soft"])
def test_a_shutdown_that_cuts_bodies_short_loses_no_run(c, soft_timeout):
    if soft_timeout:
        features.require_settings("worker_soft_shutdown_timeout")
    worker = c.worker(worker_soft_shutdown_timeout=soft_timeout)
    safe, payment = (c.tsumugi.start(task, Args("gate")) for task in (c.safe, c.payment))
    pids(c, safe), pids(c, payment)
    worker.stop(signal.SIGQUIT)
    c.kit.open("gate")
    c.worker()
    assert safe.wait(60) == 2
    assert settle(payment).counts == {"STALLED": 1}


def test_a_terminated_task_cancels_its_node(c):
    c.worker()
    run = c.tsumugi.start(c.revocable, Args("gate"))
    ((task_id,),) = eventually(lambda: c.kit.effects(run.id))
    c.app.control.revoke(task_id, terminate=True)
    assert "revoked" in settle(run).error
    assert states(run) == {"main": "CANCELLED"}


def test_an_expired_message_fails_its_node(c):
    run = c.tsumugi.start(c.perishable)
    reaches(run, "main", "QUEUED")
    c.worker()
    assert settle(run).error == "its message expired"
