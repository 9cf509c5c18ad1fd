"""A storm whose runs begin with a fan-out of children that share messages."""

from tests.simulator.plans import NodePlan, Plan
from tests.simulator.scenario import Storm


class BatchPlan(Plan):
    def _node(self, node_id, earlier):
        if earlier:
            return super()._node(node_id, earlier)
        # Only the children of `again` are safe to repeat, and so may be claimed together.
        task, batch = self._random.choice([("again", 9), ("again", 4), ("once", 9), ("twice", 1)])
        options = {"collect": True, "max_failures": None} | ({"batch": batch} if batch > 1 else {})
        return NodePlan(node_id, "fan_out", task, [], "success", False, options=options)

    def items(self, path):
        return list(range(9)) if path.partition("/")[2] == "a" else super().items(path)


class Batches(Storm):
    plan_class = BatchPlan

    def _targets(self):
        if self.random.random() < 0.7:
            self._at(self._soon(), self._terminate)
        return ["leaf"]
