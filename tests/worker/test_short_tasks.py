"""Nodes that ride on another's message with no option, because their tasks are short."""

import pytest
from celery import group

from celery_tsumugi import Args, context
from celery_tsumugi.model import keys


@pytest.fixture
def rig(memory_rig):
    return memory_rig


@pytest.fixture
def timed(rig):
    """A task that takes the seconds that it is given, on a worker that knows it to be short."""

    @rig.task
    def timed(seconds=0):
        rig.calls.append(context().node_id)
        rig.clock.now += seconds

    rig.is_automatic = True
    rig.start(timed)
    rig.drain()
    del rig.calls[:], rig.broker.sent[:]
    return timed


def line(rig, task, seconds, **options):
    @rig.flow(name=f"line{len(rig.tsumugi.flows)}")
    def flow(f):
        last = []
        for number, each in enumerate(seconds):
            last = [f.node(number, task, after=last, input=Args(each), **options)]

    return flow.start()


def sent(rig):
    rig.drain()
    ids = [[entry.node_id for entry in message.entries] for message in rig.broker.sent]
    del rig.broker.sent[:]
    return ids


def test_a_node_is_carried_once_its_task_is_known_to_be_short(rig, timed):
    @rig.flow
    def flow(f):
        f.node("new", rig.echo, after=[f.node("known", timed)])

    flow.start()
    assert sent(rig) == [["known"], ["new"]]
    flow.start()
    assert sent(rig) == [["known"]]


def test_a_process_goes_back_to_the_broker_after_its_turn(rig, timed):
    line(rig, timed, [0.009] * 25)
    assert sent(rig) == [["0"], ["11"], ["22"]]


def test_a_task_that_has_become_slow_is_sent_until_it_is_short_again(rig, timed):
    line(rig, timed, [0, 60] + [0] * 20)
    assert [int(node_id) for (node_id,) in sent(rig)] == [0, *range(2, 15)]


def test_inline_false_turns_it_off(rig, timed):
    line(rig, timed, [0, 0], inline=False)
    assert sent(rig) == [["0"], ["1"]]


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 71), ({"batch": 1}, 1), ({"inline": False}, 1), ({"batch": 7}, 7)]
    + [({name: 50}, 1) for name in ("concurrency", "priority", "max_parallel")]
    + [({"celery_options": {"expires": 60}}, 1)],
    ids=str,
)
def test_short_children_share_messages_unless_something_forbids_it(rig, timed, options, most):
    @rig.flow
    def flow(f):
        f.fan_out("each", timed, over=lambda i, d: [0] * 700, **options)

    run = flow.start()
    assert max(map(len, sent(rig))) == most
    assert (run.status().state, len(set(rig.calls)), len(rig.calls)) == ("COMPLETED", 700, 700)


def test_the_work_in_the_broker_stays_small_however_wide_the_fan_out(rig, timed):
    rig.flow(name="wide")(lambda f: f.fan_out("each", timed, over=lambda i, d: [0] * 3000)).start()
    rig.advance()
    while rig.broker.messages:
        assert len(rig.queued) < 1200
        rig.deliver()
        rig.advance()
    assert len(rig.calls) == 3000


def test_the_rest_of_a_batch_goes_to_other_processes_after_a_slow_child(rig, timed):
    rig.flow(name="some")(lambda f: f.fan_out("each", timed, over=lambda i, d: [0.05] * 4)).start()
    rig.deliver()
    assert (rig.calls, len(rig.broker.messages)) == (["each:0"], 3)


def fan_out_of_50_ms(rig, timed, count, capacity):
    """Gives the sizes of its messages, once the task's time is known."""
    rig.commit(lambda draft: draft.counters.add(keys.CAPACITY, capacity))
    line(rig, timed, [0.05] * 9)
    sent(rig)
    flow = rig.flow(name="even")(lambda f: f.fan_out("each", timed, over=lambda i, d: [0.05] * i))
    run = flow.start(count)
    sizes = list(map(len, sent(rig)))
    assert (run.status().state, sum(sizes)) == ("COMPLETED", count)
    return sizes


def test_slower_children_go_in_pairs_until_few_are_left(rig, timed):
    sizes = fan_out_of_50_ms(rig, timed, 200, capacity=8)
    assert (set(sizes[:90]), set(sizes[-14:])) == ({2}, {1})


@pytest.mark.parametrize(("count", "capacity"), [(100, 8), (200, 120)])
def test_they_go_alone_if_a_process_might_be_idle_meanwhile(rig, timed, count, capacity):
    assert set(fan_out_of_50_ms(rig, timed, count, capacity)) == {1}


def test_the_few_members_that_a_resume_runs_go_alone(rig):
    failing = {0, 1}

    @rig.task
    def member(number):
        rig.clock.now += 0.05
        assert number not in failing

    rig.is_automatic = True
    rig.commit(lambda draft: draft.counters.add(keys.CAPACITY, 8))
    run = rig.tsumugi.start(group(member.s(number).set(queue="celery") for number in range(300)))
    assert max(map(len, sent(rig))) == 2
    failing.clear()
    run.resume()
    assert list(map(len, sent(rig))) == [1, 1]


@pytest.mark.parametrize(("seconds", "messages"), [(0, [["top"]]), (0.03, [["top"], ["r"]])])
def test_branches_share_a_process_only_if_they_are_very_short(rig, timed, seconds, messages):
    @rig.flow
    def flow(f):
        top = f.node("top", timed, input=Args(seconds))
        f.node("end", timed, after=[f.node(side, timed, after=[top]) for side in "lr"])

    flow.start()
    assert sent(rig) == messages
    assert sorted(rig.calls) == ["end", "l", "r", "top"]
