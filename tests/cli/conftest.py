import json
import os
import subprocess
import sys

import pytest
from celery.bin.celery import celery
from click.testing import CliRunner

from tests.apps.kit import CONFIG
from tests.support.cluster import ROOT, Cluster

APP = "tests.cli.app"


def invoke(app, *arguments, code=0, stdin=None, env=None):
    """The real `celery` command, in this process."""
    runner = CliRunner()
    # Before click 8.2, it would otherwise mix the two streams.
    runner.mix_stderr = False
    result = runner.invoke(
        celery,
        ["tsumugi", *map(str, arguments)],
        input=stdin,
        env={"FORCE_COLOR": None} | (env or {}),
        default_map={"app": app},
        catch_exceptions=False,
    )
    assert result.exit_code == code, result.output
    return result


class Terminal:
    def __init__(self, cluster):
        self.cluster = cluster

    def __call__(self, *arguments, **options):
        return invoke(self.cluster.app, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start(self, name, value=None, *options):
        printed = self("start", name, "--input", json.dumps(value), *options).stdout
        return self.cluster.tsumugi.run(printed.strip())

    def spawn(self, *arguments, **options):
        config = json.dumps({**self.cluster.config, "is_worker": True})
        env = {k: v for k, v in os.environ.items() if not k.startswith("DJANGO_")}
        return subprocess.Popen(
            [sys.executable, "-m", "celery", "-A", f"{APP}:app", "tsumugi", *arguments],
            cwd=ROOT,
            env=env | {CONFIG: config, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"},
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )


@pytest.fixture(scope="module")
def cluster(redis_server, tmp_path_factory):
    with Cluster(APP, tmp_path_factory.mktemp("cli"), redis_server.url, redis_server.url) as made:
        made.worker()
        yield made


@pytest.fixture
def cli(cluster):
    return Terminal(cluster)
