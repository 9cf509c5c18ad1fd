"""Deadlines of workflows in other runs, and what a resume does after clean-ups."""

import pytest

from celery_tsumugi import Args, InvalidStateError, StepFailedError
from tests.support.cluster import states


def booking(rig, **options):
    @rig.workflow(**options)
    def book(i, step):
        step.do("book", rig.calls.append, "book")
        step.on_abort("undo", rig.calls.append, "undo")
        return step.wait_for_event("paid")

    return book


def placed(rig, where, book, max_attempts=1, **options):
    @rig.workflow(max_attempts=max_attempts, **options)
    def caller(i, step):
        return step.do("book", book)

    @rig.flow(**options)
    def flow(f):
        if where == "child":
            return f.fan_out("main", book, over=lambda i, d: [None])
        return (f.subflow if where == "subflow" else f.node)("main", book)

    return caller if where == "step" else flow


@pytest.mark.parametrize("whose", ["run", "workflow"])
@pytest.mark.parametrize("where", ["node", "step", "child", "subflow"])
def test_only_a_redo_goes_on_after_clean_ups(rig, where, whose):
    book = booking(rig, deadline=5 if whose == "workflow" else None)
    run = placed(rig, where, book, deadline=5 if whose == "run" else None).start()
    rig.pass_time(10)
    assert "deadline exceeded" in run.status().error
    assert rig.calls == ["book", "undo"]
    with pytest.raises(InvalidStateError, match=r"resume\(from_node='main'\)"):
        run.resume()
    run.resume(from_node="main")
    rig.drain()
    assert (run.status().state, rig.calls) == ("RUNNING", ["book", "undo", "book"])


def test_a_run_of_0_1_0_that_was_undone_has_no_mark_and_is_refused_too(memory_rig, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.engine.nodes.redo.note_clean_ups", lambda draft, node: None)
    run = booking(memory_rig, deadline=5).start()
    memory_rig.pass_time(10)
    with pytest.raises(InvalidStateError, match="from_node"):
        run.resume()


def test_a_redo_starts_over_every_node_that_was_undone(memory_rig):
    book = booking(memory_rig)

    @memory_rig.flow(deadline=5)
    def flow(f):
        f.node("flight", book), f.node("hotel", book)

    run = flow.start()
    memory_rig.pass_time(10)
    run.resume(from_node="flight")
    run.send("paid")
    memory_rig.drain()
    assert (run.status().state, memory_rig.calls.count("book")) == ("COMPLETED", 4)


def test_a_plain_resume_goes_on_where_nothing_was_undone(memory_rig):
    @memory_rig.workflow(deadline=5)
    def workflow(i, step):
        step.do("child", memory_rig.echo, "once")
        step.wait_for_event("go")

    run = workflow.start()
    memory_rig.pass_time(10)
    run.resume()
    run.send("go")
    memory_rig.drain()
    assert (run.status().state, memory_rig.calls) == ("COMPLETED", ["once"])


def test_no_retry_goes_on_with_a_step_that_was_undone(memory_rig):
    book = booking(memory_rig, deadline=5)
    run = placed(memory_rig, "step", book, max_attempts=3).start()
    memory_rig.pass_time(60)
    assert (run.status().state, memory_rig.calls) == ("FAILED", ["book", "undo"])


def test_a_workflows_deadline_stops_its_children_and_nothing_else(rig):
    @rig.workflow(deadline=5)
    def late(i, step):
        step.do("child", slow)

    @rig.performer(delay=60)
    def slow():
        rig.calls.append("slow")

    @rig.flow
    def flow(f):
        node = f.node("late", late)
        f.node("alert", rig.echo, after=[node], trigger="failure", input=lambda i, d: Args("alert"))
        f.node("other", rig.echo, delay=30, input=lambda i, d: Args("other"))

    run = flow.start()
    rig.pass_time(100)
    assert rig.calls == ["alert", "other"]
    assert (states(run)["late"], states(run)["late:child"]) == ("FAILED", "FAILED")
    assert set(rig.timers) == {f"run||{run.id}", "worker||first"}


def test_the_caller_of_a_step_can_catch_its_deadline(memory_rig):
    @memory_rig.workflow(deadline=5)
    def nap(seconds, step):
        step.wait("nap", seconds)

    @memory_rig.workflow
    def caller(i, step):
        step.do("short", nap, 4)
        try:
            step.do("long", nap, 60)
        except StepFailedError as error:
            return str(error)

    run = caller.start()
    memory_rig.pass_time(10)
    assert "deadline exceeded" in run.wait(0)


def test_a_cancel_after_a_missed_deadline_has_the_last_word(rig):
    run = rig.start(rig.echo, deadline=5)
    running = rig.claim()
    rig.pass_time(10)
    run.cancel()
    running.fail()
    assert (run.status().state, states(run)) == ("CANCELLED", {"main": "CANCELLED"})


@pytest.mark.parametrize("kind", ["node", "fan_out", "workflow"])
def test_a_redo_waits_for_the_delay_again(memory_rig, kind):
    rig = memory_rig

    @rig.workflow(delay=3600)
    def workflow(i, step):
        rig.calls.append(None)

    @rig.flow
    def flow(f):
        over = {"over": lambda i, d: [None]} if kind == "fan_out" else {}
        getattr(f, "fan_out" if over else "node")("main", rig.echo, delay=3600, **over)

    run = (workflow if kind == "workflow" else flow).start()
    rig.pass_time(4000)
    run.resume(from_node="main")
    rig.pass_time(3599)
    assert len(rig.calls) == 1
    rig.pass_time(2)
    assert (run.status().state, len(rig.calls)) == ("COMPLETED", 2)


@pytest.mark.parametrize("other", ["event", "node", "child", "nobody"])
@pytest.mark.parametrize("redone", ["node", "child"])
def test_a_redo_keeps_an_event_that_another_node_reads(memory_rig, other, redone):
    rig = memory_rig

    @rig.workflow
    def reader(i, step):
        return step.wait_for_event("go")

    def declare(f, node_id, kind):
        if kind == "event":
            f.wait_for_event("go")
        elif kind == "node":
            f.node(node_id, reader)
        elif kind == "child":
            f.fan_out(node_id, reader, over=lambda i, d: [1, 2])

    @rig.flow
    def flow(f):
        declare(f, "other", other), declare(f, "b", redone)

    run = flow.start()
    run.send("go", 1)
    rig.drain()
    run.resume(from_node="b")
    rig.drain()
    assert run.status().state == ("RUNNING" if other == "nobody" else "COMPLETED")


def test_a_workflow_node_whose_last_step_overruns_its_deadline_fails(memory_rig):
    rig = memory_rig

    def overrun():
        rig.clock.now += 2

    @rig.workflow(deadline=1)
    def late(_, step):
        step.do("slow", overrun)

    @rig.flow
    def flow(f):
        f.node("late", late)

    run = flow.start()
    rig.drain()
    assert "workflow deadline exceeded" in run.status().error


def test_an_event_sent_after_a_redo_outlives_the_deletion_of_its_old_readers(memory_rig):
    rig = memory_rig

    @rig.workflow
    def child(_, step):
        return step.wait_for_event("ok")

    @rig.workflow
    def parent(_, step):
        step.wait_for_event("ok")
        return step.do("child", child, None)

    @rig.flow
    def flow(f):
        f.node("b", parent, after=[f.node("a", rig.echo)])

    run = flow.start()
    run.send("ok", 1)
    rig.pass_time(3)
    run.resume(from_node="a")
    rig.clock.now += 1
    run.send("ok", 2)
    rig.pass_time(3)
    assert run.node("b").result == 2
