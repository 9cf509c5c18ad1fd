"""Children of an explicit `batch` that are claimed and committed together."""

from functools import partial

import pytest

from celery_tsumugi import context
from celery_tsumugi.engine.cluster import deaths
from celery_tsumugi.model.outcomes import Lost
from celery_tsumugi.worker import executor, revocations


@pytest.fixture
def rig(memory_rig):
    return memory_rig


@pytest.fixture
def repeatable(rig):
    @rig.performer(max_attempts=1)
    def repeatable(act=None):
        rig.calls.append(context().node_id)
        if act:
            rig.acts[act]()

    rig.is_automatic, rig.acts = True, {}
    rig.start(repeatable)
    rig.drain()
    del rig.calls[:]
    return repeatable


def together(rig, task, acts, **options):
    @rig.flow
    def flow(f):
        f.fan_out("each", task, over=lambda i, d: acts, batch=100, max_failures=None, **options)

    run = flow.start()
    rig.advance()
    return run


def child_states(run):
    return [node.state for node in run.children("each")]


@pytest.mark.parametrize(
    ("options", "is_together"),
    [
        ({}, True),
        ({"guarantee": "at-most-once"}, False),
        ({"timeout": 9}, False),
        ({"max_stalls": 0}, False),
    ],
    ids=str,
)
def test_children_that_are_safe_to_repeat_share_round_trips(rig, repeatable, options, is_together):
    run = together(rig, repeatable, [None] * 100, **options)
    before = len(rig.store.calls)
    rig.drain()
    assert (len(rig.store.calls) - before < 10) == is_together
    assert (child_states(run), len(rig.calls)) == (["COMPLETED"] * 100, 100)


def test_a_failure_among_them_is_stored_at_once(rig, repeatable):
    rig.acts = {"fail": lambda: 1 / 0, "look": lambda: seen.extend(child_states(run))}
    run, seen = together(rig, repeatable, [None, "fail", "look", None]), []
    rig.drain()
    assert seen == ["COMPLETED", "FAILED", "RUNNING", "RUNNING"]
    assert child_states(run) == ["COMPLETED", "FAILED", "COMPLETED", "COMPLETED"]


def test_one_that_is_revoked_while_it_waits_is_left_to_celery(rig, repeatable, monkeypatch):
    revoked = set()
    monkeypatch.setattr(revocations, "may_be_revoked", revoked.__contains__)
    rig.acts = {"revoke": lambda: revoked.add(run.node("each:1").task_id)}
    run = together(rig, repeatable, ["revoke", None])
    rig.deliver()
    assert (rig.calls, rig.queued) == (["each:0"], ["each:1"])


def test_those_that_the_turn_has_no_time_for_are_sent_again(rig, repeatable):
    rig.acts = {"slow": lambda: setattr(rig.clock, "now", rig.clock.now + 1)}
    run = together(rig, repeatable, [None, "slow", None, None])
    rig.deliver()
    assert child_states(run) == ["COMPLETED", "COMPLETED", "QUEUED", "QUEUED"]
    rig.drain()
    assert ([node.attempts for node in run.children("each")], len(rig.calls)) == ([1] * 4, 4)


def test_the_main_process_frees_those_that_wait_behind_a_slow_one(rig, repeatable):
    def slow():
        rig.clock.now += 1
        waiting = rig.scratchpad.hand.read().waiting(message.entries)
        process = rig.boot, message.entries[0].dispatch_id, None
        rig.commit(partial(deaths.free_waiting, process=process, entries=waiting))
        seen.extend(rig.queued)

    rig.acts = {"slow": slow}
    run, seen = together(rig, repeatable, [None, "slow", None, None]), []
    rig.deliver(message=(message := rig.take_message()))
    assert seen == rig.queued == ["each:2", "each:3"]
    rig.drain()
    assert (child_states(run), len(rig.calls)) == (["COMPLETED"] * 4, 4)


def test_a_crash_repeats_that_group_and_counts_against_the_child_in_hand_alone(rig, repeatable):
    def crash():
        rig.acts["crash"] = list
        raise KeyboardInterrupt

    rig.acts = {"crash": crash}
    run = together(rig, repeatable, [None, "crash", None])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor, "_death", lambda error: None)
        rig.deliver(message=(message := rig.take_message()))
    process, hand = (rig.boot, message.entries[0].dispatch_id, None), rig.scratchpad.hand.take()
    death = deaths.Death(*process, Lost("it died"), message.entries, hand.claimed)
    rig.commit(partial(deaths.report, death=death))
    stalls = rig.commit(lambda d: [d.records.locate(run.id, f"each:{n}").stalls for n in range(3)])
    assert stalls == [0, 1, 0]
    rig.drain()
    assert [node.attempts for node in run.children("each")] == [2, 2, 1]
    assert sorted(rig.calls) == ["each:0", "each:0", "each:1", "each:1", "each:2"]
