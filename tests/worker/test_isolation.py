"""One run's trouble, or the store's, stays where it is."""

import re
from collections import Counter

import pytest

from celery_tsumugi import Args, ConfigurationError, InvalidStateError
from tests.support.cluster import reaches, settle, states, task_events, unique
from tests.support.servers import Redis, eventually, frozen

LEASE = 2


def timers_fire(c):
    assert "deadline exceeded" in settle(c.overdue.start()).error
    assert c.sleeper.start().wait(60) == "awake"


@pytest.mark.parametrize(
    ("flow", "pool"),
    [("hanging_over", "prefork"), ("hanging_input", "prefork"), ("hanging_over", "gevent")],
)
def test_a_callback_that_hangs_stops_no_timer_and_a_cancel_frees_its_process(
    new_cluster, flow, pool
):
    c = new_cluster("isolation", tsumugi_lease=LEASE, tsumugi_callback_timeout=600)
    worker = c.worker("-P", pool)
    run = c.tsumugi.start(flow)
    eventually(lambda: c.kit.effects("hanging"))
    timers_fire(c)
    assert pool == "gevent" or (worker.process.pid,) not in c.kit.effects("hanging")
    if flow == "hanging_input":
        reaches(run, "first", "COMPLETED")
    run.cancel()
    assert settle(run).state == "CANCELLED"
    eventually(lambda: len(c.kit.effects("freed")) == len(c.kit.effects("hanging")))


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_callback_that_hangs_fails_its_node_in_the_end(new_cluster, pool):
    c = new_cluster("isolation", tsumugi_lease=LEASE, tsumugi_callback_timeout=3)
    c.worker("-P", pool)
    assert "tsumugi_callback_timeout" in settle(c.hanging_over.start()).error
    assert len(c.kit.effects("hanging")) == 1
    timers_fire(c)


@pytest.mark.parametrize("flow", ["deadly_input", "deadly_root"])
def test_a_callback_that_kills_its_process_fails_its_own_node(new_cluster, flow):
    c = new_cluster("isolation", tsumugi_lease=3600)
    worker = c.worker()
    run = c.tsumugi.start(flow, delay=0.1)
    status = settle(run)
    assert (status.error_node, "may be killing it" in status.error) == ("deadly", True)
    if flow == "deadly_input":
        assert (states(run)["first"], len(c.kit.effects(run.id))) == ("COMPLETED", 1)
    assert (worker.process.pid,) not in c.kit.effects("killing")
    timers_fire(c)


def test_on_the_threads_pool_the_outcome_is_stored_before_a_deadly_callback(new_cluster):
    c = new_cluster("isolation", tsumugi_lease=LEASE)
    worker = c.worker("-P", "threads")
    run = c.deadly_input.start()
    worker.process.wait(60)
    assert states(run) == {"first": "COMPLETED", "deadly": "PENDING"}


def test_an_outcome_stands_however_long_the_next_callback_takes(new_cluster):
    c = new_cluster("isolation")
    worker = c.worker()
    run = c.slow_successors.start()
    assert settle(run).state == "COMPLETED"
    assert {node.attempts for node in run.nodes()} == {1}
    assert "time limit" not in worker.log


def test_an_apps_time_limit_does_not_cut_a_callback_short(new_cluster):
    c = new_cluster("isolation", task_time_limit=3, task_soft_time_limit=2)
    worker = c.worker()
    assert settle(c.slow_successors.start()).state == "COMPLETED"
    assert "time limit" not in worker.log


def test_timers_fire_while_every_pool_process_is_busy(new_cluster):
    c = new_cluster("isolation")
    c.worker()
    for _ in range(2):
        c.blocks.delay("gate")
    eventually(lambda: len(c.kit.effects("blocking")) == 2)
    assert "deadline exceeded" in settle(c.overdue.start()).error
    c.kit.open("gate")


@pytest.mark.parametrize("what", ["override", "handler"])
def test_the_keeper_waits_for_no_override_and_no_handler(new_cluster, what):
    c = new_cluster("isolation")
    c.worker()
    task, run_id = (c.stuck, "x") if what == "override" else (c.echo, "hangs-the-handler")
    run = c.tsumugi.start(task, id=run_id, delay=0.2)
    eventually(lambda: c.kit.effects("stuck"))
    timers_fire(c)
    c.kit.open(what)
    run.wait(60)


def test_a_worker_that_does_not_consume_the_schedulers_queue_calls_callbacks(new_cluster):
    queue = unique()
    c = new_cluster("isolation", task_routes={"*": {"queue": queue}})
    c.worker("-Q", queue)
    assert settle(c.carried.start()).state == "COMPLETED"


def test_deadlines_pass_while_the_broker_is_frozen(new_cluster):
    with Redis() as broker:
        c = new_cluster("isolation", broker=broker.url)
        c.worker()
        waiting = [c.tsumugi.start(c.echo, delay=1) for _ in range(3)]
        late = c.overdue.start(delay=1)
        with frozen(broker):
            assert "deadline exceeded" in settle(late).error
        assert [run.wait(90) for run in waiting] == [None] * 3


def test_a_frozen_store_holds_up_neither_a_time_limit_nor_a_plain_task(new_cluster):
    with Redis() as store:
        c = new_cluster("isolation", tsumugi_store_url=store.url)
        worker = c.worker("-c", "1")
        run = c.tsumugi.start(c.overruns)
        eventually(lambda: c.kit.effects("overrunning"))
        with frozen(store):
            c.plain.delay()
            eventually(lambda: c.kit.effects("plain"))
            # The first call to the store has not even timed out.
            assert "store is unavailable" not in worker.log
            assert "get no arguments" not in worker.log
        assert "TimeLimitExceeded" in settle(run).error


