"""The commands count cancelled children apart from failed ones."""

from celery import chord

from celery_tsumugi.engine.children import failed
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


def test_children_that_an_older_worker_has_resumed_are_no_longer_listed(memory_rig, monkeypatch):
    rig, broken = memory_rig, [1]

    @rig.app.task(name="once", shared=False)
    def once(item):
        assert not broken

    @rig.flow
    def hasty(f):
        f.fan_out("each", once, over=[1, 2, 3], fail_fast=True)

    run = hasty.start()
    rig.drain()
    assert [child.id for child in run.children("each", cancelled=True)] == ["each:1", "each:2"]
    broken.clear()
    # Release 0.1.0 knows only the first set.
    sets_of = failed._sets_of
    monkeypatch.setattr(failed, "_sets_of", lambda *given: sets_of(*given)[:1])
    run.resume()
    rig.drain()
    assert (run.status().state, run.children("each", cancelled=True)) == ("COMPLETED", [])


def test_the_revoked_members_of_a_large_group_are_listed(memory_rig):
    rig = equip(memory_rig)
    run = rig.tsumugi.start(chord([rig.echo.si(n) for n in range(12)], rig.echo.s()))
    revoke(rig)
    rig.drain()
    shown = " ".join(invoke(rig.app, "show", run.id).stdout.split())
    assert "11/12 1 cancelled" in shown
    assert "main:0:0 CANCELLED" in shown and "11 more" in shown
