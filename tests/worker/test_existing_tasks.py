"""Tasks work as nodes unchanged, and outside runs as before."""

from datetime import timedelta

import pytest

from celery_tsumugi import Args, RunFailedError
from celery_tsumugi.broker import message_format
from celery_tsumugi.model.messages import Entry
from tests.support.cluster import settle, unique
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    cluster = new_shared_cluster("existing", tsumugi_max_value_size=10_000)
    cluster.main = cluster.worker(wait=False)
    cluster.other = cluster.worker("-Q", cluster.OTHER, "-P", "solo", wait=False)
    cluster.worker("-Q", cluster.REMOTE, "-P", "solo", app="tests.apps.remote", wait=False)
    for worker in cluster.workers:
        worker.wait_until_ready()
    return cluster


def run_of(c, task, *args, **kwargs):
    return c.tsumugi.start(task, Args(*args, **kwargs))


def test_app_tasks_shared_tasks_and_class_based_tasks(c):
    assert c.arithmetic.start(3).wait(60) == -12


def test_a_bound_task_sees_its_request_and_the_runs_headers(c):
    run = c.tsumugi.start(c.bound, headers={"tenant": "acme"})
    assert run.wait(60) == (c.bound.name, False, 0, {"tenant": "acme"})


def test_a_task_may_call_itself(c):
    assert run_of(c, c.factorial, 5).wait(60) == 120


def test_outside_a_run_tasks_behave_as_before(c):
    assert c.in_a_run.delay().get(60) is None
    assert run_of(c, c.in_a_run).wait(60) == "main"
    assert c.flaky.delay(2).get(60) == 2
    assert (c.add.s(1, 2) | c.multiply.s(3)).delay().get(60) == 9
    assert c.replaced.delay().get(60) == 3


def test_hooks_and_signals_see_the_real_arguments(c):
    mark = unique()
    assert run_of(c, c.hooked, mark, how="well").wait(60) == "fine"
    assert c.kit.effects(mark) == [
        ("prerun", None),
        ("before_start", "well"),
        ("call", "on sending"),
        ("on_success", "fine"),
        ("after_return", "SUCCESS"),
    ]


@pytest.mark.parametrize(
    ("how", "error"),
    [("raise", "KeyError"), ("unstorable", "UnstorableValueError"), ("veto", "PermissionError")],
)
def test_celery_and_the_run_agree_on_a_failure(c, how, error):
    mark = unique()
    with pytest.raises(RunFailedError) as failed:
        run_of(c, c.hooked, mark, how=how).wait(60)
    assert failed.value.type == error
    assert c.kit.effects(mark)[-2:] == [("on_failure", error), ("after_return", "FAILURE")]


def test_an_apply_async_override_may_add_arguments_and_does_not_decline_its_own_retry(c):
    mark = unique()
    run_of(c, c.locking, mark).wait(60)
    assert c.kit.effects(mark) == [(["acme", mark],)] * 2


def test_a_dropped_delivery_runs_no_hook(c):
    mark = unique()
    run = run_of(c, c.hooked, mark)
    run.wait(60)
    before, received = c.kit.effects(mark), c.main.log.count(f"{c.hooked.name}[")
    stale = Entry(run.id, "main", "an old ticket", '{"v":1}', "{}")
    c.app.send_task(
        c.hooked.name, (), message_format.envelope([stale], asked=True), ignore_result=True
    )
    eventually(lambda: c.main.log.count(f"{c.hooked.name}[") > received)
    eventually(lambda: not c.app.control.inspect([c.main.name]).active()[c.main.name])
    assert c.kit.effects(mark) == before
    assert "Traceback" not in c.main.log.rpartition(f"{c.hooked.name}[")[2]


def test_a_hard_time_limit_fails_the_node_and_its_hook_sees_the_arguments(c):
    mark = unique()
    run = run_of(c, c.hooked_and_slow, mark)
    assert "TimeLimitExceeded" in settle(run).error
    eventually(lambda: c.kit.effects(mark, "on_failure") == [("TimeLimitExceeded",)])


def test_a_soft_time_limit_reaches_the_body(c):
    assert run_of(c, c.gives_up).wait(60) == "in time"


def test_autoretry_has_its_own_budget(c):
    run = run_of(c, c.flaky, 2)
    assert run.wait(60) == 2
    assert [a.outcome for a in run.node("main").history] == ["retried", "retried", "completed"]
    with pytest.raises(RunFailedError, match="ConnectionError: try 2"):
        run_of(c, c.flaky, 3).wait(60)


def test_retry_goes_through_timers_with_its_new_arguments(c):
    run = run_of(c, c.count_down, 2)
    assert run.wait(60) == 2
    node = run.node("main")
    first, second, _ = node.history
    assert node.payload == {"n": 0}
    assert second.started_at - first.started_at >= timedelta(seconds=0.05)
    assert c.main.log.count(f"{c.count_down.name}[") == 6


def test_non_recoverable_error_is_not_retried_by_anything(c):
    run = c.tsumugi.start(c.hopeless, max_attempts=5)
    assert "the card is blocked" in settle(run).error
    assert run.node("main").attempts == 1


def test_models_dataclasses_and_enums_are_rebuilt(c):
    doubled = c.Order(size=c.Size.LARGE, count=4)
    assert c.orders.start(2).wait(60) == c.Receipt([doubled, doubled])


def test_an_async_task_runs_to_its_end(c):
    assert run_of(c, c.awaiting).wait(60) == "main"


def test_every_way_of_routing_applies(c):
    run = c.queues.start()
    run.wait(60)
    workers = {node.id: node.result for node in run.nodes()}
    assert workers.pop("default") == c.main.name
    assert set(workers.values()) == {c.other.name}


def test_a_remote_task_runs_on_a_worker_that_has_no_flows(c):
    assert c.across.start(2).wait(60) == 0 + 1 + 4 + 9
    assert c.tsumugi.start("remote.square", Args(3)).wait(60) == 9


def test_a_remote_performers_options_apply(c):
    assert c.remote_retries.start().wait(60) == 3


def test_a_rate_limit_applies_and_keeps_a_task_from_being_batched(c):
    c.throttled.start().wait(60)
    assert c.main.log.count(f"{c.rate_limited.name}[") == 10


def test_an_oversized_result_fails_the_node_naming_the_size(c):
    with pytest.raises(RunFailedError, match=r"20,002 bytes.*tsumugi_max_value_size"):
        run_of(c, c.make, 20_000).wait(60)


def test_nodes_leave_no_celery_results(c, redis_server):
    before = set(redis_server.client.scan_iter("celery-task-meta-*"))
    c.arithmetic.start(2).wait(60)
    assert set(redis_server.client.scan_iter("celery-task-meta-*")) <= before
