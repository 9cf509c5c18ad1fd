"""A pool's new process must inherit no lock of the keeper's."""

import os
import threading

import pytest

from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.store import forks
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.keeper import Keeper

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def is_free_after_a_fork(rig, longest_work):
    """A lock that the keeper holds until the fork is over, or for that many seconds."""
    lock, holding, forked = threading.Lock(), threading.Event(), threading.Event()

    def rule(draft):
        with lock:
            holding.set()
            forked.wait(longest_work)

    keeper = Keeper(
        rig.runtime.scheduler, rig.boot, rig.boot, lambda: Confidence.NONE, Background()
    )
    keeper.report(rule)
    keeper.start()
    holding.wait()
    if not (pid := os.fork()):
        os._exit(lock.locked())
    forked.set()
    keeper.stop()
    return os.waitpid(pid, 0)[1] == 0


def test_a_fork_waits_for_the_keepers_turn_to_end(memory_rig, monkeypatch):
    monkeypatch.setattr(forks, "_LONGEST_WAIT", 100)
    assert is_free_after_a_fork(memory_rig, 0.2)


def test_a_thread_that_starts_during_a_fork_begins_its_job_afterwards(monkeypatch):
    background, began, began_too_soon = Background(), threading.Event(), []

    def submit():
        background.submit("new", began.set)
        began_too_soon.append(began.wait(0.2))

    monkeypatch.setattr(forks, "_before_fork", [lambda: submit])
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    assert (began_too_soon, began.wait(60)) == ([False], True)


def test_a_keeper_that_is_stuck_does_not_stop_the_pool(memory_rig, monkeypatch):
    monkeypatch.setattr(forks, "_LONGEST_WAIT", 0.01)
    assert not is_free_after_a_fork(memory_rig, 100)
