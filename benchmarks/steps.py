"""Steps and fan-outs against DBOS, on the same database server with its default durability."""

import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.canvas import flow
from benchmarks.measuring import Bench, Sample, interleaved
from tests.support.servers import Postgres

COUNT = 1000
ROUNDS = 3


def dbos(url, work):
    """A process for each sample, so that its polling does not slow the other contenders."""
    command = [sys.executable, "-m", "benchmarks.dbos_peer", url]
    # The first pass warms it up.
    output = subprocess.run(
        command, input=f"steps\n{work}\n", capture_output=True, text=True, check=True
    )
    return Sample(float(output.stdout.rpartition("seconds")[2].split()[0]), 0, 0, 0)


def run(report):
    with Postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        theirs = {
            "PostgreSQL": postgres.new_database(),
            "SQLite": f"sqlite:///{folder}/dbos.sqlite",
        }
        ours = {
            "PostgreSQL": f"db+{postgres.new_database()}",
            "SQLite": "db+sqlite:///{folder}/runs.sqlite",
        }
        for store, url in {**ours, "Redis": None}.items():
            peer, target = (store, 1 + 2 * (store == "PostgreSQL")) if url else ("PostgreSQL", 4)
            works = {"steps": "steps", "fan-out": "fan-out"} if url else {"steps": "steps"}
            with Bench(store=url) as bench:
                flow(bench.c, "steps", COUNT)
                for work, name in works.items():
                    contenders = {
                        f"DBOS on {peer}": partial(dbos, theirs[peer], work),
                        f"ours on {store}": partial(
                            bench.measure, partial(flow, bench.c, name, COUNT)
                        ),
                    }
                    medians = interleaved(ROUNDS, contenders)
                    title = "1,000 steps" if work == "steps" else "fan-out of 1,000"
                    for contender, sample in medians.items():
                        report.timing(title, contender, sample, COUNT)
                    other, own = medians.values()
                    label = f"{title} on {store}: times DBOS on {peer}"
                    report.at_least(label, other.seconds / own.seconds, target)
