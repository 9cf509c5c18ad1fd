"""Groups, keys, caps, rates, pauses and priorities."""

from datetime import UTC, datetime

import pytest

from celery_tsumugi import Args, Backoff, FlowNotFoundError, Rate
from tests.support.cluster import states


def test_a_group_runs_in_order_and_holds_its_place_through_retries_and_sleeps(rig):
    @rig.workflow(group=lambda i: i[0], max_attempts=2, backoff=Backoff.fixed(5))
    def job(name, step):
        step.wait("nap", 10)
        rig.calls.append(name)
        if rig.calls.count("a1") == 1 and name == "a1":
            raise ValueError

    runs = [job.start(name, priority=int(name[1])) for name in ("a1", "a2", "a3", "b1")]
    assert [run.status().state for run in runs] == ["RUNNING", "SCHEDULED", "SCHEDULED", "RUNNING"]
    rig.pass_time(100)
    assert [name for name in rig.calls if name[0] == "a"] == ["a1", "a1", "a2", "a3"]


def test_group_concurrency_start_wins_and_any_end_frees_the_group(rig):
    @rig.flow(group="own", group_concurrency=2)
    def flow(f):
        f.node("a", rig.echo, input=lambda i, d: Args(i))

    runs = [flow.start(n, group="given") for n in range(6)]
    assert (len(rig.queued), runs[0].group, flow.start(9).status().state) == (2, "given", "RUNNING")
    runs[2].cancel()
    runs[0].cancel()
    rig.claim(run=runs[1]).fail()
    assert [run.status().state for run in runs[3:]] == ["RUNNING", "RUNNING", "SCHEDULED"]


def test_a_delayed_run_joins_its_group_when_it_is_due(rig):
    rig.start(rig.echo, "head", group="g")
    rig.start(rig.echo, "delayed", group="g", delay=10)
    rig.start(rig.echo, "early", group="g")
    rig.pass_time(11, work=False)
    rig.start(rig.echo, "late", group="g")
    rig.drain()
    assert rig.calls == ["head", "early", "delayed", "late"]


@pytest.fixture
def in_group(rig):
    return rig.workflow(name="flow", group="g")(lambda i, step: rig.calls.append(i))


def test_runs_that_are_due_at_one_time_keep_the_order_of_their_starts(rig, in_group):
    at = datetime.fromtimestamp(rig.clock.now + 60, UTC)
    runs = [in_group.start(number, at=at) for number in range(60)]
    runs[3].cancel()
    in_group.start("undelayed")
    rig.pass_time(61)
    assert rig.calls == ["undelayed", 0, 1, 2, *range(4, 60)]


@pytest.mark.parametrize("overdue", [1, 60])
def test_a_start_does_not_overtake_runs_that_came_due_with_no_worker_up(rig, in_group, overdue):
    for number in reversed(range(overdue)):
        in_group.start(number, delay=10 + number)
    in_group.start("tomorrow", delay=86400)
    rig.clock.now += 100
    in_group.start("first"), in_group.start("second")
    rig.pass_time(5)
    assert rig.calls == [*range(overdue), "first", "second"]


@pytest.mark.parametrize(
    ("options", "settings", "label"),
    [
        ({"concurrency": 2}, {}, "concurrency of echo"),
        ({"concurrency_key": "k/*", "key_concurrency": 2}, {}, "concurrency_key 'k/*' of echo"),
        ({}, {"concurrency": 2}, "tsumugi_concurrency"),
    ],
)
def test_a_cap_parks_nodes_in_the_store_and_sends_each_once(rig, options, settings, label):
    rig.configure(**settings)
    runs = [rig.start(rig.echo, n, **options) for n in range(6)]
    first, _ = rig.claim(), rig.claim()
    rig.pass_time(100)
    assert (rig.queued, runs[2].node("main").state, runs[2].node("main").waiting_for) == (
        [],
        "SCHEDULED",
        label,
    )
    assert [(limit.name, limit.in_use, limit.waiting) for limit in rig.tsumugi.limits()] == [
        (label, 2, 4)
    ]
    first.fail()
    rig.drain()
    assert (rig.calls, len(rig.broker.sent)) == ([2, 3, 4, 5], 6)


def test_the_claim_enforces_a_cap_that_the_producer_did_not_know(rig):
    worker = rig.twin()
    worker.tsumugi.performer(concurrency=1)(worker.echo)
    runs = [rig.start(rig.echo) for _ in range(2)]
    attempt = worker.claim()
    assert worker.claim() is None
    attempt.succeed()
    worker.drain()
    assert runs[1].status().state == "COMPLETED"


