"""A faulty store, a faulty broker, and workers made of the real delivery, keeper and renewer."""

import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

from greenlet import getcurrent

from celery_tsumugi import compat
from celery_tsumugi.body import execution
from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.broker import backend_states, local_messages, message_format
from celery_tsumugi.engine.cluster import deaths
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model import keys
from celery_tsumugi.model.messages import UNKNOWN, Declined, Message, Postponed, Receipt
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Lost
from celery_tsumugi.model.records import WorkerLease
from celery_tsumugi.model.transaction import Range
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.core import Publisher, Scheduler
from celery_tsumugi.store.memory import MemoryStore
from celery_tsumugi.worker import wrapper
from celery_tsumugi.worker.advance import advance
from celery_tsumugi.worker.executor import Delivery
from celery_tsumugi.worker.keeper import Keeper
from celery_tsumugi.worker.pool import WORKER_INFO, PoolSession, WorkerInfo
from celery_tsumugi.worker.pool_monitor import store_saved_result
from celery_tsumugi.worker.renewer import Renewer
from celery_tsumugi.worker.scratchpads import Scratchpad, Scratchpads
from tests.simulator.plans import LEASE, TASKS
from tests.simulator.supervision import Supervisor
from tests.simulator.world import Host

_FIRST_TIMER = Range(keys.TIMERS, 1)
_LOST = Lost("its process was lost")


class FaultyStore:
    def __init__(self, world):
        self.world = world
        self.memory = MemoryStore(world.clock)
        self.down_until = 0.0
        self.observers = []

    def transact(self, transaction):
        world = self.world
        world.hazard()
        if world.now < self.down_until or world.strikes("lost_call"):
            raise StoreUnavailableError("the request was lost")
        if world.strikes("late_call"):
            world.spawn(Host(), partial(self._apply, transaction), world.random.random() / 8)
            raise StoreUnavailableError("the request timed out, and is still on its way")
        reply = self._apply(transaction)
        world.hazard()
        if world.now < self.down_until or world.strikes("lost_call"):
            raise StoreUnavailableError("the reply was lost")
        return reply

    def _apply(self, transaction):
        reply = self.memory.apply(transaction, self.world.now)
        self.world.tally["store calls"] += 1
        if reply.committed and transaction.writes:
            for observe in self.observers:
                observe(transaction)
        return reply

    @property
    def next_timer(self):
        return next((at for _, at in self.memory.range(_FIRST_TIMER)), math.inf)


class FaultyBroker(Publisher):
    def __init__(self, world, registry):
        self.world, self.registry = world, registry
        self.queues = defaultdict(list)
        self.consumers = []
        self.down_until = 0.0

    def send(self, messages, has_time=lambda: True):
        receipts, leaving = [], []
        for message in messages:
            if not has_time():
                self.world.tally["postponed messages"] += 1
                receipts.append(Receipt(message, Postponed()))
            elif self.world.strikes("decline"):
                receipts.append(Receipt(message, Declined("declined to send it")))
            else:
                leaving.append(message)
        if all(self._publish(message.queue, message) for message in leaving):
            return receipts
        return receipts + [Receipt(message, None) for message in leaving]

    def keep(self, message):
        self.world.hazard()
        if self.world.strikes("decline"):
            return None
        kept = local_messages.without_broker(message)
        kept.request["delivery_info"] = {"exchange": "", "routing_key": message.queue}
        return kept

    def advance(self, refs, queue=None):
        self._publish(queue or "celery", {"timers": [ref.name for ref in refs]})

    def send_probe(self, queue, sent_at):
        self._publish(queue, {"probe": (queue, sent_at)})

    def write_to_backend(self, writes):
        return backend_states.write(self.registry, writes)

    def backlog(self, queue):
        self.world.hazard()
        if self.world.now < self.down_until:
            return None
        return UNKNOWN if self.world.strikes("uncounted") else len(self.queues[queue])

    def _publish(self, queue, message):
        world = self.world
        world.hazard()
        if world.now < self.down_until:
            return False
        if not world.strikes("drop"):
            self.put(queue, message)
        if world.strikes("double"):
            self.put_later(queue, message)
        world.hazard()
        return True

    def put(self, queue, message):
        waiting, rng = self.queues[queue], self.world.random
        jumps = waiting and self.world.strikes("reorder")
        waiting.insert(rng.randrange(len(waiting)) if jumps else len(waiting), message)
        for actor in self.consumers:
            self.world.rouse(actor, self.world.now + rng.random() / 500)

    def put_later(self, queue, message):
        delay = self.world.random.choice([0, 0.01, 1, 2 * LEASE])
        self.world.spawn(Host(), partial(self.put, queue, message), delay)

    def take(self, queues):
        while True:
            outage = self.down_until - self.world.now
            ready = [queue for queue in queues if self.queues[queue]]
            if ready and outage <= 0:
                queue = self.world.random.choice(ready)
                return queue, self.queues[queue].pop(0)
            self.world.rest(outage + 0.001 if outage > 0 else 1e6)


