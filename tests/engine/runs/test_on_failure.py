"""`on_failure` of flows and workflows: each cause of a failure, and what may come between."""

import json

import pytest

from celery_tsumugi import Args, FlowDefinitionError, RunFailedError, RunFailure, context
from celery_tsumugi.graphs import to_mermaid
from celery_tsumugi.model import keys
from celery_tsumugi.model.outcomes import Lost
from celery_tsumugi.model.transaction import Transaction
from celery_tsumugi.testing import run_locally, simulate_flow
from tests.support.cluster import states
from tests.support.races import during_commit

C, F, X, S, P = "COMPLETED", "FAILED", "CANCELLED", "SKIPPED", "PENDING"


@pytest.fixture
def told():
    return []


@pytest.fixture
def alert(rig, told):
    @rig.task
    def alert(value, failure: RunFailure):
        told.append((value, failure))

    return alert


def tell(i, d):
    return Args(i, d.failure)


@pytest.fixture
def job(rig, alert):
    @rig.flow(deadline=100)
    def job(f):
        f.on_failure("alert", alert, input=tell, max_attempts=2)
        first = f.node("first", rig.echo)
        second = f.node("second", rig.echo, after=[first])
        f.node("unlock", rig.echo, after=[second], trigger="finally")

    return job


def test_it_is_skipped_when_the_run_completes(rig, job, told):
    run = job.start()
    rig.drain()
    assert (run.status().state, states(run)["alert"], told) == (C, S, [])


def test_it_runs_last_and_once_for_a_failure_upstream(rig, job, told):
    run = job.start(7)
    rig.claim("first").fail("no ink")
    assert rig.queued == ["unlock"]
    rig.claim("unlock").fail("later")
    status = run.status()
    assert (status.state, status.waiting_for) == ("RUNNING", "its on_failure nodes to end")
    rig.pass_time(1000)
    assert told == [(7, RunFailure("first", "RuntimeError", "no ink", ""))]
    assert (run.status().state, run.status().error_node) == (F, "first")


def test_it_runs_after_a_stall(rig, job, told):
    job.start()
    rig.claim("first").report(Lost("its worker was lost"))
    rig.drain()
    assert [(f.node, f.message[:19]) for _, f in told] == [("first", "its worker was lost")]


def test_it_runs_after_a_deadline_once_all_else_has_ended(rig, job, told):
    run = job.start()
    attempt = rig.claim("first")
    rig.pass_time(200)
    assert states(run) == {"first": "RUNNING", "second": F, "unlock": P, "alert": P}
    attempt.fail()
    rig.drain()
    assert told == [(None, RunFailure("first", "", "run deadline exceeded", ""))]
    assert (run.status().state, states(run)["unlock"]) == (F, C)


@pytest.mark.parametrize("limit", [1, 5])
def test_it_runs_when_there_are_too_many_nodes(rig, alert, told, limit):
    rig.configure(max_nodes=limit)

    @rig.flow
    def wide(f):
        f.fan_out("each", rig.echo, over=lambda i, d: range(9))
        f.on_failure("alert", alert, input=tell)

    run = wide.start()
    rig.drain()
    assert ["tsumugi_max_nodes" in failure.message for _, failure in told] == [True]
    assert run.status().state == F


def test_it_runs_after_a_callback_raised_and_reads_every_node(rig):
    @rig.flow
    def job(f):
        first = f.node("first", rig.echo, input=lambda i, d: Args(3))
        bad = f.node("bad", rig.echo, after=[first], input=lambda i, d: Args(d.failure))
        f.node("last", rig.echo, after=[bad])
        f.on_failure("alert", rig.echo, input=lambda i, d: Args([d[first], d.failure.type]))
        f.on_failure("page", rig.echo, when=lambda i, d: d.failure.node == "first")

    run = job.start()
    rig.drain()
    assert (rig.calls, states(run)["page"]) == ([3, [3, "DependencyError"]], S)
    assert "only a node of f.on_failure" in run.status().error


def test_it_takes_references(rig):
    @rig.flow
    def job(f):
        each = f.fan_out("each", rig.echo, over=[1, 2])
        f.node("bad", rig.boom, after=[each])
        f.on_failure("alert", rig.echo, input=Args([f.input, each.values]))

    run = job.start(7)
    rig.drain()
    assert run.node("alert").result == [7, [1, 2]]


