"""Real workers under load, with random kills and restarts, for a bounded time."""

import gc
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from celery_tsumugi import InvalidStateError, StoreUnavailableError
from tests.soak.checks import Evidence
from tests.soak.faults import Faults
from tests.support.cluster import Cluster
from tests.support.servers import Postgres, Redis

LEASE = 2
# For the runs to end once the faults have stopped.
_GRACE = 180
# One run in so many has an `input` that kills its process.
_POISON_EVERY = 100
# And one in so many is a canvas with a task that fails.
_BROKEN_EVERY = 25


@dataclass
class Outcome:
    states: Counter
    faults: Counter
    resumes: int
    problems: list


def soak(store, runs, faults, seed, folder=None):
    """The workers' logs stay in ``folder``, if one is given."""
    with ExitStack() as stack:
        servers = [stack.enter_context(Redis(*Redis.DURABLE))]
        backend = servers[0].url
        if store == "postgres":
            servers.append(stack.enter_context(Postgres()))
            backend = "db+" + servers[1].new_database()
        folder = folder or stack.enter_context(tempfile.TemporaryDirectory())
        cluster = Cluster("tests.apps.soak", folder, servers[0].url, backend, tsumugi_lease=LEASE)
        stack.enter_context(cluster)
        saboteur = Faults(cluster, servers, random.Random(seed), LEASE)
        load = Load(cluster, random.Random(seed))
        stack.callback(load.forget)
        cluster.tick.upsert_schedule("soak", cron="* * * * * *", input={"cents": 3})
        with ThreadPoolExecutor(1) as pool:
            for round_ in range(1, faults + 1):
                starting = pool.submit(load.start_up_to, runs * round_ // faults)
                time.sleep(saboteur.chance.uniform(0.2, 1.5))
                saboteur.strike()
                starting.result()
        cluster.tick.remove_schedule("soak")
        hung = load.see_out()
        problems = hung or list(Evidence(cluster, load.started, load.cancelled).problems())
        problems += [
            f"{w.name}: the keeper failed" for w in cluster.workers if "keeper failed" in w.log
        ]
        problems += [
            f"{w.name} has died with status {status}:\n{w.log[-3000:]}"
            for w in saboteur.workers
            if (status := w.process.poll()) is not None
        ]
        states = Counter(run.status(detail="none").state.value for run, _ in load.started)
        return Outcome(states, saboteur.done, load.resumes, problems)


def _insist(call, *args, **kwargs):
    give_up = time.monotonic() + 60
    while time.monotonic() < give_up:
        with suppress(StoreUnavailableError):
            return call(*args, **kwargs)
    return call(*args, **kwargs)


class Load:
    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.started, self.cancelled, self.resumes = [], set(), 0

    def start_up_to(self, count):
        c = self.cluster
        for number in range(len(self.started), count):
            flow = self.chance.choice([c.chord, c.checkout, c.nest, c.journey, c.canvas, c.canvas])
            flow = c.broken_canvas if number % _BROKEN_EVERY == 1 else flow
            flow = c.poison if number % _POISON_EVERY == 0 else flow
            if flow in (c.canvas, c.broken_canvas):
                run = _insist(c.tsumugi.start, flow(number), id=number, name=flow.__name__)
            else:
                run = _insist(flow.start, number, id=number)
            self.started.append((run, number))
            with suppress(InvalidStateError):
                if flow is c.journey:
                    _insist(run.send, "go", number)
                if self.chance.random() < 0.05 and flow is not c.poison:
                    self.cancelled.add(run.id)
                    _insist(run.cancel)
            time.sleep(0.04)

    def see_out(self):
        """Gives the runs that hang. Stalled ones are resumed, as an operator would."""
        give_up = time.monotonic() + _GRACE
        live = [run for run, _ in self.started]
        while live and (began := time.monotonic()) < give_up:
            live = [run for run in live if not self._has_ended(run)]
            # Asking after a thousand runs without a rest would take a core from the workers.
            rest = min(15, max(0.5, 10 * (time.monotonic() - began)))
            time.sleep(max(0, min(rest, (give_up - time.monotonic()) / 2)))
        return [
            f"{run.id} hangs: {[(n.id, n.state.value, n.waiting_for) for n in run.nodes()]}"
            for run in live
        ]

    def forget(self):
        """A run keeps its Celery result, which must unsubscribe while its server is still there."""
        self.started.clear()
        gc.collect()

    def _has_ended(self, run):
        status = run.status(detail="none")
        if status.state == "FAILED" and "It is not run again" in status.error:
            run.resume()
            self.resumes += 1
            return False
        return status.finished_at is not None
