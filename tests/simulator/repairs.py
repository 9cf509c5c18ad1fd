"""A storm in which runs have tags, and operators mark nodes, replace inputs and delete runs."""

from contextlib import suppress
from functools import partial

from celery_tsumugi.errors import InvalidInputError, NotFoundError
from celery_tsumugi.model import keys
from tests.simulator.canvas_checks import is_in_canvas
from tests.simulator.plans import TASKS
from tests.simulator.scenario import Storm


class Repairs(Storm):
    def __init__(self, seed, world):
        super().__init__(seed, world)
        self.cluster.store.observers.append(self._check_tags)

    def start(self, name, path, **options):
        return super().start(name, path, tags={"root": f"{name}:{path}"}, **options)

    def _plan_users(self):
        super()._plan_users()
        for action in *[self._mark, self._correct] * 3, self._delete:
            self._at(self.random.uniform(0, self.length), partial(self._after_a_failure, action))

    def _after_a_failure(self, action):
        for _ in range(40):
            if any(view.record.state == "FAILED" for view in self._ended()):
                break
            self.world.sleep(self.random.random())
        action()

    def _ended(self):
        views = self.monitor.runs.values()
        return [
            v for v in views if v.record.finished and not (v.record.parent or v.record.deleting)
        ]

    def _mark(self):
        found = [
            (view, node)
            for view in self._ended()
            for node in view.nodes.values()
            if node.is_broken and node.task in TASKS and not is_in_canvas(node)
        ]
        if found:
            view, node = self.random.choice(found)
            with suppress(NotFoundError):
                self._handle(view).resume(complete={node.id: "marked"})
                self.world.tally["marks"] += 1

    def _correct(self):
        """With the same input, so that the monitor's expectations hold."""
        if found := [view for view in self._ended() if view.path]:
            view = self.random.choice(found)
            with suppress(NotFoundError, InvalidInputError):
                self._handle(view).resume(input=view.path)
                self.world.tally["corrections"] += 1

    def _delete(self):
        if found := self._ended():
            self._handle(self.random.choice(found)).delete(wait=self.random.random() < 0.5)
            self.world.tally["deletions"] += 1

    def _check_tags(self, transaction):
        listed = {n for key, names in self.memory.sets.items() if "tag:" in key for n in names}
        runs = [view.record for view in self.monitor.runs.values()]
        wanted = {run.id for run in runs if not (run.deleting or run.scheduled_for)}
        self.monitor.check(listed == wanted, "the index of tags differs by", listed ^ wanted)
        self.monitor.check(
            listed == set(self.memory.cells.get(keys.tags("").key, ())), "stray tags"
        )
