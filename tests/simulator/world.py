"""Simulated time, the actors that take turns in it, and the faults that strike them."""

from collections import Counter
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from random import Random

from greenlet import GreenletExit, getcurrent, greenlet

from tests.simulator.plans import LEASE

EPOCH = 1_767_225_600.0
_MAX_TURNS = 400_000


class Violation(AssertionError):
    pass


@dataclass
class Faults:
    """The odds at each store call or publish."""

    crash: float = 0
    freeze: float = 0
    lag: float = 0
    lost_call: float = 0
    late_call: float = 0
    drop: float = 0
    double: float = 0
    reorder: float = 0
    # These two are the odds in each body, where a fault does most harm.
    crash_in_body: float = 0
    freeze_in_body: float = 0
    # A task's `apply_async` holds a message back; a transport cannot tell a queue's length.
    decline: float = 0
    uncounted: float = 0
    # A pool process dies between a body and the commit of its outcome.
    crash_after_body: float = 0
    # At each write to Celery's result backend.
    backend_error: float = 0

    @classmethod
    def draw(cls, rng):
        """Each seed gets only some kinds, so that the common ones do not mask the rare."""
        odds = [0.008, 0.005, 0.05, 0.04, 0.02, 0.1, 0.2, 0.4, 0.15, 0.25, 0.3, 1, 0.3, 0.2]
        return cls(*(rng.choice([0, 0.3, 1]) * most for most in odds))


class Host:
    """A machine. Its actors freeze together."""

    frozen_until = 0.0

    def crash(self, actor):
        actor.alive = False


class Actor(greenlet):
    alive = True
    # While it rests, `World.rouse` can move its next turn forward.
    resting = False
    frozen = False
    # Its process dies at the next hazard.
    doomed = False
    turn = wake_at = None


class World:
    def __init__(self, seed):
        self.random = Random(f"world {seed}")
        self.now = EPOCH
        self.faults = Faults()
        self.tally = Counter()
        self.violation = None
        self._main = getcurrent()
        self._agenda = []
        self._turns = count()
        self._actors = []
        self._frozen_in = {}

    def clock(self):
        return self.now

    def nonce(self):
        return f"{self.random.getrandbits(64):016x}"

    def spawn(self, host, function, delay=0.0):
        actor = Actor(function, self._main)
        actor.host, actor.pid = host, len(self._actors) + 1
        self._actors.append(actor)
        self._plan(actor, self.now + delay)
        return actor

    def sleep(self, seconds):
        actor = getcurrent()
        if not actor.alive:
            raise GreenletExit
        self._plan(actor, self.now + seconds)
        self._main.switch()

    def rest(self, seconds):
        getcurrent().resting = True
        self.sleep(seconds)

    def rouse(self, actor, at):
        if actor.resting and at < actor.wake_at:
            self._plan(actor, max(at, self.now))

    def strikes(self, fault):
        odds = getattr(self.faults, fault)
        struck = odds > 0 and self.random.random() < odds
        if struck:
            self.tally[fault] += 1
        return struck

    def hazard(self):
        """Before and after each exchange with the store or the broker, anything may happen."""
        actor, seconds = getcurrent(), self.random.random() / 500
        if actor.doomed and actor.alive:
            actor.host.kill_process(actor)
        elif self.strikes("crash"):
            actor.host.crash(actor)
        elif self.strikes("freeze"):
            actor.host.frozen_until = self.now + self.random.uniform(0.2, 2.5) * LEASE
        elif self.strikes("lag"):
            seconds *= 500
        self.sleep(seconds)

    def hazard_in_body(self, path):
        """A frozen body comes to at the worst time: while its node is running elsewhere."""
        actor = getcurrent()
        if host := self._frozen_in.pop(path, None):
            host.frozen_until = self.now
            for other in self._actors:
                if other.host is host and other.frozen:
                    self._plan(other, self.now + self.random.random() / 100)
            self.sleep(0.5)
        elif self.strikes("crash_in_body"):
            actor.host.crash(actor)
        elif self.strikes("freeze_in_body"):
            actor.host.frozen_until = self.now + 2.5 * LEASE
            self._frozen_in[path] = actor.host
        self.sleep(0)

    def fail(self, message):
        """Not by an exception, which the code under test might swallow."""
        self.violation = self.violation or f"at {self.now - EPOCH:.3f} s: {message}"

    def run(self, function):
        """Until the function returns."""
        director = self.spawn(Host(), function)
        try:
            while not director.dead and not self.violation:
                self._take_turn()
        finally:
            violation = self.violation
            for actor in self._actors:
                actor.alive = False
                actor.throw()
        if violation:
            raise Violation(violation)

    def _take_turn(self):
        at, turn, actor = heappop(self._agenda)
        if turn > _MAX_TURNS:
            self.fail("the cluster spins without end")
        if turn != actor.turn or not actor.alive:
            return
        self.now = at
        actor.resting, actor.frozen = False, actor.host.frozen_until > at
        if actor.frozen:
            self._plan(actor, actor.host.frozen_until + self.random.random() / 100)
        else:
            actor.switch()

    def _plan(self, actor, at):
        actor.turn, actor.wake_at = next(self._turns), at
        heappush(self._agenda, (at, actor.turn, actor))