def test_the_deadline_does_not_stop_it(rig, job):
    run = job.start()
    rig.claim("first").fail()
    rig.deliver("unlock")
    rig.claim("alert").fail()
    rig.pass_time(200, work=False)
    rig.drain()
    assert (states(run)["alert"], run.status().error) == (C, "RuntimeError: boom")


@pytest.mark.parametrize("how", ["task", "callback", "too many nodes"])
def test_its_own_failure_leaves_the_runs_error(rig, how):
    rig.configure(max_nodes=4)

    @rig.task
    def handler():
        for number in range(9 if how == "too many nodes" else 1 // 0):
            context().spawn(number, rig.echo)

    @rig.flow
    def job(f):
        f.node("work", rig.boom)
        f.on_failure("bad", handler, input=lambda i, d: 1 // 0 if how == "callback" else None)
        f.on_failure("good", rig.echo)

    run = job.start()
    rig.drain()
    assert states(run) == {"work": F, "bad": F, "good": C}
    with pytest.raises(RunFailedError, match="boom"):
        run.wait(0)


@pytest.mark.parametrize("deadline", [False, True])
@pytest.mark.parametrize("moment", ["before", "backoff", "queued"])
def test_a_cancel_stops_it(rig, job, told, moment, deadline):
    run = job.start()
    attempt = rig.claim("first")
    rig.pass_time(200 * deadline)
    attempt.fail()
    if moment != "before":
        rig.deliver("unlock")
    if moment == "backoff":
        rig.claim("alert").fail()
    run.cancel()
    rig.drain()
    status = run.status()
    assert (status.state, status.error_node, states(run)["alert"], told) == (X, None, X, [])


def test_a_cancel_that_races_with_the_last_failure(rig, job, told):
    run = job.start()
    rig.claim("first").fail()
    attempt = rig.claim("unlock")
    during_commit(rig, run.cancel)
    attempt.succeed()
    rig.drain()
    assert (run.status().state, told) == (X, [])


def test_it_runs_again_for_each_resume_that_fails(rig, job, told):
    run = job.start()
    for node_id in "first", "second":
        rig.claim(node_id).fail(node_id)
        rig.drain()
        run.resume()
        if node_id == "first":
            rig.deliver("first")
    rig.drain()
    assert [failure.message for _, failure in told] == ["first", "second"]
    assert (run.status().state, states(run)["alert"]) == (C, S)


def test_a_resume_deletes_its_children_and_steps(rig):
    @rig.workflow
    def report(i, step):
        step.do("mail", rig.echo, i)

    @rig.flow
    def job(f):
        f.node("work", rig.echo)
        f.on_failure("report", report, input=lambda i, d: d.failure.message)

    run = job.start()
    for message in "one", "two":
        rig.claim("work").fail(message)
        rig.drain()
        run.resume()
    rig.drain()
    assert rig.calls == ["one", "two", None]
    assert (states(run), run.status().counts) == ({"work": C, "report": S}, {C: 1, S: 1})


def test_a_subflows_handler_comes_before_its_parents(rig, job, alert, told):
    @rig.flow
    def outer(f):
        f.subflow("inner", job, input=lambda i, d: "inner")
        f.on_failure("alert", alert, input=tell)

    outer.start("outer")
    rig.claim("first").fail()
    rig.drain()
    assert [(value, f.node) for value, f in told] == [("inner", "first"), ("outer", "inner")]


def test_a_cancel_of_the_parent_stops_it_after_a_deadline_too(rig, job, told):
    @rig.flow
    def outer(f):
        f.subflow("inner", job)

    run = outer.start()
    attempt = rig.claim("first")
    rig.pass_time(200)
    run.cancel()
    attempt.fail()
    rig.drain()
    assert (run.status().state, told) == (X, [])


def test_a_flow_as_the_handler_outlasts_the_abort(rig):
    @rig.flow
    def notify(f):
        f.node("mail", rig.echo, input=lambda i, d: Args(i))

    @rig.flow(deadline=10)
    def job(f):
        f.wait_for_event("never")
        f.on_failure("notify", notify, input=lambda i, d: d.failure.node)

    run = job.start()
    rig.pass_time(20)
    assert (rig.calls, run.status().state) == (["never"], F)


def test_a_canvas_as_the_handler_starts_over_after_a_resume(rig):
    @rig.flow(deadline=10)
    def job(f):
        f.wait_for_event("never")
        f.on_failure("notify", rig.echo.si("mail") | rig.boom.si("page"))

    run = job.start()
    rig.pass_time(20)
    run.resume()
    rig.pass_time(20)
    assert (rig.calls, run.status().error) == (["mail", "page"] * 2, "run deadline exceeded")


def test_the_run_keeps_its_place_in_its_group_meanwhile(rig, job):
    first, second = job.start(group="g"), job.start(group="g")
    rig.claim("first", first).fail()
    rig.deliver("unlock")
    assert second.status().state == "SCHEDULED"
    rig.deliver("alert")
    assert second.status().state == "RUNNING"


def test_a_workflows_handler_follows_its_clean_ups(rig, alert, told):
    @rig.workflow(on_failure=alert, deadline=10)
    def trip(i, step):
        step.on_abort("undo", told.append, "undone")
        step.wait_for_event("never")

    run = trip.start({"to": "Oslo"})
    rig.pass_time(20)
    failure = RunFailure("main", "", "run deadline exceeded", "")
    assert told == ["undone", ({"to": "Oslo"}, failure)]
    assert states(run) == {"main": F, "on_failure": C}


def test_a_workflows_handler_gets_the_input_of_the_last_restart(rig, alert, told):
    @rig.workflow(on_failure=alert)
    def count(i: int, step):
        if i:
            step.restart(i - 1)
        return 1 / i

    run = count.start(2)
    rig.pass_time(10)
    [(value, failure)] = told
    assert (value, failure.type) == (0, "ZeroDivisionError")
    assert "return 1 / i" in failure.traceback
    assert run.status().counts == {F: 1, C: 1}


@pytest.mark.parametrize("place", ["node", "fan-out", "spawn", "step"])
def test_a_workflows_handler_runs_wherever_the_workflow_stands(rig, alert, told, place):
    @rig.workflow(on_failure=alert)
    def divide(i: int, step):
        return 1 / i

    @rig.task
    def calling(number):
        if place == "spawn":
            return context().spawn("child", divide, number)
        return context().step.do("step", divide, number)

    @rig.flow
    def outer(f):
        if place == "fan-out":
            return f.fan_out("a", divide, over=[f.input])
        if place == "node":
            return f.node("a", divide, input=f.input)
        return f.node("a", calling, input=Args(f.input))

    good, bad = outer.start(2), outer.start(0)
    rig.pass_time(10)
    assert (good.status().state, bad.status().state) == (C, F)
    assert [(value, failure.type) for value, failure in told] == [(0, "ZeroDivisionError")]


def test_a_worker_without_the_code_leaves_it_to_one_that_has_it(rig, alert, told):
    @rig.workflow(on_failure=alert)
    def trip(i, step):
        pass

    run = trip.start()
    rig.twin().claim("main").fail()
    rig.pass_time(60)
    assert (len(told), run.status().state) == (1, F)


def test_only_the_runs_that_have_it_are_kept_from_older_workers(rig, job):
    def format_of(run):
        reply = rig.store.transact(Transaction(reads=[keys.run(run.id)]))
        return json.loads(reply.values[0])["v"]

    @rig.workflow(on_failure=None)
    def plain(i, step):
        pass

    assert (format_of(job.start()), format_of(plain.start())) == (2, 1)


def test_the_test_helpers_and_the_graphs_know_it(rig, job, alert, told):
    done = simulate_flow(job, 1, fails=["first"])
    assert (done.state, done.nodes[-1].id, done.nodes[-1].state) == (F, "alert", C)
    assert 'n3("alert<br>[on_failure] alert"):::declared\n    n2 -.-> n3' in to_mermaid(
        job.shape.nodes
    )

    @rig.workflow(on_failure=alert)
    def divide(i, step):
        return 1 / i

    assert run_locally(divide, 0).status().state == F
    assert [failure.type for _, failure in told] == ["ZeroDivisionError"]


def test_wrong_declarations(rig, job):
    def placed(f):
        f.on_failure("alert", rig.echo, after=[f.node("work", rig.echo)])

    def by_trigger(f):
        f.node("alert", rig.echo, after=[f.node("work", rig.echo)], trigger="on_failure")

    def alone(f):
        f.on_failure("alert", rig.echo)

    for function, words in (placed, "takes no after"), (by_trigger, "unknown"), (alone, "only"):
        with pytest.raises(FlowDefinitionError, match=words):
            rig.flow(function)
    for target in job, rig.echo.s(), print:
        with pytest.raises(FlowDefinitionError, match="Celery task"):
            rig.tsumugi.define_workflow("trip", on_failure=target)
