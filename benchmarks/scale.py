"""Whether time and memory grow no faster than the job."""

import time
from functools import partial

from benchmarks.canvas import flow
from benchmarks.measuring import Bench
from celery_tsumugi import RunCancelledError, RunFailedError
from tests.support.servers import eventually

SIZES = 10_000, 100_000


def run(report):
    per_node, memory = [], []
    for size in SIZES:
        with Bench() as bench:
            before = bench.redis_bytes()
            sample = bench.measure(partial(flow, bench.c, "fan-out", size))
            report.timing(f"fan-out of {size:,}", "flow", sample, size)
            per_node.append(sample.seconds / size)
            memory.append(bench.worker_peak_mib())
            report.figure(f"{size:,}: largest worker process, MiB", memory[-1])
            stored = (bench.redis_bytes() - before) / size
            report.at_most(f"{size:,}: Redis bytes for each finished node", stored, 500)
    report.at_most("100,000 against 10,000: time for each node", per_node[1] / per_node[0], 1.2)
    report.at_most("100,000 against 10,000: worker memory", memory[1] / memory[0], 1.2)


def run_life_cycle(report):
    """Start, cancel, resume and sweep."""
    for size in SIZES:
        with Bench(tsumugi_keep_finished=1, tsumugi_keep_failed=3600) as bench:
            bench.redis.client.config_set("slowlog-log-slower-than", 1000)
            bench.redis.client.config_set("slowlog-max-len", 10**6)
            for name, seconds in _life_cycle(bench, size):
                report.figure(f"{size:,}: {name}, s", seconds)
            slowest = max(
                (call["duration"] for call in bench.redis.client.slowlog_get(-1)), default=0
            )
            report.at_most(f"{size:,}: slowest store call, ms", slowest / 1000, 50)
            report.figure(
                f"{size:,}: largest worker process in that cycle, MiB", bench.worker_peak_mib()
            )


def _life_cycle(bench, size):
    c = bench.c
    began = time.perf_counter()

    def lap(name):
        nonlocal began
        seconds, began = time.perf_counter() - began, time.perf_counter()
        return name, seconds

    run = c.tsumugi.start("fan-out", size)
    eventually(lambda: run.node("each", detail="none").children == size, 600)
    yield lap("all children exist")
    bench.bare_chain(1)
    yield lap("a plain task behind it")
    flow(c, "diamond")
    yield lap("a diamond behind it")
    # Only a FAILED run can be resumed, so the first abort is a deadline's.
    runtime = c.tsumugi._cluster
    runtime.change(lambda draft: _expire(draft, run.id))
    _ends_with(run, RunFailedError)
    yield lap("aborted")
    run.resume()
    eventually(lambda: run.status(detail="none").counts["FAILED"] == 0, 900)
    yield lap("resumed, and all children sent")
    run.wait(600)
    run.resume(from_node="each")
    eventually(lambda: run.node("each", detail="none").state == "WAITING", 600)
    eventually(lambda: run.node("each", detail="none").children == size, 600)
    yield lap("redone from scratch, until all children exist")
    run.cancel()
    _ends_with(run, RunCancelledError)
    yield lap("cancelled")
    eventually(lambda: not bench.redis.client.keys(f"*{run.id}*"), 600)
    yield lap("swept, with its keep time of 1 s")


def _expire(draft, run_id):
    run = draft.records.run(run_id)
    run.due = draft.now
    draft.timers.wake(run.ref)


def _ends_with(run, error):
    try:
        run.wait(600)
    except error:
        return
    raise AssertionError(f"{run.id} did not end with {error.__name__}")
