"""The real scheduler and engine on any store, with a stubbed clock and a broker in a list.

Nothing moves unless the test moves it, so a race is written as an order of calls.
"""

import os
from dataclasses import dataclass
from functools import partial
from random import Random

from celery import Celery

from celery_tsumugi import Args, Tsumugi, eager
from celery_tsumugi.broker import local_messages, message_format
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition import binding
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.nodes import attempts, claims
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Postponed, Receipt
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Raised, Succeeded
from celery_tsumugi.model.records import NodeRecord, WorkerLease
from celery_tsumugi.model.transaction import Range, Transaction
from celery_tsumugi.runtime import Runtime, announce
from celery_tsumugi.scheduler.core import Publisher, Scheduler
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.scheduler.timers import Timers
from celery_tsumugi.worker.executor import Delivery
from celery_tsumugi.worker.pool import WORKER_INFO, WorkerInfo
from celery_tsumugi.worker.scratchpads import Scratchpad

NEW_YEAR = 1_767_225_600.0


class Clock:
    def __init__(self):
        self.now = NEW_YEAR

    def __call__(self):
        return self.now


class ClockedStore:
    """No store reads its own clock other than to report it, so any store can be given ours."""

    def __init__(self, store, clock):
        self.inner = store
        self.clock = clock
        self.calls = []
        self._chance = Random(0)

    def nonce(self):
        """Seeded, because the jitter of a backoff comes from it."""
        return self._chance.randbytes(8).hex()

    def transact(self, transaction):
        self.calls.append(transaction)
        return self.inner.transact(transaction)._replace(now=self.clock())

    def __getattr__(self, name):
        return getattr(self.inner, name)


class ListBroker(Publisher):
    def __init__(self):
        self.messages = []
        self.sent = []
        self.kept = []
        self.refs = []
        self.probes = []
        self.events = []

    def send(self, messages, has_time=lambda: True):
        if not has_time():
            return [Receipt(message, Postponed()) for message in messages]
        self.messages += messages
        self.sent += messages
        return []

    def keep(self, message):
        self.kept.append(message)
        kept = local_messages.without_broker(message)
        kept.request["delivery_info"] = {"exchange": "", "routing_key": message.queue}
        return kept

    def advance(self, refs, queue=None):
        self.refs += refs

    def send_probe(self, queue, sent_at):
        self.probes.append((queue, sent_at))

    def send_event(self, kind, hostname, fields):
        self.events.append((kind, fields["uuid"]))

    def backlog(self, queue):
        return sum(message.queue == queue for message in self.messages)


class RigRuntime(Runtime):
    def __init__(self, registry, store, broker):
        super().__init__(registry)
        self.parts = store, broker

    def _open(self):
        store, broker = self.parts
        parts = store, broker, self.definitions, self.registry.settings, announce
        return Scheduler(*parts, store.clock, nonce=store.nonce)


@dataclass
class Claimed:
    """An attempt whose body the test plays."""

    rig: "Rig"
    node: NodeRecord

    def report(self, outcome):
        node = self.node
        self.rig.commit(lambda d: attempts.report(d, node.run.id, node.id, node.token, outcome))

    def succeed(self, value=None, spawn=()):
        """``spawn`` holds ``(id, task, input)``."""
        children = [binding.child_job(self.rig.runtime.registry, *child, {}) for child in spawn]
        self.report(Succeeded(encode(value, 2**30, "the result"), children))

    def fail(self, message="boom"):
        self.report(Raised(Failure(message, "RuntimeError")))


