"""Django's connections are checked around callbacks, as they are around tasks."""

import pytest

from tests.support.cluster import settle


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
