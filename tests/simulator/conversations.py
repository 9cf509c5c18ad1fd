"""A storm for the workflows of `talkers`, whose users post, send and cancel at the worst times."""

from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

import pytest
from greenlet import getcurrent

from celery_tsumugi.body.steps import journals
from celery_tsumugi.errors import InvalidStateError, ResultExpiredError
from celery_tsumugi.model.transaction import Range
from tests.simulator.conversation_checks import ConversationChecks
from tests.simulator.loops import simulated_loops
from tests.simulator.scenario import Storm
from tests.simulator.talkers import TOPICS, TalkPlan, TalkProgram


class Conversation(Storm):
    plan_class, program_class = TalkPlan, TalkProgram

    @staticmethod
    @contextmanager
    def stubs(world):
        with pytest.MonkeyPatch.context() as patch, simulated_loops(world):
            # The smaller holds one short journal.
            patch.setattr(journals, "KEPT_BYTES", world.random.choice([2000, journals.KEPT_BYTES]))
            yield

    def __init__(self, seed, world):
        super().__init__(seed, world)
        self.checks = self.program.checks = ConversationChecks(self.monitor)
        self.cluster.store.observers += [self.checks.committed, self._race]
        self._numbers, self._calm_at = count(), world.now + self.length
        self.cluster.store.transact = partial(self._transact, self.cluster.store.transact)

    def _targets(self):
        return ["work", "work", "work", "branch"]

    def _transact(self, transact, transaction):
        """Holds up some who have just looked for messages or waiters, and kills some posters."""
        reply, rng = transact(transaction), self.random
        ranges = [read.key for read in transaction.reads if isinstance(read, Range)]
        key = next((key for key in ranges if key.startswith(("unread:", "waiters:"))), None)
        is_post = reply.committed and any(m.key.startswith("posted:") for m in transaction.members)
        if key and self.world.now < self._calm_at and rng.random() < 0.2:
            view = self.monitor.runs[key.partition(":")[2].partition("|")[0]]
            for _ in range(2):
                self._at(rng.random() / 10, partial(self._post, view))
            self.world.sleep(rng.choice([0.1, 0.3, 1.2]))
        elif is_post and self.world.now < self._calm_at and rng.random() < 0.2:
            # The poster dies before it can wake anybody.
            getcurrent().alive = False
            self.world.sleep(0)
        return reply

    def _race(self, transaction):
        """Users act just as a step takes a message or begins to wait, and as a run restarts."""
        rng = self.random
        if self.world.now >= self._calm_at:
            return
        for (key, name), text in transaction.cells.items():
            view, actions = self.monitor.runs.get(key.partition(":")[2]), []
            if view is None:
                continue
            if key.startswith("mail:"):
                actions = [(0.3, self._post)]
            elif name.startswith("step:") and '"waiting"' in text:
                actions = [(0.5, self._post), (0.3, self._post), (0.1, self._send)]
            elif name == "record" and (view.record.wants_restart or view.record.is_restarting):
                actions = [(0.4, self._post), (0.4, self._send), (0.4, self._look)]
                actions += [(0.1, lambda view: self._handle(view).cancel())]
            for odds, action in actions:
                if rng.random() < odds:
                    delay = rng.random() * rng.choice([0.002, 0.01, 0.01, 0.1])
                    self._at(delay, partial(action, view))

    def _post(self, view, topics=TOPICS):
        run, number = view.record, next(self._numbers)
        post_id = f"id{self.random.randrange(4)}" if self.random.random() < 0.4 else None
        value = f"{post_id or number} {number}"
        is_new = self._handle(view).post(self.random.choice(topics), value, id=post_id)
        self.checks.post_returned(run, value, post_id, is_new)

    def _send(self, view):
        steps = enumerate(self.plan.workflows["work"].steps)
        if names := [f"{kind}{n}" for n, (kind, _) in steps if kind in ("event", "again")]:
            self._handle(view).send(self.random.choice(names), "sent")

    def _look(self, view):
        run = self._handle(view)
        status = run.status()
        self.monitor.check(status.state != "COMPLETED" or status.result, "wait() would give None")
        list(run.nodes())

    def _answer(self):
        """A node that sleeps on an unread message gets no other, so that it is seen to hang."""
        super()._answer()
        for view in self.live():
            for node in list(view.nodes.values()):
                if node.awaits_topics and not self.checks.unread(view.record, node.awaits_topics):
                    with suppress(InvalidStateError, ResultExpiredError):
                        self._post(view, node.awaits_topics)
