"""A share of the seeds. ``python -m tests.simulator --seeds N`` runs more."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import fields
from pathlib import Path

import pytest

from tests.simulator.batches import Batches
from tests.simulator.conversations import Conversation
from tests.simulator.repairs import Repairs
from tests.simulator.scenario import Storm, simulate
from tests.simulator.world import Faults, Violation

SEEDS_PER_TEST = 100


def tally_of(seeds, scenario, flag=""):
    totals = Counter()
    for seed in seeds:
        try:
            totals += simulate(seed, scenario=scenario)[0]
        except Violation as violation:
            replay = f"python -m tests.simulator --first {seed} --seeds 1 --trace {flag}"
            pytest.fail(f"{violation}\nReplay it with: {replay}")
    return totals


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize("first", range(0, 300, SEEDS_PER_TEST))
def test_every_promise_holds_under_faults(first):
    totals = tally_of(range(first, first + SEEDS_PER_TEST), Storm)
    # A storm that has quietly stopped blowing would pass as well.
    kinds = [fault.name for fault in fields(Faults)]
    kinds += ["store outages", "broker outages", "cancels", "resumes", "steps", "occurrences"]
    kinds += ["batched", "carried alone", "deadly callbacks", "results saved from a scratchpad"]
    kinds += ["results outages", "canvases completed", "links and errbacks", "errbacks called"]
    kinds += [f"parts that {act}" for act in ("replace", "add", "ignore", "halt", "requeue")]
    kinds += ["half-stored plans", "on_failure nodes", "runs that failed fast"]
    assert [kind for kind in kinds if not totals[kind]] == []


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize(
    "seeds", [range(22), pytest.param(range(22, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.timeout(300)
def test_messages_and_restarts_hold_under_faults(seeds):
    totals = tally_of(seeds, Conversation, "--conversations")
    kinds = ["messages taken", "duplicate posts", "receives that timed out", "gathers"]
    kinds += ["restarts in a group", "messages carried over", "posts during a restart"]
    kinds += ["wakes for all children", "events after a timeout", "journals from the cache"]
    if len(seeds) > 100:
        kinds += ["restarts of subflows", "aborts during a restart", "events sent during a restart"]
    assert [kind for kind in kinds if not totals[kind]] == []


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.timeout(300)
def test_repairs_hold_under_faults(seeds):
    totals = tally_of(seeds, Repairs, "--repairs")
    assert [kind for kind in ("marks", "corrections", "deletions") if not totals[kind]] == []


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.timeout(300)
def test_batches_hold_under_faults(seeds):
    totals = tally_of(seeds, Batches, "--batches")
    kinds = "batched", "claimed together", "freed behind a slow body", "terminated"
    assert [kind for kind in kinds if not totals[kind]] == []


@pytest.mark.parametrize("scenario", [Storm, Conversation])
def test_a_seed_replays_exactly_whatever_ran_before(scenario):
    first = simulate(3, scenario=scenario)
    assert simulate(4, scenario=scenario)[1] != first[1]
    assert simulate(3, scenario=scenario) == first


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
