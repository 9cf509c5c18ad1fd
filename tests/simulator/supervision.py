"""Stands in for the keeper's `Supervisor`, which needs Celery's requests and real processes."""

from functools import partial

from celery_tsumugi.engine.cluster import deaths
from celery_tsumugi.model.outcomes import Stopped
from celery_tsumugi.worker.scratchpads import Hand
from celery_tsumugi.worker.turns import TURN


class Supervisor:
    def __init__(self, worker):
        self.worker, self.world = worker, worker.world
        self.rules = []

    def watch(self, actor, message):
        """Looks once, and not at each turn of the keeper, which sleeps here while it can."""
        worker, held = self.worker, self.worker.held[actor]

        def look():
            self.world.sleep(self.world.random.uniform(1.5, 3.5) * TURN)
            if worker.held.get(actor) is not held:
                return
            pad, dispatch_id = worker.pads[actor], message.entries[0].dispatch_id
            hand, began = pad.hand.read() or Hand(dispatch_id), pad.body_began[0]
            is_slow = 0 < began < self.world.now - TURN
            process = (worker.boot, dispatch_id, actor.pid) if is_slow else None
            if entries := hand.waiting(message.entries):
                self.world.tally["freed behind a slow body"] += 1
                self.rules.append(partial(deaths.free_waiting, process=process, entries=entries))

        worker.submit("watch", look)

    def overdue(self):
        rules, self.rules = self.rules, []
        return rules

    def terminate(self, node, token):
        for actor in list(self.worker.held):
            pad = self.worker.pads[actor]
            if (hand := pad.hand.read()) and hand.token == token and pad.body_began[0]:
                self.world.tally["terminated"] += 1
                self.worker.kill_process(actor, Stopped("it was terminated"))
        return ()
