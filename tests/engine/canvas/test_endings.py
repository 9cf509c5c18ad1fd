"""A run of a canvas always ends, and so does the result of each of its tasks."""

from datetime import UTC, datetime

import pytest
from celery import chain, chord, group

from celery_tsumugi import RunFailedError, StoreUnavailableError
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import REVOKED, TERMINATED, Destination, Receipt, Sent
from celery_tsumugi.model.outcomes import Stopped, TimedOut
from tests.engine.canvas.results import Results


def lose(rig, node_id):
    """Another worker claims the node, and is never heard of again."""
    doomed = rig.twin()
    doomed.worker_lease()
    doomed.claim(node_id)
    rig.pass_time(3 * rig.runtime.registry.settings.lease)


def test_a_lost_task_stalls_and_its_errbacks_fire_once(rig):
    r = Results(rig)
    first = r.part("a", link_error=[rig.called.s(), rig.sent.s()])
    run = rig.tsumugi.start(first | r.part("b", link_error=[rig.sent.s()]))
    lose(rig, "main:0")
    assert run.node("main:0").state == "STALLED"
    assert r.states == {"a": "FAILURE", "b": "FAILURE"}
    assert r.error("a") == r.error("b") == "WorkerLostError"
    assert rig.errors == [(r.ids["a"], "WorkerLostError"), (r.ids["a"], "sent")]
    assert (run.status().state, run.status().error_node, rig.calls) == ("FAILED", "main:0", [])


def test_a_task_that_is_lost_just_after_its_success_was_stored_shows_as_lost(rig):
    r = Results(rig)
    run = rig.tsumugi.start(r.part("a") | r.part("b"))
    rig.app.backend.store_result(r.ids["a"], "never committed", "SUCCESS")
    lose(rig, "main:0")
    assert r.error("a") == "WorkerLostError"
    run.resume()
    rig.drain()
    assert (r["a"]["result"], run.wait(0)) == ("a", ["b", "a"])


def test_a_task_that_is_killed_at_its_limit_after_its_success_was_stored_shows_as_failed(rig):
    r = Results(rig)
    rig.tsumugi.start(r.part("a") | r.part("b"))
    rig.app.backend.store_result(r.ids["a"], "never committed", "SUCCESS")
    rig.claim().report(TimedOut(Failure("3", "TimeLimitExceeded")))
    rig.drain()
    assert r.states == {"a": "FAILURE", "b": "FAILURE"}


def test_a_state_that_a_node_stores_in_an_outage_ends_though_its_process_dies(rig, monkeypatch):
    scheduler = rig.runtime.scheduler
    monkeypatch.setattr(scheduler, "sleep", lambda seconds: None)

    def refuse_once(transaction):
        del scheduler.transact
        raise StoreUnavailableError("it is away")

    @rig.app.task(name="reports", bind=True, shared=False)
    def reports(self):
        scheduler.transact = refuse_once
        self.update_state(state="PROGRESS")
        raise KeyboardInterrupt

    run = rig.tsumugi.start(reports)
    with pytest.raises(KeyboardInterrupt):
        rig.deliver()
    rig.drain()
    node = run.node("main")
    assert (node.state, rig.app.AsyncResult(node.task_id).state) == ("STALLED", "FAILURE")


@pytest.mark.parametrize(("why", "reason"), [(REVOKED, "revoked"), (TERMINATED, "terminated")])
def test_a_revoked_task_has_celerys_own_reason(rig, why, reason):
    r = Results(rig)
    rig.tsumugi.start(r.part("a"))
    rig.claim().report(Stopped(why))
    rig.drain()
    assert (r.states, r["a"]["result"].args) == ({"a": "REVOKED"}, (reason,))


def test_a_lost_member_gives_the_body_a_chord_error(rig):
    r = Results(rig)
    body = r.part("body", link_error=[rig.called.s()])
    run = rig.tsumugi.start(chord([r.part("a"), r.part("b")], body))
    lose(rig, "main:0:1")
    assert r.states == {"a": "SUCCESS", "b": "FAILURE", "body": "FAILURE"}
    assert f"Dependency {r.ids['b']} raised WorkerLostError" in str(r["body"]["result"])
    assert rig.errors == [(r.ids["body"], "ChordError")]
    assert run.status().state == "FAILED"


def test_a_lost_task_is_repeated_if_it_is_at_least_once(rig):
    r = Results(rig)
    canvas = r.part("a", link_error=[rig.called.s()]) | r.part("b")
    run = rig.tsumugi.start(canvas, guarantee="at-least-once")
    lose(rig, "main:0")
    assert run.wait(0) == ["b", "a"]
    assert (run.node("main:0").attempts, rig.errors) == (2, [])
    assert r.states == {"a": "SUCCESS", "b": "SUCCESS"}


