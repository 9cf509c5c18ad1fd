"""Compares the runs with the log of side effects. Each check yields what is wrong."""

from collections import Counter, defaultdict
from itertools import accumulate, pairwise


class Evidence:
    def __init__(self, cluster, started, cancelled):
        self.cluster = cluster
        # Runs in the order of their start calls, each with the number that it must give back.
        self.started = started
        self.cancelled = cancelled
        self.log = cluster.kit.effects()
        self.by_node = defaultdict(list)
        for position, (run_id, node_id, attempt, what) in enumerate(self.log):
            self.by_node[run_id, node_id].append((position, attempt, what))
        self.nodes = {run.id: {node.id: node for node in run.nodes()} for run, _ in started}

    def problems(self):
        for check in (
            self.results,
            self.poison,
            self.completed_nodes_ran,
            self.no_attempt_began_twice,
            self.payments,
            self.dependencies,
            self.steps,
            self.groups,
            self.cap,
            self.slots,
            self.schedule,
        ):
            yield from (f"{check.__name__}: {problem}" for problem in check())

    def positions(self, run_id, node_id, what, attempt=None):
        entries = self.by_node[run_id, node_id]
        return [p for p, a, w in entries if w == what and attempt in (None, a)]

    def results(self):
        for run, number in self.started:
            status = run.status()
            if run.flow == "poison" or (status.state == "CANCELLED" and run.id in self.cancelled):
                continue
            if (status.state, status.result) != ("COMPLETED", number):
                yield f"{run.id} is {status.state} with {status.result!r}: {status.error}"

    def poison(self):
        """A deadly `input` fails its own node, and is called nowhere but in a pool."""
        for run in (run for run, _ in self.started if run.flow == "poison"):
            first, doomed = (self.nodes[run.id][node_id] for node_id in ("first", "doomed"))
            explained = "cut short" in (doomed.error or "")
            if (first.state, doomed.state, explained) != ("COMPLETED", "FAILED", True):
                yield f"{run.id} is {first.state}, then {doomed.state}: {doomed.error}"
            for _, _, what in self.by_node[run.id, "doomed"]:
                if not what.startswith(("input in a pool process", "input in ThreadPoolExecutor")):
                    yield f"{run.id} had its {what}"
        if not any(what == "input in a pool process" for *_, what in self.log):
            yield "no process was killed"

    def completed_nodes_ran(self):
        for run_id, nodes in self.nodes.items():
            for node in nodes.values():
                is_body = node.kind == "task" and node.task != "journey"
                ended = self.positions(run_id, node.id, "end", node.attempts)
                if is_body and node.state == "COMPLETED" and not ended:
                    yield f"{run_id} {node.id} completed with no effect"

    def no_attempt_began_twice(self):
        yield from (f"{entry} twice" for entry, count in Counter(self.log).items() if count > 1)

    def payments(self):
        for run, _ in self.started:
            if len(self.positions(run.id, "pay", "begin")) > 1 + run.status().resumes:
                yield f"{run.id} paid again without a resume"

    def dependencies(self):
        for run, _ in self.started:
            for shape in run.graph:
                began = self.positions(run.id, shape.id, "begin")
                for dependency in shape.after if began and shape.trigger == "success" else ():
                    family = [
                        n for n in self.nodes[run.id].values() if n.id.split(":")[0] == dependency
                    ]
                    for node in (n for n in family if n.kind == "task"):
                        if min(self.positions(run.id, node.id, "end") or [len(self.log)]) > min(
                            began
                        ):
                            yield f"{run.id} {shape.id} began before {node.id} had ended"

    def steps(self):
        """Only the step that was in flight at a fault may run again."""
        for run, _ in self.started:
            entries = self.by_node[run.id, "main"]
            done = [what for _, what in sorted((attempt, what) for _, attempt, what in entries)]
            if done != sorted(done):
                yield f"{run.id} went back over finished steps: {done}"

    def groups(self):
        members = defaultdict(list)
        for run, _ in self.started:
            if run.group and run.id not in self.cancelled and not run.status().resumes:
                members[run.group].append(run.id)
        for earlier, later in (pair for ids in members.values() for pair in pairwise(ids)):
            if min(self.positions(earlier, "main", "step 2")) > min(
                self.positions(later, "main", "step 0")
            ):
                yield f"{later} overtook {earlier}"

    def cap(self):
        """Over attempts that kept their lease; a frozen worker's body cannot be stopped."""
        changes = [
            (position, change)
            for run_id, nodes in self.nodes.items()
            for node in nodes.values()
            if node.task == "capped" and node.kind == "task" and node.state == "COMPLETED"
            for what, change in (("begin", 1), ("end", -1))
            for position in self.positions(run_id, node.id, what, node.attempts)
        ]
        peak = max(accumulate(change for _, change in sorted(changes)))
        if peak > self.cluster.CAP:
            yield f"{peak} capped bodies ran at once"

    def slots(self):
        yield from (
            str(limit) for limit in self.cluster.tsumugi.limits() if limit.in_use or limit.waiting
        )

    def schedule(self):
        firings = Counter(
            (attempt, what) for _, _, attempt, what in self.log if what.startswith("due")
        )
        if not firings:
            yield "it never fired"
        inputs = {what for *_, what in self.log if what.startswith("cents")}
        if inputs != {"cents 300"}:
            yield f"its input was not validated exactly once: {inputs}"
        yield from (f"{firing} fired twice" for firing, count in firings.items() if count > 1)
