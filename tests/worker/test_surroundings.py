"""Monitors, embedded workers, other serializers and crowds of waiters."""

import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

from celery_tsumugi import Args
from tests.support.cluster import ROOT, task_events, unique
from tests.support.servers import Postgres, Redis, eventually


def test_every_pass_of_a_body_has_its_task_events(new_cluster):
    c = new_cluster("flows")
    with task_events(c) as events:
        c.worker("-E")
        for run in c.inlined.start(), c.sleeper.start(0.05):
            run.wait(60)

        def counts():
            return Counter(e["type"] for e in events if e["type"].startswith("task-"))

        eventually(lambda: counts()["task-succeeded"] >= 7)
    assert counts() == {"task-received": 7, "task-started": 7, "task-succeeded": 7}


def test_accept_content_is_not_bypassed(new_cluster):
    c = new_cluster("flows", task_serializer="pickle", task_compression="gzip")
    picky = c.worker(accept_content=["json"])
    run = c.tsumugi.start(c.echo)
    eventually(lambda: "ContentDisallowed" in picky.log)
    assert c.kit.effects(run.id) == []
    picky.kill()
    c.worker(accept_content=["pickle"])
    assert c.tsumugi.start(c.echo, Args({1})).wait(60) == {1}


def test_redis_on_a_unix_socket_and_under_a_key_prefix(new_cluster):
    with TemporaryDirectory() as folder, Redis("--unixsocket", f"{folder}/socket") as server:
        url, prefix = f"redis+socket://{folder}/socket", {"global_keyprefix": "shop:"}
        options = {"broker_transport_options": prefix, "result_backend_transport_options": prefix}
        c = new_cluster("carrying", store=url, broker=url, **options)
        worker = c.worker()
        c.tsumugi.start("with_rate_limit").wait(60)
        assert all(key.startswith("shop:") for key in server.client.scan_iter())
        worker.kill()


def test_more_waiters_than_postgres_has_connections(new_cluster):
    with Postgres("-N", "25", "-c", "fsync=off") as server:
        c = new_cluster("flows", "db+" + server.new_database())
        c.worker("-P", "solo")
        run = c.sleeper.start(1)
        with ThreadPoolExecutor(60) as pool:
            assert list(pool.map(run.wait, [60] * 60)) == [None] * 60
        assert "too many clients" not in (server.folder / "log").read_text()


def test_an_embedded_worker_takes_in_late_tasks_and_leaves_no_thread(redis_server):
    script = f"""
        import threading
        from celery import Celery
        from celery.contrib.testing.worker import start_worker
        from celery_tsumugi import Tsumugi
        from tests.support.servers import eventually

        app = Celery(broker="{redis_server.url}", backend="{redis_server.url}")
        app.conf.task_default_queue = app.conf.tsumugi_namespace = "{unique()}"
        tsumugi = Tsumugi(app)
        with start_worker(app, perform_ping_check=False, shutdown_timeout=60) as worker:
            late = tsumugi.workflow(name="late")(lambda i, step: i + 1)
            worker.reload()
            assert late.start(1).wait(60) == 2
        eventually(lambda: not [t for t in threading.enumerate() if "tsumugi" in t.name])
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, check=True)