class Cluster:
    def __init__(self, world, program):
        self.world, self.program = world, program
        self.store, self.broker = FaultyStore(world), FaultyBroker(world, program.bare)
        self.results = program.results
        self.workers = []
        # When a node last changed its state, or had the bad luck to meet the wrong worker.
        self.moved_at = world.now
        self.store.observers.append(self._rouse_keepers)

    def runtime(self, knows_flows=True):
        return Process(self.program.full if knows_flows else self.program.bare, self)

    def _rouse_keepers(self, transaction):
        """Saves their polling, which would be most of the work."""
        next_timer = self.store.next_timer
        for worker in self.workers:
            due = self.world.now if worker.has_mail else next_timer
            self.world.rouse(worker.keeping, due + worker.poll_delay)


class Process(Runtime):
    def __init__(self, registry, cluster):
        super().__init__(registry)
        self.cluster = cluster

    def _open(self):
        cluster, world = self.cluster, self.cluster.world
        parts = cluster.store, cluster.broker, self.definitions, cluster.program.settings
        announce = cluster.program.monitor.noticed
        return Scheduler(*parts, announce, world.clock, world.sleep, world.nonce)


class Worker(Host):
    """Like a prefork worker: a main process with two threads, and a pool."""

    def __init__(self, cluster, knows_flows, queues, slots):
        self.cluster, self.world = cluster, cluster.world
        self.knows_flows, self.queues, self.slots = knows_flows, queues, slots
        self.boot = self.world.nonce()
        self.poll_delay = self.world.random.random() / 10
        self.capacity = self.world.random.randint(0, 1)
        self.held = {}
        self.advancing = {}
        # As on the prefork pool, or as on the others.
        self.scratchpads = Scratchpads(slots) if self.world.random.random() < 0.7 else None
        self.is_automatic = self.world.random.random() < 0.6
        self.slots_of = {}
        self.pads = {}
        self.supervisor = Supervisor(self)
        runtime = cluster.runtime(knows_flows)
        self.renewer = Renewer(runtime, self.boot, self._worker_lease)
        self.keeper = Keeper(
            runtime.scheduler,
            self.boot,
            self.boot,
            lambda: self.renewer.confidence,
            self,
            self.scratchpads,
            self.supervisor,
        )
        self.keeping = self.world.spawn(self, self._keep, 0.01)
        self.actors = [self.keeping, self.world.spawn(self, self._renew)]
        for slot in range(slots):
            self._fork(slot)
        cluster.workers.append(self)

    @property
    def has_mail(self):
        inbox = self.cluster.store.memory.sets.get(keys.inbox(self.boot))
        return bool(self.keeper._reports or self.supervisor.rules or inbox)

    def submit(self, topic, job):
        """Stands in for the keeper's background threads."""

        def work():
            job()
            self.actors.remove(getcurrent())
            self.world.rouse(self.keeping, self.world.now)

        self.actors.append(self.world.spawn(self, work, self.world.random.random() / 500))
        return True

    def add_threads(self):
        pass

    def crash(self, actor):
        if actor in self.held and self.world.random.random() < 0.5:
            self.kill_process(actor)
            return
        for each in list(self.actors):
            self._bury(each)
        self.cluster.workers.remove(self)
        reboot = partial(Worker, self.cluster, self.knows_flows, self.queues, self.slots)
        self.world.spawn(Host(), reboot, self.world.random.choice([0.1, 3, 1.5 * LEASE]))

    def kill_process(self, actor, outcome=_LOST):
        self._report_death(actor, outcome)
        self._bury(actor)
        self._fork(self.slots_of[actor])

    def _bury(self, actor):
        actor.alive = False
        self.actors.remove(actor)
        if actor in self.cluster.broker.consumers:
            self.cluster.broker.consumers.remove(actor)
        # With `acks_late`, the message comes back.
        if (held := self.held.pop(actor, None)) and self.world.random.random() < 0.5:
            self.cluster.broker.put_later(*held)

    def _fork(self, slot):
        self.actors.append(self.world.spawn(self, self._consume, 0.02))
        self.slots_of[self.actors[-1]] = slot
        self.cluster.broker.consumers.append(self.actors[-1])

    def _report_death(self, actor, outcome):
        entries = getattr(self.held[actor][1], "entries", ())
        dispatch_id = entries[0].dispatch_id if entries else self.advancing.get(actor)
        death = deaths.Death(self.boot, dispatch_id, actor.pid, outcome, entries)
        pad = self.pads[actor]
        pad.body_began[0] = 0
        if hand := pad.hand.take():
            death = death._replace(claimed=hand.claimed, held=hand.entries)
            if self.scratchpads and outcome is _LOST:
                death = death._replace(last_token=hand.token or None)
        if note := pad.note.take():
            if note.token:
                self.world.tally["results saved from a scratchpad"] += 1
                self.keeper.report(partial(store_saved_result, note))
            else:
                death = death._replace(calling=note.ref)
        self.keeper.report(partial(deaths.report, death=death))
        self.world.rouse(self.keeping, self.world.now)

    def _worker_lease(self):
        messages = [message for _, message in self.held.values() if isinstance(message, Message)]
        dispatch_ids = {entry.dispatch_id for message in messages for entry in message.entries}
        dispatch_ids |= {
            dispatch_id for actor, dispatch_id in self.advancing.items() if actor in self.held
        }
        return WorkerLease(
            capacity=self.capacity, queues=self.queues, dispatch_ids=sorted(dispatch_ids)
        )

    def _renew(self):
        while True:
            self.renewer.renew()
            self.world.sleep(0.5 if self.renewer._failing else LEASE / 4)

    def _keep(self):
        world, store = self.world, self.cluster.store
        while True:
            if not (self.has_mail or self.keeper._timers.work or store.next_timer <= world.now):
                world.rest(min(store.next_timer - world.now, 1e6) + self.poll_delay)
                continue
            try:
                self.keeper._turn()
            except StoreUnavailableError:
                world.sleep(0.5)

    def _consume(self):
        runtime, actor = self.cluster.runtime(self.knows_flows), getcurrent()
        scratchpad = self.pads[actor] = (
            self.scratchpads.own(actor.pid, self.slots_of[actor])
            if self.scratchpads
            else Scratchpad.for_one_message()
        )
        while True:
            _, message = self.held[actor] = self.cluster.broker.take(self.queues)
            if isinstance(message, Message):
                self.supervisor.watch(actor, message)
                self._deliver(runtime, message, scratchpad)
            else:
                self.advancing[actor] = dispatch_id = self.world.nonce()
                session = PoolSession(runtime, WorkerInfo(self.boot, 0, self.queues), scratchpad)
                session.world.holder = Holder(self.boot, dispatch_id, actor.pid)
                advance(session, **message)
                del self.advancing[actor]
            del self.held[actor]

    def _deliver(self, runtime, message, scratchpad):
        # Celery throws away a message whose task it does not know.
        if task := runtime.registry.task(message.task):
            limits = self.world.random.choice([1, 600, *[None] * 18]), None
            abilities = self.world.random.random() < 0.95, self.is_automatic, False
            worker_info = WorkerInfo(self.boot, 0, self.queues, *abilities, limits, limits)
            request = {"task": message.task, "hostname": self.boot, WORKER_INFO: worker_info}
            request["delivery_info"] = {"exchange": "", "routing_key": message.queue}
            request |= backend_states.request_fields(message.options or {})
            request["ignore_result"] = True
            tracer_of = partial(_tracer_of, self.world, message)
            envelope = message_format.envelope(message.entries)
            Delivery(runtime, tracer_of, task, message.task_id, envelope, request, scratchpad).run()
        else:
            self.world.tally["messages for unknown tasks"] += 1
            self.cluster.moved_at = self.world.now


def _tracer_of(world, message, task):
    """Celery's own would take most of the time, so only the tasks of canvases get it."""

    def trace(task_id, args, kwargs, request):
        attempt = current_attempt.get()
        if task_id != message.task_id:
            batched = attempt.node.id in [entry.node_id for entry in message.entries[1:]]
            world.tally["batched" if batched else "carried alone"] += 1
            claimed_at, actor = attempt.node.claimed_at, getcurrent()
            world.tally["claimed together"] += claimed_at == getattr(actor, "claimed_at", None)
        getcurrent().claimed_at = attempt.node.claimed_at
        result = SimpleNamespace(info=None)
        if task.name in (*TASKS, "work"):
            task.push_request()
            try:
                execution.call(attempt, partial(task.run, *args, **kwargs))
            except Exception:
                if attempt.outcome is None:
                    raise
            finally:
                task.pop_request()
        else:
            wrapper.patch(task)
            result = compat.tracer_of(task)(task_id, args, kwargs, request)
        getcurrent().doomed = world.strikes("crash_after_body")
        return result

    return trace
