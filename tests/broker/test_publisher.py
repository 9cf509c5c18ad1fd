"""How a process sends to a Redis broker."""

from contextlib import ExitStack
from functools import partial
from unittest import mock
from uuid import UUID

import pytest
from celery import Celery, Task, signals
from kombu import Producer

from celery_tsumugi import Args, Tsumugi
from celery_tsumugi.broker import message_format
from celery_tsumugi.model.messages import Entry, Message, Postponed
from tests.support.servers import Redis


def ignore(value):
    pass


@pytest.fixture
def broker():
    with Redis() as server:
        yield server


@pytest.fixture
def connect(broker, tmp_path):
    def connect(**settings):
        store = f"db+sqlite:///{tmp_path}/runs.sqlite"
        app = stack.enter_context(Celery(broker=broker.url, backend=store, set_as_current=False))
        app.conf.update(settings)
        app.task(name="task", shared=False)(ignore)
        tsumugi = Tsumugi(app)
        stack.callback(tsumugi.close)
        return tsumugi

    with ExitStack() as stack:
        yield connect


def start(tsumugi, count=1):
    return [tsumugi.start("task", Args(number)) for number in range(count)]


def received(tsumugi, queue):
    with tsumugi.app.connection_for_read() as connection:
        get = connection.default_channel.basic_get
        return list(iter(lambda: get(queue, no_ack=True), None))


def test_a_routes_headers_keep_their_type(connect):
    tsumugi = connect(task_routes={"task": {"headers": {"shop": UUID(int=7)}}})
    tsumugi.start("task", Args(0), headers={"shop": "its own"})
    start(tsumugi, 4)
    shops = [message.headers["shop"] for message in received(tsumugi, "celery")]
    assert shops == ["its own", *[UUID(int=7)] * 4]


def test_a_patch_on_kombus_producer_sees_every_message(connect):
    with mock.patch.object(Producer, "publish", autospec=True, side_effect=Producer.publish) as spy:
        start(connect(), 4)
    assert spy.call_count == 4


def test_a_lone_message_has_left_by_the_signal_and_its_headers_are_its_own(broker, connect):
    tsumugi, seen = connect(), []

    def watch(headers, **_):
        headers["hops"].append("one")
        seen.append((broker.client.llen("celery"), headers["hops"]))

    signals.after_task_publish.connect(watch)
    run = tsumugi.start("task", Args(1), headers={"hops": []}, delay=0)
    signals.after_task_publish.disconnect(watch)
    assert seen == [(1, ["one"])]
    assert tsumugi._cluster.read(lambda draft: draft.records.run(run.id).headers) == {"hops": []}


def test_it_goes_on_to_the_next_broker(broker, connect):
    with Redis() as second:
        tsumugi = connect(broker_url=f"{broker.url};{second.url}")
        start(tsumugi, 3)
        broker.kill()
        start(tsumugi, 3)
        assert second.client.llen("celery") == 3


@pytest.mark.parametrize("limit", [10, None])
def test_a_reconnect_in_the_middle_of_a_publish_fails_no_node(connect, limit):
    def reconnect(producer, *_, **__):
        producer.connection.collect()

    tsumugi = connect(broker_pool_limit=limit)
    with mock.patch.object(Producer, "maybe_declare", reconnect):
        (run,) = start(tsumugi)
    assert run.node("main").state == "QUEUED"


def test_the_messages_of_one_commit_go_in_order(broker, connect):
    tsumugi = connect()

    @tsumugi.flow
    def roots(f):
        for number in range(5):
            f.node(number, "task", input=lambda i, d: Args(None))

    roots.start()
    nodes = [
        message_format.entries(message.payload[1])[0].node_id
        for message in received(tsumugi, "celery")
    ]
    assert nodes == list("01234")


def test_later_messages_go_where_the_first_went(broker, connect):
    options = {"global_keyprefix": "shop:", "sep": "/"}
    start(connect(broker_transport_options=options, task_default_priority=3), 4)
    assert broker.client.llen("shop:celery/3") == 4


def test_a_dropped_connection_delays_no_message(broker, connect):
    tsumugi = connect()
    start(tsumugi, 2)
    broker.client.client_kill_filter(_type="normal", skipme=True)
    start(tsumugi, 2)
    assert broker.client.llen("celery") == 4


def test_an_outage_is_reported_once_and_then_forgotten(broker, connect, caplog):
    tsumugi = connect()
    start(tsumugi, 2)
    broker.kill()
    waits = {run.node("main").waiting_for for run in start(tsumugi, 3)}
    broker.start()
    start(tsumugi, 2)
    assert (waits, broker.client.llen("celery")) == ({"the broker to come back"}, 2)
    assert caplog.text.count("The broker is unavailable") == 1


