"""What a body and a renewer make of a store that refuses, is silent, or steps its clock."""

from types import SimpleNamespace

import pytest

from celery_tsumugi import ConfigurationError, StoreRefusedError, StoreUnavailableError, context
from celery_tsumugi.body import attempt
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model.records import WorkerLease
from celery_tsumugi.worker import renewer

LEASE = 30


class Trouble:
    """Stands between a rig and its store."""

    def __init__(self, rig):
        self.rig, self._transact = rig, rig.store.transact
        self.error, self.delay, self.shift, self.failures = None, 0, 0, 0
        rig.store.transact = self.transact

    def transact(self, transaction):
        self.rig.clock.now += self.delay
        if self.error:
            self.failures += 1
            raise self.error("trouble")
        reply = self._transact(transaction)
        return reply._replace(now=reply.now + self.shift)


@pytest.fixture
def rig(memory_rig, monkeypatch):
    for module in attempt, renewer:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=memory_rig.clock))
    return memory_rig


@pytest.fixture
def trouble(rig):
    return Trouble(rig)


def renew_for(rig, keeping, seconds):
    for _ in range(seconds // 5):
        rig.clock.now += 5
        keeping.renew()
    return keeping.confidence


def sure_renewer(rig):
    keeping = renewer.Renewer(rig.runtime, rig.boot, WorkerLease)
    assert renew_for(rig, keeping, LEASE) is Confidence.SURE
    return keeping


@pytest.mark.parametrize("error", [StoreUnavailableError, ConfigurationError, StoreRefusedError])
def test_the_stores_trouble_never_reaches_a_body(rig, trouble, error, caplog):
    @rig.task
    def talks():
        trouble.error = error
        rig.clock.now += 1
        context().heartbeat(1)
        context().log("dropped")
        asked = context().cancel_requested
        trouble.error = None
        context().heartbeat(2)
        return asked

    run = rig.start(talks)
    rig.drain()
    assert (run.wait(0), trouble.failures) == (False, 3)
    assert caplog.text.count("may not be stored") == 1


def test_a_silent_store_costs_a_body_neither_its_timeout_nor_a_wait_for_each_call(rig, trouble):
    @rig.performer(timeout=5)
    def talks():
        trouble.error, trouble.delay = StoreUnavailableError, 10
        for _ in range(20):
            context().heartbeat()
            context().log("dropped")
            rig.clock.now += 1
        trouble.error, trouble.delay = None, 0
        return "in time"

    run = rig.start(talks)
    rig.drain()
    assert (run.wait(0), trouble.failures) == ("in time", 1)


@pytest.mark.parametrize(("shift", "takes", "state"), [(60, 9, "COMPLETED"), (-60, 11, "FAILED")])
def test_a_timeout_counts_true_seconds_when_the_clock_steps(rig, trouble, shift, takes, state):
    @rig.performer(timeout=10, max_attempts=1)
    def works():
        trouble.shift = shift
        context().log("the step is seen")
        rig.clock.now += takes

    run = rig.start(works)
    rig.drain()
    assert run.status().state == state


@pytest.mark.parametrize("shift", [60, -60])
def test_after_a_step_of_the_clock_others_get_a_lease_to_report_back(rig, trouble, shift):
    keeping = sure_renewer(rig)
    trouble.shift = shift
    assert renew_for(rig, keeping, LEASE) is Confidence.NONE
    assert renew_for(rig, keeping, 5) is Confidence.SURE


def test_a_slow_answer_is_no_step_of_the_clock(rig, trouble):
    keeping = sure_renewer(rig)
    for trouble.delay in 4, 0, 2:
        assert renew_for(rig, keeping, 5) is Confidence.SURE


@pytest.mark.parametrize("error", [StoreUnavailableError, ConfigurationError])
def test_a_refusal_is_an_outage_for_a_running_worker(rig, trouble, error):
    keeping = sure_renewer(rig)
    trouble.error = error
    assert renew_for(rig, keeping, 5) is Confidence.NONE
    assert rig.runtime.scheduler.last_outage == rig.clock.now
    trouble.error = None
    assert renew_for(rig, keeping, LEASE) is Confidence.NONE
    assert renew_for(rig, keeping, 5) is Confidence.SURE


def test_a_refusal_keeps_a_worker_from_starting(rig, trouble):
    trouble.error = ConfigurationError
    with pytest.raises(ConfigurationError):
        renewer.Renewer(rig.runtime, rig.boot, WorkerLease).renew()


def test_a_keeper_leaves_a_silent_body_the_seconds_that_the_clock_skipped(rig, trouble):
    @rig.performer(timeout=2 * LEASE, max_attempts=1)
    def silent():
        pass

    run = rig.start(silent)
    rig.claim()
    trouble.shift = 600
    for seconds, state in (0, "RUNNING"), (LEASE + 1, "RUNNING"), (LEASE, "FAILED"):
        rig.clock.now += seconds
        rig.worker_lease()
        rig.fire_timers()
        assert run.node("main").state == state


def test_a_confidence_that_was_judged_before_a_step_expires_no_lease(rig, trouble):
    rig.worker_lease()
    run = rig.start(rig.echo)
    rig.claim()
    trouble.shift = 600
    rig.fire_timers(Confidence.SURE)
    assert run.node("main").state == "RUNNING"
