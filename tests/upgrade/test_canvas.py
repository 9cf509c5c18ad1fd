"""Release 0.1.0 does not know canvases."""

from celery import chord

from tests.support.servers import eventually
from tests.upgrade import dumps
from tests.upgrade.test_rolling import old_root  # noqa: F401


def test_an_old_worker_leaves_a_canvas_to_a_new_one(old_root, tmp_path):  # noqa: F811
    with dumps.installation("redis", tmp_path, tsumugi_lease=2) as (_, cluster):
        old = cluster.worker("-c", "1", root=old_root)
        echo = cluster.echo
        run = cluster.tsumugi.start(chord([echo.s(1), echo.s(2)], echo.s()))
        # Its one process takes messages in order, so it is done with the header's by then.
        assert cluster.tsumugi.start(echo, [3]).wait(60) == 3
        eventually(lambda: run.id in old.log)
        old.stop()
        assert [node.attempts for node in run.nodes() if node.task] == [0, 0, 0]
        assert [each.state for each in run.async_result.parent] == ["PENDING"] * 2

        cluster.worker()
        assert run.wait(60) == run.async_result.get(60) == [1, 2]
        ran = sorted(node for node, *_ in cluster.kit.effects(run.id))
        assert ran == ["main:0:0", "main:0:1", "main:1"]
