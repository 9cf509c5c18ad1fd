"""``python -m tests.simulator --seeds 10000``; ``--first K --seeds 1 --trace`` replays one."""

import argparse
import sys
import time
import traceback
from collections import Counter
from hashlib import blake2b

from tests.simulator.batches import Batches
from tests.simulator.conversations import Conversation
from tests.simulator.repairs import Repairs
from tests.simulator.scenario import Storm, simulate
from tests.simulator.world import EPOCH, Violation


def trace(world, transaction):
    if any(cell.key.startswith("worker:") for cell in transaction.cells):
        return
    print(f"--- {world.now - EPOCH:.3f}")
    for part in transaction.cells, transaction.members, transaction.counters:
        for (key, name), value in part.items():
            print(f"  {key} {name} = {str(value)[:400]}")


def main():
    parser = argparse.ArgumentParser(description="Runs the fault simulator.")
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--trace", action="store_true", help="print every commit")
    parser.add_argument(
        "--conversations", action="store_true", help="workflows with messages and restarts"
    )
    parser.add_argument("--repairs", action="store_true", help="marks, corrections and deletions")
    parser.add_argument("--batches", action="store_true", help="children that share messages")
    options = parser.parse_args()
    scenario = Conversation if options.conversations else Repairs if options.repairs else Storm
    scenario = Batches if options.batches else scenario
    totals, history, failed, began = Counter(), blake2b(digest_size=8), [], time.monotonic()
    for seed in range(options.first, options.first + options.seeds):
        try:
            tally, digest = simulate(seed, trace if options.trace else None, scenario)
        except Exception as error:
            failed.append(seed)
            problem = error if isinstance(error, Violation) else traceback.format_exc()
            print(f"seed {seed}: {problem}", flush=True)
        else:
            totals += tally
            history.update(digest.encode())
    for name, count in sorted(totals.items()):
        print(f"{count:>12,} {name}")
    print(f"history {history.hexdigest()}")
    seconds = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{options.seeds:,} seeds in {seconds}; failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
