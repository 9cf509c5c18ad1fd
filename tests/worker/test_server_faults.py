"""Stores and brokers crash, fail over and fill up, under load."""

import time
from collections import Counter

import pytest

from celery_tsumugi import Args, StoreUnavailableError
from tests.support.cluster import reaches
from tests.support.servers import Postgres, RabbitMQ, Redis, Sentinel, eventually

LEASE = 2


def under_load(c, fault):
    """Also holds an at-most-once body whose end falls into the fault."""
    c.worker("-c", "3")
    payment = c.tsumugi.start(c.payment, Args("gate"))
    reaches(payment, "main", "RUNNING")
    runs = [c.chord.start() for _ in range(20)]
    eventually(lambda: len(c.kit.effects()) > 30)
    fault()
    assert [run.wait(120) for run in runs] == [45] * 20
    assert payment.wait(60) == 1
    return Counter(entry[:2] for entry in c.kit.effects())


def restart(c, server, seconds):
    def fault():
        server.kill()
        c.kit.open("gate")
        time.sleep(seconds)
        server.start()

    return fault


@pytest.mark.parametrize("seconds", [0, 2 * LEASE], ids=["briefly", "past-the-lease"])
def test_redis_as_store_and_broker_is_restarted(new_cluster, seconds):
    with Redis(*Redis.DURABLE) as server:
        c = new_cluster("faults", server.url, server.url, tsumugi_lease=LEASE)
        executions = under_load(c, restart(c, server, seconds))
        assert set(executions.values()) == {1}


def test_a_worker_outlives_the_closing_of_a_lost_redis_connection(new_cluster):
    with Redis() as server:
        c = new_cluster("faults")
        c.worker()
        run = c.tsumugi.start(c.loses_a_broker, Args(server.url))
        eventually(c.kit.effects)
        server.kill()
        c.kit.open("gate")
        assert run.wait(60) == "alive"


@pytest.mark.parametrize("seconds", [0, 2 * LEASE], ids=["briefly", "past-the-lease"])
def test_postgres_is_restarted(new_cluster, seconds):
    with Postgres() as server:
        c = new_cluster("faults", "db+" + server.new_database(), tsumugi_lease=LEASE)
        executions = under_load(c, restart(c, server, seconds))
        assert set(executions.values()) == {1}


def test_rabbitmq_is_restarted_and_a_start_during_the_outage_still_happens(new_cluster):
    with RabbitMQ() as server:
        c = new_cluster("faults", broker=server.url, tsumugi_lease=LEASE)
        during = []

        def fault():
            server.kill()
            c.kit.open("gate")
            during.append(c.tsumugi.start(c.noop, Args(7)))
            time.sleep(LEASE)
            server.start()

        executions = under_load(c, fault)
        assert during[0].wait(60) == 7
        assert set(executions.values()) == {1}


def test_a_sentinel_fails_over(new_cluster):
    with (
        Redis("--repl-diskless-sync-delay", "0") as master,
        Redis("--replicaof", "127.0.0.1", master.port) as replica,
    ):
        eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
        with Sentinel(master) as sentinel:
            eventually(lambda: sentinel.client.sentinel_slaves("main"))
            options = {"result_backend_transport_options": {"master_name": "main"}}
            c = new_cluster("faults", sentinel.url, tsumugi_lease=LEASE, **options)

            def fault():
                # Replication lags, and no guarantee covers writes that a failover drops.
                master.client.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
                offset = master.client.info("replication")["master_repl_offset"]
                eventually(
                    lambda: replica.client.info("replication")["slave_repl_offset"] >= offset
                )
                master.kill()
                c.kit.open("gate")

            assert set(under_load(c, fault).values()) == {1}
            assert replica.client.info("replication")["role"] == "master"


def test_a_full_store_refuses_starts_and_loses_no_result(new_cluster):
    with Redis() as server:
        c = new_cluster("faults", server.url, tsumugi_lease=LEASE)

        def fault():
            server.client.config_set("maxmemory", 1)
            c.kit.open("gate")
            with pytest.raises(StoreUnavailableError, match="maxmemory"):
                c.chord.start(id="refused")
            time.sleep(2 * LEASE)
            server.client.config_set("maxmemory", 0)

        assert set(under_load(c, fault).values()) == {1}
        assert c.chord.start(id="refused").created


def test_a_full_store_still_deletes_expired_runs(new_cluster):
    with Redis() as server:
        c = new_cluster("faults", server.url, tsumugi_keep_finished=2)
        c.worker()
        run = c.chord.start()
        run.wait(60)
        server.client.config_set("maxmemory", 1)
        eventually(lambda: not server.client.keys(f"*{run.id}*"))


def test_a_worker_starts_while_its_store_is_down(new_cluster):
    with Redis() as server:
        c = new_cluster("faults", server.url, tsumugi_lease=LEASE)
        server.kill()
        with pytest.raises(StoreUnavailableError):
            c.chord.start()
        c.worker()
        server.start()
        assert c.sleeper.start(0.1).wait(60) is None
