"""Makes the dumps, with release 0.1.0 and real workers: ``python -m tests.upgrade.generate``.

They are what users have in their stores. Make them anew only to add a state, never to make a
test pass.
"""

import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import celery_tsumugi
from celery_tsumugi import Args
from tests.support.cluster import reaches, settle
from tests.support.servers import eventually
from tests.upgrade import dumps, release

_WIDE_MESSAGES_KEPT = 3


def leave_finished(c):
    start = c.tsumugi.start
    cancelled = c.review.start(id="cancelled")
    cancelled.cancel()
    runs = [
        cancelled,
        start(c.chatty, id="completed", headers={"tenant": "acme"}),
        start(c.rated, Args(1), id="first"),
        start(c.crash, id="stalled"),
        c.branches.start(id="failed"),
        c.branches.start(id="resumed"),
        c.strict.start(2, id="failed"),
        c.mendable.start(id="failed"),
        c.tolerant.start([1, 0], id="completed"),
    ]
    for run in runs:
        settle(run)


def leave_waiting(c):
    start = c.tsumugi.start
    c.tsumugi.pause(c.held)
    for priority in (1, 9, 5):
        start(c.held, Args(priority), id=f"p{priority}", priority=priority)
    start(c.rated, Args(2), id="second")
    start(c.echo, Args("late"), id="delayed", delay=c.PAUSE)
    reaches(c.grouped.start(1, id="first"), "main", "WAITING")
    c.grouped.start(2, id="second").send("go", 20)
    due = datetime.now(UTC) + timedelta(seconds=c.PAUSE)
    c.grouped.start(3, id="third", at=due).send("go", 30)
    c.grouped.start(4, id="fourth", at=due).send("go", 40)

    for task in (c.flaky, c.flaky_by_function, c.retrying):
        run = start(task, id="again")
        eventually(lambda run=run: run.node("main").attempts)
        reaches(run, "main", "SCHEDULED")
    for run, node_id, state in [
        (c.review.start(id="waiting"), "verdict", "WAITING"),
        (c.diamond.start(1, id="joining"), "soon", "COMPLETED"),
        (c.values.start(c.ORDER, id="stored"), "late", "SCHEDULED"),
        (c.sleeper.start(c.ORDER, id="asleep"), "main", "WAITING"),
        (c.hibernator.start(id="asleep"), "main", "WAITING"),
        (c.impatient.start(id="waiting"), "main", "WAITING"),
        (c.trip.start(id="cancelled"), "main", "WAITING"),
        (c.trip.start(id="overdue", deadline=c.PAUSE), "main", "WAITING"),
        (c.review.start(id="tidying"), "verdict", "WAITING"),
        (c.wide.start(135, id="windowed"), "each:127", "QUEUED"),
        (c.batched.start(5, id="queued"), "each:4", "QUEUED"),
        (c.narrow.start(3, id="parked"), "each:2", "SCHEDULED"),
        (c.tolerant.start([1, 0, 2], id="partial"), "each:1", "FAILED"),
        (c.tree.start(id="growing"), "root:r:r", "QUEUED"),
        (c.outer.start(1, id="waiting"), "each:0", "WAITING"),
        (c.parent.start(1, id="waiting"), "main", "WAITING"),
        (c.catcher.start(id="caught"), "main", "WAITING"),
    ]:
        reaches(run, node_id, state)

    def is_at_rest():
        before = dumps.statuses(c)
        time.sleep(1)
        return dumps.statuses(c) == before

    eventually(is_at_rest)


def leave_running(c):
    start = c.tsumugi.start
    cancelling = start(c.hang, id="cancelling")
    for run in [
        cancelling,
        start(c.hang_once, Args("paid"), id="killed"),
        start(c.hang, Args("again"), id="killed"),
        start(c.hang_capped, Args(1), id="killed"),
        c.interrupted.start(id="killed"),
    ]:
        eventually(lambda run=run: c.kit.effects(run.id, "main", "body"))
    cancelling.cancel()
    start(c.hang_capped, Args(2), id="parked")
    c.half_listed.start(402, id="killed")
    eventually(lambda: c.kit.effects("listing"))


def leave_in_the_broker(c):
    """No worker is up."""
    for priority in (0, 7):
        c.tsumugi.start(c.echo, Args(priority), id=f"p{priority}", priority=priority)
    c.tsumugi.start(c.echo, id="withdrawn").cancel()
    c.batched.start(2, id="unlisted")
    c.tsumugi.run("trip:cancelled").cancel()
    c.tsumugi.run("review:tidying").cancel()
    c.tsumugi.run("branches:resumed").resume()
    c.tick.upsert_schedule("often", cron="* * * * * *", tz="Europe/Paris", input=c.ORDER)


def generate(kind, folder):
    # With so long a lease, the worker takes nothing for lost.
    with dumps.installation(kind, folder, tsumugi_lease=300) as (store, cluster):
        worker = cluster.worker("-c", "8", "-Q", "main,left,right")
        with cluster.app.connection_for_write() as connection:
            # On SQLite, one of two processes that create a queue at once fails.
            for queue in dumps.QUEUES:
                connection.default_channel.queue_declare(queue)
        leave_finished(cluster)
        leave_waiting(cluster)
        leave_running(cluster)
        worker.kill()
        # Until its last process is gone, Redis would hand it one more message.
        time.sleep(1)
        leave_in_the_broker(cluster)
        messages = []
        for queue in dumps.QUEUES:
            taken = list(dumps.take_messages(cluster.app, queue))
            # The others are lost, which is one more state, and keeps the dump small.
            messages += taken[:_WIDE_MESSAGES_KEPT] if queue == "wide" else taken
        dumps.save(kind, store, messages, dumps.statuses(cluster), scrub)


def scrub(text):
    """Takes this machine out of tracebacks and messages."""
    for path in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), Path.cwd()):
        text = text.replace(f"{path}/", "")
    return re.sub(rf"@{re.escape(socket.gethostname())}\b", "@test", text)


def main():
    if Path(celery_tsumugi.__file__).parents[1].name == release.NAME:
        for kind in dumps.KINDS:
            with tempfile.TemporaryDirectory() as folder:
                generate(kind, folder)
    else:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-B", "-m", __spec__.name]
            subprocess.run(command, cwd=release.unpack(folder), check=True)


if __name__ == "__main__":
    main()
