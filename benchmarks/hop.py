"""Counts the calls of our code between the end of one body and the start of the next."""

from benchmarks.measuring import Bench


def run(report):
    with Bench("hop_app", worker_arguments=("-c", "1")) as bench:
        calls, files = bench.c.counted.start().wait(60)
    report.figure("calls of our functions in one hop", calls)
    report.figure("files that they are in", files)
