"""`fail_fast` on a fan-out, and cancelled children counted apart from failed ones."""

from dataclasses import replace

import pytest

from celery_tsumugi import FanOut, FlowDefinitionError
from celery_tsumugi.codec import restoring
from celery_tsumugi.codec.fan_outs import Uncollected
from celery_tsumugi.codec.values import Stored, encode
from celery_tsumugi.graphs import to_mermaid
from celery_tsumugi.model.outcomes import Stopped
from celery_tsumugi.testing import run_locally, simulate_flow
from tests.support.cluster import states
from tests.support.races import during_commit

C, F, X = "COMPLETED", "FAILED", "CANCELLED"


def fan_out(rig, task=None, **options):
    @rig.flow
    def job(f):
        options.setdefault("fail_fast", True)
        return f.fan_out("each", task or rig.echo, over=lambda i, d: range(i), **options)

    return job


@pytest.fixture
def picky(rig):
    @rig.task
    def picky(number):
        rig.calls.append(number)
        if number in picky.refused:
            raise ValueError(number)

    picky.refused = {1}
    return picky


def counted(run):
    node, status = run.node("each"), run.status()
    found = node.failed_children, node.cancelled_children
    assert found == (status.failed_children, status.cancelled_children)
    return found


def test_the_error_says_that_a_cancelled_child_counts(rig):
    run = fan_out(rig, fail_fast=False).start(2)
    rig.claim("each:0").report(Stopped("it was terminated"))
    rig.drain()
    assert run.status().error.endswith(
        "0 of 2 children failed, 1 cancelled, and max_failures is 0 for both together)"
    )


def test_those_that_have_not_started_are_cancelled(rig):
    run = fan_out(rig, collect=True).start(4)
    running = rig.claim("each:3")
    rig.claim("each:2").fail()
    rig.drain()
    assert list(states(run).values()) == ["WAITING", X, X, F, "RUNNING"]
    running.succeed(3)
    rig.drain()
    assert (run.status().state, counted(run), rig.calls) == (F, (1, 2), [])
    assert run.status().error == (
        "RuntimeError: boom (in 'each:2'; 1 of 4 children failed, 2 cancelled, "
        "and max_failures is 0)"
    )
    errors = {"2": "RuntimeError: boom"}
    assert run.node("each").result == FanOut(4, 1, 1, {"3": 3}, errors, cancelled=2)
    assert [node.id for node in run.children("each", failed=True)] == ["each:2"]
    assert "1/4 · 1 failed · 2 cancelled" in to_mermaid(run.outline())


@pytest.mark.parametrize("options", [{}, {"batch": 10}, {"max_parallel": 2}, {"concurrency": 1}])
def test_nothing_starts_after_one_failure_too_many(rig, picky, options):
    picky.refused = {1, 3}
    run = fan_out(rig, picky, max_failures=1, **options).start(450)
    rig.drain()
    assert (rig.calls, counted(run), run.status().state) == ([0, 1, 2, 3], (2, 446), F)
    assert all(limit.in_use == limit.waiting == 0 for limit in rig.tsumugi.limits())


def test_a_claim_that_races_with_the_failure_is_refused(rig):
    run = fan_out(rig).start(2)
    first, message = rig.claim("each:0"), rig.take_message("each:1")
    during_commit(rig, first.fail)
    assert rig.claim(message=message) is None
    assert counted(run) == (1, 1)


def test_a_child_that_waits_for_its_retry_goes_on(rig):
    run = fan_out(rig, max_attempts=2).start(3)
    rig.claim("each:0").fail()
    rig.pass_time(5, work=False)
    rig.claim("each:1").fail()
    rig.claim("each:0").fail()
    rig.pass_time(5)
    assert list(states(run).values()) == [F, F, C, X]


def test_a_resume_runs_both_kinds_and_may_give_up_again(rig, picky):
    run = fan_out(rig, picky).start(300)
    for refused, counts in ({1}, (1, 298)), ({5}, (1, 294)):
        picky.refused = refused
        rig.drain()
        assert counted(run) == counts
        run.resume()
    picky.refused = ()
    rig.drain()
    assert sorted(rig.calls) == sorted([1, 5, *range(300)])
    assert (run.wait(0), counted(run)) == (FanOut(300, 300, 0), (0, 0))


@pytest.mark.parametrize("kind", ["flow", "signature"])
def test_children_that_are_flows_or_canvases(rig, picky, kind):
    @rig.flow
    def inner(f):
        f.node("pick", picky, input=lambda i, d: {"number": i})

    child = inner if kind == "flow" else picky.s() | rig.echo.si("next")
    run = fan_out(rig, child, max_parallel=1).start(4)
    rig.pass_time(10)
    assert ([n for n in rig.calls if n != "next"], counted(run)) == ([0, 1], (1, 2))
    picky.refused = ()
    run.resume()
    rig.pass_time(10)
    assert (run.wait(0).succeeded, counted(run)) == (4, (0, 0))


def test_a_step_that_is_retried_runs_the_cancelled_children(rig, picky):
    job = fan_out(rig, picky)

    @rig.workflow(max_attempts=2)
    def outer(i, step):
        step.do("job", job, 3)

    run = outer.start()
    rig.drain()
    picky.refused = ()
    rig.pass_time(10)
    assert (rig.calls, run.status().state) == ([0, 1, 1, 2], C)


def test_a_cancel_of_the_run_counts_no_child_as_failed(rig):
    run = fan_out(rig, fail_fast=False).start(3)
    rig.claim("each:1").fail()
    run.cancel()
    rig.drain()
    assert (counted(run), run.node("each").result.cancelled) == ((1, 2), 2)


def test_failed_children_are_found_among_many_cancelled_ones(rig, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.engine.children.failed._IDS_PER_READ", 3)
    run = fan_out(rig, max_failures=2).start(20)
    for number in 2, 11, 18:
        rig.claim(f"each:{number}").fail()
    rig.drain()
    pages = (run.children("each", failed=True, after=a, limit=2) for a in (None, "each:11"))
    assert [[node.id for node in page] for page in pages] == [["each:2", "each:11"], ["each:18"]]


def test_passing_many_cancelled_children_takes_few_reads(rig, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.engine.children.failed._IDS_PER_READ", 2)
    run = fan_out(rig).start(100)
    rig.claim("each:0").fail()
    rig.drain()
    rig.store.calls.clear()
    assert run.children("each", failed=True, after="each:0") == []
    assert len(rig.store.calls) < 15


@pytest.mark.parametrize("summary", [FanOut(3, 0, 1, {}, {"0": "x"}, 2), Uncollected(3, 0, 1, 2)])
def test_a_stored_summary_keeps_the_count(summary):
    text = encode(summary, 1000, "")
    assert restoring.restore(Stored(text), FanOut).cancelled == 2
    older = Stored(text.replace(',"cancelled",2', ""))
    assert restoring.restore(older, FanOut).cancelled == 0


def test_the_test_helpers_know_it(rig, picky):
    job = fan_out(rig, picky)
    assert counted(run_locally(job, 4)) == (1, 2)
    assert [node.state for node in simulate_flow(job, 3, fails=["each:1"]).nodes] == [C, F, X, F]


def test_it_needs_a_limit_and_newer_workers(rig):
    with pytest.raises(FlowDefinitionError, match="fail_fast needs a number"):
        fan_out(rig, max_failures=None)
    shape = fan_out(rig).shape
    plain = replace(shape, nodes=(replace(shape.nodes[0], fail_fast=False),))
    assert (shape.format, plain.format, "fail_fast" in plain.text) == (2, 1, False)
