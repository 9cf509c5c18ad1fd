"""What the extension costs those who are not using it at the moment, and how fast it recovers."""

import time
from functools import partial

from benchmarks.canvas import bare_tasks, flow
from benchmarks.measuring import Bench, interleaved, median_of
from tests.support.servers import eventually

SLEEPERS = 100_000
LEASE = 2


def run(report):
    # Two starts of one worker differ by as much as the aim, so there are several of each.
    with_us, without = map(median_of, zip(*(_outside_runs() for _ in range(7)), strict=True))
    report.timing("1,000 tasks outside runs", "with the extension", with_us, 1000)
    report.timing("1,000 tasks outside runs", "without", without, 1000)
    report.at_most("a task outside any run: times without", with_us.seconds / without.seconds, 1.03)
    with Bench() as bench:
        idle = bench.measure(partial(time.sleep, 10))
        report.at_most("an idle worker: store calls a second", idle.round_trips / idle.seconds, 10)


def _outside_runs():
    with Bench() as ours, Bench("plain_app") as plain:
        works = {b: partial(b.measure, partial(bare_tasks, b, 1000)) for b in (ours, plain)}
        return interleaved(7, works).values()


def run_sleepers(report):
    with Bench() as empty, Bench() as full:
        for _ in range(SLEEPERS // 1000):
            last = [full.c.sleeper.start() for _ in range(1000)][-1]
            eventually(lambda run=last: run.node("main", detail="none").state == "WAITING", 600)
        benches = {"empty store": empty, f"{SLEEPERS:,} asleep": full}
        medians = interleaved(
            31,
            {
                name: partial(b.measure, partial(flow, b.c, "chain100"))
                for name, b in benches.items()
            },
        )
        for name, sample in medians.items():
            report.timing("chain of 100", name, sample, 100)
        alone, among = medians.values()
        report.at_most(
            "a small run among sleepers: times alone", among.seconds / alone.seconds, 1.1
        )
        report.figure("Redis bytes for each sleeping run", full.redis_bytes() / SLEEPERS)


def run_recovery(report):
    """From the SIGKILL of a worker to the start of its node on one that was standing by."""
    delays = []
    for _ in range(5):
        with Bench(tsumugi_lease=LEASE) as bench:
            c, doomed = bench.c, bench.worker
            run = c.tsumugi.start(c.held)
            eventually(c.kit.effects)
            c.worker()
            doomed.kill()
            killed_at = time.time()
            run.wait(60)
            delays.append(run.node("main").history[1].started_at.timestamp() - killed_at)
    report.at_most("a lost worker's node runs again: leases, worst of 5", max(delays) / LEASE, 2)
