"""Watches every commit and every body, and says when a promise is broken."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from celery_tsumugi.codec.values import decode
from celery_tsumugi.engine.data import Missing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import results
from celery_tsumugi.engine.world import World
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import decode_payload
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Shape
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Member, Transaction
from tests.simulator import outcomes
from tests.simulator.canvas_checks import CanvasChecks
from tests.simulator.canvases import PARTS
from tests.simulator.plans import AT_MOST_ONCE, TASKS
from tests.simulator.program import lane_key


@dataclass
class Execution:
    """One claim, and what its body did."""

    epoch: int
    # The steps that had finished by then.
    finished_steps: set
    # How often a user had resumed the root run.
    resumes: int = 0
    started: bool = False
    given_up: bool = False
    raised: bool = False
    result: str | None = None
    # The input that it has given to `step.restart`.
    restart: str | None = None


@dataclass
class RunView:
    record: RunRecord
    path: str
    nodes: dict
    # By node, and for steps by node and step generation.
    executions: dict = field(default_factory=lambda: defaultdict(list))
    steps: dict = field(default_factory=lambda: defaultdict(dict))
    step_cells: set = field(default_factory=set)
    # For the tasks of canvases: those that must not run again, and the links and errbacks due.
    done: set = field(default_factory=set)
    links_owed: Counter = field(default_factory=Counter)
    ended_at: dict = field(default_factory=dict)
    was_aborted: bool = False
    # When it was last resumed and began.
    resumed_at: float = 0
    began_at: float = 0

    def children(self, node):
        found = [other for other in self.nodes.values() if other.parent_id == node.id]
        return sorted(found, key=lambda child: child.index)


class Monitor:
    def __init__(self, world, program, memory):
        self.world, self.program, self.plan, self.memory = world, program, program.plan, memory
        self.runs = {}
        self.canvases = CanvasChecks(self)
        self.paused = set()
        self.by_token = {}
        self._running = {}
        self._rated = []
        self._kept_plans = set()
        self._queues = defaultdict(list)
        self._started, self._occurrences = set(), set()
        self._finishes, self._announced = Counter(), Counter()

    def check(self, holds, message, *details):
        if not holds:
            self.world.fail(" ".join(map(str, (message, *details))))

    def payload(self, node):
        return decode_payload(self.memory.text(keys.payload(node.run.id, node.id)))[0]

    def is_marked(self, node):
        return self.memory.text(keys.marked(node.run.id, node.id)) is not None

    def result(self, node):
        """What its own body has returned."""
        text = None if node.is_replaced else self.memory.text(keys.result(node.run.id, node.id))
        return json.loads(text[1:]) if text and node.role else decode(text)

    def read_result(self, node):
        """Reads it as a user's call would, but with no faults."""
        world, known = World(self.program.settings, None, {}), {}
        while True:
            try:
                return self.program.full.plain(results.result_of(Draft(world, known, 0, ""), node))
            except Missing as missing:
                reply = self.memory.apply(Transaction(reads=missing.questions), self.world.now)
                known.update(zip(missing.questions, reply.values, strict=True))

    def body_started(self, attempt):
        execution = self.by_token.get(attempt.token) or Execution(0, set(), started=True)
        self.check(
            not execution.started, "a body started with no claim of its own:", attempt.node.id
        )
        execution.started = True
        self.world.tally["bodies"] += 1
        return execution

    def step_started(self, attempt, name):
        finished = self.by_token[attempt.token].finished_steps
        self.check(name not in finished, "a finished step ran again:", name)
        self.check(attempt.node.undoing == name.startswith("undo"), "a step out of turn:", name)
        self.world.tally["steps"] += 1

    def noticed(self, notice):
        self.check(notice.signal != "keeper_error", notice)
        if notice.signal == "run_finished":
            run_id = notice.details["run_id"]
            self._announced[run_id] += 1
            self.check(self._announced[run_id] <= self._finishes[run_id], "a false", notice)

    def committed(self, transaction):
        runs, nodes = [], []
        for (key, name), text in transaction.cells.items():
            if name == "record" and key.startswith("run:"):
                runs.append(self._load_run(key[4:], text))
            elif key.startswith("plan:") and not name:
                self.world.tally["half-stored plans"] += not text and key not in self._kept_plans
                self._kept_plans |= {key} if text == "kept" else set()
        for (key, name), text in transaction.cells.items():
            if key.startswith("nodes:") and (view := self.runs.get(key[6:])):
                part, _, node_id = name.partition("|")
                if not part:
                    nodes.append((view, *self._load_node(view, node_id, text)))
                # A late try may write a step's cell once more, with the same text.
                elif part.startswith("step:") and (name, text) not in view.step_cells:
                    view.step_cells.add((name, text))
                    self._load_step(view, node_id, part.split(":")[1], text)
        for view, before, node in nodes:
            self._node_changed(view, before, node)
        # Runs that one commit starts are in the order of the list of all runs.
        runs.sort(key=lambda pair: self.memory.score(Member(keys.index(), pair[0].record.id)) or 0)
        # Delayed ones that were due come before them.
        runs.sort(key=lambda pair: (pair[1] and pair[1].arrival and pair[1].due) or math.inf)
        for view, before in runs:
            self._run_changed(view, before)
        for view in {id(view): view for view, *_ in runs + nodes}.values():
            self._check_counts(view)
        self.paused = set(self.memory.sets.get(keys.PAUSED, ()))

    def _load_run(self, run_id, text):
        record = RunRecord.unpack(text)
        runnable = self.program.runnables.get(record.flow)
        shape_of = Shape.canvas if record.plan else Shape.single
        record.id, record.shape = run_id, runnable.shape if runnable else shape_of(record.flow)
        view = self.runs.get(run_id)
        reborn = view and view.record.deleting and not record.deleting
        if view is None or view.record.nonce != record.nonce or reborn:
            self.check((run_id, record.nonce) not in self._started, "started twice:", run_id)
            self._started.add((run_id, record.nonce))
            self.check(view is None or view.record.deleting, "a run was overwritten:", run_id)
            self.world.tally["runs"] += 1
            return self._new_view(record), None
        before, view.record = view.record, record
        if record.restarts != before.restarts:
            view = self._new_view(record, resumed_at=view.resumed_at, began_at=self.world.now)
        view.was_aborted |= bool(record.abort)
        for node in view.nodes.values():
            node.run = record
        return view, before

    def _new_view(self, record, **times):
        path = decode(self.memory.text(keys.run(record.id, "input")) or None)
        nodes = {node_id: NodeRecord().place(record, node_id) for node_id in record.shape.by_id}
        self.runs[record.id] = RunView(record, path, nodes, **times)
        return self.runs[record.id]

    def _load_node(self, view, node_id, text):
        before = view.nodes.pop(node_id, None)
        self._running.pop((view.record.id, node_id), None)
        if text is None:
            # A resume has discarded it.
            view.executions.pop(node_id, None)
            return before, None
        node = view.nodes[node_id] = NodeRecord.unpack(text)
        node.place(view.record, node_id)
        if node.state == "RUNNING":
            self._running[view.record.id, node_id] = node
        return before, node

    def _load_step(self, view, node_id, step_generation, text):
        name, kind, _ = json.loads(text.partition("\n")[0])
        # A timeout is final only once it has been stored with no epoch.
        kind = "timing out" if kind == "timed out" and not text.endswith("\n") else kind
        steps = view.steps[node_id, step_generation]
        earlier, _ = steps.get(name, (None, None))
        if earlier in outcomes.STEP_OVER:
            self.check(steps[name][1] == text, "a finished step was stored anew:", name)
        steps[name] = kind, text

    def _node_changed(self, view, before, node):
        if node is None:
            return
        name = f"{view.record.id} {node.id}"
        if before and before.state == "RUNNING" and node.token != before.token:
            history = json.loads(self.memory.text(keys.history(node.run.id, node.id)) or "[]")
            endings = {number: outcome for number, outcome, *_ in history}
            given_up = endings.get(before.attempts) in ("lost", "timed out", "cancelled")
            self.by_token[before.token].given_up = given_up
        if node.state == "RUNNING" and node.token != (before and before.token):
            self._claimed(view, node, name)
        view.was_aborted |= bool(node.own_abort)
        self.canvases.node_changed(view, before, node, name)
        is_ours = node.kind == "task" and node.task in (*TASKS, *PARTS, "work")
        if (
            node.work_done
            and is_ours
            and not ((before and before.work_done) or self.is_marked(node))
        ):
            holder = self.by_token.get(before and before.token)
            self.check(holder and holder.result == self.result(node), "a stale result in", name)
        if outcomes.is_orphaned(node) and not (before and before.finished):
            outcomes.check_nobody_had_the_code(self, node, name)
        if node.resends > (before.resends if before else 0):
            self.world.tally["re-sends"] += 1
        if (fan_out := node.fan_out) and fan_out.max_parallel:
            flying = [n for n in view.children(view.nodes[fan_out.id]) if _is_in_flight(n)]
            self.check(len(flying) <= fan_out.max_parallel, "max_parallel is exceeded by", name)

    def _claimed(self, view, node, name):
        run, steps = view.record, view.steps[node.id, node.step_generation]
        finished = {step for step, (kind, _) in steps.items() if kind in outcomes.STEP_OVER}
        earlier = [e for e in view.executions[node.id] if e.epoch == run.epoch and e.started]
        root = run
        while root.parent:
            root = self.runs[root.parent[0]].record
        self.by_token[node.token] = execution = Execution(run.epoch, finished, root.epoch)
        view.executions[node.id].append(execution)
        undone = any(step.startswith("undo") for step in finished)
        self.check(node.undoing or not undone, "it goes on from steps that were undone:", name)
        if node.task in (*AT_MOST_ONCE, "part"):
            self.check(all(e.raised for e in earlier), "at-most-once, but claimed again:", name)
            doubtful = any(e.given_up and e.resumes == root.epoch for e in view.executions[node.id])
            self.check(not doubtful, "at-most-once, but restarted with no resume:", name)
        self.check(run.state == "RUNNING", "claimed in a run that is", run.state, name)
        self.check(node.task not in self.paused, "claimed while paused:", name)
        outcomes.check_start(self, view, node, name)
        self._check_caps(node, name)

    def _check_caps(self, node, name):
        plan, running = self.plan, list(self._running.values())
        same = [other for other in running if other.task == node.task]
        caps = {"capped": plan.concurrency, "rated": plan.concurrency}
        caps["sturdy"] = plan.concurrency + 1
        if node.task == "keyed":
            caps["keyed"] = plan.concurrency + 1
            lanes = Counter(lane_key(self.payload(other)[0]) for other in same)
            self.check(max(lanes.values()) <= plan.key_concurrency, "a key's cap is exceeded", name)
        elif node.task in plan.workflows:
            caps[node.task] = plan.workflows[node.task].options.get("concurrency")
        self.check(len(same) <= (caps.get(node.task) or len(same)), "a cap is exceeded by", name)
        most = self.program.settings.concurrency or len(running)
        self.check(len(running) <= most, "tsumugi_concurrency is exceeded by", name)
        if node.task == "rated":
            # A claim happens at some time between its decision and its commit.
            self._rated.append(node.claimed_at)
            limit, period = plan.rate
            recent = sum(at > self.world.now - period + 0.01 for at in self._rated)
            self.check(recent <= limit, "the rate is exceeded by", name)

    def _run_changed(self, view, before):
        run = view.record
        if before is None and run.scheduled_for and not run.parent:
            self.check(run.scheduled_for not in self._occurrences, "fired twice:", run.id)
            self.check(run.scheduled_for <= self.world.now + 0.01, "fired early:", run.id)
            self._occurrences.add(run.scheduled_for)
            self.world.tally["occurrences"] += 1
        fresh = before is None or before.epoch != run.epoch
        view.resumed_at = self.world.now if fresh else view.resumed_at
        if run.state == "RUNNING" and (fresh or before.state != "RUNNING"):
            self.canvases.run_began(view)
            if run.group:
                self._check_group(run)
        queue = self._queues[run.flow, run.group]
        if run.id in queue and not run.parked:
            queue.remove(run.id)
        elif run.parked and run.id not in queue:
            queue.append(run.id)
        if run.finished and (fresh or not before.finished):
            self._finishes[run.id] += 1
            self.world.tally[f"runs {run.state}"] += 1
            outcomes.check_end(self, view)
        elif run.is_restarting and not before.is_restarting:
            outcomes.check_end(self, view)

    def _check_group(self, run):
        queue = self._queues[run.flow, run.group]
        ahead = queue[: queue.index(run.id)] if run.id in queue else queue
        peers = [v.record for v in self.runs.values() if v.record.flow == run.flow]
        running = sum(peer.group == run.group and peer.state == "RUNNING" for peer in peers)
        self.check(running <= run.group_concurrency, "a group's cap is exceeded by", run.id)
        # Those that were let in together may begin in any order.
        taken = self.memory.sets.get(keys.lane(f"group:{run.flow}:{run.group}", "taken"), ())
        records = [self.runs[run_id].record for run_id in ahead]
        passed = [r.id for r in records if r.parked and not r.abort and r.ref.name not in taken]
        self.check(not passed, "a group was reordered:", run.id, "began before", passed)

    def _check_counts(self, view):
        if not view.record.deleting:
            stored = {
                s: int(self.memory.text(keys.count(view.record.id, s)) or 0) for s in NodeState
            }
            stored = {state: count for state, count in stored.items() if count}
            actual = dict(Counter(node.state for node in view.nodes.values()))
            self.check(stored == actual, "counts of", view.record.id, stored, "but nodes", actual)


def _is_in_flight(node):
    return node.state in ("QUEUED", "RUNNING") or (
        node.state == "WAITING" and not node.pending_state
    )
