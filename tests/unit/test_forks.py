"""A pool's new process must inherit no lock of the keeper's."""

import os
import threading
import time

import pytest

from celery_tsumugi.engine.draft import Sight
from celery_tsumugi.store import forks
from celery_tsumugi.worker.keeper import Keeper

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def is_free_after_a_fork(rig, work):
    """A lock that the keeper holds during ``work``."""
    lock, holding = threading.Lock(), threading.Event()

    def rule(draft):
        with lock:
            holding.set()
            work()

    keeper = Keeper(rig.runtime.scheduler, rig.boot, rig.boot, lambda: Sight.NONE)
    keeper.report(rule)
    keeper.start()
    holding.wait()
    if not (pid := os.fork()):
        os._exit(lock.locked())
    keeper.stop()
    return os.waitpid(pid, 0)[1] == 0


def test_a_fork_waits_for_the_keepers_turn_to_end(memory_rig, monkeypatch):
    monkeypatch.setattr(forks, "_LONGEST_TURN", 100)
    assert is_free_after_a_fork(memory_rig, lambda: time.sleep(0.2))


def test_a_keeper_that_is_stuck_does_not_stop_the_pool(memory_rig, monkeypatch):
    monkeypatch.setattr(forks, "_LONGEST_TURN", 0.01)
    released = threading.Event()
    assert not is_free_after_a_fork(memory_rig, released.wait)
    released.set()