def test_keeper_error_tells_of_an_outage_once_in_a_lease(new_cluster):
    with Redis() as store:
        c = new_cluster("isolation", store.url, tsumugi_lease=1)
        c.worker()
        store.kill()
        told = eventually(lambda: len(found := c.kit.effects("keeper_error")) >= 3 and found)
        assert {name for name, _ in told} == {"StoreUnavailableError"}
        assert (told[-1][1] - told[0][1]) / (len(told) - 1) > 0.5


def test_a_result_is_kept_while_the_store_refuses_scripts(new_cluster):
    with Redis() as store:
        c = new_cluster("isolation", store.url, tsumugi_lease=LEASE)
        worker = c.worker()
        run = c.tsumugi.start(c.blocks, Args("gate"))
        eventually(lambda: c.kit.effects("blocking"))
        store.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
        c.kit.open("gate")
        eventually(lambda: re.search("ForkPoolWorker.*waiting for it", worker.log))
        store.client.execute_command("ACL", "SETUSER", "default", "+@all")
        assert (settle(run).state, run.node("main").attempts) == ("COMPLETED", 1)


@pytest.mark.parametrize("cancels", [False, True])
def test_an_endless_fan_out_gives_a_full_redis_its_room_back(new_cluster, cancels):
    with Redis("--maxmemory", "30mb") as store:
        c = new_cluster("isolation", store.url, tsumugi_lease=LEASE)
        c.worker()
        run = c.endless.start()
        if cancels:
            eventually(lambda: store.client.info("memory")["used_memory_peak"] > 20 * 2**20)
            store.client.config_set("maxmemory", 1)
            run.cancel()
        status = settle(run)
        assert status.state == "CANCELLED" if cancels else "maxmemory" in status.error
        eventually(lambda: store.client.info("memory")["used_memory"] < 10 * 2**20)


def test_failures_that_no_task_raised_are_in_the_workers_log(new_cluster):
    c = new_cluster("isolation")
    worker = c.worker()
    raising, overdue = c.raising.start(), c.overdue.start()
    for run, node in (raising, "second"), (overdue, "never"):
        eventually(lambda run=run, node=node: re.search(f"ERROR.*{run.id}.*{node}", worker.log))
    assert "1 / 0" in worker.log


def test_a_plain_worker_publishes_no_task_event(new_cluster):
    with Redis() as broker:
        c = new_cluster("isolation", broker=broker.url)
        with task_events(c) as events:
            c.worker_flags = ()
            worker = c.worker()
            c.carried.start().wait(60)
            worker.stop()
            eventually(lambda: "worker-offline" in [event["type"] for event in events])
    assert [event for event in events if event["type"].startswith("task-")] == []


def test_a_lost_inline_node_gets_a_failed_event_and_its_predecessor_a_succeeded(new_cluster):
    c = new_cluster("isolation", tsumugi_lease=3600)
    with task_events(c) as events:
        c.worker("-E")
        run = c.deadly_inline.start()
        assert settle(run).error_node == "dies"
        nodes = {task_id: node_id for node_id, task_id in c.kit.effects(run.id)}

        def endings():
            kinds = "task-succeeded", "task-failed"
            ended = (e for e in events if e["type"] in kinds and e["uuid"] in nodes)
            return Counter((nodes[event["uuid"]], event["type"]) for event in ended)

        eventually(lambda: len(endings()) == 2)
    assert endings() == {("first", "task-succeeded"): 1, ("dies", "task-failed"): 1}


@pytest.mark.parametrize(
    "other",
    [
        {"broker_transport_options": {"global_keyprefix": "staging:"}},
        {"broker_url": "redis://127.0.0.1:{port}/1"},
    ],
    ids=["prefix", "database"],
)
def test_a_second_installation_is_refused_until_the_broker_is_moved(
    new_cluster, redis_server, other
):
    production = new_cluster("isolation", tsumugi_lease=LEASE)
    worker = production.worker()
    run = production.tsumugi.start(production.echo, Args("moved"), queue="elsewhere")
    other = {
        name: v.format(port=redis_server.port) if name == "broker_url" else v
        for name, v in other.items()
    }
    namespace = {"tsumugi_namespace": production.tsumugi.settings.namespace}
    staging = new_cluster("isolation", tsumugi_lease=LEASE, **namespace, **other)
    with pytest.raises(ConfigurationError, match="tsumugi_namespace"):
        staging.tsumugi.start(staging.echo)
    refused = staging.worker(wait=False)
    assert refused.process.wait(60) and "tsumugi_namespace" in refused.log
    assert staging.tsumugi.run(run.id).status().state == "RUNNING"

    with pytest.raises(InvalidStateError, match=worker.name):
        staging.tsumugi.move_broker()
    worker.stop()
    staging.tsumugi.move_broker()
    staging.worker("-Q", "elsewhere")
    assert staging.tsumugi.run(run.id).wait(90) == "moved"


def test_another_name_for_the_same_broker_is_admitted(new_cluster, redis_server):
    first = new_cluster("isolation")
    first.tsumugi.start(first.echo)
    alias = f"redis://localhost:{redis_server.port}"
    second = new_cluster(
        "isolation", broker=alias, tsumugi_namespace=first.tsumugi.settings.namespace
    )
    assert second.tsumugi.start(second.echo).created
