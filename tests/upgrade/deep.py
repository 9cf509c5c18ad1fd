"""A chain of spawns that both releases work on. As a program, it takes a turn with either.

It is given the store's URL and a number of messages to work on. The broker comes on its input and
leaves on its output. If that is empty, it starts the run.
"""

import json
import sys
from contextlib import closing, suppress

from celery_tsumugi import Args, context
from tests.support.rig import Clock, ClockedStore, Rig
from tests.support.stores import OpenStore

try:
    from celery_tsumugi.model.messages import Entry, Message
except ImportError:
    from celery_tsumugi.model.jobs import Entry, Message

NAMESPACE = "deep"
DEPTH = 120


def rig_of(store, boot, broker):
    rig = Rig(ClockedStore(store, Clock()), boot=boot)
    rig.store._chance.seed(boot + broker)
    for *head, entries in json.loads(broker):
        rig.broker.messages.append(Message(*head, [Entry(*entry) for entry in entries]))

    @rig.task
    def dig(depth):
        if depth:
            context().spawn("x", dig, Args(depth - 1))
        return boot

    if not rig.broker.messages:
        rig.start(dig, DEPTH, id="chain")
    return rig


def broker_of(rig):
    return json.dumps([message[:5] for message in rig.broker.messages])


if __name__ == "__main__":
    with closing(OpenStore(sys.argv[1], NAMESPACE).store) as store:
        rig = rig_of(store, "old", sys.stdin.read())
        # So it refuses a record that has a field which it does not know.
        with suppress(KeyError):
            for _ in range(int(sys.argv[2])):
                rig.deliver()
        print(broker_of(rig))
