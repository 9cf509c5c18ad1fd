"""Django's connections are checked around callbacks and in threads, as they are around tasks."""

import psycopg
import pytest

from tests.support.cluster import settle
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def cluster(new_shared_cluster, postgres_server):
    database = {"NAME": "postgres", "USER": "test", "HOST": "127.0.0.1"}
    c = new_shared_cluster("orm", orm_database={**database, "PORT": postgres_server.port})
    c.worker()
    return c


def test_a_fan_out_reads_all_its_chunks_from_one_cursor(cluster):
    run = cluster.listing.start(700)
    assert settle(run).state == "COMPLETED"
    assert run.node("each").result.total == 700


def test_a_connection_that_broke_in_one_callback_is_replaced_for_the_next(cluster):
    run = cluster.dropping.start()
    assert settle(run).error_node == "drops"
    assert run.node("reads").result == 1


def test_the_threads_of_a_body_close_their_connections(cluster, postgres_server):
    pids = cluster.threaded.start().wait(30)
    assert len(pids) == 5
    address = f"host=127.0.0.1 port={postgres_server.port} user=test dbname=postgres"
    with psycopg.connect(address, autocommit=True) as connection:
        still_open = "SELECT pid FROM pg_stat_activity WHERE pid = ANY(%s)"
        eventually(lambda: not connection.execute(still_open, [pids]).fetchall())


def test_a_connection_that_broke_in_one_async_task_is_replaced_for_the_next(cluster):
    run = cluster.dropping_async.start()
    assert settle(run).error_node == "drops"
    assert run.node("reads").state == "COMPLETED"
