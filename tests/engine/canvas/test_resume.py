"""A resume goes on from the failed tasks, and the result backend follows."""

from datetime import UTC, datetime

import pytest
from celery import chain, chord

from celery_tsumugi import context
from celery_tsumugi.engine.canvas import stale
from celery_tsumugi.engine.children import parents
from tests.engine.canvas.results import Results


def failed_run(rig, **options):
    r, rig.failing = Results(rig), {"c"}
    header = [r.part("b"), r.part("c", link_error=[rig.sent.s()]) | r.part("d")]
    first = r.part("a", link=[r.part("link")])
    run = rig.tsumugi.start(chain(first, chord(header, r.part("e")), r.part("f")), **options)
    rig.drain()
    assert [name for name, state in r.states.items() if state == "FAILURE"] == list("cdef")
    rig.calls.clear()
    return run, r


def test_it_runs_no_finished_task_again(rig):
    run, r = failed_run(rig)
    run.resume()
    rig.drain()
    assert (rig.calls, rig.errors) == (["c"], [(r.ids["c"], "sent")] * 2)
    rig.failing.clear()
    run.resume()
    assert [name for name, state in r.states.items() if state != "SUCCESS"] == list("cdef")
    assert "FAILURE" not in r.states.values()
    rig.drain()
    assert rig.calls == list("ccdef")
    value = ["f", ["e", [["b", "a"], ["d", ["c", "a"]]]]]
    assert run.wait(0) == run.async_result.get(timeout=1) == value


def test_it_waits_until_the_backend_has_forgotten_the_failures(rig, monkeypatch):
    monkeypatch.setattr(stale, "PAGE", 3)
    run, r = failed_run(rig)
    rig.backend_is_down = True
    run.resume()
    rig.pass_time(100, work=False)
    assert run.status().state == "SCHEDULED"
    rig.backend_is_down = False
    rig.pass_time(100, work=False)
    assert run.status().state == "RUNNING"
    assert set(r.states.values()) == {"SUCCESS", "PENDING"}


def test_it_goes_on_in_the_end_if_the_backend_stays_away(rig):
    run, _ = failed_run(rig)
    rig.backend_is_down, rig.failing = True, set()
    run.resume()
    rig.pass_time(22 * rig.runtime.registry.settings.lease)
    assert run.status().state == "COMPLETED"


def test_starting_over_forgets_the_successes_too(rig):
    run, r = failed_run(rig)
    rig.failing = {"a"}
    run.resume("main")
    assert set(r.states.values()) == {"PENDING"}
    rig.drain()
    assert r.states == dict.fromkeys("abcdef", "FAILURE") | {"link": "PENDING"}


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_cancel_after_it_ends_the_results_that_were_forgotten(rig, monkeypatch, has_begun):
    monkeypatch.setattr(parents, "MIN_WINDOW", 2)
    r, rig.failing = Results(rig), set("abcdef")
    run = rig.tsumugi.start(chord([r.part(name) for name in "abcdef"], r.part("body")), group="g")
    rig.drain()
    if not has_begun:
        # It takes the group's only place.
        rig.tsumugi.start(rig.part("other", countdown=600), group="g")
    run.resume()
    assert len(rig.queued) == (2 if has_begun else 0)
    run.cancel()
    rig.pass_time(5)
    assert run.status().state == "CANCELLED"
    assert set(r.states.values()) == {"REVOKED"}


def test_a_task_that_a_deadline_stopped_still_waits_for_its_eta(rig):
    eta = datetime.fromtimestamp(rig.clock.now + 100, UTC)
    run = rig.tsumugi.start(rig.part("a", eta=eta), deadline=60)
    rig.pass_time(70)
    assert (run.status().state, run.node("main:0").started_at) == ("FAILED", None)
    run.resume()
    rig.pass_time(29)
    assert rig.calls == []
    rig.pass_time(2)
    assert run.wait(0) == "a"


def test_a_failure_stays_if_its_node_is_not_reopened(rig):
    r, rig.failing = Results(rig), {"tolerated", "later"}

    @rig.flow
    def flow(f):
        items = {"over": lambda i, d: [0], "input": lambda *_: None, "max_failures": None}
        each = f.fan_out("each", r.part("tolerated"), **items)
        used = f.node("used", rig.echo, after=[each])
        f.node("later", r.part("later"), after=[used])

    run = flow.start()
    rig.drain()
    run.resume()
    rig.advance()
    assert r.states == {"tolerated": "FAILURE", "later": "PENDING"}


