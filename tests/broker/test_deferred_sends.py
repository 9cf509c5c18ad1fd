"""An `apply_async` that defers to `transaction.on_commit`, with `start()` inside `atomic()`."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from celery_tsumugi import RunFailedError
from tests.apps.kit import CONFIG
from tests.support.cluster import ROOT, unique
from tests.support.servers import eventually

LEASE = 1


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    c = new_shared_cluster("deferring", tsumugi_lease=LEASE)
    c.worker()
    return c


@contextmanager
def transaction(c, mark, ending):
    env = os.environ | {CONFIG: json.dumps({**c.config, "is_worker": True})}
    command = [sys.executable, "-m", "tests.apps.deferring", mark, ending]
    with subprocess.Popen(command, cwd=ROOT, env=env) as caller:
        try:
            eventually(lambda: c.kit.is_open(f"started-{mark}") or caller.poll())
            yield c.tsumugi.run(f"both:{mark}")
        finally:
            c.kit.open(f"committing-{mark}")
    assert caller.returncode == 0


def test_no_body_starts_before_the_commit_and_nothing_is_lost(c):
    mark = unique()
    with transaction(c, mark, "commit") as run:
        # Long enough for a lost message to be sent again.
        c.tsumugi.start(c.nothing, delay=3 * LEASE).wait(60)
        assert "a transaction to commit" in run.node("careful").waiting_for
    run.wait(60)
    eventually(lambda: len(c.kit.effects(mark)) >= 4)
    places = ["careful", "forgetful", "last", "outside"]
    assert sorted(c.kit.effects(mark)) == [(place, True) for place in places]


def test_a_rollback_fails_the_nodes_that_waited_for_it_and_a_resume_runs_them(c):
    mark = unique()
    with transaction(c, mark, "rollback") as run:
        pass
    with pytest.raises(RunFailedError, match="was rolled back"):
        run.wait(60)
    assert c.kit.effects(mark) == []
    run.resume()
    run.wait(60)
    assert len(c.kit.effects(mark)) == 3
