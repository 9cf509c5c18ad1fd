"""Statuses hide the arguments that an app hides in its messages. No worker runs."""

import gc
import threading
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
from celery import Celery, Task, group, signals
from celery.app import amqp

from celery_tsumugi import Args, StoreRefusedError, StoreUnavailableError, Tsumugi
from celery_tsumugi.broker import isolation, reprs
from celery_tsumugi.broker.calls import Call
from tests.support.cluster import unique

WAYS = "route", "router", "handler", "override"


def log_in(*args, **kwargs):
    pass


def refuse():
    raise PermissionError


class Masking(Task):
    def apply_async(self, *args, **options):
        return super().apply_async(*args, **options, kwargsrepr="{...}")


class Secret(str):
    def __repr__(self):
        return "'***'"


class Wrapping(Task):
    def apply_async(self, args, kwargs, **options):
        args = tuple(Secret(each) if isinstance(each, str) else each for each in args)
        return super().apply_async(args, kwargs, **options, argsrepr=repr(args))


def mask(headers, **_):
    headers["argsrepr"] = "(...)"


def scrub(headers, **_):
    headers["argsrepr"] = headers["argsrepr"].replace("hunter2", "***")


def queued(app):
    return app.backend.client.llen(app.conf.task_default_queue)


def add_tenant(body, **_):
    body[1]["tenant"] = "acme"


@pytest.fixture
def site(redis_server):
    with ExitStack() as stack:
        url, queue = redis_server.url, unique()
        app = stack.enter_context(Celery(broker=url, backend=url, set_as_current=False))
        app.conf.update(tsumugi_namespace=queue, task_default_queue=queue)
        tsumugi = Tsumugi(app)
        stack.callback(tsumugi.close)

        def hook(handler):
            signals.before_task_publish.connect(handler)
            stack.callback(signals.before_task_publish.disconnect, handler)

        yield app, tsumugi, hook


def masked_task(site, way):
    app, _, hook = site
    if way in ("route", "router"):
        route = {"argsrepr": "(...)"}
        app.conf.task_routes = {"*": route} if way == "route" else [lambda *_, **__: dict(route)]
    elif way == "handler":
        hook(mask)
    base = {"override": Masking, "wrapper": Wrapping}.get(way, Task)
    return app.task(name="log_in", shared=False, base=base)(log_in)


def all_shown(runs):
    return repr([(run.status(), list(run.nodes())) for run in runs])


@pytest.mark.parametrize("way", [*WAYS, "wrapper", "patch"])
def test_what_the_app_hides_is_in_no_status(site, way, monkeypatch):
    app, tsumugi, _ = site
    task, later = masked_task(site, way), app.task(name="later", shared=False)(log_in)
    if way == "patch":
        monkeypatch.setattr(amqp, "saferepr", lambda *_, **__: "...")
    runs = [
        tsumugi.start(task.s("hunter2", again="hunter2") | later.s("hunter2")),
        tsumugi.start(task, Args("hunter2", again="hunter2")),
    ]
    assert "hunter2" not in all_shown(runs)
    assert "hidden, since the app sets" in all_shown(runs)


@pytest.mark.parametrize("way", WAYS)
def test_nor_before_the_apps_first_message(site, way):
    tsumugi, task = site[1], masked_task(site, way)
    runs = [
        tsumugi.start(task.s("hunter2").set(countdown=600) | task.s("hunter2")),
        tsumugi.start(task, Args("hunter2"), delay=600),
    ]
    assert "hunter2" not in all_shown(runs)
    assert "hidden until a run has sent this task" in all_shown(runs)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bits", [2048, 20_000])
def test_a_message_with_a_huge_integer_tells_as_well(site, way, bits):
    run = site[1].start(masked_task(site, way), Args(2**bits, key=2**bits))
    assert "hidden, since the app sets" in str(run.node("main").payload)


def test_a_message_that_cannot_be_printed_reveals_no_other(site):
    app, tsumugi, hook = site
    hook(scrub)
    task = app.task(name="log_in", shared=False)(log_in)
    waiting = tsumugi.start(task, Args("hunter2"), delay=600)
    tsumugi.start(task, Args("hunter2", 10**5000))
    assert "hunter2" not in all_shown([waiting])


