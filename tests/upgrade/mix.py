"""Runs for a rolling deploy. As a program, it starts them with whichever release it imports."""

import importlib
import sys

ORDER = "300 LARGE sesame Decimal('0.10') Saturday"

RESULTS = {
    "diamond": 6,
    "outer": 8,
    "parent": 7,
    "tree": "grown",
    "wide": sum(range(150)),
    "batched": sum(range(20)),
    "narrow": 3,
    "strict": 3,
    "values": [ORDER, ORDER, ORDER, {"0": (1, b"2")}, 1],
    "sleeper": [ORDER, ORDER],
    "catcher": [51, "child"],
    "impatient": "no answer",
    "review": "accepted",
    "grouped": 11,
    "flaky": 2,
    "flaky_by_function": 2,
    "retrying": 1,
}


def start(module, run_id):
    inputs = dict.fromkeys(["diamond", "outer", "parent", "grouped"], 1)
    inputs |= {"wide": 150, "batched": 20, "narrow": 3, "strict": 3}
    inputs |= dict.fromkeys(["values", "sleeper"], module.ORDER)
    for name in (*RESULTS, "trip"):
        module.tsumugi.start(getattr(module, name), inputs.get(name), id=run_id)


def steer(module, run_id):
    module.tsumugi.run(f"review:{run_id}").send("verdict", "accepted")
    module.tsumugi.run(f"grouped:{run_id}").send("go", 10)
    module.tsumugi.run(f"trip:{run_id}").cancel()


if __name__ == "__main__":
    app = importlib.import_module("tests.upgrade.app")
    {"start": start, "steer": steer}[sys.argv[1]](app, sys.argv[2])
