"""Where a pool process spends each node's time, on the app with hooks."""

import statistics
from functools import partial

from benchmarks import hooks, stopwatch
from benchmarks.canvas import durable, flow, noop_chain, noop_chord
from benchmarks.measuring import Bench


def run(report):
    # With one process, no stage waits for a core.
    with Bench(worker_arguments=("-c", "1"), has_stopwatch=True, **hooks.SETTINGS) as bench:
        c = bench.c
        for title, nodes, work in (
            ("chain", 100, partial(flow, c, "chain100")),
            ("durable chain", 100, partial(durable, c, noop_chain, 100)),
            ("inline=False", 100, partial(flow, c, "chain100-sent")),
            ("fan-out", 2000, partial(flow, c, "fan-out", 2000)),
            ("durable chord", 2000, partial(durable, c, noop_chord, 2000)),
            ("diamonds", 200, partial(flow, c, "diamond", count=50)),
            ("batch=100", 2000, partial(flow, c, "fan-out-batched", 2000)),
        ):
            readings = [_reading(c, work) for _ in range(7)]
            for stage in stopwatch.STAGES:
                seconds = statistics.median(reading.get(stage, 0) for reading in readings)
                report.figure(f"{title}: {stage}, µs for each node", seconds / nodes * 1e6)


def _reading(c, work):
    c.app.tasks["reset-stopwatch"].delay()
    work()
    return c.app.send_task("read-stopwatch").get(60)
