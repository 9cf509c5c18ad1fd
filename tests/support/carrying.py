"""For tests of `tests.apps.carrying`, whose nodes may skip the broker."""

from collections import Counter

from tests.support.servers import eventually


def messages(c, run):
    """Those that reach the worker until the run has ended, by task."""
    before = len(c.kit.effects("message"))
    (run := run()).wait(60)
    names = (name for (name,) in c.kit.effects("message")[before:])
    return Counter(name for name in names if name != "tsumugi.advance")


def start(c, name, value=None):
    return lambda: c.tsumugi.start(name, value)


def ran(c, run):
    return [node for node, _ in c.kit.effects(run.id)]


def is_in(c, run, node_id):
    return eventually(lambda: dict(c.kit.effects(run.id)).get(node_id), what=f"{node_id} to start")


def warmed_up(new_shared_cluster):
    """Gives a cluster whose tasks are known to be short. No lease ends during a test."""
    c = new_shared_cluster("carrying", tsumugi_lease=3600, task_time_limit=600)
    worker = c.worker("-E")
    eventually(lambda: c.app.control.ping([worker.name], timeout=0.2))
    for name in "chain", "plain":
        c.tsumugi.start(name).wait(60)
    return c
