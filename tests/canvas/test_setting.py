"""`tsumugi_durable_canvas`, on a real worker."""

import pytest
from celery import Celery, chord, group

from celery_tsumugi import ConfigurationError, RunNotFoundError
from tests.support.cluster import unique
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    cluster = new_shared_cluster("durable", tsumugi_durable_canvas=True, result_extended=True)
    cluster.worker()
    return cluster


def count_runs(c):
    return len(c.tsumugi.runs(limit=1000, detail="none"))


CALLS = {
    "chain": (lambda c: (c.add.s(1) | c.add.s(3)).delay(2), 6),
    "called chain": (lambda c: (c.add.s(1) | c.add.s(3))(2), 6),
    "group": (lambda c: group(c.add.s(n, n) for n in range(3)).apply_async(), [0, 2, 4]),
    "called group": (lambda c: group(c.add.s(1), c.add.s(2))(1), [2, 3]),
    "chord": (lambda c: chord([c.add.s(1, 1), c.add.s(2, 2)], c.total.s()).delay(), 6),
    "called chord": (lambda c: chord([c.add.s(1, 1)])(c.total.s()), 2),
    "ends in a group": (lambda c: (c.add.s(1, 1) | group(c.add.s(1), c.add.s(2)))(), [3, 4]),
    "chunks": (lambda c: c.add.chunks([(1, 1), (2, 2), (3, 3)], 2)(), [[2, 4], [6]]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_starts_one_run_and_gives_celerys_result(c, name):
    call, expected = CALLS[name]
    before = count_runs(c)
    result = call(c)
    assert result.get(60) == c.tsumugi.run_of(result).wait(60) == expected
    assert count_runs(c) == before + 1


def test_a_call_in_a_task_starts_a_run_below_that_task(c):
    sender = c.send_canvas.delay()
    run = c.tsumugi.run_of(sender.get(60))
    assert run.wait(60) == 6
    assert [child.id for child in sender.children] == [run.async_result.parent.id]
    with pytest.raises(RunNotFoundError, match="not of a durable canvas"):
        c.tsumugi.run_of(sender)


def test_the_backend_has_the_extended_fields(c):
    result = (c.add.s(1, 2) | c.add.s(b=3)).delay()
    result.get(60)
    assert (result.name, result.args, result.kwargs) == (c.add.name, [3], {"b": 3})


def test_a_canvas_that_was_under_way_stays_celerys(c):
    key, before = unique(), count_runs(c)
    body = c.total.s() | group(c.add.s(1), c.add.s(2)) | c.total.s()
    canvas = c.become_sum.s(3) | chord([c.add.s(1), c.add.s(2)], body)
    canvas.tasks[0].link(group(c.note.s(1, key=key), c.note.s(2, key=key)))
    c.app.conf.tsumugi_durable_canvas = False
    try:
        result = canvas.delay()
    finally:
        c.app.conf.tsumugi_durable_canvas = True
    assert result.get(60) == 21
    eventually(lambda: len(c.kit.effects(key)) == 2)
    assert count_runs(c) == before


def test_eager_mode_and_other_apps_stay_celerys(c):
    before = count_runs(c)
    other = Celery(set_as_current=False, broker="memory://", backend="cache+memory://")
    other.conf.tsumugi_durable_canvas = True
    group([other.signature("a"), other.signature("b")], app=other).delay()
    with other.connection() as connection:
        assert connection.default_channel.queue_purge("celery") == 2
    c.app.conf.task_always_eager = True
    try:
        assert (c.add.s(1, 2) | c.add.s(3)).delay().get() == 6
    finally:
        c.app.conf.task_always_eager = False
    assert count_runs(c) == before


def test_a_bad_call_raises_what_celery_raises_and_starts_nothing(c):
    before = count_runs(c)
    with pytest.raises(TypeError, match="missing 1 required"):
        group(c.add.s(1, 2), c.add.s(1)).delay()
    assert group([], app=c.app).delay().get() == []
    assert count_runs(c) == before


def test_the_setting_is_a_flag(c):
    c.app.conf.tsumugi_durable_canvas = "false"
    try:
        with pytest.raises(ConfigurationError, match="True or False"):
            group(c.add.s(1, 2)).delay()
    finally:
        c.app.conf.tsumugi_durable_canvas = True
