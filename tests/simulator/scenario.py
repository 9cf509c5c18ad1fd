"""One seed: users start, cancel and resume runs in a storm; then all must end and be swept."""

from contextlib import nullcontext, suppress
from functools import partial
from hashlib import blake2b

from greenlet import getcurrent

from celery_tsumugi.api import starting
from celery_tsumugi.api.run import Run
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.errors import InvalidStateError, ResultExpiredError, StoreUnavailableError
from celery_tsumugi.model import keys
from celery_tsumugi.model.settings import Settings
from tests.simulator.cluster import Cluster, Worker
from tests.simulator.monitor import Monitor
from tests.simulator.plans import LEASE, TASKS, Plan
from tests.simulator.program import Program
from tests.simulator.stubs import stubbed
from tests.simulator.world import EPOCH, Faults, Host, World

# Once the faults have stopped, no run may stand still for longer.
_PATIENCE = 14 * LEASE
_LASTING = ("worker:", keys.WORKERS, keys.TIMERS, keys.CAPACITY.key, "served", "markers")


class Stage:
    """A cluster that runs a plan under the monitor's eyes."""

    program_class = Program

    def __init__(self, plan, world, **settings):
        self.plan, self.world, self.random = plan, world, world.random
        concurrency = self.random.choice([None, None, None, 1, 3])
        settings = Settings(lease=LEASE, concurrency=concurrency, **settings)
        self.program = self.program_class(plan, settings, world)
        self.cluster = Cluster(world, self.program)
        self.memory = self.cluster.store.memory
        self.monitor = self.program.monitor = Monitor(world, self.program, self.memory)
        self.history = blake2b(digest_size=8)
        self.cluster.store.observers += [self.monitor.committed, self._note]

    def boot(self):
        Worker(self.cluster, True, ["celery", "remote"], self.random.randint(1, 3))
        for _ in range(self.random.choice([0, 1, 1, 2, 2])):
            knows_flows = self.random.random() < 0.5
            queues = self.random.choice([["remote"], ["celery", "remote"]])
            Worker(self.cluster, knows_flows, queues, self.random.randint(1, 2))

    def start(self, name, path, **options):
        runtime, target = self.cluster.runtime(), self.program.target(name)
        value = self.program.input(name, path)
        return starting.prepare(runtime, target, value, {"id": path, **options})()

    def live(self):
        return [view for view in self.monitor.runs.values() if not view.record.finished]

    def settle(self, meanwhile=lambda: None):
        self.cluster.moved_at = self.world.now
        while live := self.live():
            if self.world.now > self.cluster.moved_at + _PATIENCE:
                nodes = {
                    f"{view.record.id} {node.id}": node.pack()
                    for view in live
                    for node in view.nodes.values()
                    if not node.finished
                }
                self.world.fail(f"runs hang: {[view.record.id for view in live]}, at {nodes}")
            meanwhile()
            self.world.sleep(1)

    def _note(self, transaction):
        self.history.update(repr((self.world.now, *transaction.cells.values())).encode())
        if any(cell.field.startswith("#") for cell in transaction.counters):
            self.cluster.moved_at = self.world.now


