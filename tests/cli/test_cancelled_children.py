"""The commands count cancelled children apart from failed ones."""

from celery import chord

from tests.api.test_error_types import revoke
from tests.cli.conftest import invoke
from tests.engine.canvas.conftest import equip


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


def test_the_revoked_members_of_a_large_group_are_listed(memory_rig):
    rig = equip(memory_rig)
    run = rig.tsumugi.start(chord([rig.echo.si(n) for n in range(12)], rig.echo.s()))
    revoke(rig)
    rig.drain()
    shown = " ".join(invoke(rig.app, "show", run.id).stdout.split())
    assert "11/12 1 cancelled" in shown
    assert "main:0:0 CANCELLED" in shown and "11 more" in shown
