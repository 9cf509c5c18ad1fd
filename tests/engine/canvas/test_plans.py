"""``start()`` raises or the whole canvas happens, and nothing of a plan is left behind."""

import pytest
from celery import chord

from celery_tsumugi import RunNotFoundError, StoreUnavailableError
from celery_tsumugi.definition.canvas import planning
from celery_tsumugi.engine.canvas import plans
from celery_tsumugi.engine.cluster import workers


@pytest.fixture
def canvas(rig, monkeypatch):
    """Its plan has pages, and takes several commits."""
    monkeypatch.setattr(planning, "PAGE", 2)
    monkeypatch.setattr(plans, "PAGE", 2)
    monkeypatch.setattr(planning, "_TASK_IDS_PER_PIECE", 2)
    return chord([rig.part(name) for name in "abcdefg"], rig.part("body"))


def after_piece(rig, monkeypatch, number, action):
    read, done = rig.runtime.read, []

    def reading(rule):
        done.append(value := read(rule))
        if len(done) == number:
            action()
        return value

    monkeypatch.setattr(rig.runtime, "read", reading)


def leftovers(rig, opened):
    rig.commit(lambda draft: workers.remove(draft, rig.boot))
    return opened.keys() - {"served", "cluster"}


def test_a_half_stored_plan_is_cleaned_up(rig, opened, canvas, monkeypatch):
    def die():
        raise KeyboardInterrupt

    after_piece(rig, monkeypatch, 2, die)
    with pytest.raises(KeyboardInterrupt):
        rig.tsumugi.start(canvas)
    assert any("plan" in key for key in leftovers(rig, opened))
    rig.pass_time(5 * rig.runtime.registry.settings.lease)
    assert (leftovers(rig, opened), rig.calls) == (set(), [])


@pytest.mark.parametrize("pieces", [1, 4])
def test_a_start_whose_pieces_were_deleted_raises(rig, opened, canvas, monkeypatch, pieces):
    lease = rig.runtime.registry.settings.lease
    after_piece(rig, monkeypatch, pieces, lambda: rig.pass_time(5 * lease))
    with pytest.raises(StoreUnavailableError, match="Nothing has run; start it again"):
        rig.tsumugi.start(canvas, id="slow")
    rig.pass_time(5 * lease)
    assert (leftovers(rig, opened), rig.calls) == (set(), [])


def test_a_plan_lasts_as_long_as_its_run(rig, opened, canvas):
    rig.failing = {"g"}
    run = rig.tsumugi.start(canvas)
    task_id = run.async_result.id
    rig.pass_time(86400)
    assert rig.tsumugi.run_of(task_id).id == run.id
    rig.failing.clear()
    run.resume("main")
    rig.drain()
    assert run.wait(0) == ["body", list("abcdefg")]
    rig.pass_time(2 * 86400)
    with pytest.raises(RunNotFoundError):
        rig.tsumugi.run_of(task_id)
    assert leftovers(rig, opened) == set()
