"""``python -m benchmarks [PART ...]``"""

import argparse
import os
import platform
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import canvas, floor, hop, overhead, scale, stages, steps

PARTS = {
    "canvas": canvas.run,
    "hooks": canvas.run_with_hooks,
    "working": canvas.run_working,
    "servers": canvas.run_on_other_servers,
    "floor": floor.run,
    "stages": stages.run,
    "hop": hop.run,
    "steps": steps.run,
    "scale": scale.run,
    "life-cycle": scale.run_life_cycle,
    "overhead": overhead.run,
    "sleepers": overhead.run_sleepers,
    "recovery": overhead.run_recovery,
}


class Report:
    def __init__(self):
        per_node = ("worker CPU µs/node", "Redis CPU µs/node", "round trips/node")
        self.timings = Table("work", "who", "median s", *per_node, box=None)
        self.figures = Table("figure", "measured", "target", "", box=None)

    def timing(self, work, who, sample, nodes):
        cpu = (f"{seconds / nodes * 1e6:.0f}" if seconds else "" for seconds in sample[1:3])
        trips = f"{sample.round_trips / nodes:.2f}" if sample.round_trips > nodes / 2 else ""
        self.timings.add_row(work, who, f"{sample.seconds:.3f}", *cpu, trips)

    def figure(self, name, value, target="", met=True):
        self.figures.add_row(name, f"{value:,.2f}", target, "" if met else "MISSED")

    def at_least(self, name, value, target):
        self.figure(name, value, f">= {target}", value >= target)

    def at_most(self, name, value, target):
        self.figure(name, value, f"<= {target}", value <= target)


def cpu_ticks():
    """Of the whole machine, by kind. The last is stolen time."""
    return list(map(int, Path("/proc/stat").read_text().split()[1:9]))


parser = argparse.ArgumentParser(description="Run it on a machine that is doing nothing else.")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
chosen = parser.parse_args().parts or list(PARTS)
if unknown := set(chosen) - PARTS.keys():
    parser.error(f"unknown part {unknown.pop()!r}")

console = Console(width=120)
console.print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
for part in chosen:
    report = Report()
    before = cpu_ticks()
    PARTS[part](report)
    spent = [after - then for after, then in zip(cpu_ticks(), before, strict=True)]
    # On a virtual machine, more than a few percent makes the ratios worthless.
    report.figure("CPU time that the host took away, %", 100 * spent[-1] / sum(spent))
    console.print(f"\n[bold]{part}", *(t for t in (report.timings, report.figures) if t.rows))