def test_a_message_that_nobody_consumes_blocks_no_lane(rig):
    rig.start(rig.echo, concurrency=1, queue="deserted")
    behind = rig.start(rig.echo, concurrency=1)
    rig.pass_time(31, work=False)
    rig.deliver(run=behind)
    assert behind.status().state == "COMPLETED"


def test_a_lost_worker_and_a_backoff_free_their_slots(rig):
    for name in ("lost", "retrying", "third"):
        rig.start(rig.echo, name, concurrency=1, max_attempts=2, backoff=Backoff.fixed(999))
    rig.twin().claim()
    rig.pass_time(31, work=False)
    rig.claim().fail()
    rig.drain()
    assert rig.calls == ["third"]


def test_a_full_key_does_not_hold_up_other_keys(rig):
    rig.configure(concurrency=2)

    @rig.flow
    def flow(f):
        f.fan_out(
            "each",
            rig.echo,
            over=lambda i, d: ["hot"] * 300 + ["cold"],
            concurrency_key=lambda k, i, d: k,
        )

    flow.start()
    rig.claim()
    rig.drain()
    assert rig.calls == ["cold"]


def test_a_performers_key_function_may_name_the_tasks_parameters(memory_rig):
    @memory_rig.performer(concurrency_key=lambda user: user)
    def sync(page, user):
        pass

    for page, user in enumerate("aab"):
        memory_rig.start(sync, page, user)
    assert len(memory_rig.queued) == 2


def test_a_rate_bounds_the_starts_in_every_window(rig):
    runs = [rig.start(rig.echo, rate=Rate(3, per=60)) for _ in range(8)]
    rig.pass_time(200)
    starts = [run.node("main").started_at for run in runs]
    assert [round((start - starts[0]).total_seconds()) for start in starts] == [
        0,
        0,
        0,
        60,
        60,
        60,
        120,
        120,
    ]


def test_max_parallel_counts_children_in_flight(rig):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: range(4), max_parallel=2, max_attempts=2)

    run = flow.start()
    rig.claim().fail()
    assert rig.queued == ["each:1"]
    rig.claim().succeed()
    assert (rig.queued, run.node("each:3").waiting_for) == (["each:2"], "max_parallel of each")


def test_pause_and_unpause(rig):
    running = rig.start(rig.echo, "running")
    attempt = rig.claim()
    rig.tsumugi.pause("echo")
    runs = [rig.start(rig.echo, n) for n in range(120)]
    attempt.succeed()
    rig.pass_time(1000)
    assert (running.status().state, rig.calls, rig.tsumugi.paused()) == ("COMPLETED", [], ["echo"])
    assert states(runs[0]) == {"main": "SCHEDULED"}
    runs[0].cancel()
    rig.tsumugi.unpause("echo")
    rig.drain()
    assert (rig.calls, rig.tsumugi.paused()) == (list(range(1, 120)), [])
    with pytest.raises(FlowNotFoundError, match="did you mean 'echo'"):
        rig.tsumugi.pause("ecko")


@pytest.mark.parametrize("options", [{}, {"concurrency": 1}], ids=["free", "limited"])
@pytest.mark.parametrize("limited", [False, True], ids=["carrying", "time-limited"])
def test_higher_priority_starts_first(rig, options, limited):
    rig.start(rig.echo, **options)
    blocker = rig.claim()
    for priority in (0, 5, 0, 2**21 - 1, 5):
        rig.start(rig.echo, priority, priority=priority, **options)
    blocker.succeed()
    while rig.queued:
        rig.deliver(limited=limited)
    assert rig.calls == [2**21 - 1, 5, 5, 0, 0]


def test_a_runs_priority_reaches_every_node_but_not_another_queue(rig):
    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: [i])

    rig.start(rig.echo, "plain")
    rig.start(rig.echo, "elsewhere", priority=9, queue="other")
    flow.start("urgent", priority=1)
    rig.deliver()
    assert rig.calls[0] == "urgent"
    assert "elsewhere" not in rig.calls


def test_a_key_that_is_new_at_each_call_holds_nothing_up(rig):
    numbers = iter(range(100))

    def key(*_):
        return str(next(numbers))

    child = rig.workflow(name="child", concurrency_key=key)(lambda i, step: None)

    @rig.flow
    def flow(f):
        f.subflow("second", child, after=[f.node("first", rig.echo, concurrency_key=key)])

    run = flow.start()
    rig.drain()
    assert run.status().state == "COMPLETED"