def test_a_cancel_ends_each_result_also_in_unopened_groups_and_delayed_links(rig):
    r = Results(rig)
    first = r.part("a", link=[r.part("link", countdown=600) | r.part("after link")])
    inner = chord([r.part("d"), r.part("e")], r.part("f"))
    failing = r.part("b", link_error=[rig.sent.s()])
    run = rig.tsumugi.start(chain(first, failing, group(r.part("c"), inner), r.part("g")))
    rig.deliver("main:0")
    run.cancel()
    rig.drain()
    assert run.status().state == "CANCELLED"
    assert r.states == dict.fromkeys(r.ids, "REVOKED") | {"a": "SUCCESS"}
    assert (rig.calls, rig.errors) == (["a"], [])


def test_a_state_that_an_attempt_stores_after_it_was_given_up_does_not_last(rig):
    @rig.task(bind=True)
    def stubborn(self):
        run.cancel(grace=0)
        assert run.status().state == "CANCELLED"
        raise self.retry()

    run = rig.tsumugi.start(stubborn.s())
    rig.drain()
    assert run.async_result.state == "REVOKED"


def test_ignore_ends_the_run_and_stores_nothing(rig):
    r = Results(rig)
    run = rig.tsumugi.start(chord([r.part("a"), r.part("ignore")], r.part("body")))
    rig.drain()
    assert run.status().state == "COMPLETED"
    assert r.states == {"a": "SUCCESS", "ignore": "PENDING", "body": "PENDING"}


def test_a_run_waits_for_the_backend_but_not_for_ever(rig):
    lease = rig.runtime.registry.settings.lease
    for outage, state in (2 * lease, "FAILURE"), (30 * lease, "PENDING"):
        r, rig.failing, rig.backend_is_down = Results(rig), {"a"}, True
        run = rig.tsumugi.start(r.part("a") | r.part("b"))
        rig.pass_time(outage)
        assert run.status().state == ("RUNNING" if state == "FAILURE" else "FAILED")
        rig.backend_is_down = False
        rig.pass_time(lease)
        assert (run.status().state, r.states["b"]) == ("FAILED", state)


def test_a_task_that_has_succeeded_shows_so_though_what_it_added_fails(rig):
    r, rig.failing = Results(rig), {"added"}

    # As if the backend had refused the tracer's write, which leaves the state to the run.
    @rig.task(bind=True, store_eager_result=False)
    def adder(self):
        self.add_to_chord(r.part("added"))
        return "own"

    member = adder.s()
    r.ids["adder"] = member.freeze().id
    run = rig.tsumugi.start(chord([member], r.part("body")))
    rig.drain()
    assert run.status().state == "FAILED"
    assert r.states == {"adder": "SUCCESS", "added": "FAILURE", "body": "FAILURE"}


def test_a_task_that_empties_its_chain_is_still_replaced(rig):
    @rig.task(bind=True)
    def outer(self):
        return self.replace(inner.s())

    @rig.task(bind=True)
    def inner(self):
        self.request.chain = None
        return self.replace(rig.part("replacement"))

    run = rig.tsumugi.start(outer.s() | rig.part("dropped"))
    rig.drain()
    assert (run.status().state, rig.calls) == ("COMPLETED", ["replacement"])


def test_a_chord_whose_body_is_a_group_can_replace_a_step(rig):
    @rig.task(bind=True)
    def replaced(self):
        return self.replace(chord([rig.part("a")], group(rig.part("b"), rig.part("c"))))

    run = rig.tsumugi.start(replaced.s() | rig.echo.s())
    rig.drain()
    assert run.wait(0) == [["b", ["a"]], ["c", ["a"]]]


@pytest.mark.parametrize("form", ["chord", "chain", "chain as body"])
def test_a_last_task_gets_a_result_from_a_chord_whose_body_is_a_group(rig, form):
    @rig.task(bind=True)
    def replaced(self):
        body = group(rig.echo.si(1), rig.echo.si(2))
        body = rig.echo.si() | body if form == "chain as body" else body
        new = chord([rig.echo.si()], body)
        return self.replace(rig.echo.si() | new if form == "chain" else new)

    run = rig.tsumugi.start(replaced.s())
    rig.drain()
    assert run.wait(0) == run.async_result.result == [1, 2]


