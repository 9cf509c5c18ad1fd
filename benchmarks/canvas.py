"""Flows against Celery's canvas and against bare tasks, on the same worker and Redis."""

from functools import partial

from celery import chain, chord, group

from benchmarks.measuring import Bench, interleaved


def canvas_chain(c, length):
    _wait(c, chain(c.noop.s() for _ in range(length)).delay())


def canvas_chord(c, width):
    _wait(c, chord((c.noop.s(n) for n in range(width)), c.noop.s()).delay())


def canvas_diamonds(c, count):
    noop = c.noop
    for result in [(noop.s() | group(noop.s(), noop.s()) | noop.s()).delay() for _ in range(count)]:
        _wait(c, result)


def _wait(c, result):
    # A result's own `get` also walks its parents, in quadratic time.
    c.app.AsyncResult(result.id).get(timeout=600)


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
        for title, nodes, rounds, works, targets in _cases(bench):
            medians = interleaved(rounds, {n: partial(bench.measure, w) for n, w in works.items()})
            for name, sample in medians.items():
                report.timing(title, name, sample, nodes)
            for name, target in targets.items():
                figure = f"{title}, {name}: times canvas"
                ratio = medians["canvas"].seconds / medians[name].seconds
                report.at_least(figure, ratio, target)


def _cases(bench):
    c = bench.c
    return [
        ("chain of 100", 100, 41, {
            "canvas": partial(canvas_chain, c, 100),
            "bare": partial(bench.bare_chain, 100),
            "flow": partial(flow, c, "chain100"),
            "inline": partial(flow, c, "chain100-inline"),
        }, {"flow": 1.2, "inline": 4}),
        ("chain of 1,000", 1000, 3, {
            "canvas": partial(canvas_chain, c, 1000),
            "flow": partial(flow, c, "chain1000"),
        }, {"flow": 4}),
        ("fan-out of 10,000", 10_001, 5, {
            "canvas": partial(canvas_chord, c, 10_000),
            "bare": partial(bare_tasks, bench, 10_000),
            "flow": partial(flow, c, "fan-out1", 10_000),
            "batch=20": partial(flow, c, "fan-out20", 10_000),
        }, {"flow": 1.2, "batch=20": 5}),
        ("200 diamonds", 800, 7, {
            "canvas": partial(canvas_diamonds, c, 200),
            "flow": partial(flow, c, "diamond", count=200),
        }, {"flow": 1.2}),
    ]  # fmt: skip
