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
            self.canvases,
            self.celery_results,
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
            is_cancelled = status.state == "CANCELLED" and run.id in self.cancelled
            if is_cancelled or run.flow in ("poison", "broken_canvas"):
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

    def _canvases(self):
        return [(run, number) for run, number in self.started if run.flow.endswith("canvas")]

    def canvases(self):
        """Each has its value or its failure in Celery's result, and has fired its link once."""
        for run, number in self._canvases():
            status, result = run.status(), run.async_result
            if status.state == "CANCELLED":
                continue
            links = [node.id for node in self.nodes[run.id].values() if node.task == "linked"]
            found = status.state, result.state, result.result
            if run.flow == "canvas":
                wanted, most = ("COMPLETED", "SUCCESS", number), 1
            else:
                found = *found[:2], type(result.result).__name__
                # A task that fails again after a resume fires its errback again.
                wanted, most = ("FAILED", "FAILURE", "ChordError"), 1 + status.resumes
            if found != wanted:
                yield f"{run.id} ends as {found}: {status.error}"
            if not 1 <= len(links) <= most:
                yield f"{run.id} has the links {links}"
            for node_id in links:
                if not self.positions(run.id, node_id, f"linked to {number}"):
                    yield f"{run.id} {node_id} did not get its value"

    def celery_results(self):
        """Each task of a canvas has a last state, and it agrees with its node."""
        states = {"COMPLETED": ["SUCCESS"], "CANCELLED": ["REVOKED"]}
        states["SKIPPED"] = ["FAILURE", "REVOKED"]
        for run, _ in self._canvases():
            for node in self.nodes[run.id].values():
                # A replaced task has passed its id on.
                if node.kind != "task" or node.task in ("swap", "tsumugi.errbacks"):
                    continue
                wanted = states.get(node.state, ["FAILURE"])
                # The tracer stores a success before the run does, and backends never take it back.
                if self.positions(run.id, node.id, "end"):
                    wanted = [*wanted, "SUCCESS"]
                # Its body has raised while the run was being cancelled, and the tracer stored that.
                if node.task.endswith("refuse") and node.attempts:
                    wanted = [*wanted, "FAILURE"]
                if (state := self.cluster.app.AsyncResult(node.task_id).state) not in wanted:
                    yield f"{run.id} {node.id} is {node.state}, and its result {state}"

    def completed_nodes_ran(self):
        for run_id, nodes in self.nodes.items():
            for node in nodes.values():
                is_body = node.kind == "task" and node.task not in ("journey", "tsumugi.errbacks")
                ended = self.positions(run_id, node.id, "end", node.attempts)
                if is_body and node.state == "COMPLETED" and not ended:
                    yield f"{run_id} {node.id} completed with no effect"

    def no_attempt_began_twice(self):
        yield from (f"{entry} twice" for entry, count in Counter(self.log).items() if count > 1)

    def payments(self):
        for run, _ in self.started:
            for node in (n for n in self.nodes[run.id].values() if n.task == "payment"):
                if len(self.positions(run.id, node.id, "begin")) > 1 + run.status().resumes:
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
