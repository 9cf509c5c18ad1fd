from celery_tsumugi import Args
from tests.support.servers import eventually


def test_a_fan_out_of_ten_thousand_does_not_starve_a_small_run(new_cluster):
    c = new_cluster("flows")
    c.worker()
    big = c.wide.start(10_000)
    eventually(lambda: big.status().counts["COMPLETED"])
    small = c.tsumugi.start(c.noop, Args(1))
    small.wait(60)
    assert big.wait(170) == sum(range(10_000))
    began, ended = small.status().started_at, small.status().finished_at
    overtaking = [node for node in big.nodes(detail="none") if began < node.finished_at < ended]
    assert len(overtaking) < 1000
