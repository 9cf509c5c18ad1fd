"""`batch` and `inline`: nodes that ride on another's message."""

from types import SimpleNamespace

import pytest
from celery import signals

from celery_tsumugi import Args, Rate, context
from celery_tsumugi.worker import executor
from tests.support.cluster import states

LIMITS = [{"rate_limit": "9/s"}, {"time_limit": 9}, {"soft_time_limit": 9}]


@pytest.fixture
def rig(memory_rig, monkeypatch):
    monkeypatch.setattr(executor, "time", SimpleNamespace(monotonic=memory_rig.clock))
    return memory_rig


def batch(rig, task, count=3, **options):
    @rig.flow
    def flow(f):
        return f.fan_out("each", task, over=lambda i, d: range(count), batch=count, **options)

    return flow.start()


def pair(rig, task, **options):
    @rig.flow
    def flow(f):
        return f.node("b", task, after=[f.node("a", rig.echo)], inline=True, **options)

    return flow.start()


@pytest.mark.parametrize("limit", LIMITS, ids=str)
def test_a_task_with_a_celery_limit_is_not_inlined(rig, limit):
    @rig.task(**limit)
    def limited():
        pass

    pair(rig, limited)
    rig.deliver()
    assert rig.queued == ["b"]


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"rate": Rate(1)}, {"delay": 5}], ids=str)
def test_inline_gives_way_to_a_cap_a_rate_and_a_delay(rig, options):
    run = pair(rig, rig.echo, **options)
    rig.deliver()
    assert run.node("b").attempts == 0


def test_a_message_with_a_limit_carries_no_inline_successor(rig):
    pair(rig, rig.echo)
    rig.deliver(limited=True)
    assert rig.queued == ["b"]


@pytest.mark.parametrize("before", ["fan-out", "subflow", "spawn", "workflow", "join"])
def test_a_node_is_inlined_after(rig, before):
    @rig.task
    def parent():
        context().spawn("child", rig.echo, Args())

    @rig.task
    def last():
        pass

    inner = rig.flow(name="inner")(lambda f: f.node("only", rig.echo))
    workflow = rig.workflow(name="workflow")(lambda i, step: 1)

    @rig.flow
    def flow(f):
        declare = {
            "fan-out": lambda: [f.fan_out("a", rig.echo, over=lambda i, d: [1, 2])],
            "subflow": lambda: [f.subflow("a", inner)],
            "spawn": lambda: [f.node("a", parent)],
            "workflow": lambda: [f.node("a", workflow)],
            "join": lambda: [f.node("a", rig.echo), f.node("b", rig.echo)],
        }
        f.node("last", last, after=declare[before](), inline=True)

    run = flow.start()
    rig.drain()
    assert run.status().state == "COMPLETED"
    assert "last" not in [message.task for message in rig.broker.sent]


@pytest.mark.parametrize("reconciles", [1, 9], ids=["decided later", "decided with it"])
def test_an_inline_nodes_timeout_is_not_spent_on_a_siblings_items(rig, monkeypatch, reconciles):
    monkeypatch.setattr("celery_tsumugi.engine.decide._RECONCILES_PER_COMMIT", reconciles)

    def slowly(i, d):
        rig.clock.now += 3
        return [1]

    @rig.flow
    def flow(f):
        a = f.node("a", rig.echo)
        f.node("hurried", rig.echo, after=[a], inline=True, timeout=2)
        f.fan_out("lister", rig.echo, after=[a], over=slowly)

    run = flow.start()
    rig.drain()
    assert run.status().state == "COMPLETED"


def test_an_inline_node_retries_on_its_own_queue(rig):
    @rig.task(bind=True)
    def flaky(self, fails):
        if fails:
            raise self.retry(countdown=1)

    @rig.flow
    def flow(f):
        a = f.node("a", flaky, input=lambda i, d: Args(False))
        f.node("b", flaky, after=[a], input=lambda i, d: Args(True), queue="other", inline=True)

    rig.queues.append("other")
    run = flow.start()
    rig.deliver()
    rig.pass_time(2, work=False)
    assert (run.node("b").attempts, [m.queue for m in rig.broker.messages]) == (1, ["other"])


def test_a_batch_yields_to_the_broker_after_a_second(rig):
    @rig.task
    def slow(number):
        rig.calls.append(number)
        rig.clock.now += 0.4

    batch(rig, slow, 5)
    rig.deliver()
    assert (rig.calls, rig.queued, len(rig.broker.messages)) == ([0, 1, 2], ["each:3", "each:4"], 1)


def test_each_child_of_a_batch_has_its_own_pass_through_the_tracer(rig):
    seen = []

    def note(task_id, args, state="STARTED", **_):
        seen.append((task_id, *args, state))

    @rig.task
    def invert(number):
        return 1 / (number - 1)

    batch(rig, invert)
    signals.task_prerun.connect(note)
    signals.task_postrun.connect(note)
    rig.deliver()
    signals.task_prerun.disconnect(note)
    signals.task_postrun.disconnect(note)
    assert [entry[1:] for entry in seen[1::2]] == [(0, "SUCCESS"), (1, "FAILURE"), (2, "SUCCESS")]
    assert len(seen) == 6
    assert len({entry[0] for entry in seen}) == 3


def test_each_child_of_a_batch_has_its_own_celery_retries(rig):
    @rig.task(bind=True)
    def flaky(self, number):
        if self.request.retries < number:
            raise self.retry(countdown=1)
        return number, self.request.retries

    run = batch(rig, flaky, collect=True)
    rig.pass_time(5)
    assert list(run.wait(0).results.values()) == [(0, 0), (1, 1), (2, 2)]


def test_each_child_of_a_batch_has_its_own_timeout_key_logs_and_spawns(rig):
    @rig.task
    def child(number):
        rig.clock.now += 0.3
        context().log(str(number))
        if number == 1:
            context().spawn("extra", rig.echo, Args())
        return context().idempotency_key

    run = batch(rig, child, collect=True, timeout=0.5)
    rig.drain()
    assert len(set(run.wait(0).results.values())) == 3
    assert [len(node.logs) for node in run.children("each")] == [1, 1, 1]
    assert [name for name in states(run) if "extra" in name] == ["each:1:extra"]


def test_a_cancel_stops_the_rest_of_a_batch(rig):
    @rig.task
    def cancelling(number):
        rig.calls.append(number)
        run.cancel()

    run = batch(rig, cancelling)
    rig.drain()
    assert (rig.calls, run.status().state) == ([0], "CANCELLED")


def test_a_batch_that_comes_twice_repeats_no_child(rig):
    batch(rig, rig.echo)
    message = rig.take_message()
    rig.deliver(message=message, limited=True)
    rig.deliver(message=message)
    rig.drain()
    assert rig.calls == [0, 1, 2]


def test_a_batch_is_split_by_its_childrens_queues(rig):
    batch(rig, rig.echo, 4, queue=lambda n, i, d: f"q{n % 2}")
    rig.advance()
    assert [(m.queue, len(m.entries)) for m in rig.broker.messages] == [("q0", 2), ("q1", 2)]