class Rig:
    """One worker and one producer. `twin` makes another, with code of its own."""

    def __init__(self, store, broker=None, boot="first", **settings):
        self.store, self.clock, self.boot = store, store.clock, boot
        self.broker = broker or ListBroker()
        self.app = Celery("rig", set_as_current=False, broker="memory://")
        self.app.conf.update({f"tsumugi_{name}": value for name, value in settings.items()})
        self.tsumugi = Tsumugi(self.app)
        self.runtime = RigRuntime(self.tsumugi._registry, store, self.broker)
        self.tsumugi._cluster = self.runtime
        self.flow, self.workflow = self.tsumugi.flow, self.tsumugi.workflow
        self.calls = []
        # What this worker says that it holds, and consumes.
        self.dispatch_ids = set()
        self.queues = ["celery"]
        self.keeper_errors = None
        # A real worker learns which tasks are short, and then carries their nodes.
        self.is_automatic = self.has_events = False
        # As in a forked pool. None is as in a spawned one.
        self.scratchpad = Scratchpad(memoryview(bytearray(2**16)), os.getpid())

        @self.task
        def echo(value=None):
            self.calls.append(value)
            return value

        @self.task
        def boom(message="boom"):
            self.calls.append(message)
            raise RuntimeError(message)

        self.echo, self.boom = echo, boom

    def twin(self, boot="second", **settings):
        return Rig(self.store, self.broker, boot, **settings)

    def configure(self, **settings):
        """Before first use."""
        self.app.conf.update({f"tsumugi_{name}": value for name, value in settings.items()})

    def task(self, function=None, **options):
        if function is None:
            return partial(self.task, **options)
        return self.app.task(**{"name": function.__name__, "shared": False, **options})(function)

    def performer(self, function=None, **options):
        if function is None:
            return partial(self.performer, **options)
        return self.tsumugi.performer(**options)(self.task(function))

    def start(self, task, *args, **options):
        return self.tsumugi.start(task, Args(*args), **options)

    def commit(self, rule):
        session = self.pool_session()
        value = session.commit(rule)
        session.follow_up()
        return value

    def pool_session(self):
        return Session(self.runtime.scheduler, holder=Holder(self.boot, "advance", os.getpid()))

    @property
    def queued(self):
        """The node ids in the broker."""
        return [entry.node_id for message in self.broker.messages for entry in message.entries]

    @property
    def timers(self):
        reply = self.store.inner.transact(Transaction(reads=[Range(keys.TIMERS, 10**6)]))
        return dict(reply.values[0])

    def take_message(self, node_id=None, run=None):
        self.advance()
        for message in self.broker.messages:
            entry = message.entries[0]
            if node_id in (None, entry.node_id) and (run is None or run.id == entry.run_id):
                self.broker.messages.remove(message)
                return message
        raise AssertionError(f"no message for {node_id}; queued: {self.queued}")

    def claim(self, node_id=None, run=None, message=None):
        """Gives None if the claim is refused."""
        entry = (message or self.take_message(node_id, run)).entries[0]
        claimant = claims.Claimant(Holder(self.boot, entry.dispatch_id, os.getpid()), self.boot)
        node = self.commit(partial(claims.claim, entry=entry, claimant=claimant)).node
        if node:
            self.dispatch_ids.add(entry.dispatch_id)
        return node and Claimed(self, node)

    def deliver(self, node_id=None, run=None, message=None, limited=False, limits=(None, None)):
        """Runs the real task, through the real wrapper."""
        message = message or self.take_message(node_id, run)
        abilities = not limited, self.is_automatic, self.has_events
        request = {
            "task": message.task,
            "hostname": self.boot,
            "ignore_result": True,
            "delivery_info": {"exchange": "", "routing_key": message.queue},
            WORKER_INFO: WorkerInfo(self.boot, os.getpid(), self.queues, *abilities, limits),
        }
        task, envelope = self.app.tasks[message.task], message_format.envelope(message.entries)
        return Delivery(
            self.runtime,
            eager._tracer_of,
            task,
            message.task_id,
            envelope,
            request,
            self.scratchpad,
        ).run()

    def advance(self):
        """Takes the scheduler's messages."""
        while self.broker.refs:
            session = self.pool_session()
            session.follow_ups.append(self.broker.refs.pop(0))
            session.follow_up()

    def drain(self):
        """Works until the broker is empty. No time passes."""
        self.advance()
        while self.broker.messages:
            self.deliver()
            self.advance()

    def worker_lease(self):
        worker_lease = WorkerLease(
            hostname=self.boot, queues=self.queues, dispatch_ids=sorted(self.dispatch_ids)
        )
        capabilities = self.runtime.definitions.capabilities()
        self.commit(lambda draft: workers.renew(draft, self.boot, worker_lease, capabilities))

    def fire_timers(self, confidence=Confidence.SURE):
        scheduler = self.runtime.scheduler
        new_session = partial(Session, scheduler, no_retries, confidence=confidence, is_keeper=True)
        timers = Timers(scheduler, self.boot, new_session, self._on_keeper_error)
        while timers.collect() is not None and timers.work:
            while timers.work:
                timers.work_once()

    def pass_time(self, seconds, *, work=True, confidence=Confidence.SURE, others=()):
        """From timer to timer. This worker and the ``others`` renew their leases."""
        end = self.clock.now + seconds
        while True:
            for rig in self, *others:
                rig.worker_lease()
                rig.fire_timers(confidence)
            if work:
                self.drain()
            if self.clock.now >= end:
                return
            due = [at for name, at in self.timers.items() if not name.startswith("worker|")]
            self.clock.now = max(self.clock.now + 0.001, min([end, *due]))

    def _on_keeper_error(self, error, timer):
        if self.keeper_errors is None:
            raise error
        self.keeper_errors.append((timer, error))
