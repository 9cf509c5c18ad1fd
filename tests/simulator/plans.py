"""Random programs, as plain data.

Everything that runs is known by a *path*, such as ``r0/b:2/a``: node ``a`` in the subflow of child
``2`` of fan-out ``b`` of run ``r0``. What it does follows from the seed and the path alone, so the
model and the real tasks agree without sharing any state.
"""

from dataclasses import dataclass, field
from hashlib import blake2b
from random import Random

from celery_tsumugi import Backoff
from tests.simulator.canvases import Canvases

LEASE = 10.0
TRIGGERS = ["success"] * 4 + ["failure", "failure", "none_failed", "always", "finally"]
# With `max_attempts`. Only `once` and `twice` are at-most-once.
TASKS = {"once": 1, "twice": 2, "again": 2, "capped": 1, "keyed": 2, "rated": 1}
AT_MOST_ONCE = ("once", "twice")
UNLIMITED = (*AT_MOST_ONCE, "again")
STEPS = ["do", "flaky", "caught", "nested", "parallel", "sleep", "event", "child", "child", "undo"]


@dataclass
class NodePlan:
    id: str
    kind: str
    target: str | None
    after: list[str]
    trigger: str
    conditional: bool
    keyed: bool = False
    options: dict = field(default_factory=dict)


@dataclass
class FlowPlan:
    nodes: list[NodePlan]
    options: dict


@dataclass
class WorkflowPlan:
    # Pairs of a kind and its argument.
    steps: list[tuple]
    options: dict


