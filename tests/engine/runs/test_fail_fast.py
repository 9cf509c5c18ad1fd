"""`fail_fast` on a flow: what its first failure stops, and what it spares."""

import pytest

from celery_tsumugi import Args, FlowDefinitionError
from celery_tsumugi.testing import simulate_flow
from tests.support.cluster import states
from tests.support.races import during_commit

C, F, X, S, P = "COMPLETED", "FAILED", "CANCELLED", "SKIPPED", "PENDING"


def say(text):
    return lambda i, d: Args(text)


@pytest.fixture
def job(rig):
    @rig.flow(fail_fast=True, deadline=100)
    def job(f):
        a = f.node("a", rig.echo)
        b = f.node("b", rig.echo)
        f.node("next", rig.echo, after=[b])
        f.node("always", rig.echo, after=[a], trigger="always")
        f.node("mend-a", rig.echo, after=[a], trigger="failure", input=say("mend-a"))
        f.node("mend-b", rig.echo, after=[b], trigger="failure", input=say("mend-b"))
        f.node("unlock", rig.echo, after=[b], trigger="finally", input=say("unlock"))
        f.on_failure("alert", rig.echo, input=lambda i, d: Args(d.failure.node))

    return job


def ending(run):
    status = run.status()
    return status.state, status.error_node, status.error


def test_the_other_branches_stop_and_the_handlers_run_in_order(rig, job):
    run = job.start()
    rig.claim("a").fail()
    rig.drain()
    assert rig.calls == ["mend-a", "unlock", "a"]
    stopped = dict.fromkeys(["b", "next", "always", "mend-b"], X)
    assert states(run) == {"a": F, "mend-a": C, "unlock": C, "alert": C, **stopped}
    assert ending(run) == (F, "a", "RuntimeError: boom")
    assert run.node("b").error == "node 'a' has failed (fail_fast)"


@pytest.mark.parametrize(("how", "state"), [("succeed", C), ("fail", X)])
def test_a_running_node_ends_by_itself(rig, job, how, state):
    run = job.start()
    a, b = rig.claim("a"), rig.claim("b")
    a.fail()
    rig.drain()
    assert rig.calls == ["mend-a"]
    getattr(b, how)()
    rig.drain()
    assert (states(run)["b"], states(run)["next"], ending(run)[:2]) == (state, X, (F, "a"))


def test_of_two_failures_at_once_one_is_the_first(rig, job):
    run = job.start()
    a, b = rig.claim("a"), rig.claim("b")
    during_commit(rig, lambda: b.fail("b"))
    a.fail("a")
    rig.drain()
    assert (rig.calls, ending(run)) == (["mend-b", "unlock", "b"], (F, "b", "RuntimeError: b"))


def test_a_resume_runs_what_was_stopped(rig, job):
    run = job.start()
    for node_id in "a", "b":
        rig.claim(node_id).fail()
        rig.drain()
        assert ending(run)[:2] == (F, node_id)
        run.resume()
    rig.drain()
    assert [states(run)[n] for n in ("a", "b", "next", "always", "alert")] == [C, C, C, C, S]
    assert ending(run) == (C, None, None)


@pytest.mark.parametrize("cause", ["cancel", "deadline"])
def test_a_later_abort_stops_the_spared_handlers(rig, job, cause):
    run = job.start()
    rig.claim("a").fail()
    if cause == "cancel":
        run.cancel()
    else:
        rig.pass_time(101, work=False)
    rig.drain()
    assert states(run)["mend-a"] == X
    expected = (["unlock"], (X, None)) if cause == "cancel" else (["unlock", "a"], (F, "a"))
    assert (rig.calls, ending(run)[:2]) == expected


def test_the_grace_does_not_apply_to_a_spared_handler(rig, job):
    rig.configure(cancel_grace=5)
    run = job.start()
    rig.claim("b")
    rig.claim("a").fail()
    rig.claim("mend-a")
    rig.pass_time(10)
    assert (states(run)["b"], states(run)["mend-a"]) == (X, "RUNNING")


def test_a_handler_may_wait_for_a_finally_node(rig):
    @rig.flow(fail_fast=True)
    def job(f):
        a, b = f.node("a", rig.boom), f.wait_for_event("b")
        unlock = f.node("unlock", rig.echo, after=[b], trigger="finally")
        f.node("mend", rig.echo, after=[a, unlock], trigger="failure")

    run = job.start()
    rig.drain()
    assert (states(run), run.status().state) == ({"a": F, "b": X, "unlock": C, "mend": C}, F)


def test_subflows_and_clean_ups(rig):
    @rig.flow
    def inner(f):
        f.node("say", rig.echo, input=lambda i, d: Args(i))

    @rig.workflow
    def trip(i, step):
        step.on_abort("undo", rig.calls.append, "undone")
        step.wait_for_event("never")

    @rig.flow(fail_fast=True)
    def job(f):
        f.node("trip", trip)
        a = f.node("a", rig.echo)
        f.subflow("other", inner, input=lambda i, d: "other")
        f.subflow("mend", inner, after=[a], trigger="failure", input=lambda i, d: "mend")

    run = job.start()
    rig.deliver("trip")
    rig.claim("a").fail()
    rig.drain()
    assert sorted(rig.calls) == ["mend", "undone"]
    assert states(run) == {"trip": X, "a": F, "other": X, "mend": C}


def test_the_failed_nodes_errbacks_still_run(rig):
    @rig.flow(fail_fast=True)
    def job(f):
        f.node("a", rig.boom.s().on_error(rig.echo.si("errback")))

    run = job.start()
    rig.pass_time(10)
    assert (rig.calls, run.status().state) == (["boom", "errback"], F)


def test_a_cancel_of_the_parent_has_the_last_word(rig):
    @rig.flow(fail_fast=True)
    def inner(f):
        f.wait_for_event("mend", after=[f.node("a", rig.boom)], trigger="failure")

    @rig.flow
    def outer(f):
        f.subflow("inner", inner)

    run = outer.start()
    rig.drain()
    run.cancel()
    rig.drain()
    assert rig.tsumugi.run(run.node("inner").child_run_id).status().state == X


def test_simulate_flow_knows_it(job):
    done = simulate_flow(job, fails=["a"])
    assert (done.state, {n.id: n.state for n in done.nodes}["next"]) == (F, X)


def test_it_is_in_the_shape_only_if_it_is_on(rig):
    def job(f):
        f.node("a", rig.echo)

    on, off = (rig.flow(job, name=f"job{on}", fail_fast=on).shape for on in (True, False))
    assert (on.format, off.format, "fail_fast" in off.text) == (2, 1, False)
    assert type(on).parse(on.text) == on
    with pytest.raises(FlowDefinitionError, match="True or False"):
        rig.flow(job, fail_fast="no")
    with pytest.raises(FlowDefinitionError, match="unknown option 'fail_fast'"):
        rig.tsumugi.define_workflow("trip", fail_fast=True)
