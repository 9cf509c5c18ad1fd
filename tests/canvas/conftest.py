import pytest


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    cluster = new_shared_cluster("durable", tsumugi_lease=2)
    cluster.main = cluster.worker("-c", "3")
    return cluster
