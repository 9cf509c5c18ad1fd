"""A pool process dies, the broker reconnects or the worker stops, at a bad moment for the pool."""

import os
import signal
from functools import partial
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest
from celery.concurrency.asynpool import ResultHandler

from celery_tsumugi import Args, compat
from tests.support.servers import Redis, eventually


def test_the_pool_forgets_the_result_pipe_of_a_killed_process(new_cluster):
    """Otherwise it would read from that number after a reconnect, and could take a job so."""
    c = new_cluster("faults", spare_files=40)
    worker = c.worker("-c", "1")

    def ask(command):
        replies = c.app.control.broadcast(command, destination=[worker.name], reply=True)
        return replies and replies[0][worker.name]

    run = c.tsumugi.start(c.safe, Args("gate"))
    [(_, killed)] = eventually(lambda: c.kit.effects(run.id))
    # So the new pipes do not get the numbers of the old ones.
    eventually(lambda: ask("free_spare_files"))
    os.kill(killed, signal.SIGKILL)
    c.kit.open("gate")
    assert run.wait(60) == 2
    assert eventually(lambda: ask("result_pipes")) == [c.kit.effects(run.id)[1][1]]


def test_the_pool_waits_for_the_exit_code_of_a_process_that_is_dying(new_cluster):
    c = new_cluster("faults", watch_pool=True)
    c.worker("-c", "1")
    c.exits_slowly.apply_async(ignore_result=True)
    assert eventually(lambda: c.kit.effects("noticed")) == [(True,)]


class HalfRead:
    """A worker that has read the start of a result. The gate "rest" lets the rest be written."""

    def __init__(self, c, broker):
        self.c, self.broker, self.worker = c, broker, c.worker("-c", "1")
        c.fails_in_two_parts.apply_async(ignore_result=True)
        [(self.pid,)] = eventually(lambda: c.kit.effects("half"))
        self.await_event_loop()

    def await_event_loop(self):
        eventually(lambda: self.c.app.control.ping([self.worker.name], limit=1))

    def reconnect(self):
        self.broker.client.client_kill_filter(_type="pubsub")
        eventually(lambda: self.worker.log.count("Connected to") > 1)
        self.await_event_loop()

    def assert_serves(self):
        assert self.c.tsumugi.start(self.c.safe, Args("rest")).wait(60) == 1
        assert "Unrecoverable" not in self.worker.log


@pytest.fixture
def half_read(new_cluster):
    with Redis() as broker:
        yield HalfRead(new_cluster("faults", broker=broker.url, watch_pool=True), broker)


def test_a_result_is_read_to_its_end_after_a_reconnect(half_read):
    half_read.reconnect()
    half_read.c.kit.open("rest")
    half_read.assert_serves()


def test_and_at_a_shutdown(half_read):
    half_read.reconnect()
    half_read.worker.process.send_signal(signal.SIGTERM)
    eventually(lambda: half_read.c.kit.effects("draining"))
    half_read.c.kit.open("rest")
    assert half_read.worker.process.wait(60) == 0


def test_and_when_its_process_dies_in_an_outage(half_read):
    """Before Celery 5.7, the next process would get the pipe with the rest still in it."""
    half_read.broker.kill()
    eventually(lambda: "Cannot connect" in half_read.worker.log)
    half_read.c.kit.open("rest")
    eventually(lambda: half_read.c.kit.effects("whole"))
    os.kill(half_read.pid, signal.SIGKILL)
    half_read.broker.start()
    half_read.assert_serves()


def test_the_read_of_a_closed_pipe_is_not_resumed():
    """Its number may be another file's by now."""
    compat.mend_prefork_pool()
    reader, writer = Pipe(duplex=False)
    with reader, writer:
        os.set_blocking(number := reader.fileno(), False)
        handler = ResultHandler.__new__(ResultHandler)
        handler.fileno_to_outq = {number: SimpleNamespace(outq=SimpleNamespace(_reader=reader))}
        read = partial(handler._recv_message, None, number, None)
        os.write(writer.fileno(), b"\0")
        next(reading := read())
        assert read() is reading
        reader.close()
        assert read() is not reading
