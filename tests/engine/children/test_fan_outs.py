import uuid
from collections import Counter

import pytest

from celery_tsumugi import Args, FanOut, InvalidStateError, NodeNotFoundError, context
from celery_tsumugi.engine.children.parents import MIN_BATCHES, MIN_WINDOW
from celery_tsumugi.engine.nodes import claims
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.scheduler.session import Session
from tests.support.cluster import states


def fan_out(rig, task=None, **options):
    @rig.flow
    def flow(f):
        return f.fan_out("each", task or rig.echo, **{"over": lambda i, d: i, **options})

    return flow


@pytest.fixture
def picky(rig):
    @rig.task
    def picky(number):
        if number < 0:
            raise ValueError(f"{number} is negative")
        return number * 2

    return picky


def test_no_items(rig):
    run = fan_out(rig).start([])
    rig.drain()
    assert run.wait(0) == FanOut(0, 0, 0)


def test_collect_gives_results_and_errors_by_key_in_item_order(rig, picky):
    run = fan_out(rig, picky, key=lambda n: f"k{n}", collect=True, max_failures=None).start(
        [3, -1, 2]
    )
    for key in ("k2", "k-1", "k3"):
        rig.deliver(f"each:{key}")
    summary = run.wait(0)
    assert (summary.total, summary.succeeded, summary.failed) == (3, 2, 1)
    assert list(summary.results.items()) == [("k3", 6), ("k2", 4)]
    assert summary.errors["k-1"].startswith("ValueError: -1 is negative")
    assert (run.status().state, run.status().failed_children) == ("COMPLETED", 1)


def test_ints_and_uuids_are_keys(memory_rig):
    run = fan_out(memory_rig, key=lambda item: item).start([7, uuid.UUID(int=1)])
    memory_rig.drain()
    assert list(states(run))[1:] == ["each:7", f"each:{uuid.UUID(int=1)}"]


def test_an_unknown_child_is_not_taken_for_a_mistyped_node(memory_rig):
    run = fan_out(memory_rig).start([1])
    with pytest.raises(NodeNotFoundError, match="'each' has not made such a child, or not yet"):
        run.node("each:7")
    with pytest.raises(NodeNotFoundError, match="did you mean 'each'"):
        run.node("eech:0")


