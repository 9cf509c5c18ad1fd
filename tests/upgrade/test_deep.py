"""Release 0.1.0 gives long ids at any depth, and does not know short ones."""

import subprocess
import sys
from contextlib import closing

from tests.support.stores import OpenStore
from tests.upgrade import deep
from tests.upgrade.test_rolling import old_root  # noqa: F401


def test_a_deep_chain_passes_from_the_old_release_to_the_new_for_good(old_root, redis_server):  # noqa: F811
    def old_turn(broker, count):
        command = [sys.executable, "-m", deep.__name__, redis_server.url, str(count)]
        return subprocess.check_output(command, cwd=old_root, input=broker, text=True)

    with closing(OpenStore(redis_server.url, deep.NAMESPACE).store) as store:
        rig = deep.rig_of(store, "new", old_turn("[]", 110))
        run = rig.tsumugi.run("dig:chain")
        # The first node that is made here still has a long id, and its child has a short one.
        for _ in range(2):
            rig.deliver()
            before = run.node(*rig.queued), run.status()
            assert old_turn(deep.broker_of(rig), 1).strip() == "[]"
            assert (run.node(*rig.queued), run.status()) == before
        rig.drain()
        assert run.wait(0) == "old"
        paths = ["main" + ":x" * level for level in range(deep.DEPTH + 1)]
        nodes = list(run.nodes())
        assert list(map(run.node, paths)) == nodes
        assert [node.result for node in nodes] == ["old"] * 110 + ["new"] * 11
        assert [node.id for node in nodes if node.id in paths] == paths[:112]
        assert [node.parent for node in nodes[1:]] == [node.id for node in nodes[:-1]]