def test_an_integer_that_cannot_be_printed_is_sent_and_shown(site):
    app, tsumugi, _ = site
    run = tsumugi.start(app.task(name="log_in", shared=False)(log_in), Args(10**5000))
    assert (run.node("main").payload, queued(app)) == ({"args": [10**5000]}, 1)


@pytest.mark.parametrize("count", [1, 2])
def test_the_senders_thread_notes_once_that_a_message_hides_before_it_leaves(
    site, count, monkeypatch
):
    def note(*args, original=reprs._note_hidden):
        seen.add((queued(app), threading.get_ident()))
        original(*args)

    (app, tsumugi, _), seen = site, set()
    monkeypatch.setattr(reprs, "_note_hidden", note)
    # Hooks have a thread of their own for any sender but the run's caller.
    monkeypatch.setattr(isolation, "_starting", Mock())
    canvas = group([masked_task(site, "handler").s("hunter2")] * count)
    for _ in range(2):
        tsumugi.start(canvas)
    assert (seen, queued(app)) == ({(0, threading.get_ident())}, 2 * count)


@pytest.mark.parametrize("error", [StoreUnavailableError, StoreRefusedError])
def test_a_note_that_fails_holds_back_no_message_and_is_tried_again(site, error, monkeypatch):
    (app, tsumugi, _), task = site, masked_task(site, "override")
    with monkeypatch.context() as patch:
        patch.setattr(reprs, "_note_hidden", Mock(side_effect=error("no")))
        run = tsumugi.start(task, Args("hunter2"))
    assert queued(app) == 1
    tsumugi.start(task, Args("hunter2"))
    assert "hidden, since the app sets" in all_shown([run])


def test_a_message_that_hides_nothing_reveals_the_waiting_nodes_of_its_task(site):
    app, tsumugi, hook = site
    task, other = (app.task(name=name, shared=False)(log_in) for name in ("log_in", "other"))
    runs = [tsumugi.start(each, Args("plain"), delay=600) for each in (task, other)]

    def shown():
        return [run.node("main").payload == {"args": ["plain"]} for run in runs]

    assert shown() == [True, True]
    hook(add_tenant)
    assert shown() == [False, False]
    tsumugi.start(task, Args("sent"))
    assert shown() == [True, False]


def test_a_message_with_reprs_of_its_own_reveals_no_other(site):
    app, tsumugi, hook = site
    hook(mask)
    task = app.task(name="log_in", shared=False)(log_in)
    waiting = tsumugi.start(task, Args("hunter2"), delay=600)
    tsumugi.start(task.s("other").set(argsrepr="(own)"))
    assert "hunter2" not in repr(waiting.node("main"))


def test_a_lone_message_leaves_no_cycle_for_the_collector(site, request):
    app, tsumugi, _ = site
    task = app.task(name="log_in", shared=False)(log_in)
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    tsumugi.start(task)
    assert not [each for each in gc.get_objects() if type(each) is Call and each.app is app]


def test_an_eager_run_waits_for_no_message(site):
    app, tsumugi, hook = site
    app.conf.task_always_eager = True
    hook(add_tenant)
    failing = app.task(name="fails", shared=False)(refuse)
    later = app.task(name="later", shared=False)(log_in)
    run = tsumugi.start(failing.si() | later.si("plain"))
    assert run.node("main:1").payload == {"args": ["plain"]}


@pytest.mark.parametrize("value", ["it's", "x" * 5000, [[[[["deep"]]]]], {1, 2}, 10**700], ids=type)
def test_celerys_own_shortening_and_a_handlers_argument_hide_nothing(site, value):
    app, tsumugi, hook = site
    hook(add_tenant)
    task = app.task(name="log_in", shared=False)(log_in)
    run = tsumugi.start(task, Args(value, named=value))
    assert run.node("main").payload == {"args": [value], "named": value}


def test_an_unprintable_integer_hides_nothing_once_its_task_is_known_to_show(site):
    app, tsumugi, hook = site
    hook(add_tenant)
    tsumugi.start(task := app.task(name="log_in", shared=False)(log_in))
    run = tsumugi.start(task, Args(value := 10**5000, named=value))
    assert run.node("main").payload == {"args": [value], "named": value}