def test_an_app_that_has_yet_to_send_is_not_asked_twice(connect):
    tsumugi = connect()
    with mock.patch.object(tsumugi.app, "send_task") as send_task:
        [run] = start(tsumugi)
    names = [call.args[0] for call in send_task.call_args_list]
    assert (names.count("task"), run.node("main").state) == (1, "QUEUED")


def test_a_sender_with_no_time_left_makes_no_further_message(connect):
    tsumugi, entries = connect(), [Entry("run", "node", "dispatch", "", "")]
    messages = [Message("task", "celery", "[[1],{},[]]", None, entries, task_id=n) for n in "abc"]
    has_time = iter([True, False, False]).__next__
    receipts = tsumugi._cluster.scheduler.publisher.send(messages, has_time)
    assert receipts == [(message, Postponed()) for message in messages[1:]]
    assert [message.headers["id"] for message in received(tsumugi, "celery")] == ["a"]


def settings_seen(tsumugi, app, after_each):
    """Keeps some messages. Gives the app's `task_send_sent_event` as a handler saw it each time."""
    entries, seen = [Entry("run", "node", "dispatch", "", "")], []
    message = Message("task", "celery", "[[1],{},[]]", None, entries, task_id="id")

    def look(**_):
        seen.append(app.conf.task_send_sent_event)

    signals.before_task_publish.connect(look)
    try:
        for act in after_each:
            assert tsumugi._cluster.scheduler.publisher.keep(message)
            act()
    finally:
        signals.before_task_publish.disconnect(look)
    return seen


@pytest.fixture
def clock(monkeypatch):
    clock = mock.Mock(**{"monotonic.return_value": 1})
    monkeypatch.setattr("celery_tsumugi.compat.settings.time", clock)
    return clock.monotonic


@pytest.mark.usefixtures("clock")
def test_a_message_follows_a_change_of_the_conf_at_once(connect):
    tsumugi = connect()
    conf = tsumugi.app.conf
    changes = [partial(conf.update, task_send_sent_event=value) for value in (True, False, False)]
    assert settings_seen(tsumugi, tsumugi.app, changes) == [False, True, False]


def test_a_change_at_the_source_of_the_settings_is_followed_soon(connect, clock):
    tsumugi, source = connect(), {}
    assert not tsumugi.app.conf.task_send_sent_event
    tsumugi.app.conf.add_defaults(source)
    change = partial(source.update, task_send_sent_event=True)
    wait = partial(clock.configure_mock, return_value=1.2)
    assert settings_seen(tsumugi, tsumugi.app, [change, wait, wait]) == [False, False, True]


@pytest.mark.usefixtures("clock")
def test_an_override_that_is_eager_for_a_moment_affects_no_node(connect):
    tsumugi, calls = connect(), []
    app = tsumugi.app

    class Helped(Task):
        def apply_async(self, *args, **kwargs):
            with mock.patch.dict(app.conf.changes, task_always_eager=True):
                note.delay("helper")
            return super().apply_async(*args, **kwargs)

    def call(name):
        calls.append(name)

    note = app.task(name="note", shared=False)(call)
    helped = app.task(name="helped", base=Helped, shared=False)(call)
    runs = [tsumugi.start(task, Args("node")) for task in (note, helped, note)]
    assert ([run.node("main").state for run in runs], calls) == (["QUEUED"] * 3, ["helper"])


@pytest.mark.usefixtures("clock")
def test_a_setting_that_has_left_its_default_is_not_remembered(connect):
    tsumugi, source = connect(), {"task_send_sent_event": True}
    assert not tsumugi.app.conf.task_always_eager
    tsumugi.app.conf.add_defaults(source)
    assert settings_seen(tsumugi, tsumugi.app, [source.clear, source.clear]) == [True, False]


@pytest.mark.usefixtures("clock")
def test_the_values_in_the_conf_are_not_compared(connect):
    tsumugi = connect()
    for _ in range(2):
        tsumugi.app.conf.weights = mock.MagicMock(**{"__eq__.side_effect": ValueError})
        assert start(tsumugi)[0].node("main").state == "QUEUED"


def test_another_app_keeps_its_own_settings(connect):
    tsumugi, other = connect(), connect(task_send_sent_event=True)
    assert settings_seen(tsumugi, other.app, [lambda: None]) == [True]
