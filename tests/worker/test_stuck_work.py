"""Work that is stuck in a callback, at a worker that lacks its task, or behind a handler."""

import signal
import sqlite3
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

from celery_tsumugi import Args
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.model.messages import Notice
from celery_tsumugi.worker import background, pool_monitor
from celery_tsumugi.worker.keeper import BackgroundRelay
from celery_tsumugi.worker.scratchpads import Note, Scratchpad
from tests.support.cluster import reaches, settle, states
from tests.support.servers import eventually


def test_a_process_that_is_blocked_in_c_is_killed_once_nobody_waits_for_its_callback(new_cluster):
    c = new_cluster("stuck", tsumugi_callback_timeout=600)
    worker = c.worker()
    with closing(sqlite3.connect(c.folder / "locked")) as database:
        database.execute("begin exclusive")
        run = c.blocked.start()
        eventually(lambda: len(c.kit.effects("calling")) == 2)
        (superseded,), (awaited,) = c.kit.effects("calling")
        eventually(lambda: f"Killed pool process {superseded}." in worker.log)
        assert c.tsumugi.start(c.echo, Args("bystander")).wait(60) == "bystander"
        assert f"Killed pool process {awaited}." not in worker.log
        run.cancel()
        eventually(lambda: f"Killed pool process {awaited}." in worker.log)
        for _ in range(2):
            c.blocks.delay()
        eventually(lambda: len(c.kit.effects("blocking")) == 2)
    assert worker.log.count("Killed pool process") == 2
    assert states(run) == {"first": "COMPLETED", "second": "CANCELLED"}
    assert (len(c.kit.effects("ran", "first")), len(c.kit.effects("calling"))) == (1, 2)


def test_a_process_that_leaves_its_callback_at_the_last_moment_is_spared(monkeypatch):
    scratchpad, sent = Scratchpad(memoryview(bytearray(2**15)), 7), []
    scratchpad.note.write(Note("node|run|a"))
    scratchpad.callback_began[0] = 0.001
    monkeypatch.setattr(pool_monitor, "_GRACE", 0)
    monkeypatch.setattr(pool_monitor, "is_awaited", lambda *_: scratchpad.note.wipe())
    monkeypatch.setattr(pool_monitor, "os", SimpleNamespace(kill=lambda *call: sent.append(call)))
    pool_monitor.PoolMonitor(None, [scratchpad], background.Background()).kill_stuck_processes()
    assert sent == [(7, signal.SIGSTOP), (7, signal.SIGCONT)]


def test_a_callback_that_exits_fails_its_node_at_once(new_cluster):
    c = new_cluster("stuck", tsumugi_lease=3600)
    worker = c.worker()
    status = settle(c.exiting.start())
    assert (status.error_node, "SystemExit: 3" in status.error) == ("second", True)
    assert "WorkerLostError" not in worker.log


def test_a_message_that_an_old_worker_discards_reaches_a_new_one(new_cluster):
    c = new_cluster("stuck", tsumugi_lease=3600)
    c.worker("-c", "1", "--prefetch-multiplier", "1", task_acks_late=True)
    c.blocks.delay()
    eventually(lambda: c.kit.effects("blocking"))
    c.worker(is_old=True)
    run = c.tsumugi.start(c.added)
    eventually(lambda: len(c.kit.effects("unknown")) >= 3)
    c.kit.open("gate")
    assert run.wait(60) == "new"


def test_arguments_for_a_newer_task_wait_for_its_worker(new_cluster):
    c = new_cluster("stuck")
    c.worker(is_old=True)
    run = c.tsumugi.start(c.widened, Args(1, 2))
    eventually(lambda: "takes its arguments" in (run.node("main").waiting_for or ""))
    c.worker()
    assert (run.wait(60), run.node("main").attempts) == (3, 1)


def test_an_override_that_hangs_holds_back_no_other_tasks_message(new_cluster):
    c = new_cluster("stuck", tsumugi_lease=3600)
    c.worker()
    run = c.beside_a_hanging_override.start()
    reaches(run, "plain", "COMPLETED")
    c.kit.open("gate")
    assert settle(run).state == "COMPLETED"


def test_a_message_is_not_passed_round_if_every_worker_lacks_its_task(memory_rig):
    rig = memory_rig
    rig.start(rig.echo)
    entries = rig.take_message().entries
    old = rig.twin()
    del old.app.tasks["echo"]
    old.worker_lease()
    old.commit(partial(delivery.discarded, entries=entries))
    assert rig.queued == []
    rig.worker_lease()
    old.commit(partial(delivery.discarded, entries=entries))
    assert rig.queued == ["main"]


def test_handlers_that_hang_are_logged_and_hold_up_no_other_flow(monkeypatch, caplog):
    monkeypatch.setattr(background, "_STUCK", 0.01)
    threads, gate, heard = background.Background(), threading.Event(), []

    def announce(notice):
        if notice.flow == "hanging":
            gate.wait(60)
        heard.append(notice.flow)

    relay = BackgroundRelay(SimpleNamespace(publisher=None, announce=announce), threads, None)
    for _ in range(6):
        relay.announce(Notice("run_finished", "hanging", {}))
    eventually(lambda: threads.add_threads() or "the signals of hanging are stuck" in caplog.text)
    relay.announce(Notice("run_finished", "other", {}))
    eventually(lambda: heard == ["other"])
    gate.set()
    eventually(lambda: len(heard) == 7)
