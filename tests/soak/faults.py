"""What the soak does to its own workers and servers."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

POOLS = (["-P", "prefork"], ["-P", "threads", "-c", "4"])


class Faults:
    def __init__(self, cluster, servers, chance, lease):
        self.cluster, self.servers, self.chance, self.lease = cluster, servers, chance, lease
        self.workers = [self._start(slot) for slot in range(len(POOLS))]
        self.done = Counter()

    def strike(self):
        weights = {
            self.kill_worker: 4,
            self.kill_pool_process: 3,
            self.freeze_worker: 2,
            self.stop_worker: 1,
            self.purge_queue: 2,
            self.restart_server: 2,
        }
        (fault,) = self.chance.choices(list(weights), list(weights.values()))
        fault()
        self.done[fault.__name__.replace("_", " ")] += 1

    def kill_worker(self):
        self._replace(signal.SIGKILL)

    def stop_worker(self):
        self._replace(self.chance.choice([signal.SIGTERM, signal.SIGQUIT]))

    def kill_pool_process(self):
        pid = self.workers[0].process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        with suppress(ProcessLookupError, IndexError):
            os.kill(int(self.chance.choice(children)), signal.SIGKILL)

    def freeze_worker(self):
        worker = self.chance.choice(self.workers)
        worker.signal_all(signal.SIGSTOP)
        time.sleep(self.lease * self.chance.uniform(0.5, 2))
        worker.signal_all(signal.SIGCONT)

    def purge_queue(self):
        # A pooled connection may date from before a restart.
        with self.cluster.app.connection_for_write() as connection:
            self.cluster.app.control.purge(connection)

    def restart_server(self):
        server = self.chance.choice(self.servers)
        server.kill()
        time.sleep(self.lease * self.chance.choice([0, 1.5]))
        server.start()

    def _replace(self, number):
        slot = self.chance.randrange(len(POOLS))
        self.workers[slot].stop(number, timeout=60)
        self.workers[slot] = self._start(slot)

    def _start(self, slot):
        queues = [self.cluster.queue, *([self.cluster.FORKS] if "prefork" in POOLS[slot] else [])]
        return self.cluster.worker(*POOLS[slot], "-Q", ",".join(queues))