def test_what_is_added_past_the_limit_of_nodes_ends_with_the_run(rig):
    rig.configure(max_nodes=6)
    r = Results(rig)

    @rig.task(bind=True)
    def adder(self):
        for name in "ab":
            self.add_to_chord(r.part(name))

    member = adder.s()
    r.ids["adder"] = member.freeze().id
    run = rig.tsumugi.start(chord([member], r.part("body")))
    rig.drain()
    assert "tsumugi_max_nodes" in run.status().error
    assert run.node("main:0:0").state == "FAILED"
    assert r.states == dict.fromkeys(r.ids, "FAILURE") | {"adder": "SUCCESS"}


def test_a_countdown_counts_from_the_step_before_and_an_eta_does_not(rig):
    eta = datetime.fromtimestamp(rig.clock.now + 100, UTC)
    rig.tsumugi.start(
        rig.part("a", countdown=10) | rig.part("b", countdown=20) | rig.part("c", eta=eta)
    )
    for seconds, calls in (9, ""), (2, "a"), (18, "a"), (2, "ab"), (68, "ab"), (2, "abc"):
        rig.pass_time(seconds)
        assert rig.calls == list(calls)


def test_a_task_expires_though_no_worker_gets_its_message(rig):
    r = Results(rig)
    header = [r.part("a", countdown=10, expires=25, link_error=[rig.sent.s()]), r.part("b")]
    run = rig.tsumugi.start(chord(header, r.part("body")))
    rig.deliver("main:0:1")
    rig.pass_time(10, work=False)
    message = rig.take_message("main:0:0")
    assert message.expires_in == pytest.approx(15, abs=0.1)
    receipt = Receipt(message, Sent(Destination("celery"), 0, message.expires_in))
    rig.commit(lambda draft: delivery.after_send(draft, [receipt]))
    rig.pass_time(16)
    assert r.states == {"a": "REVOKED", "b": "SUCCESS", "body": "FAILURE"}
    assert (r.error("body"), rig.errors) == ("ChordError", [])
    with pytest.raises(RunFailedError, match="expired"):
        run.wait(0)


def test_a_task_that_keeps_storing_its_progress_still_times_out(rig):
    @rig.task(bind=True)
    def busy(self):
        for done in range(3):
            rig.clock.now += 40
            self.update_state(state="PROGRESS", meta=done)

    run = rig.tsumugi.start(busy.s(), timeout=100)
    rig.drain()
    assert "timed out" in (run.status().error or "")
    assert run.node("main:0").progress == 2


def test_chunks_can_replace_a_task(rig):
    @rig.task(bind=True)
    def split(self):
        return self.replace(rig.echo.chunks([(1,), (2,), (3,)], 2))

    runs = [rig.tsumugi.start(each) for each in (split.s(), split.s() | rig.echo.s())]
    rig.drain()
    assert [(run.wait(0), run.async_result.result) for run in runs] == [([[1, 2], [3]],) * 2] * 2


def test_arguments_that_the_backend_cannot_show_do_not_hold_up_the_end(rig):
    r, rig.failing = Results(rig), {"a"}
    rig.app.conf.result_extended = True
    odd = r.part("odd", serializer="pickle").clone([{1}])
    run = rig.tsumugi.start(r.part("a") | group(odd, r.part("b")))
    rig.drain()
    assert run.status().state == "FAILED"
    assert r.states == dict.fromkeys(r.ids, "FAILURE")


@pytest.mark.parametrize("place", ["a header's group", "a replacement"])
def test_a_chord_error_names_the_first_member_though_it_has_failed_last(memory_rig, place):
    rig, r = memory_rig, Results(memory_rig)
    rig.failing, members = {"a", "b"}, group(r.part("a", countdown=5), r.part("b"))

    @rig.task(bind=True)
    def replaced(self):
        return self.replace(chord(members, rig.echo.s()))

    is_nested = place == "a header's group"
    run = rig.tsumugi.start(chord([members], rig.echo.s()) if is_nested else replaced.s())
    rig.pass_time(10)
    assert rig.calls == ["b", "a"]
    assert f"Dependency {r.ids['a']} raised" in str(run.async_result.result)


def test_a_chord_error_does_not_grow_with_the_headers_around_it(memory_rig):
    r = Results(memory_rig)
    canvas = r.part("a")
    for depth in range(8):
        canvas = chord([canvas], r.part(f"body {depth}"))
    memory_rig.failing.add("a")
    memory_rig.tsumugi.start(canvas)
    memory_rig.drain()
    second, last = (str(r[f"body {depth}"]["result"]) for depth in (1, 7))
    assert last == second.replace(r.ids["body 0"], r.ids["body 6"])
    assert f"Dependency {r.ids['a']} raised RuntimeError" in last
