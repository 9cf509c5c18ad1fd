"""A canvas as a run, on a real worker. `tests.differential` compares what both can do."""

import gc
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord, group
from celery.exceptions import (
    ChordError,
    NotRegistered,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
from celery.exceptions import TimeoutError as ResultTimeoutError
from kombu.exceptions import EncodeError

from celery_tsumugi import Args, RunFailedError
from tests.support.cluster import reaches, settle, states, task_events, unique
from tests.support.servers import eventually


def results_in(result):
    """A chain's results, from its first step on."""
    return [*(results_in(result.parent) if result.parent else ()), result]


def test_any_process_gets_the_result_and_the_run_of_a_canvas(c):
    canvas = chord([c.add.s(n) for n in range(3)], c.total.s()) | c.add.s(1)
    run = c.tsumugi.start(canvas, Args(10), id="a", name=(name := unique()))
    assert (run.id, run.wait(60)) == (f"{name}:a", 34)
    result = c.tsumugi.run(run.id).async_result
    header = results_in(result)[0]
    assert (result.get(60), header.get(60)) == (34, [10, 11, 12])
    for known in result, result.parent.id, header, header[1]:
        assert c.tsumugi.run_of(known).id == run.id
    assert not c.tsumugi.start(canvas, Args(10), id="a", name=name).created


def test_a_result_that_is_made_after_the_end_gives_the_groups_within_a_group(c):
    inner = c.echo.s(1) | group(c.add.s(1), c.add.s(2))
    run = c.tsumugi.start(group(inner, c.echo.s(4)))
    assert run.wait(60) == [[2, 3], 4]
    assert run.async_result.get(10) == [[2, 3], 4]


def test_a_killed_task_is_stored_as_lost_fires_its_errbacks_and_goes_on_with_a_resume(c):
    key, called, sent = unique(), unique(), unique()
    first, dying = c.note.si(key=key), c.die_once.si(key)
    dying.link_error(c.called_errback.s(key=called))
    dying.link_error(c.sent_errback.s(key=sent))
    run = c.tsumugi.start(first | dying | c.add.s(1))
    assert settle(run).error_node == "main:1"
    before = run.async_result
    lost = before.parent.id
    assert [type(each.result) for each in results_in(before)] == [list, *[WorkerLostError] * 2]
    assert run.node("main:1").state == "STALLED"
    assert c.kit.effects(called) == [(lost, "WorkerLostError", "FAILURE", None)]
    assert c.kit.effects(sent) == [(lost, "WorkerLostError")]

    run.resume()
    assert run.async_result.get(60) == run.wait(60) == 2
    assert (run.async_result.id, len(c.kit.effects(key))) == (before.id, 1)


def test_a_task_that_may_be_repeated_survives_its_process_and_never_shows_a_failure(c):
    canvas = chord([c.die_once.s(unique()), c.add.s(1, 1)], c.total.s())
    run = c.tsumugi.start(canvas, guarantee="at-least-once")
    assert run.async_result.get(60) == 3


def test_a_resume_runs_only_the_failed_members_and_what_follows(c):
    gate, key = unique(), unique()
    header = [c.note.si(key=key) | c.echo.si(5), c.fail_until.s(gate)]
    run = c.tsumugi.start(chord(header, group(c.total.s(), c.echo.s())))
    with pytest.raises(RunFailedError, match=f"main:0:1.*ValueError: {gate}"):
        run.wait(60)
    assert [type(member.result) for member in run.async_result] == [ValueError] * 2
    c.kit.open(gate)
    run.resume()
    assert run.async_result.get(60) == run.wait(60) == [6, [5, 1]]
    assert (len(c.kit.effects(key)), len(c.kit.effects("tried", gate))) == (1, 2)


def test_a_result_after_a_resume_ignores_the_failure_that_this_process_has_heard_of(c):
    gate, held = unique(), unique()
    run = c.tsumugi.start(group(c.fail_until.s(gate) | c.hold.si(held), c.echo.s(2)))
    # A group listens from now on, and nobody reads what it hears.
    before = run.async_result
    settle(run)
    c.kit.open(gate)
    run.resume()
    after = run.async_result
    with pytest.raises(ResultTimeoutError):
        after.get(0.2)
    c.kit.open(held)
    assert (after.id, after.get(60)) == (before.id, [1, 2])


def test_a_failure_that_the_run_retries_shows_as_a_retry_and_fires_no_errback(c):
    gate, key = unique(), unique()
    task = c.fail_until.s(gate).on_error(c.sent_errback.s(key=key))
    run = c.tsumugi.start(task, max_attempts=1000, backoff=lambda attempt: 0.05)
    eventually(lambda: c.kit.effects("tried", gate)[1:])
    assert run.async_result.state == "RETRY"
    c.kit.open(gate)
    assert (run.async_result.get(60), run.wait(60), c.kit.effects(key)) == (1, 1, [])


def test_an_errback_is_called_with_the_exception_itself(c):
    key = unique()
    run = c.tsumugi.start(c.refuse.s().on_error(c.called_errback.s(key=key)))
    settle(run)
    assert c.kit.effects(key) == [(run.async_result.id, "RefusedError", "FAILURE", 503)]


def test_a_cancel_ends_every_result(c):
    gate = unique()
    run = c.tsumugi.start(c.hold.s(gate) | group(c.add.s(1), c.add.s(2)) | c.total.s())
    reaches(run, "main:0", "RUNNING")
    run.cancel()
    c.kit.open(gate)
    assert settle(run).state == "CANCELLED"
    held, members, body = results_in(run.async_result)
    assert [each.state for each in (held, *members, body)] == ["SUCCESS", *["REVOKED"] * 3]


@pytest.mark.parametrize("task", ["outlast", "slow_to_store"])
def test_a_task_that_returns_after_its_grace_ends_as_revoked(c, task):
    gate = unique()
    run = c.tsumugi.start(getattr(c, task).s(gate))
    eventually(lambda: c.kit.effects("holding", gate))
    run.cancel(grace=0)
    assert settle(run).state == "CANCELLED"
    c.kit.open(gate)
    [(in_hook,)] = eventually(lambda: c.kit.effects("returned", gate))
    # Only a task that is too short to ask the store shows its success, until it reports.
    assert in_hook == ("REVOKED" if task == "outlast" else "SUCCESS")
    eventually(lambda: c.app.AsyncResult(run.async_result.id).state == "REVOKED")


def test_a_revoked_member_fails_its_chord_until_a_resume(c):
    gate = unique()
    run = c.tsumugi.start(chord([c.hold.s(gate) | c.add.s(1), c.add.s(1, 1)], c.total.s()))
    member = run.async_result.parent[0]
    c.app.control.revoke(member.id, reply=True, limit=1, timeout=60)
    c.kit.open(gate)
    assert settle(run).state == "FAILED"
    assert (member.state, type(run.async_result.result)) == ("REVOKED", ChordError)
    run.resume()
    assert (run.wait(60), run.async_result.parent[0].get(60)) == (4, 2)


def test_a_task_is_revoked_by_its_stamp(c):
    gate, stamp = unique(), unique()
    (later := c.add.s(1)).stamp(order=stamp)
    run = c.tsumugi.start(c.hold.s(gate) | later)
    c.app.control.revoke_by_stamped_headers({"order": stamp}, reply=True, limit=1, timeout=60)
    c.kit.open(gate)
    assert (settle(run).state, run.async_result.state) == ("FAILED", "REVOKED")


def test_an_expired_task_is_revoked_and_so_is_the_rest_of_its_chain(c):
    expired = c.add.s(1, 1).set(expires=datetime.now(UTC) - timedelta(seconds=5))
    run = c.tsumugi.start(expired | c.add.s(1))
    assert "expired" in settle(run).error
    assert [type(each.result) for each in results_in(run.async_result)] == [TaskRevokedError] * 2


def test_a_hard_time_limit_is_stored_as_celery_stores_it(c):
    key = unique()
    slow = c.hold.s(unique()).set(time_limit=0.2).on_error(c.sent_errback.s(key=key))
    run = c.tsumugi.start(slow | c.add.s(1))
    settle(run)
    assert [type(each.result) for each in results_in(run.async_result)] == [TimeLimitExceeded] * 2
    assert [error for _, error in c.kit.effects(key)] == ["TimeLimitExceeded"]


def test_a_signatures_options_reach_its_request(c):
    sig = c.request_of.s().set(priority=3, soft_time_limit=20, headers={"tenant": "a"})
    sig.stamp(order=7)
    began = datetime.now(UTC)
    run = c.tsumugi.start(sig, celery_options={"countdown": 0.3, "task_id": (own := unique())})
    seen = run.wait(60)
    eta = datetime.fromisoformat(seen.pop("eta"))
    assert began + timedelta(seconds=0.3) <= eta <= run.node("main:0").started_at
    expected = {"priority": 3, "limits": [None, 20], "tenant": "a", "stamps": {"order": 7}}
    assert seen == {"id": own, **expected}


def test_a_retry_may_change_its_headers_and_its_expiry(c):
    began = datetime.now(UTC)
    run = c.tsumugi.start(c.page_through.s().set(headers={"tenant": "a"}, expires=6000))
    *headers, expires = run.wait(60)
    assert headers == [7, "a"]
    assert 599 < (datetime.fromisoformat(expires) - began).total_seconds() < 700


def test_inline_tasks_have_requests_of_their_own(c):
    first = c.request_of.s().set(headers={"tenant": "a"})
    run = c.tsumugi.start(first | c.request_of.s(), inline=True)
    seen = run.wait(60)
    assert (seen["id"], seen["tenant"]) == (run.async_result.id, None)
    assert f"MainProcess] Task {c.request_of.name}[{seen['id']}] received" not in c.main.log


def test_values_pass_through_a_custom_serializer(c):
    assert c.tsumugi.start(c.move.s(c.Point(1)) | c.move.s() | c.x_of.s()).wait(60) == 3


def test_a_result_that_the_serializer_refuses_fails_as_in_celery(c):
    run = c.tsumugi.start(c.unserializable.s() | c.echo.s())
    assert settle(run).error_node == "main:0"
    assert [type(each.result) for each in results_in(run.async_result)] == [EncodeError] * 2
    ignored = c.unserializable.s().set(ignore_result=True)
    assert c.tsumugi.start(ignored | c.echo.si(1)).wait(60) == 1
    assert "cannot be passed on" in settle(c.tsumugi.start(ignored | c.echo.s())).error


def test_hooks_find_the_result_in_the_backend(c):
    c.tsumugi.start(c.read_in_hook.s(key=(key := unique()))).wait(60)
    assert c.kit.effects(key) == [("SUCCESS",)]


def test_an_override_of_apply_async_is_called_once_with_the_real_arguments(c):
    key = unique()
    canvas = chord([c.counted.s(1, key=key), c.add.s(1, 1)], c.counted.s(key=key))
    assert c.tsumugi.start(canvas).async_result.get(60) == [1, 2]
    assert c.kit.effects(key) == [(1,), ([1, 2],)]


@pytest.mark.parametrize("how", ["ignore", "end", "succeed"])
def test_a_task_that_ends_its_chain_ends_the_run(c, how):
    run = c.tsumugi.start(chord([c.control.s(how) | c.echo.s(), c.echo.s()], c.echo.s()))
    assert run.wait(60) is None
    assert [states(run)[name] for name in ("main:0:0:1", "main:1")] == ["SKIPPED"] * 2
    assert run.async_result.state == "PENDING"


def test_any_other_change_of_the_chain_is_refused(c):
    run = c.tsumugi.start(c.control.s("skip one") | c.echo.s() | c.echo.s())
    assert "self.replace()" in settle(run).error


def test_a_rejected_task_fails_its_chain(c):
    run = c.tsumugi.start(c.control.s("reject") | c.echo.s())
    assert "Reject" in settle(run).error
    assert [each.state for each in results_in(run.async_result)] == ["FAILURE"] * 2


def test_a_monitor_sees_each_task_under_its_own_id(new_cluster):
    c = new_cluster("durable")
    with task_events(c) as events:
        c.worker("-E")
        body = c.tsumugi.start(chord([c.add.s(1, 2)], c.total.s())).async_result
        eventually(lambda: [e for e in events if e["type"] == "task-succeeded"][1:])
    state = c.app.events.State()
    for event in events:
        state.event(event)
    seen = [state.tasks[result.id] for result in (body.parent[0], body)]
    assert [(task.name, task.args, task.state, task.result) for task in seen] == [
        (c.add.name, "(1, 2)", "SUCCESS", "3"),
        (c.total.name, "([3],)", "SUCCESS", "3"),
    ]


def test_a_chords_list_is_not_bound_by_the_size_of_a_value(new_cluster):
    c = new_cluster("durable", store="postgres", tsumugi_max_value_size=1000)
    c.worker()
    texts = [f"{n:900}" for n in range(250)]
    canvas = chord([c.echo.s(text) for text in texts], c.note.s(key="list").set(ignore_result=True))
    c.tsumugi.start(canvas).wait(120)
    assert c.kit.effects("list") == [(texts,)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["chord", "chain", "replacing"])
def test_large_canvases(new_cluster, shape):
    c = new_cluster("durable")
    worker = c.worker()
    if shape == "replacing":
        # Celery's record of each `Ignore` waits for a full collection, also outside runs. That
        # takes about 80 MiB after a few hundred, and then no more.
        c.tsumugi.start(c.count_down.s(1000)).wait(120)
    before = worker.peak_memory()
    canvas, expected = {
        "chord": lambda: (chord((c.add.s(1, 0) for _ in range(100_000)), c.total.s()), 100_000),
        "chain": lambda: (chain([c.echo.s(0), *(c.add.s(1) for _ in range(9_999))]), 9_999),
        "replacing": lambda: (c.count_down.s(10_000), "done"),
    }[shape]()
    run = c.tsumugi.start(canvas)
    assert run.wait(900) == expected
    assert worker.peak_memory() - before < 30 * 2**20
    assert max(len(node.id) for node in run.children("main", limit=1000, detail="none")) < 20


def test_a_task_and_an_errback_that_no_worker_has_end_as_not_registered(new_cluster):
    c = new_cluster("durable", tsumugi_lease=0.5)
    c.worker()
    unknown = c.app.signature("misspelt.task")
    unknown.link_error(c.called_errback.s(key="errback"))
    unknown.link_error(c.app.signature("misspelt.errback"))
    run = c.tsumugi.start(c.echo.s(1) | unknown | c.echo.s())
    status = settle(run, 40)
    assert (status.state, status.error_node, status.failed_children) == ("FAILED", "main:1", 1)
    _, failed, unreached = results_in(run.async_result)
    for each in failed, unreached:
        assert (type(each.result), each.result.args) == (NotRegistered, ("misspelt.task",))
    assert c.kit.effects("errback") == [(failed.id, "NotRegistered", "FAILURE", None)]


def test_results_of_one_run_do_not_end_each_others_wait(c):
    """Before 5.7, Celery keeps one waiting result for each id."""
    gate = unique()
    run = c.tsumugi.start(group(c.hold.s(gate, 1), c.hold.s(gate, 2)))
    first, second = run.async_result, c.tsumugi.run(run.id).async_result
    assert not c.tsumugi.run(run.id).async_result.ready()
    gc.collect()
    assert first.get(10, on_interval=lambda: c.kit.open(gate)) == second.get(10) == [1, 2]
