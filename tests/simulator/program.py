"""A plan as real flows, workflows and tasks, whose bodies tell the monitor what they do."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from celery import Celery
from greenlet import getcurrent

from celery_tsumugi import Args, Backoff, FanOut, Rate, context
from celery_tsumugi.api.flow import Flow, Workflow
from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.codec.fan_outs import Uncollected
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.errors import EventTimeoutError, StepFailedError
from celery_tsumugi.model.options import NodeOptions, check_options
from tests.simulator import canvas_tasks
from tests.simulator.backend import FaultyBackend, Results
from tests.simulator.canvases import PARTS
from tests.simulator.plans import LEASE, TASKS


class PlannedError(Exception):
    pass


class _App(Celery):
    # A signature's options hold it, and it would differ from process to process.
    thread_oid = "simulator"


@cache
def _app(knows_flows):
    """Shared by all seeds, since making one takes longer than many a simulation."""
    backend = f"{FaultyBackend.__module__}:FaultyBackend"
    app = _App("simulator", set_as_current=False, broker="memory://", backend=backend)
    canvas_tasks.register(app)

    def task(path, given):
        return current_attempt.get().registry.program.task_body(path, given)

    def work(input):
        return current_attempt.get().registry.program.workflow_body(input, context().step)

    for name in TASKS:
        app.task(name=name, shared=False)(task)
    if knows_flows:
        app.task(name="work", shared=False)(work)
    return app


def lane_key(path):
    return str(len(path) % 2)


def plain(value):
    if not isinstance(value, FanOut):
        return value
    if isinstance(value, Uncollected):
        return [value.total, value.succeeded, value.failed, [], []]
    results = [[key, plain(result)] for key, result in value.results.items()]
    return [value.total, value.succeeded, value.failed, results, list(value.errors)]


class Program:
    def __init__(self, plan, settings, world):
        self.plan, self.settings, self.world = plan, settings, world
        self.monitor = None
        self.results = FaultyBackend.results = Results(world)
        # By path: what each execution was given.
        self.calls = defaultdict(list)
        self.full, self.bare = self._registry(True), self._registry(False)
        self.runnables = self.full.runnables
        self._add_flow("leaf")
        for name, workflow in plan.workflows.items():
            options = workflow.options | {"on_failure": plan.handlers.get(name)}
            self.full.add(Workflow(self.full, name, None, None, **options))
        self._add_flow("branch")
        self._add_flow("trunk")

    def target(self, name):
        canvases = self.plan.canvases
        if name in canvases.whole:
            return canvas_tasks.signature(self.full.app, canvases.whole[name])
        if name in canvases.bare:
            return self.full.task(canvases.bare[name].task)
        return self.runnables.get(name) or self.full.task(name)

    def input(self, name, path, given=()):
        if name in self.plan.canvases.whole:
            return Args()
        if name in self.plan.canvases.bare:
            return Args(name=self.plan.canvases.bare[name].name)
        return Args(path, list(given)) if name in TASKS else path

    def _registry(self, knows_flows):
        registry, plan = Registry(_app(knows_flows)), self.plan
        # So that a large canvas meets the engine's limit, and is not refused beforehand.
        registry.settings, registry.program = replace(self.settings, max_nodes=10**6), self
        performers = {
            "twice": {"guarantee": "at-most-once", "backoff": Backoff.exponential(0.5)},
            "again": {"backoff": Backoff.fixed(0)},
            "capped": {"concurrency": plan.concurrency},
            "keyed": {
                "concurrency_key": lane_key,
                "key_concurrency": plan.key_concurrency,
                "concurrency": plan.concurrency + 1,
                "backoff": lambda attempt: 0.2,
            },
            "rated": {"rate": Rate(*plan.rate), "concurrency": plan.concurrency},
            "sturdy": {"backoff": Backoff.fixed(0.2), "concurrency": plan.concurrency + 1},
        }
        for name, options in performers.items():
            checked = check_options(options | {"max_attempts": (TASKS | PARTS)[name]})
            registry.add_performer(registry.task(name), checked)
        return registry

    def _add_flow(self, name):
        def declare(f):
            handles = {}
            for node in self.plan.flows[name].nodes:
                handles[node.id] = self._declare(f, node, [handles[other] for other in node.after])
            if task := self.plan.handlers.get(name):
                f.on_failure("z", task, input=lambda i, d: Args(f"{i}/z", d.failure))
            return handles[node.id]

        self.full.add(Flow(self.full, declare, name, **self.plan.flows[name].options))

    def _declare(self, f, node, after):
        plan = self.plan

        def when(i, d):
            self._call_back(f"{i}/{node.id}")
            return plan.admits(f"{i}/{node.id}", [d.state(other).value for other in after])

        def input(i, d):
            self._call_back(f"{i}/{node.id}")
            if plan.has_bad_callback(path := f"{i}/{node.id}"):
                raise PlannedError("input")
            return self.input(node.target, path, (plain(d.get(n)) for n in after))

        def over(i, d):
            yield from plan.items(path := f"{i}/{node.id}")
            self._call_back(path)
            if plan.has_bad_callback(path):
                raise PlannedError("over")

        def item_input(item, i, d):
            path = f"{i}/{node.id}:{plan.key(node, item)}"
            return self.input(node.target, path)

        options = node.options | {"when": when if node.conditional else None}
        if node.target in plan.handlers:
            # A workflow with `on_failure` is a subflow wherever it stands.
            options = {k: v for k, v in options.items() if k not in NodeOptions.__annotations__}
        if after:
            options |= {"after": after, "trigger": node.trigger}
        if node.kind == "event":
            return f.wait_for_event(node.id, **options)
        target = self.target(node.target)
        if node.kind == "fan_out":
            key = partial(plan.key, node) if node.keyed else None
            return f.fan_out(node.id, target, over=over, input=item_input, key=key, **options)
        method = f.subflow if node.kind == "subflow" else f.node
        return method(node.id, target, input=input, **options)

    def _call_back(self, path):
        actor = getcurrent()
        is_keeper = actor is getattr(actor.host, "keeping", None)
        self.monitor.check(not is_keeper, "a keeper has called a callback of", path)
        if actor in getattr(actor.host, "held", ()) and self.plan.has_deadly_callback(path):
            self.world.tally["deadly callbacks"] += 1
            self.world.sleep(3 if self.plan.chance(path, "is slow") < 0.5 else 0)
            actor.host.kill_process(actor)
            self.world.sleep(0)

    def task_body(self, path, given):
        execution = self.monitor.body_started(current_attempt.get())
        self.calls[path].append(given)
        number = len(self.calls[path])
        self._spawn(path)
        self.take_time(path, number)
        if self.plan.fails(path, number):
            execution.raised = True
            raise PlannedError(path)
        execution.result = f"{path}#{number}"
        return execution.result

    def _spawn(self, path):
        for key, task in self.plan.spawns(path).items():
            target = task if task in TASKS else self.target(task)
            context().spawn(key, target, self.input(task, f"{path}:{key}"))

    def take_time(self, path, number):
        self.world.hazard_in_body(path)
        chance = self.plan.chance(path, "takes", number)
        if chance < 0.1:
            self.world.sleep(0.3)
            context().heartbeat(number)
            context().log("half way")
        self.world.sleep(0.002 if chance < 0.7 else 0.4 if chance < 0.99 else 1.5 * LEASE)

    def workflow_body(self, path, step):
        execution = self.monitor.body_started(current_attempt.get())
        try:
            for number, (kind, argument) in enumerate(self.plan.workflows["work"].steps):
                self._step(step, path, f"{kind}{number}", kind, argument)
        except (PlannedError, StepFailedError):
            execution.raised = True
            raise
        execution.result = f"{path}#{current_attempt.get().token}"
        return execution.result

    def _step(self, step, path, name, kind, argument):
        effect = partial(self._effect, path)
        if kind in ("do", "flaky"):
            step.do(name, effect, name, may_fail=kind == "flaky")
        elif kind == "caught":
            try:
                step.do(name, effect, name, may_fail=True)
            except PlannedError:
                step.do(f"{name}-else", effect, f"{name}-else")
        elif kind == "nested":
            step.do(name, lambda: step.do("inner", effect, f"{name}|inner", may_fail=True))
        elif kind == "parallel":
            branches = {f"{name}{n}": partial(effect, f"{name}{n}", may_fail=True) for n in "xy"}
            step.parallel(branches | {f"{name}z": partial(step.wait, "nap", 0.2)})
        elif kind == "sleep":
            step.wait(name, argument)
        elif kind == "event":
            with suppress(EventTimeoutError):
                step.wait_for_event(name, argument)
        elif kind == "undo":
            step.on_abort(name, effect, name)
        else:
            given = self.input(argument, f"{path}:{name}")
            given = given if isinstance(given, Args) else Args(given)
            step.do(name, self.target(argument), *given.args, **given.kwargs)

    def _effect(self, path, name, may_fail=False):
        self.monitor.step_started(current_attempt.get(), name)
        calls = self.calls[f"{path}|{name}"]
        calls.append(None)
        number = len(calls)
        self.take_time(f"{path}|{name}", number)
        if may_fail and self.plan.chance(path, name, number) < 0.35:
            raise PlannedError(name)
        return number
