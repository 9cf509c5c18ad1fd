"""The options that a signature gives its task."""

from datetime import datetime
from unittest.mock import Mock
from uuid import uuid4

import pytest
from celery import chord, group

from celery_tsumugi import InvalidInputError


def test_an_id_may_be_a_uuid(rig):
    first, whole, member, last = ids = [uuid4() for _ in range(4)]
    members = group([rig.echo.s().set(task_id=member), rig.echo.s()]).set(task_id=whole)
    canvas = rig.echo.s(1).set(task_id=first) | rig.echo.s()
    runs = [
        rig.tsumugi.start(canvas, celery_options={"task_id": last}),
        rig.tsumugi.start(members),
    ]
    rig.drain()
    assert [run.wait(0) for run in runs] == [1, [None, None]]
    found = [rig.tsumugi.run_of(each).id for each in ids]
    assert found == [runs[index].id for index in (0, 1, 1, 0)]
    assert (runs[0].async_result.id, runs[0].async_result.result) == (str(last), 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("countdown", "soon"),
        ("countdown", float("nan")),
        ("countdown", float("inf")),
        ("eta", "soon"),
        ("eta", 5),
        ("expires", "soon"),
        ("expires", [5]),
        ("headers", 5),
    ],
)
def test_a_later_steps_bad_option_is_refused_before_anything_runs(memory_rig, name, value):
    rig = memory_rig
    with pytest.raises(InvalidInputError, match=f"the {name} of 'echo'"):
        rig.tsumugi.start(rig.echo.s(1) | rig.echo.s().set(**{name: value}))
    assert not any(call.writes for call in rig.store.calls)


@pytest.mark.parametrize("form", ["chain", "chord whose body is a chain", "chain to a chord"])
def test_the_links_of_a_task_and_of_its_replacement_are_each_sent_once(rig, form):
    @rig.task(bind=True)
    def replaced(self):
        echo = rig.echo.si
        new = {
            "chain": echo(1) | echo(2),
            "chord whose body is a chain": chord([echo(0)], echo(1) | echo(2)),
            "chain to a chord": echo(0) | chord([echo(1)], echo(2)),
        }[form]
        new.link(rig.part("new link"))
        return self.replace(new)

    run = rig.tsumugi.start(replaced.s().set(link=rig.part("old link")) | rig.echo.s())
    rig.drain()
    assert run.wait(0) == 2
    assert (rig.calls.count("old link"), rig.calls.count("new link")) == (1, 1)


@pytest.mark.parametrize("changes", [{}, {"headers": {"page": 2}, "time_limit": 9, "expires": 60}])
def test_a_retry_in_a_flow_stores_the_options_that_it_changes_and_no_others(memory_rig, changes):
    rig = memory_rig

    @rig.task(bind=True)
    def again(self):
        # As a message of a task with limits of its own has them.
        self.request.timelimit = 30, 20
        raise self.retry(countdown=0, **changes)

    rig.start(again)
    rig.deliver()
    options = rig.take_message().options or {}
    assert options.keys() == changes.keys()
    if changes:
        assert (options["headers"], options["time_limit"]) == ({"page": 2}, 9)
        assert datetime.fromisoformat(options["expires"]).timestamp() == pytest.approx(
            rig.clock.now + 60, abs=1
        )


def test_a_state_that_the_backend_refuses_from_a_flows_tracer_is_stored_later(memory_rig, caplog):
    rig = memory_rig

    @rig.task(store_errors_even_if_ignored=True)
    def fails():
        raise KeyError("mine")

    run = rig.start(fails)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(rig.app.backend), "_store_result", Mock(side_effect=ConnectionError))
        rig.deliver()
    assert "is stored later" in caplog.text
    assert "A hook" not in caplog.text
    rig.pass_time(60)
    assert isinstance(rig.app.AsyncResult(run.node("main").task_id).result, KeyError)


def test_a_canvas_is_listed_under_its_first_task_unless_it_is_named(memory_rig):
    rig = memory_rig
    canvas = chord([rig.part("a"), rig.echo.s()], rig.boom.s())
    runs = [rig.tsumugi.start(canvas), rig.tsumugi.start(canvas, name="album")]
    runs.append(rig.tsumugi.start(rig.echo.starmap([(1,)])))
    for name, run in zip(("part", "album", "echo"), runs, strict=True):
        assert [each.id for each in rig.tsumugi.runs(flow=name)] == [run.id]


def test_node_options_apply_to_each_task(memory_rig):
    rig = memory_rig
    rig.failing = {"b", "c"}
    canvas = rig.part("a") | group(rig.part("b"), rig.part("c"))
    rig.tsumugi.start(canvas, max_attempts=3, queue="slow")
    rig.queues.append("slow")
    rig.pass_time(600)
    assert sorted(rig.calls) == list("abbbccc")
    assert {message.queue for message in rig.broker.sent} == {"slow"}


def test_a_later_step_fails_for_arguments_that_it_does_not_take(memory_rig):
    rig = memory_rig
    run = rig.tsumugi.start(rig.echo.s(1) | rig.echo.s(2))
    rig.drain()
    assert (run.status().error_node, run.async_result.parent.result) == ("main:1", 1)
    assert isinstance(run.async_result.result, TypeError)