class Storm(Stage):
    plan_class = Plan
    # Those that it needs besides the usual ones.
    stubs = nullcontext

    def __init__(self, seed, world):
        rng = world.random
        super().__init__(
            self.plan_class(seed, timeless=False),
            world,
            keep_finished=rng.choice([0, 4, 2 * LEASE]),
            keep_failed=rng.choice([1, 2 * LEASE]),
            cancel_grace=rng.choice([None, None, 1]),
            max_nodes=rng.choice([8, 25, *[1_000_000] * 10]),
        )
        self.length = rng.choice([4, 15, 40])
        self._users = []

    def direct(self):
        world, rng = self.world, self.random
        self.boot()
        if rng.random() < 0.9:
            world.tally["seeds with faults"] += 1
            world.faults = Faults.draw(rng)
            for name in "store", "broker", "results":
                if rng.random() < 0.2:
                    self._at(rng.uniform(0, self.length), partial(self._outage, name))
        self._plan_users()
        world.sleep(self.length)
        world.faults = Faults()
        while any(actor.alive and not actor.dead for actor in self._users):
            world.sleep(0.5)
        world.sleep(max(0, self.cluster.store.down_until - world.now) + 0.2)
        for task in sorted(self.monitor.paused):
            self._pause(task, False)
        for name in self._schedulable:
            if self.memory.exists(keys.schedules(name)):
                self._with_runtime(name).remove_schedule("tick")
        self.settle(self._answer)
        self._await_sweep()

    def _targets(self):
        rng = self.random
        names = ["trunk", "trunk", "trunk", "branch", "work", "work", rng.choice(list(TASKS))]
        if canvas_names := self.plan.canvas_names:
            names += ["canvas0"] * 6 + [rng.choice(canvas_names)]
            if rng.random() < 0.3:
                self._at(self._soon(), self._start_and_be_struck)
        return names

    def _plan_users(self):
        rng, at, names = self.random, self._at, self._targets()
        name = rng.choice(names)
        for number in range(rng.randint(2, 4)):
            name = name if rng.random() < 0.6 else rng.choice(names)
            choices = {"group": "g", "priority": 2, "delay": 1.5, "deadline": rng.choice([0.3, 4])}
            options = {key: value for key, value in choices.items() if rng.random() < 0.15}
            if name in self.plan.canvases.whole and rng.random() < 0.3:
                options |= self.plan.node_options(rng, "once")
            for _ in range(rng.choice([1, 1, 1, 2])):
                at(self._soon(), partial(self.start, name, f"r{number}", **options))
        for _ in range(rng.choice([0, 0, 1, 2])):
            at(self._soon(), self._cancel)
        if rng.random() < 0.25:
            at(self._soon(), self._terminate)
        for _ in range(rng.choice([0, 3, 8])):
            at(rng.uniform(0, self.length), self._resume)
        for _ in range(2):
            at(self._soon(), self._answer)
        if rng.random() < 0.15:
            task = rng.choice([*TASKS, "work"])
            for paused in True, False, True:
                at(self._soon(), partial(self._pause, task, paused))
        self._schedulable = [rng.choice(["leaf", "work"])]
        if rng.random() < 0.12:
            for _ in range(2):
                at(self._soon(), partial(self._schedule, rng.random() < 0.5))

    def _start_and_be_struck(self):
        """The caller dies or freezes, most likely between two pieces of its plan."""
        caller, world = getcurrent(), self.world

        def strike():
            if self.random.random() < 0.5:
                caller.host.crash(caller)
            else:
                caller.host.frozen_until = world.now + self.random.choice([3, 4, 5]) * LEASE

        world.spawn(Host(), strike, self.random.random() / 70)
        self.start("canvas0", "struck")

    def _soon(self):
        return self.length * self.random.random() ** 3

    def _at(self, delay, action):
        def act():
            with suppress(StoreUnavailableError, InvalidStateError, ResultExpiredError):
                action()

        self._users.append(self.world.spawn(Host(), act, delay))

    def _outage(self, name):
        self.world.tally[f"{name} outages"] += 1
        seconds = self.random.choice([0.5, 4, 1.5 * LEASE])
        getattr(self.cluster, name).down_until = self.world.now + seconds

    def _handle(self, view):
        return Run(self.cluster.runtime(self.random.random() < 0.7), view.record)

    def _cancel(self):
        if live := self.live():
            self._handle(self.random.choice(live)).cancel(self.random.choice([None, None, 0, 1]))
            self.world.tally["cancels"] += 1

    def _terminate(self):
        """Waits a little for a run with a body to kill."""
        for _ in range(30):
            self.world.sleep(0.1)
            for view in self.live():
                if any(node.state == "RUNNING" for node in view.nodes.values()):
                    self._handle(view).cancel(terminate=True)
                    return

    def _resume(self):
        views = [v for v in self.monitor.runs.values() if v.record.finished and not v.record.parent]
        if views:
            view = self.random.choice(views)
            plain = view.record.state == "FAILED" and self.random.random() < 0.6
            node_id = None if plain else self.random.choice(list(view.record.shape.by_id))
            self._handle(view).resume(node_id)
            self.world.tally["resumes"] += 1

    def _answer(self):
        """Gives the nodes what they wait for."""
        for view in self.live():
            for name in sorted({n for node in view.nodes.values() for n in node.awaits_events}):
                if self.memory.text(keys.event(view.record.id, name)) is None:
                    with suppress(InvalidStateError, ResultExpiredError):
                        self._handle(view).send(name, "sent")

    def _pause(self, task, paused):
        rule = lanes.begin_pause if paused else partial(lanes.end_pause, if_revision=None)
        self.cluster.runtime().change(partial(rule, task=task))

    def _with_runtime(self, name):
        runnable = self.program.runnables[name]
        runnable.runtime = self.cluster.runtime
        return runnable

    def _schedule(self, skip):
        self._with_runtime(self._schedulable[0]).upsert_schedule(
            "tick", cron="*/4 * * * * *", input="tick", tz="UTC", skip_if_running=skip
        )

    def _await_sweep(self):
        give_up = self.world.now + _PATIENCE
        while left := self._leftovers():
            if self.world.now > give_up:
                self.world.fail(f"these leak: {left}")
            self.world.sleep(1)

    def _leftovers(self):
        memory, boots = self.memory, {worker.boot for worker in self.cluster.workers}
        left = [key for key in (*memory.cells, *memory.sets) if not key.startswith(_LASTING)]
        left += [name for name in memory.sets.get(keys.TIMERS, ()) if name[8:] not in boots]
        left += [key for key in memory.cells if key.startswith("worker:") and key[7:] not in boots]
        capacity = sum(worker.capacity for worker in self.cluster.workers)
        if not left and int(memory.text(keys.CAPACITY) or 0) != capacity:
            left.append("capacity")
        return left


def simulate(seed, observer=None, scenario=Storm):
    """Raises `Violation`. Gives the tally, and a digest of every commit and its time."""
    world = World(seed)
    with stubbed(world), scenario.stubs(world):
        storm = scenario(seed, world)
        if observer:
            storm.cluster.store.observers.insert(0, partial(observer, world))
        world.run(storm.direct)
    world.tally["simulated seconds"] = round(world.now - EPOCH)
    return world.tally, storm.history.hexdigest()
