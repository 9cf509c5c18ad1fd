"""Acting on many runs, deleting one, and the log of who did what."""

import logging
from functools import partial

import pytest

from celery_tsumugi import InvalidInputError, InvalidStateError, ResultExpiredError, acting_as
from celery_tsumugi.api import selection
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.errors import StoreUnavailableError


def in_pieces(piece):
    found = [piece()]
    while found[-1].next:
        found.append(piece(cursor=found[-1].next))
    return found


def test_a_resume_of_many_keeps_their_order_and_touches_none_twice(rig, monkeypatch):
    monkeypatch.setattr(selection, "_COUNTED_PER_PIECE", 3)
    runs = [rig.start(rig.boom, n, id=n, group="g") for n in range(7)]
    rig.drain()
    chosen = rig.tsumugi.select(state="FAILED")
    assert [(p.count, p.at_most) for p in in_pieces(chosen.count)] == [(3, 7), (3, 7), (1, 7)]
    rig.clock.now += 1
    rig.start(rig.boom, id="later")
    runs[3].resume()
    rig.drain()
    rig.calls.clear()
    # As in the next request.
    chosen = rig.tsumugi.select(state="FAILED", as_of=chosen.as_of)
    assert sum(len(p.done) for p in in_pieces(partial(chosen.resume, limit=2))) == 6
    rig.drain()
    assert rig.calls == [0, 1, 2, 4, 5, 6]
    assert chosen.resume().done == []


def test_a_refusal_stops_nothing_and_subflows_go_with_their_roots(rig):
    @rig.workflow
    def child(i, step):
        step.wait_for_event("never")

    @rig.flow
    def parent(f):
        f.subflow("sub", child)

    live = [parent.start(id=n).id for n in range(2)]
    done = rig.start(rig.echo).id
    rig.drain()
    chosen = rig.tsumugi.select()
    assert (chosen.count().count, chosen.count().subflows) == (3, 2)
    assert [chosen.count(name).count for name in ("cancel", "resume", "delete")] == [2, 0, 1]
    with pytest.raises(InvalidInputError, match="no action 'stop'"):
        chosen.count("stop")
    assert chosen.resume("main").done == []
    assert list(rig.tsumugi.select(state="RUNNING").delete().refused) == live[::-1]
    rig.clock.now += 1
    progress = chosen.cancel()
    assert (progress.done, list(progress.refused)) == (live[::-1], [])
    assert chosen.cancel().done == []
    rig.drain()
    with acting_as("ann"):
        assert len(rig.tsumugi.select(state="CANCELLED").delete().done) == 2
    assert [status.id for status in rig.tsumugi.runs()] == [done]
    [action] = rig.tsumugi.actions()
    assert (action.name, action.by) == ("delete", "ann")
    assert action.details == {"filters": {"state": "CANCELLED"}}


def test_a_new_run_that_gets_a_deleted_ones_position_is_left_alone(memory_rig):
    rig = memory_rig
    runs = [rig.start(rig.echo) for _ in range(4)]
    rig.drain()
    chosen = rig.tsumugi.select()
    first = chosen.delete(limit=1)
    runs[2].delete()
    rig.clock.now += 1
    new = rig.start(rig.echo)
    rig.drain()
    chosen.delete(cursor=first.next)
    assert [status.id for status in rig.tsumugi.runs()] == [new.id]


def test_delete_leaves_nothing_with_no_worker_and_in_bounded_calls(rig, opened):
    @rig.workflow
    def child(i, step):
        pass

    @rig.flow
    def inner(f):
        f.node("only", rig.echo)

    @rig.flow(tags={"a": 1})
    def flow(f):
        f.fan_out("each", child, over=lambda i, d: range(3))
        f.fan_out("subs", inner, over=lambda i, d: range(25))
        f.node("canvas", rig.echo.s(1) | rig.echo.s())

    run = flow.start(id="x")
    with pytest.raises(InvalidStateError, match="Cancel it first"):
        run.delete()
    rig.drain()
    with pytest.raises(InvalidStateError, match="root run"):
        rig.tsumugi.run("inner:x-subs:0").delete()
    rig.commit(lambda draft: workers.remove(draft, rig.boot))
    run.delete()
    assert opened.keys() <= {"served", "cluster"}
    with pytest.raises(ResultExpiredError):
        run.delete()


def test_delete_leaves_nothing_of_a_run_that_was_repaired_and_cut_short(rig, opened):
    @rig.workflow(tags=lambda i: {"n": i})
    def job(i: int, step):
        step.do("check", lambda: 1 / i)
        step.do("child", rig.boom)
        step.do("slow", rig.echo)

    with acting_as("ann"):
        run = job.start(0, group="g")
        run.post("unread", id="p")
        run.send("unheard")
        rig.drain()
        run.resume(input=1)
        rig.drain()
        run.resume(complete={"main:child": None})
        rig.deliver()
        running = rig.claim()
        run.cancel(terminate=True)
    rig.drain()
    run.delete()
    running.succeed("too late")
    rig.commit(lambda draft: workers.remove(draft, rig.boot))
    assert opened.keys() <= {"served", "cluster"}


def test_actions_are_named_and_stay_with_their_own_run(memory_rig, caplog):
    rig = memory_rig
    caplog.set_level(logging.INFO, "celery_tsumugi.actions")

    @rig.workflow
    def job(i, step):
        step.wait_for_event("go")
        raise ValueError

    with acting_as("ann"):
        run = job.start(id="x")
        job.start(id="x")
        run.send("go", "a secret")
        assert (rig.tsumugi.pause(rig.echo), rig.tsumugi.pause(rig.echo)) == (True, False)
    run.post("routine")
    rig.drain()
    run.resume("main")
    with acting_as("bob"):
        run.cancel(5)
        assert [(a.name, a.by, a.details) for a in run.status().actions] == [
            ("start", "ann", {}),
            ("send", "ann", {"event": "go"}),
            ("resume", None, {"from_node": "main"}),
            ("cancel", "bob", {"grace": 5}),
        ]
        run.delete()
    assert job.start(id="x").status().actions == []
    assert [(a.name, a.subject, a.by) for a in rig.tsumugi.actions()] == [
        ("delete", "job:x", "bob"),
        ("pause", "echo", "ann"),
    ]
    assert "delete of 'job:x' by 'bob'" in caplog.text


def test_an_action_whose_reply_was_lost_is_noted_once(memory_rig):
    rig = memory_rig
    run, transact = rig.start(rig.echo), rig.store.inner.transact

    def lose_one_reply(transaction):
        reply = transact(transaction)
        if transaction.writes and reply.committed:
            rig.store.inner.transact = transact
            raise StoreUnavailableError("no reply")
        return reply

    with acting_as("ann"):
        for act in run.cancel, run.delete:
            rig.store.inner.transact = lose_one_reply
            act()
    assert len(rig.tsumugi.actions()) == 1
