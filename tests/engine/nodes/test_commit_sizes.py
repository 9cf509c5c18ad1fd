"""Large values are spread over several commits."""

import os
from functools import partial

import pytest

from celery_tsumugi import Args, context
from celery_tsumugi.engine.data import BYTES_PER_COMMIT


@pytest.mark.parametrize("source", ["successors", "spawn", "steps"])
def test_a_commit_is_bounded_by_bytes(memory_rig, source):
    rig, large = memory_rig, os.urandom(2**19).hex()

    @rig.task
    def measure(text):
        rig.calls.append(len(text))

    @rig.workflow
    def parent(i, step):
        if source == "steps":
            step.parallel({str(n): partial(measure, large) for n in range(20)})
        for number in range(20 * (source == "spawn")):
            context().spawn(number, measure, Args(large))

    @rig.flow
    def flow(f):
        first = f.node("first", parent)
        for number in range(20 * (source == "successors")):
            f.node(number, measure, after=[first], input=lambda i, d: Args(large))

    run = flow.start()
    rig.pass_time(5)
    assert (run.status().state, rig.calls) == ("COMPLETED", [len(large)] * 20)
    sizes = (sum(len(text or "") for text in call.cells.values()) for call in rig.store.calls)
    assert max(sizes) < 2 * BYTES_PER_COMMIT
