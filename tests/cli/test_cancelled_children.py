"""The commands count cancelled children apart from failed ones."""

from tests.cli.conftest import invoke


def test_a_fan_out_that_has_failed_fast_is_shown(rig):
    @rig.flow
    def hasty(f):
        f.fan_out("each", rig.boom, over=lambda i, d: [1, 2, 3], fail_fast=True)

    run = hasty.start()
    rig.drain()
    shown = " ".join(invoke(rig.app, "show", run.id).stdout.split())
    assert "FAILED with 1 failed child and 2 cancelled children" in shown
    assert "0/3 1 failed 2 cancelled" in shown
    assert "1 failed, 2 cancelled" in invoke(rig.app, "show", run.id, "--node", "each").stdout
