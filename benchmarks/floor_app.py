"""Tasks that do what any node must, and apply no rules: Celery's share, and the store's."""

from types import SimpleNamespace

import redis
from celery import uuid
from celery.app.trace import build_tracer

from benchmarks import hooks, tasks
from celery_tsumugi.backends.opening import open_store
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.transaction import Add, Cell, Member, Size, Transaction
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
noop, hop = tasks.register(app)
hooks.set_up(app)
done = redis.Redis.from_url(app.conf.bell_url)
store = open_store(app, Settings.read(app.conf))
tracer = build_tracer(noop.name, noop, app=app)
producer = SimpleNamespace(connection=app.connection_for_write(), publish=lambda *_, **__: None)

RECORD = "x" * 200
# It ends one node and claims the next, with as many guards, writes and reads as a real one.
COMMIT = Transaction(
    guards={
        **{Cell("floor:nodes", f"guard {n}"): None for n in range(3)},
        Size("floor:urgent", 0, 1): 0,
        Member("floor:paused", "noop"): None,
    },
    cells={Cell("floor:nodes", str(n)): RECORD for n in range(3)},
    members={Member("floor:timers", "ended"): None, Member("floor:timers", "claimed"): 1e10},
    counters={Cell("floor:run", str(n)): Add(1) for n in range(3)},
    reads=[Cell("floor:nodes", "0"), Cell("floor:run", "input")],
)


@app.task(name="carry", ignore_result=True)
def carry(count, commits, stores_results):
    """Runs nodes with no broker."""
    for _ in range(count):
        carry_one(commits, stores_results)
    done.rpush("done", 1)


def carry_one(commits=True, stores_result=False):
    task_id = uuid()
    noop.apply_async((None,), task_id=task_id, producer=producer, ignore_result=True)
    if commits:
        store.transact(COMMIT)
    tracer(task_id, (None,), {}, {"id": task_id, "ignore_result": not stores_result})


@app.task(name="diamond", ignore_result=True)
def diamond():
    """The claim of its first node, three nodes that are carried, and the last one's outcome."""
    store.transact(COMMIT)
    for _ in range(3):
        carry_one()
    store.transact(COMMIT)
    done.rpush("done", 1)


def start_diamond():
    store.transact(COMMIT)
    diamond.delay()


@app.task(name="send", ignore_result=True)
def send(left):
    """A node with a message of its own: its claim, its outcome, and the next one's message."""
    store.transact(COMMIT)
    store.transact(COMMIT)
    if left > 1:
        send.delay(left - 1)
    else:
        done.rpush("done", 1)
