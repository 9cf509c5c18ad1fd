import json

import pytest
from celery import Celery

from celery_tsumugi import Tsumugi
from tests.cli.conftest import invoke
from tests.conftest import backend_url
from tests.support import servers
from tests.support.cluster import reaches, unique
from tests.support.servers import eventually


def findings(app, code=1):
    report = json.loads(invoke(app, "doctor", "--json", code=code).stdout)
    assert report["ok"] == (code == 0)
    return "\n".join("{topic} {level}: {message}".format(**f) for f in report["findings"])


def bare_app(backend, broker="memory://", **settings):
    app = Celery(backend=backend, broker=broker, set_as_current=False)
    app.conf.update({"tsumugi_namespace": unique(), **settings})
    Tsumugi(app)
    return app


def test_it_finds_what_no_worker_serves_and_what_waits(cli, cluster):
    stuck, asking = cli.start("stranded", 3), cli.start("approval")
    reaches(asking, "approve", "WAITING")
    eventually(lambda: stuck.node("each").open_children == 3)
    reaches(stuck, "each:0", "QUEUED")
    report = findings(cluster.app)
    for line in (
        f"workers ok: {cluster.workers[0].name} consumes {cluster.queue}",
        "flows problem: stranded: no worker that has 'echo' consumes the queue 'nowhere'",
        "flows problem: stranded: no live worker has the task 'elsewhere.task'",
        "flows note: stranded: the queue of 'odd' depends on the input",
        "flows ok: workers serve 7 of 8 flows",
        f"{stuck.id}: each waits for 3 children, some for a worker",
        f"{asking.id}: approve waits for the event 'approve'",
    ):
        assert line in report
    assert cli("doctor", code=1).stdout.endswith("2 problems, 1 warning\n")


def test_warnings_pass_and_an_undeployed_flow_does_not(cluster):
    url = cluster.config["result_backend"]
    app = bare_app(url, url, tsumugi_namespace=cluster.config["tsumugi_namespace"])
    app.conf.task_default_queue = cluster.queue
    assert "store warning: appendonly is no" in findings(app, code=0)

    app.tsumugi.flow(lambda f: f.node("only", "echo"), name="fresh")
    assert "fresh: no live worker has this flow" in findings(app)


def test_redis_settings():
    with servers.Redis(*servers.Redis.DURABLE) as redis:
        report = findings(bare_app(redis.url))
        assert "store ok: appendfsync is always" in report
        assert "workers problem: none is alive" in report

        redis.client.config_set("appendfsync", "everysec", "maxmemory-policy", "allkeys-lru")
        report = findings(bare_app(redis.url))
        assert "store warning: appendfsync is everysec" in report
        assert "store problem: maxmemory-policy is allkeys-lru" in report

        redis.client.execute_command("ACL SETUSER default -config -info")
        assert findings(bare_app(redis.url)).count("cannot be seen") == 3

        wrong = redis.url.replace("//", "//me:hunter2@")
        report = findings(bare_app(wrong, wrong))
        assert "store problem: Redis refuses: invalid username-password" in report
        assert "broker problem" in report
        assert "hunter2" not in report


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("sqlite", ["ok: journal_mode is wal"]),
        ("postgres", ["warning: fsync is off", "ok: synchronous_commit is on"]),
    ],
)
def test_sql_settings(request, tmp_path, kind, lines):
    report = findings(bare_app(backend_url(request, kind, tmp_path)))
    assert [line for line in lines if line not in report] == []


def test_an_app_with_no_store():
    assert "tsumugi_store_url" in findings(bare_app(None))
    assert "task_always_eager" in findings(bare_app(None, task_always_eager=True), code=0)
