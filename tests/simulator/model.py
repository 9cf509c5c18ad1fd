"""The contract for flows, as a recursive interpreter. It shares no code with the engine."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.simulator.plans import TASKS

FAILED = ("FAILED", "STALLED", "CANCELLED")


@dataclass
class Node:
    state: str = "PENDING"
    # Skipped because of a failure upstream.
    spoiled: bool = False
    result: object = None
    # None until the body has succeeded, or the fan-out has been expanded.
    children: dict | None = None
    run: "Run | None" = None

    @property
    def failed_children(self):
        return [key for key, child in (self.children or {}).items() if child.state in FAILED]


@dataclass
class Run:
    flow: str
    path: str
    state: str = "RUNNING"
    nodes: dict = field(default_factory=lambda: defaultdict(Node))
    result: object = None


def fires(trigger, after):
    states = [node.state for node in after]
    return {
        "success": all(state == "COMPLETED" for state in states),
        "failure": any(state in FAILED for state in states),
        "none_failed": "COMPLETED" in states and not is_spoiled(after),
    }.get(trigger, True)


def is_spoiled(after):
    return any(node.state in FAILED or node.spoiled for node in after)


def skips_as_spoiled(trigger, after):
    """A handler that is skipped had no failure to handle, so it passes none on."""
    return trigger in ("success", "none_failed") and is_spoiled(after)


class Model:
    def __init__(self, plan):
        self.plan = plan
        # By path: what each execution of the body was given.
        self.calls = defaultdict(list)

    def start(self, flow, path):
        run = Run(flow, path)
        self.go(run)
        return run

    def go(self, run, from_node=None):
        """A first pass and a resume are the same scan: what has completed is kept."""
        specs = self.plan.flows[run.flow].nodes
        redone = {from_node}
        for spec in specs:
            if redone.intersection(spec.after):
                redone.add(spec.id)
        # A completed handler is looked at again, so it does not count as kept for good.
        kept = [
            spec
            for spec in specs
            if run.nodes[spec.id].state == "COMPLETED"
            and spec.id not in redone
            and spec.trigger not in ("finally", "failure")
        ]
        for spec in specs:
            node = run.nodes[spec.id]
            completed = node.state == "COMPLETED"
            if spec.id == from_node and spec.kind == "fan_out" and node.failed_children:
                if self._is_wanted(run, spec):
                    node.children |= {key: Node() for key in node.failed_children}
                self._decide(run, spec)
            elif spec.id in redone or (completed and spec.trigger == "finally"):
                run.nodes[spec.id] = Node()
                self._decide(run, spec)
            elif not completed:
                self._decide(run, spec)
            elif spec.trigger == "failure":
                if self._is_wanted(run, spec):
                    run.nodes[spec.id] = Node()
                    self._decide(run, spec)
            elif node.failed_children:
                used = any(spec.id in other.after for other in kept)
                if not used and self._is_wanted(run, spec):
                    self._decide(run, spec)
        failed = any(node.state in FAILED for node in run.nodes.values())
        run.state = "FAILED" if failed else "COMPLETED"
        run.result = _value(run.nodes[specs[-1].id])

    def _is_wanted(self, run, spec):
        after = [run.nodes[node_id] for node_id in spec.after]
        return fires(spec.trigger, after) and (
            not spec.conditional
            or self.plan.admits(f"{run.path}/{spec.id}", [node.state for node in after])
        )

    def _decide(self, run, spec):
        node, path = run.nodes[spec.id], f"{run.path}/{spec.id}"
        after = [run.nodes[node_id] for node_id in spec.after]
        node.spoiled = False
        if not self._is_wanted(run, spec):
            node.state, node.spoiled = "SKIPPED", skips_as_spoiled(spec.trigger, after)
        elif self.plan.has_bad_callback(path):
            node.state = "FAILED"
        elif spec.kind == "fan_out":
            self._fan_out(node, spec, path)
        else:
            self._perform(node, spec.target, path, [_value(other) for other in after])

    def _fan_out(self, node, spec, path):
        if node.children is None:
            node.children = {self.plan.key(spec, item): Node() for item in self.plan.items(path)}
        for key, child in node.children.items():
            if child.state != "COMPLETED":
                self._perform(child, spec.target, f"{path}:{key}", [])
        total, failed = len(node.children), node.failed_children
        most = spec.options["max_failures"]
        node.state = "FAILED" if most is not None and len(failed) > most else "COMPLETED"
        results = [[key, c.result] for key, c in node.children.items() if key not in failed]
        collected = [results, failed] if spec.options["collect"] else [[], []]
        node.result = [total, total - len(failed), len(failed), *collected]

    def _perform(self, node, target, path, given):
        if target in self.plan.flows:
            node.run = node.run or Run(target, path)
            self.go(node.run)
            node.state, node.result = node.run.state, node.run.result
            return
        spawns = self.plan.spawns(path)
        for _ in range(TASKS[target]):
            if node.children is None:
                self.calls[path].append(given)
                if not self.plan.fails(path, len(self.calls[path])):
                    node.result = f"{path}#{len(self.calls[path])}"
                    node.children = {key: Node() for key in spawns}
        for key, child in (node.children or {}).items():
            if child.state != "COMPLETED":
                self._perform(child, spawns[key], f"{path}:{key}", [])
        node.state = "FAILED" if node.children is None or node.failed_children else "COMPLETED"


def _value(node):
    return node.result if node.state == "COMPLETED" else None


def states(run):
    """Of all nodes, by path."""
    found = {}

    def visit(path, node):
        found[path] = node.state
        for key, child in (node.children or {}).items():
            visit(f"{path}:{key}", child)
        if node.run:
            found.update(states(node.run))

    for node_id, node in run.nodes.items():
        visit(f"{run.path}/{node_id}", node)
    return found
