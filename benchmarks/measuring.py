"""Workers to measure on, and what is read off them."""

import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import Cluster
from tests.support.servers import Redis


class Sample(NamedTuple):
    seconds: float
    worker_cpu: float
    redis_cpu: float
    round_trips: float


class Bench(ExitStack):
    """One Redis without persistence, and one plain `celery worker` with two processes."""

    def __init__(self, app="app", store=None, broker=None, worker_arguments=(), **settings):
        super().__init__()
        try:
            self._start(app, store, broker, worker_arguments, settings)
        except BaseException:
            self.close()
            raise

    def _start(self, app, store, broker, worker_arguments, settings):
        self.redis = self.enter_context(Redis())
        folder = self.enter_context(tempfile.TemporaryDirectory())
        store = (store or self.redis.url).format(folder=folder)
        settings["bell_url"] = self.redis.url
        self.c = self.enter_context(
            Cluster(f"benchmarks.{app}", folder, broker or self.redis.url, store, **settings)
        )
        self.c.worker_flags = ()
        self.worker_arguments = worker_arguments
        self.start_worker()

    def start_worker(self):
        self.worker = self.c.worker("-l", "WARNING", *self.worker_arguments, wait=False)
        self.bare_chain(10)

    def bare_chain(self, length):
        self.c.hop.delay(length)
        self.await_ring()

    def await_ring(self):
        while not self.redis.client.blpop("done", 1):
            assert self.worker.process.poll() is None, self.worker.log

    @property
    def pids(self):
        main = self.worker.process.pid
        return [main, *map(int, Path(f"/proc/{main}/task/{main}/children").read_text().split())]

    def worker_peak_mib(self):
        """Of its largest process."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids)
        return max(int(text.partition("VmHWM:")[2].split()[0]) for text in statuses) / 1024

    def redis_bytes(self):
        return self.redis.client.info("memory")["used_memory"]

    def counters(self):
        stats = [
            Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self.pids
        ]
        ticks = sum(int(stat[11]) + int(stat[12]) for stat in stats)
        info = self.redis.client.info("everything")
        return Sample(
            time.perf_counter(),
            ticks / os.sysconf("SC_CLK_TCK"),
            info["used_cpu_sys"] + info["used_cpu_user"],
            info.get("cmdstat_evalsha", {}).get("calls", 0),
        )

    def measure(self, work):
        before = self.counters()
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        used = Sample(*(b - a for a, b in zip(before, self.counters(), strict=True)))
        return used._replace(seconds=seconds)


def interleaved(rounds, contenders):
    """Medians by name. Each contender is a function that gives a `Sample`."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return {name: median_of(taken) for name, taken in samples.items()}


def median_of(samples):
    return Sample(*map(statistics.median, zip(*samples, strict=True)))
