"""Ten times the work costs about ten times as much, as the store's server counts it."""

from functools import partial

import pytest

from celery_tsumugi import Args, NonRecoverableError, Rate, context
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.model import keys, node_ids
from celery_tsumugi.model.transaction import Member, Transaction
from tests.support.costs import LINEAR, growth, on_postgres, on_redis, on_sqlite


def spawn_chain(rig, length, bottom="COMPLETED"):
    @rig.task
    def dig(left):
        if left:
            context().spawn("next-level", dig, Args(left - 1))
        elif bottom == "FAILED":
            raise NonRecoverableError("the bottom")

    run = rig.start(dig, length - 1)
    rig.drain()
    assert run.status().counts == {bottom: length}


@pytest.mark.parametrize("bottom", ["COMPLETED", "FAILED"])
@pytest.mark.parametrize(
    ("length", "deep"), [(20, 10), pytest.param(200, node_ids.DEEP, marks=pytest.mark.slow)]
)
def test_a_chain_of_spawns(redis_server, monkeypatch, length, deep, bottom):
    monkeypatch.setattr(node_ids, "DEEP", deep)
    grown = growth(partial(on_redis, redis_server), partial(spawn_chain, bottom=bottom), length)
    assert max(grown) < LINEAR


def parallel_tasks(rig, count):
    @rig.workflow
    def wide(i, step):
        return len(step.parallel({f"t{n}": partial(rig.echo, n) for n in range(count)}))

    run = wide.start()
    rig.drain()
    assert run.wait(0) == count


def sleep_loop(rig, count):
    @rig.workflow
    def poll(i, step):
        for n in range(count):
            step.wait(f"nap {n}", 1)
        return count

    run = poll.start()
    rig.pass_time(2 * count)
    assert run.wait(0) == count


@pytest.mark.parametrize(("work", "size"), [(parallel_tasks, 20), (sleep_loop, 60)])
def test_the_steps_of_a_workflow(redis_server, work, size):
    assert max(growth(partial(on_redis, redis_server), work, size)) < LINEAR


def starts_under_a_rate(rig, count, limit=100_000):
    @rig.performer(rate=Rate(limit, per=86400))
    def task():
        pass

    for _ in range(count):
        run = rig.start(task)
        rig.drain()
    return run


def starts_beyond_a_rate(rig, count):
    assert starts_under_a_rate(rig, count, count * 2 // 3).node("main").state != "COMPLETED"


@pytest.mark.parametrize("work", [starts_under_a_rate, starts_beyond_a_rate])
@pytest.mark.slow
def test_starts_under_a_rate(postgres_server, work):
    for measure in partial(on_postgres, postgres_server), on_sqlite:
        assert max(growth(measure, work, 150)) < LINEAR


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_start_costs_the_same_however_many_count_against_its_rate(postgres_server, room):
    """The quick form of the test above: the earlier starts are put there in one call."""

    def work(earlier, count, rig):
        lane = keys.lane(lanes.rate("task", 1, 1).name, "taken")
        taken = {Member(lane, str(number)): rig.clock.now + 86400 for number in range(earlier)}
        rig.store.transact(Transaction(members=taken))
        run = starts_under_a_rate(rig, count, earlier + room)
        assert run.status().state == ("COMPLETED" if room else "RUNNING")

    def ten_more(measure, earlier):
        (first,), (all_,) = (measure(partial(work, earlier, count)) for count in (1, 11))
        return all_ - first

    for measure in partial(on_postgres, postgres_server), on_sqlite:
        assert 0 < ten_more(measure, 2000) < 1.5 * ten_more(measure, 200)


BIG = 2**18


def times_read(server, build, value=None, **settings):
    """How often a run of the flow reads a big value from the store."""

    def work(rig):
        rig.app.conf.update(settings)

        @rig.task
        def big():
            return "x" * BIG

        run = rig.flow(name="flow")(lambda f: build(f, rig.echo, big)).start(value)
        rig.drain()
        assert run.status(detail="none").state == "COMPLETED"

    return on_redis(server, work).read // BIG


def router(name, args, kwargs, options, task=None, **rest):
    return None


@pytest.mark.parametrize("settings", [{}, {"task_routes": [router]}], ids=["plain", "router"])
@pytest.mark.parametrize("callbacks", [0, 2])
def test_the_input_is_read_only_for_nodes_with_callbacks(redis_server, callbacks, settings):
    def build(f, echo, big):
        node = f.node(0, echo)
        for number in range(1, 10):
            given = {"input": lambda i, d: Args(len(i))} if number <= callbacks else {}
            node = f.node(number, echo, after=[node], **given)
        f.node("canvas", echo.s(), after=[node])
        f.node("alert", echo, after=[node], trigger="failure", input=lambda i, d: Args(i))

    assert times_read(redis_server, build, "x" * BIG, **settings) == callbacks


@pytest.mark.parametrize("settings", [{}, {"task_routes": [router]}], ids=["plain", "router"])
@pytest.mark.parametrize("given", [{}, {"when": lambda i, d: i}, {"queue": lambda i, d: "q"}])
def test_a_join_reads_values_once_if_it_has_a_callback(redis_server, given, settings):
    def build(f, echo, big):
        f.node("join", echo, after=[f.node(number, big) for number in range(5)], **given)

    # The input, and the results but for the one that the last parent's process has at hand.
    assert times_read(redis_server, build, "x" * BIG, **settings) == (1 + 4 if given else 0)
