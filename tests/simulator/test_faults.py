"""A share of the seeds. ``python -m tests.simulator --seeds N`` runs more."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import fields
from pathlib import Path

import pytest

from tests.simulator.scenario import simulate
from tests.simulator.world import Faults, Violation

SEEDS_PER_TEST = 100


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize("first", range(0, 300, SEEDS_PER_TEST))
def test_every_promise_holds_under_faults(first):
    totals = Counter()
    for seed in range(first, first + SEEDS_PER_TEST):
        try:
            totals += simulate(seed)[0]
        except Violation as violation:
            replay = f"python -m tests.simulator --first {seed} --seeds 1 --trace"
            pytest.fail(f"{violation}\nReplay it with: {replay}")
    # A storm that has quietly stopped blowing would pass as well.
    kinds = [fault.name for fault in fields(Faults)]
    kinds += ["store outages", "broker outages", "cancels", "resumes", "steps", "occurrences"]
    kinds += ["batched", "carried alone", "deadly callbacks", "results saved from a scratchpad"]
    kinds += ["results outages", "canvases completed", "links and errbacks", "errbacks called"]
    kinds += [f"parts that {act}" for act in ("replace", "add", "ignore", "halt", "requeue")]
    kinds += ["half-stored plans"]
    assert [kind for kind in kinds if not totals[kind]] == []


def test_a_seed_replays_exactly_whatever_ran_before():
    first = simulate(3)
    assert simulate(4)[1] != first[1]
    assert simulate(3) == first


def test_seeds_replay_exactly_in_other_processes():
    def history(hash_seed):
        output = subprocess.check_output(
            [sys.executable, "-m", "tests.simulator", "--seeds", "15"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        return next(line for line in output.splitlines() if line.startswith("history"))

    assert history("1") == history("2")