def test_too_many_failures_fail_the_node_once_all_have_finished(rig, picky):
    run = fan_out(rig, picky, max_failures=1).start([-1, -2, 3])
    rig.deliver("each:0"), rig.deliver("each:1")
    assert run.node("each").state == "WAITING"
    rig.deliver()
    assert "2 of 3 children failed, and max_failures is 1" in run.status().error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": lambda i, d: "abc"}, "not str"),
        ({"over": lambda i, d: b"abc"}, "not bytes"),
        ({"over": lambda i, d: None}, "not NoneType"),
        ({"over": lambda i, d: (1 // (500 - n) for n in i)}, "ZeroDivisionError"),
        ({"key": lambda n: n % 500}, "'0' is repeated"),
        ({"key": lambda n: "a:b"}, "ASCII letters"),
        ({"key": lambda n: "x" * 129}, "1 to 128"),
        ({"input": lambda n, i, d: Args(1 // (500 - n))}, "ZeroDivisionError"),
    ],
)
def test_a_bad_item_fails_the_node_and_no_child_runs(memory_rig, options, message):
    run = fan_out(memory_rig, **options).start(list(range(600)))
    memory_rig.drain()
    assert (states(run), memory_rig.calls) == ({"each": "FAILED"}, [])
    assert message in run.node("each").error


def test_over_is_evaluated_once_and_the_window_bounds_the_broker(rig):
    evaluations = []

    def over(i, d):
        evaluations.append(1)
        yield from range(700)

    run = fan_out(rig, over=over).start()
    rig.advance()
    assert run.status().counts == {"WAITING": 1, "QUEUED": MIN_WINDOW, "PENDING": 700 - MIN_WINDOW}
    while rig.queued:
        assert len(rig.queued) <= MIN_WINDOW
        rig.deliver()
    assert (rig.calls, evaluations) == (list(range(700)), [1])
    assert len(states(run)) == 701


@pytest.mark.parametrize("queues", [1, 2])
def test_the_window_of_a_batched_fan_out_holds_fewer_messages(memory_rig, queues):
    rig = memory_rig
    fan_out(rig, batch=16, queue=lambda n, i, d: f"q{n % queues}").start(list(range(1000)))
    rig.advance()
    assert len(rig.queued) == 16 * MIN_BATCHES * queues
    # Only the first queue has a consumer.
    while served := [message for message in rig.broker.messages if message.queue == "q0"]:
        rig.broker.messages.remove(served[0])
        rig.deliver(message=served[0])
        waiting = Counter(m.queue for m in rig.broker.messages for _ in m.entries)
        assert max(waiting.values(), default=0) <= 16 * (MIN_BATCHES + 1)
    assert len(rig.calls) == 1000 // queues


def test_only_the_claim_that_half_empties_the_window_refills_it(memory_rig):
    rig = memory_rig
    fan_out(rig).start(list(range(700)))
    for _ in range(MIN_WINDOW // 2 - 1):
        rig.claim()

    def claim_and_die():
        entry, session = rig.take_message().entries[0], Session(rig.runtime.scheduler)
        claimant = claims.Claimant(Holder(rig.boot, entry.dispatch_id, 1), rig.boot)
        session.commit(lambda draft: claims.claim(draft, entry, claimant))
        return [ref.part for ref in session.follow_ups]

    assert (claim_and_die(), claim_and_die()) == (["each"], [])
    rig.pass_time(2, work=False)
    assert len(rig.queued) == MIN_WINDOW


def test_the_window_does_not_cap_how_many_children_run(memory_rig):
    fan_out(memory_rig).start(list(range(400)))
    assert len([memory_rig.claim() for _ in range(400)]) == 400


def test_an_expansion_that_dies_half_way_is_done_again(rig):
    run = fan_out(rig).start(list(range(500)))
    session = rig.pool_session()
    session.work_on(rig.broker.refs.pop())
    # The commit that begins the listing, and the first chunk.
    session.work_on(session.follow_ups.popleft())
    session.work_on(session.follow_ups.popleft())
    assert states(run) == {"each": "WAITING"}
    rig.pass_time(31)
    # The first expander comes back to life.
    session.follow_up()
    assert (run.wait(0).total, rig.calls) == (500, list(range(500)))


def test_an_endless_over_stops_at_max_nodes(memory_rig):
    memory_rig.configure(max_nodes=1000)
    run = fan_out(memory_rig, over=lambda i, d: iter(int, 1)).start()
    memory_rig.drain()
    assert "tsumugi_max_nodes" in run.status().error
    assert memory_rig.calls == []


def test_options_apply_to_each_child(rig):
    run = fan_out(rig, rig.boom, max_attempts=2, max_failures=None).start(["a", "b"])
    rig.pass_time(5)
    assert (sorted(rig.calls), run.wait(0).failed) == (["a", "a", "b", "b"], 2)


def test_results_pages_through_a_finished_fan_out(rig, picky):
    @rig.task
    def gather():
        return list(context().results("each"))

    @rig.flow
    def flow(f):
        f.node("early", gather)
        return f.node(
            "late",
            gather,
            after=[f.fan_out("each", picky, over=lambda i, d: range(-1, 250), max_failures=None)],
        )

    run = flow.start()
    rig.drain()
    assert run.node("late").result == [(str(n + 1), 2 * n) for n in range(250)]
    assert InvalidStateError.__name__ in run.node("early").error


def test_a_batch_is_one_message_whose_children_keep_their_own_fates(rig, picky):
    run = fan_out(rig, picky, batch=3, collect=True, max_attempts=2, max_failures=None).start(
        [1, -1, 2, 3]
    )
    rig.advance()
    assert [len(message.entries) for message in rig.broker.messages] == [3, 1]
    rig.pass_time(5)
    assert run.wait(0).results == {"0": 2, "2": 4, "3": 6}
    assert [node.attempts for node in run.children("each")] == [1, 2, 1, 1]


def test_a_message_with_a_time_limit_hands_the_rest_of_its_batch_back(rig):
    fan_out(rig, batch=3).start([1, 2, 3])
    rig.deliver(limited=True)
    assert (rig.calls, rig.queued) == ([1], ["each:1", "each:2"])


def test_collecting_many_results_takes_bounded_calls(memory_rig):
    run = fan_out(memory_rig, collect=True, batch=100).start(list(range(3000)))
    memory_rig.drain()
    memory_rig.store.calls.clear()
    assert list(run.wait(0).results.values()) == list(range(3000))
    sizes = (
        sum(getattr(read, "limit", 1) for read in call.reads) for call in memory_rig.store.calls
    )
    assert max(sizes) <= 1200