class Plan:
    """``timeless`` leaves out all whose outcome depends on timing, which the model lacks."""

    # The tasks whose bodies spawn.
    spawners = tuple(TASKS)

    def __init__(self, seed, *, timeless):
        self.seed, self.timeless = seed, timeless
        self._random = rng = Random(f"plan {seed}")
        self.failure_rate = rng.choice([0.1, 0.25, 0.4] if timeless else [0, 0.1, 0.3])
        self.spawn_rate = rng.choice([0, 0.1, 0.25])
        self.most_items = rng.choice([2, 4, 9])
        self.concurrency, self.key_concurrency = rng.randint(1, 2), rng.randint(1, 2)
        self.rate = rng.randint(1, 3), rng.choice([0.3, 1.0])
        # Limits and remote queues rule out most batching and inlining, so some plans have few.
        self.carries = rng.random() < 0.3
        self.most_items = 9 if self.carries else self.most_items
        self.canvases = Canvases(seed)
        has_canvases = not timeless and self.chance("canvases") < 0.5
        self.canvas_names = [*self.canvases.whole, *self.canvases.bare] * has_canvases
        self.flows, self.workflows = {}, {}
        self.flows["leaf"] = self._flow(rng.randint(1, 2))
        if not timeless:
            self.workflows["work"] = self._workflow()
        self.flows["branch"] = self._flow(rng.randint(1, 3))
        self.flows["trunk"] = self._flow(rng.randint(2, 7 if timeless else 5))
        # By the name of a flow or a workflow, the task of its `on_failure`.
        self.handlers = {}
        if not timeless and self.chance("handles failures") < 0.3:
            self._handle_failures()

    def _handle_failures(self):
        for name, each in (self.flows | self.workflows).items():
            if self.chance(name, "on_failure") < 0.6:
                self.handlers[name] = "once" if self.chance(name, "handler") < 0.5 else "again"
            if name in self.flows:
                each.options["fail_fast"] = self.chance(name, "fail_fast") < 0.6
                for node in each.nodes:
                    if node.options.get("max_failures") is not None:
                        node.options["fail_fast"] = True

    def chance(self, *what):
        text = repr((self.seed, what)).encode()
        return int.from_bytes(blake2b(text, digest_size=4).digest()) / 2**32

    def fails(self, path, execution):
        return self.chance(path, "fails", execution) < self.failure_rate

    def admits(self, path, states):
        return self.chance(path, "when", states) < 0.7

    def has_deadly_callback(self, path):
        """It kills its process, at once or after a while."""
        return not self.timeless and self.chance(path, "deadly") < 0.05

    def has_bad_callback(self, path):
        return self.chance(path, "callback") < self.failure_rate / 10

    def items(self, path):
        most = self.most_items if path.count("/") == 1 else 2
        return list(range(int(self.chance(path, "items") * (most + 1))))

    def key(self, node, item):
        return f"k{9 - item}" if node.keyed else str(item)

    def spawns(self, path):
        """The tasks by their keys."""
        if path.count(":") >= 3 or self.chance(path, "spawns") >= self.spawn_rate:
            return {}
        numbers = range(1 + int(self.chance(path, "brood") * 3))
        targets = [*TASKS, *self.canvas_names[2:]]
        return {f"s{n}": targets[int(self.chance(path, n) * len(targets))] for n in numbers}

    def _flow(self, size):
        nodes = []
        for node_id in "abcdefg"[:size]:
            nodes.append(self._node(node_id, [node.id for node in nodes]))
        return FlowPlan(nodes, self._run_options())

    def _node(self, node_id, earlier):
        rng = self._random
        kinds = ["task"] * 5 + ["fan_out"] * 2 + ["subflow"] * bool(self.flows)
        kind = rng.choice(kinds if self.timeless else [*kinds, "event"])
        after = rng.sample(earlier, min(len(earlier), rng.choice([0, 1, 1, 1, 2, 2, 3])))
        trigger = rng.choice(TRIGGERS) if after else "success"
        node = NodePlan(node_id, kind, None, after, trigger, rng.random() < 0.2)
        if kind == "event":
            node.options = {"timeout": rng.choice([None, 1, 8])}
        elif kind == "subflow":
            node.target = rng.choice([*self.flows, *self.workflows])
        elif kind == "fan_out" and self.flows and rng.random() < 0.3:
            node.target = rng.choice(list(self.flows))
        else:
            tasks = UNLIMITED if self.carries else TASKS
            node.target = rng.choice([*tasks, *[*self.workflows] * 2, *self.canvas_names[1:]])
            node.options = self.node_options(rng, node.target)
        if kind == "fan_out":
            node.keyed = rng.random() < 0.4
            node.options |= {
                "collect": rng.random() < 0.5,
                "max_failures": rng.choice([None, None, 0, 1]),
                "max_parallel": None if self.carries else rng.choice([None, None, 1, 2]),
                "batch": rng.choice([3, 5] if self.carries else [1, 1, 2, 3]),
            }
            if node.target in self.canvases.whole:
                del node.options["batch"]
        return node

    def node_options(self, rng, target):
        choices = [
            (0.8 if self.carries else 0.3, "inline", True),
            (0.2, "priority", rng.randint(1, 3)),
            (0.1, "delay", rng.choice([0.1, 2])),
            (0.1, "backoff", lambda attempt: attempt / 2),
            (0.25 * (target in TASKS), "queue", "remote"),
            (0.15 * (not self.timeless), "timeout", rng.choice([0.5, 3])),
            (0.1 * (not self.timeless), "max_stalls", rng.randint(0, 1)),
        ]
        return {name: value for odds, name, value in choices if rng.random() < odds}

    def _run_options(self):
        rng, options = self._random, {}
        if rng.random() < 0.3:
            options |= {"group": "g", "group_concurrency": rng.randint(1, 2)}
        if not self.timeless and rng.random() < 0.15:
            options["deadline"] = rng.choice([0.05, 1, 5, 15])
        return options

    def _workflow(self):
        rng = self._random
        arguments = {"sleep": [0, 0.5, 4], "event": [None, 1, 6], "child": [*TASKS, "leaf", "leaf"]}
        arguments["child"] += self.canvas_names[1:] * 2
        kinds = rng.choices(STEPS, k=rng.randint(1, 5))
        steps = [(kind, rng.choice(arguments.get(kind, [None]))) for kind in kinds]
        options = {"max_attempts": rng.randint(1, 3), "backoff": Backoff.fixed(0.3)}
        if rng.random() < 0.3:
            options["concurrency"] = self.concurrency
        return WorkflowPlan(steps, options | self._run_options())