def test_a_task_that_is_marked_shows_its_result_and_passes_it_on(rig):
    run, r = failed_run(rig)
    [failed] = (node for node in run.nodes() if node.task_id == r.ids["c"])
    run.resume(complete={failed.id: "paid"})
    rig.drain()
    value = ["f", ["e", [["b", "a"], ["d", "paid"]]]]
    assert run.wait(0) == run.async_result.get(timeout=1) == value
    assert (rig.calls, set(r.states.values())) == (list("def"), {"SUCCESS"})
    assert rig.app.AsyncResult(r.ids["c"]).result == "paid"


def workflow_with_a_failed_step(rig):
    r, rig.failing, rig.replay = Results(rig), {"a"}, "reaches it"
    canvas = r.part("a") | r.part("b")

    @rig.workflow
    def work(_, step):
        if rig.replay == "fails":
            raise KeyError
        return step.do("canvas", canvas) if rig.replay == "reaches it" else None

    return work, r


@pytest.mark.parametrize("place", ["run", "subflow", "child of a canvas"])
@pytest.mark.parametrize("end", ["cancel", "deadline", "fails", "goes another way"])
def test_a_failure_stays_if_the_replay_does_not_come_to_its_step(memory_rig, place, end):
    rig = memory_rig
    work, r = workflow_with_a_failed_step(rig)

    @rig.flow
    def inner(f):
        f.node("work", work)

    @rig.flow
    def outer(f):
        f.subflow("inner", inner)

    @rig.task
    def spawner():
        context().spawn("work", work, None)

    target = {"run": work, "subflow": outer, "child of a canvas": spawner.s()}[place]
    run = rig.tsumugi.start(target, deadline=60)
    rig.pass_time(30)
    assert (run.status().state, r.states) == ("FAILED", dict.fromkeys("ab", "FAILURE"))
    rig.failing, rig.replay = set(), end
    run.resume()
    if end == "cancel":
        run.cancel()
    rig.pass_time(61 if end == "deadline" else 1, work=False)
    rig.pass_time(30)
    assert run.status().finished_at
    assert (rig.calls.count("b"), r.states) == (0, dict.fromkeys("ab", "FAILURE"))


def test_the_failures_of_a_step_are_forgotten_before_it_runs_again(rig):
    work, r = workflow_with_a_failed_step(rig)
    run = work.start(None)
    rig.pass_time(30)
    rig.failing, rig.backend_is_down = set(), True
    run.resume()
    rig.pass_time(100)
    assert "forget" in run.node("main:canvas:0").waiting_for
    rig.backend_is_down = False
    rig.pass_time(100, work=False)
    assert (rig.queued, r.states) == (["main:canvas:0"], dict.fromkeys("ab", "PENDING"))
    rig.drain()
    assert (run.wait(0), r.states) == (["b", "a"], dict.fromkeys("ab", "SUCCESS"))


def test_a_step_goes_on_in_the_end_if_the_backend_cannot_forget(memory_rig, caplog):
    rig = memory_rig
    work, _ = workflow_with_a_failed_step(rig)
    run = work.start(None)
    rig.pass_time(30)
    rig.failing, rig.backend_is_down = set(), True
    run.resume()
    rig.pass_time(22 * rig.runtime.registry.settings.lease)
    assert run.wait(0) == ["b", "a"]
    assert "could not forget" in caplog.text


def test_a_nodes_forgotten_result_ends_though_its_next_attempt_stores_no_state(rig):
    @rig.task(bind=True)
    def reports(self):
        if rig.failing:
            self.update_state(state="PROGRESS")
            raise KeyError
        return 1

    rig.failing = True
    run = rig.start(reports)
    rig.drain()
    task_id, rig.failing = run.node("main").task_id, False
    assert rig.app.backend.get_task_meta(task_id, cache=False)["status"] == "FAILURE"
    run.resume()
    assert rig.app.backend.get_task_meta(task_id, cache=False)["status"] == "PENDING"
    rig.drain()
    assert rig.app.backend.get_task_meta(task_id, cache=False)["result"] == 1
