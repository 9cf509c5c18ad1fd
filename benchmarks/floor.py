"""How fast a scheduler could be whose own code took no time, and kept the same promises."""

from functools import partial

from benchmarks import hooks
from benchmarks.canvas import canvas, compare, diamond, noop_chain, noop_chord
from benchmarks.measuring import Bench


def carried(bench, nodes, *, processes=1, commits=True, make=None):
    """``make`` gives a canvas, which Celery must freeze, and whose results it must store."""
    if make:
        make(bench.c, nodes).freeze()
    for _ in range(processes):
        bench.c.carry.delay(nodes // processes, commits, bool(make))
    for _ in range(processes):
        bench.await_ring()


def sent(bench, nodes):
    bench.c.send.delay(nodes)
    bench.await_ring()


def diamonds(bench, count):
    for _ in range(count):
        bench.c.start_diamond()
    for _ in range(count):
        bench.await_ring()


def run(report):
    with Bench("floor_app", **hooks.SETTINGS) as bench:
        c, wide = bench.c, partial(carried, bench, 10_000, processes=2)
        compare(report, bench, [
            ("chain of 100", 100, 21, {
                "canvas": partial(canvas, c, noop_chain, 100),
                "flow": partial(carried, bench, 100),
                "durable canvas": partial(carried, bench, 100, make=noop_chain),
                "inline=False": partial(sent, bench, 100),
            }, {"flow": 3, "durable canvas": 2, "inline=False": 1}),
            ("fan-out of 10,000", 10_001, 3, {
                "canvas": partial(canvas, c, noop_chord, 10_000),
                "flow": wide,
                "durable canvas": partial(wide, make=noop_chord),
                "batch=100": partial(wide, commits=False),
            }, {"flow": 3.5, "durable canvas": 2, "batch=100": 10}),
            ("200 diamonds", 800, 5, {
                "canvas": partial(canvas, c, diamond, count=200),
                "flow": partial(diamonds, bench, 200),
            }, {"flow": 2}),
        ])  # fmt: skip
