"""``python -m tests.soak``"""

import argparse
import sys
import time
from pathlib import Path

from tests.soak.soak import soak

parser = argparse.ArgumentParser(description="Real workers under load, with random faults.")
parser.add_argument("--store", choices=["redis", "postgres"], action="append")
parser.add_argument("--runs", type=int, default=2000)
parser.add_argument("--faults", type=int, default=50)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--logs", type=Path, help="a new folder that keeps the workers' logs")
options = parser.parse_args()

failed = False
for store in options.store or ["redis", "postgres"]:
    if folder := options.logs and options.logs.resolve() / store:
        folder.mkdir(parents=True)
    began = time.monotonic()
    outcome = soak(store, options.runs, options.faults, options.seed, folder)
    print(f"{store}: {time.monotonic() - began:.0f} s")
    print(f"  runs: {dict(outcome.states)}; resumed after a stall: {outcome.resumes}")
    print(f"  faults: {dict(outcome.faults)}")
    print(f"  problems: {len(outcome.problems)}", *outcome.problems[:20], sep="\n    ")
    failed |= bool(outcome.problems)
sys.exit(failed)
