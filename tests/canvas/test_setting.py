"""`tsumugi_durable_canvas`, on a real worker."""

from uuid import uuid4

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


@pytest.fixture(params=["celery", "run"])
def either(c, request):
    """For what must be the same with the setting and without it."""
    c.app.conf.tsumugi_durable_canvas = is_on = request.param == "run"
    before = count_runs(c)
    yield c
    c.app.conf.tsumugi_durable_canvas = True
    assert count_runs(c) == before + is_on


def test_steps_that_a_task_appends_to_its_chain_run_next(either):
    c, key = either, unique()
    result = (c.extend_chain.s(1, key) | c.echo.s() | c.echo.s()).delay()
    assert result.get(60) == [11]
    first = result.parent.parent
    assert (first.get(60), first.children[0].get(60), c.kit.effects(key)) == (1, 11, [(2,), (11,)])


def test_steps_that_the_last_task_appends_run_but_do_not_give_the_result(either):
    c, key = either, unique()
    assert (c.echo.s(1) | c.extend_chain.s(key)).delay().get(60) == 1
    eventually(lambda: c.kit.effects(key) == [([],), (11,)])


def test_what_a_task_adds_to_its_chord_before_a_retry_counts(either):
    c = either
    assert chord([c.add_pages.s(1)], c.total.s()).delay().get(60) == 60


def test_a_task_that_is_revoked_before_its_countdown_ends_does_not_run(either):
    c, key = either, unique()
    delayed = c.note.s(key=key).set(countdown=0.2, task_id=(task_id := unique()))
    result = (c.hold.s(gate := unique()) | delayed).delay()
    c.app.control.revoke(task_id, reply=True, limit=1, timeout=60)
    c.kit.open(gate)
    eventually(lambda: f"Discarding revoked task: {c.note.name}[{task_id}]" in c.workers[0].log)
    eventually(lambda: result.state == "REVOKED")
    assert not c.kit.effects(key)


@pytest.mark.parametrize("form", ["chain", "chord"])
def test_the_result_arrives_though_its_id_was_given_as_a_uuid(c, form):
    task_id, first = uuid4(), c.hold.s(gate := unique())
    canvas = first | c.echo.s() if form == "chain" else chord([first], c.total.s())
    result = canvas.apply_async(task_id=task_id)
    assert (result.get(60, on_interval=lambda *_: c.kit.open(gate)), result.id) == (1, str(task_id))


def test_a_canvas_that_pickles_stays_celerys(c, caplog):
    key, before = unique(), count_runs(c)
    move = c.move_pickled.s
    (move(1, key) | move(key)).delay()
    chord(c.echo.s(n) for n in range(2))(move(key))
    group(c.echo.s(1), c.echo.s(2).set(link=move(key))).delay()
    assert group(c.echo.s(3)).apply_async(serializer="pickle").get(60) == [3]
    eventually(lambda: sorted(c.kit.effects(key)) == [("int",), ("int",), ("list",), ("range",)])
    assert count_runs(c) == before
    assert caplog.text.count(f"Canvases with {c.move_pickled.name!r} are not durable") == 1
