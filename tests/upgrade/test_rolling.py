"""A worker and a producer of release 0.1.0 share a store and a broker with today's."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.apps.kit import CONFIG
from tests.support.cluster import ROOT, reaches, settle
from tests.upgrade import dumps, mix, release

# Celery logs a traceback for each of the failures that the app makes on purpose.
_ON_PURPOSE = re.compile(r"raised unexpected: (ConnectionError\('try later'\)|ZeroDivisionError)")


@pytest.fixture(scope="module")
def old_root(tmp_path_factory):
    if not release.is_in_history():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"this needs a clone whose history has commit {release.COMMIT}")
    return release.unpack(tmp_path_factory.mktemp("release"))


def produce(cluster, root, *arguments):
    config = json.dumps(cluster.config | {"is_worker": True})
    command = [sys.executable, "-m", mix.__name__, *arguments]
    subprocess.run(command, cwd=root, env=os.environ | {CONFIG: config}, check=True)


def tracebacks(worker):
    entries = re.split(r"^(?=\[\d{4}-)", worker.log, flags=re.MULTILINE)
    return [entry for entry in entries if "Traceback" in entry and not _ON_PURPOSE.search(entry)]


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        ("redis", "old"),
        ("postgres", "old"),
        ("postgres", "new"),
        pytest.param("redis", "new", marks=pytest.mark.slow),
        pytest.param("sqlite", "old", marks=pytest.mark.slow),
        pytest.param("sqlite", "new", marks=pytest.mark.slow),
    ],
)
def test_both_releases_finish_each_other_s_runs(kind, first, old_root, tmp_path):
    """The first worker sets the store up. Both serve "main", and each has queues of its own."""
    roots = (old_root, ROOT) if first == "old" else (ROOT, old_root)
    with dumps.installation(kind, tmp_path, pause=0.3) as (_, cluster):
        cluster.kit.open("upgraded")
        workers = [
            cluster.worker("-Q", queues, root=root)
            for root, queues in zip(roots, ("main,left,wide", "main,right,idle"), strict=True)
        ]
        run = cluster.tsumugi.run
        produce(cluster, old_root, "start", "old")
        mix.start(cluster, "new")
        for producer in ("old", "new"):
            reaches(run(f"trip:{producer}"), "main", "WAITING")
        produce(cluster, old_root, "steer", "new")
        mix.steer(cluster, "old")

        for producer in ("old", "new"):
            ends = {name: settle(run(f"{name}:{producer}")) for name in mix.RESULTS}
            assert {name: end.error or end.result for name, end in ends.items()} == mix.RESULTS
            assert settle(run(f"trip:{producer}")).state == "CANCELLED"
            undone = [what for _, what, _ in cluster.kit.effects(f"trip:{producer}")]
            assert undone == ["book", "cancel hotel", "cancel flight"]
            ran_by = {node: name for node, _, name in cluster.kit.effects(f"diamond:{producer}")}
            assert (ran_by["top"], ran_by["soon"]) == (roots[0].name, roots[1].name)
        effects = Counter(effect[:3] for effect in cluster.kit.effects())
        assert [effect for effect, count in effects.items() if count > 1] == []
        for worker in workers:
            worker.stop()
            assert tracebacks(worker) == []
