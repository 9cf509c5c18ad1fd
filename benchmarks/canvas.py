"""Flows against Celery's canvas, on the same worker and servers."""

from functools import partial
from random import Random

from celery import chain, chord, group

from benchmarks import hooks
from benchmarks.measuring import Bench, interleaved
from tests.support.servers import Postgres, RabbitMQ


def noop_chain(c, length):
    return chain(c.noop.s() for _ in range(length))


def noop_chord(c, width):
    return chord((c.noop.s(n) for n in range(width)), c.noop.s())


def diamond(c):
    return c.noop.s() | group(c.noop.s(), c.noop.s()) | c.noop.s()


def working_chain(c, seconds):
    return chain(map(c.work.s, seconds))


def working_chord(c, seconds):
    return chord(map(c.work.s, seconds), c.noop.s())


def working_ladder(c, seconds):
    pairs = zip(seconds[::2], seconds[1::2], strict=True)
    return chain(*(group(map(c.work.si, pair)) for pair in pairs), c.noop.s())


def canvas(c, make, *arguments, count=1):
    for result in [make(c, *arguments).delay() for _ in range(count)]:
        # A result's own `get` also walks its parents, in quadratic time.
        c.app.AsyncResult(result.id).get(timeout=600, interval=0.01)


def durable(c, make, *arguments):
    c.tsumugi.start(make(c, *arguments)).wait(600)


def bare_tasks(bench, count):
    with bench.c.app.producer_or_acquire() as producer:
        for _ in range(count):
            bench.c.noop.apply_async(ignore_result=True, producer=producer)
    bench.bare_chain(1)


def flow(c, name, value=None, count=1):
    for run in [c.tsumugi.start(name, value) for _ in range(count)]:
        run.wait(600)


def run(report):
    with Bench() as bench:
        compare(report, bench, _cases(bench.c))


def run_with_hooks(report):
    with Bench(**hooks.SETTINGS) as bench:
        compare(report, bench, _cases(bench.c))


def run_working(report):
    """Tasks of 50 ms, alone and among tasks that do nothing."""
    with Bench() as bench:
        c, cases = bench.c, []
        for share in 1, 0.5, 0.1:
            seconds = Random(0).choices([0.05, 0], [share, 1 - share], k=200)
            for name, make, count in (
                ("chain", working_chain, 40),
                ("fan-out", working_chord, 200),
                ("ladder", working_ladder, 40),
            ):
                works = {
                    "canvas": partial(canvas, c, make, seconds[:count]),
                    "flow": partial(flow, c, f"{name}-working", seconds[:count]),
                }
                cases.append((f"{name}, {share:.0%} of 50 ms", count, 3, works, {"flow": 1}))
        compare(report, bench, cases)


def run_on_other_servers(report):
    with (
        Postgres() as postgres,
        RabbitMQ() as rabbit,
        Bench(store=f"db+{postgres.new_database()}", broker=rabbit.url) as bench,
    ):
        c = bench.c
        compare(report, bench, [
            ("chain of 100", 100, 9, {
                "canvas": partial(canvas, c, noop_chain, 100),
                "flow": partial(flow, c, "chain100"),
            }, {"flow": 1}),
            ("fan-out of 1,000", 1001, 3, {
                "canvas": partial(canvas, c, noop_chord, 1000),
                "flow": partial(flow, c, "fan-out", 1000),
            }, {"flow": 1}),
        ])  # fmt: skip


def compare(report, bench, cases):
    for title, nodes, rounds, works, targets in cases:
        medians = interleaved(rounds, {n: partial(bench.measure, w) for n, w in works.items()})
        for name, sample in medians.items():
            report.timing(title, name, sample, nodes)
        for name, target in targets.items():
            ratio = medians["canvas"].seconds / medians[name].seconds
            report.at_least(f"{title}, {name}: times canvas", ratio, target)


def _cases(c):
    return [
        ("chain of 100", 100, 21, {
            "canvas": partial(canvas, c, noop_chain, 100),
            "flow": partial(flow, c, "chain100"),
            "durable canvas": partial(durable, c, noop_chain, 100),
            "inline=False": partial(flow, c, "chain100-sent"),
        }, {"flow": 3, "durable canvas": 2, "inline=False": 1}),
        ("chain of 1,000", 1000, 3, {
            "canvas": partial(canvas, c, noop_chain, 1000),
            "flow": partial(flow, c, "chain1000"),
        }, {"flow": 12}),
        ("fan-out of 10,000", 10_001, 3, {
            "canvas": partial(canvas, c, noop_chord, 10_000),
            "flow": partial(flow, c, "fan-out", 10_000),
            "durable canvas": partial(durable, c, noop_chord, 10_000),
            "batch=100": partial(flow, c, "fan-out-batched", 10_000),
        }, {"flow": 3.5, "durable canvas": 2, "batch=100": 10}),
        ("200 diamonds", 800, 5, {
            "canvas": partial(canvas, c, diamond, count=200),
            "flow": partial(flow, c, "diamond", count=200),
        }, {"flow": 2}),
    ]  # fmt: skip
