"""What is kept of a caller's context, and what the hooks of a later message see. No worker runs."""

import threading
import time
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace
from unittest import mock
from uuid import UUID, uuid4

import pytest
from celery import Celery, signals

from celery_tsumugi import Args, Tsumugi
from celery_tsumugi.broker import isolation, sampling, transactions
from celery_tsumugi.engine.cluster import messages
from tests.support.cluster import unique

user = ContextVar("user", default=None)


@contextmanager
def continuing(run_id):
    isolation.continue_with(run_id)
    try:
        yield
    finally:
        isolation.continue_with(None)


def nothing():
    pass


@pytest.fixture
def shop(redis_server, monkeypatch):
    """Its flow sends one message, when it gets an event."""
    monkeypatch.setattr(sampling, "_known", set())
    queue = unique()
    with ExitStack() as stack:
        url = redis_server.url
        app = stack.enter_context(Celery(broker=url, backend=url, set_as_current=False))
        app.conf.update(tsumugi_namespace=queue, task_default_queue=queue)
        task = app.task(name="task", shared=False)(nothing)
        tsumugi = Tsumugi(app)
        stack.callback(tsumugi.close)

        @tsumugi.flow
        def waiting(f):
            f.node("task", task, after=[f.wait_for_event("go")])

        def hook(handler):
            signals.before_task_publish.connect(handler, weak=False)
            stack.callback(signals.before_task_publish.disconnect, handler)

        def received():
            with app.connection_for_read() as connection:
                return connection.default_channel.basic_get(queue, no_ack=True).headers

        def stored(run):
            return tsumugi._cluster.read(lambda draft: draft.records.run(run.id).headers)

        yield SimpleNamespace(**locals(), start=waiting.start)


def as_user(name, function, *args, **kwargs):
    token = user.set(name)
    try:
        return function(*args, **kwargs)
    finally:
        user.reset(token)


def add_user(headers, **_):
    headers["user"] = user.get()


def test_a_bare_app_makes_no_sample_and_no_thread(shop):
    with (
        mock.patch.object(sampling, "_sample", side_effect=AssertionError),
        mock.patch.object(isolation, "_on_new_thread", side_effect=AssertionError),
    ):
        run = shop.start()
        run.send("go")
    assert shop.stored(run) is None
    assert shop.received()["task"] == "task"


def test_what_belongs_to_one_message_is_not_kept(shop):
    numbers, trace = count(), uuid4().hex

    def handler(sender, headers, routing_key, **_):
        own = {
            "uuid": str(uuid4()),
            "hex": uuid4().hex,
            "number": next(numbers),
            "seconds": int(time.time()),
            "milliseconds": str(round(time.time() * 1000)),
            "date": datetime.now(UTC).replace(microsecond=0),
            "name": sender,
            "route": routing_key,
            "message": headers["id"],
            "nan": float("nan"),
        }
        callers = {"shop": UUID(int=7), "joined": 1_700_000_000, "trace": f"{trace}-{uuid4().hex}"}
        headers.update(own | callers, nested=own | callers)

    shop.hook(handler)
    stored = shop.stored(shop.start())
    assert stored.pop("tsumugi_context") == ["joined", "nested", "shop", "trace"]
    for kept in stored.pop("nested"), stored:
        assert kept.pop("trace").startswith(trace)
        assert kept == {"shop": str(UUID(int=7)), "joined": 1_700_000_000}


def test_what_a_handler_takes_from_the_arguments_is_each_messages_own(shop):
    def handler(body, headers, **_):
        headers.update(seen=repr(body[0]), tenant=body[1].get("tenant", "public"))
        headers["plan"] = "paid" if "tenant" in body[1] else "free"

    shop.hook(handler)
    shop.tsumugi.start("remote", Args(7, tenant="acme"))
    assert shop.received().items() >= {"seen": "(7,)", "tenant": "acme", "plan": "paid"}.items()


def test_a_handler_sees_a_second_sample_only_for_a_new_name(shop):
    seen = []

    def handler(sender, headers, **_):
        seen.append(sender)
        headers.update({"user": user.get()} if user.get() else {}, at=time.time())

    shop.hook(handler)
    samples = []
    for name in None, "ann", "bob":
        as_user(name, shop.start)
        samples.append(seen.count("tsumugi.advance"))
    assert samples == [1, 3, 4]


def test_the_callers_values_go_over_the_handlers_and_beside_the_routes(shop):
    seen = []

    def handler(sender, headers, **_):
        seen.append(headers.get("log"))
        headers["log"] = {"user": user.get(), "task": sender}

    shop.app.conf.task_routes = {"*": {"headers": {"route": 1}}}
    shop.hook(handler)
    run = as_user("ann", shop.start)
    as_user("eve", run.send, "go")
    headers = shop.received()
    assert (headers["log"], headers["route"]) == ({"user": "ann", "task": "task"}, 1)
    assert "tsumugi_context" not in headers
    assert "route" not in shop.stored(run)
    assert seen[-1] == {"user": "ann"}


def test_a_header_given_by_name_comes_before_the_context(shop):
    shop.hook(add_user)
    as_user("ann", shop.start, headers={"user": "bob"}).send("go")
    assert shop.received()["user"] == "bob"
    own = {"headers": {"user": "cy"}}
    as_user("ann", shop.tsumugi.start, "task", Args(), celery_options=own)
    assert shop.received()["user"] == "cy"


def test_a_patch_on_send_task_counts_as_a_hook(shop):
    def send_task(*args, headers=None, **options):
        headers = {**(headers or {}), "user": user.get()}
        return Celery.send_task(shop.app, *args, headers=headers, **options)

    shop.app.send_task = send_task
    as_user("eve", as_user("ann", shop.start).send, "go")
    assert shop.received()["user"] == "ann"


def test_a_context_that_is_too_large_loses_its_largest_values(shop, caplog):
    shop.hook(lambda headers, **_: headers.update(log={"user": "ann", "page": "x" * 20_000}))
    assert shop.stored(shop.start())["log"] == {"user": "ann"}
    assert "does not keep 'log.page'" in caplog.text


@pytest.mark.parametrize(
    ("sender", "is_moved"), [("same run", False), ("another", True), ("in a transaction", True)]
)
def test_only_the_same_runs_thread_is_shown_to_a_handler(shop, monkeypatch, sender, is_moved):
    seen = []
    run = shop.start()
    shop.hook(lambda **_: seen.append((threading.current_thread(), user.get())))
    monkeypatch.setattr(transactions, "is_any_open", lambda: sender == "in a transaction")
    with continuing(run.id if sender == "same run" else "waiting:another"):
        as_user("eve", run.send, "go")
    ((thread, name),) = seen
    assert (thread is not threading.current_thread(), name) == (is_moved, None)


def test_a_carried_node_of_another_run_has_nothing_of_the_last_ones_caller(shop):
    shop.hook(add_user)
    ann, bob = (as_user(name, shop.tsumugi.start, "task", Args()) for name in ("ann", "bob"))
    runtime = shop.tsumugi._cluster
    node = runtime.read(lambda draft: draft.records.locate(bob.id, "main"))
    message = messages.for_node(runtime.definitions, node, "[[],{},[]]")
    with continuing(ann.id):
        kept = as_user("ann", runtime.scheduler.publisher.keep, message)
    assert (kept.request["user"], "tsumugi_context" in kept.request) == ("bob", False)
