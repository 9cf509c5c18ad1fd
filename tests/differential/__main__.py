"""``python -m tests.differential --seeds 0-499``; ``--canvas SOURCE`` tries a printed one."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from functools import partial

import celery

from tests.differential.comparing import compare
from tests.differential.generator import describe
from tests.differential.shrinking import shrink
from tests.differential.trials import DurableTrial, PlainTrial
from tests.support import servers
from tests.support.cluster import Cluster

BATCH = 100


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def verdicts(sources, other, shrinks):
    with (
        servers.Redis() as redis,
        tempfile.TemporaryDirectory() as folder,
        Cluster("tests.apps.canvases", folder, redis.url, redis.url) as c,
    ):
        c.worker("-c", "4")
        for start in range(0, len(sources), BATCH):
            for verdict in compare(c, sources[start : start + BATCH], other):
                if shrinks and verdict.differences:
                    verdict = shrink(verdict, partial(compare, c, other=other))
                yield verdict


def main():
    parser = argparse.ArgumentParser(description="Compares runs of canvases with plain Celery.")
    parser.add_argument("--seeds", type=seed_range, default="0-199", help="A-B, or one seed")
    parser.add_argument("--canvas", action="append", help="a source, in place of seeds")
    parser.add_argument("--plain", action="store_true", help="compare Celery with itself")
    parser.add_argument("--faults", action="store_true", help="also print where Celery errs")
    parser.add_argument("--shrink", action="store_true", help="cut down each canvas that differs")
    options = parser.parse_args()
    cases = dict(enumerate(options.canvas or ())) or {s: describe(s) for s in options.seeds}
    other = PlainTrial if options.plain else DurableTrial
    faults, failed, in_full, began = Counter(), [], 0, time.monotonic()
    judged = verdicts(list(cases.values()), other, options.shrink)
    for verdict, seed in zip(judged, cases, strict=True):
        faults.update(verdict.faults)
        in_full += not verdict.faults
        if verdict.differences:
            failed.append(seed)
            print(f"seed {seed}: {verdict}", flush=True)
        elif verdict.faults and options.faults:
            lines = [*verdict.faults, *verdict.symptoms.values()]
            print(f"seed {seed} agrees: {verdict}", *lines, sep="\n    ", flush=True)
    for name, count in faults.most_common():
        print(f"{count:>6} {name}")
    took = f"on Celery {celery.__version__} in {time.monotonic() - began:.0f} s"
    print(f"{len(cases)} canvases {took}, {in_full} compared in full; differ: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
