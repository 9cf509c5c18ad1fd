"""Random flows on the real engine, with no faults, against the model of the contract."""

from collections import Counter

import pytest

from tests.simulator import model
from tests.simulator.plans import Plan
from tests.simulator.program import plain
from tests.simulator.scenario import Stage
from tests.simulator.stubs import stubbed
from tests.simulator.world import World

SEEDS_PER_TEST = 25


def states_of(stage, run, path):
    found, nodes = {}, list(run.nodes(detail="none"))
    assert run.status(detail="none").counts == Counter(node.state for node in nodes)
    for node in nodes:
        found[f"{path}/{node.id}"] = node.state.value
        if node.child_run_id:
            child = type(run)(run._runtime, stage.monitor.runs[node.child_run_id].record)
            found |= states_of(stage, child, f"{path}/{node.id}")
    return found


def compare(stage):
    oracle, rng = model.Model(stage.plan), stage.random
    stage.boot()
    run, expected = stage.start("trunk", "r"), oracle.start("trunk", "r")
    for resumes_left in range(3, -1, -1):
        stage.settle()
        where = f"seed {stage.plan.seed}, {resumes_left} resumes left"
        assert states_of(stage, run, "r") == model.states(expected), where
        assert dict(stage.program.calls) == dict(oracle.calls), where
        status = run.status()
        assert status.state == expected.state, where
        if status.state == "COMPLETED":
            assert plain(status.result) == expected.result, where
        if resumes_left:
            is_plain = expected.state == "FAILED" and rng.random() < 0.7
            from_node = None if is_plain else rng.choice(run.graph).id
            run.resume(from_node)
            oracle.go(expected, from_node)


def check(seed):
    world = World(seed)
    with stubbed(world):
        stage = Stage(Plan(seed, timeless=True), world)
        world.run(lambda: compare(stage))


@pytest.mark.parametrize("first", range(0, 150, SEEDS_PER_TEST))
def test_the_engine_agrees_with_the_model(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        check(seed)
