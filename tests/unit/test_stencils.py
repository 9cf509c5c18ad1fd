"""A repeated message is the one that Celery would have made."""

from unittest import mock

import pytest
from celery import Celery, signals

from celery_tsumugi import Args, Tsumugi
from celery_tsumugi.worker.stencils import Stencils
from tests.support.cluster import unique


@pytest.fixture
def send(tmp_path):
    app = Celery(
        broker="memory://", backend=f"db+sqlite:///{tmp_path}/runs.sqlite", set_as_current=False
    )
    app.conf.update(task_default_queue=unique(), task_compression="gzip")
    tsumugi = Tsumugi(app)

    @app.task(shared=False, time_limit=9, priority=3)
    def task(value):
        pass

    def send(value, **options):
        tsumugi.start(task, Args(value), **options)
        with app.connection_for_read() as connection:
            return connection.default_channel.basic_get(app.conf.task_default_queue, no_ack=True)

    send.app, send.task = app, task
    return send


def without_ids(message):
    ids = "id", "root_id", "correlation_id", "delivery_tag"
    assert (
        len(
            {
                message.headers["id"],
                message.headers["root_id"],
                message.properties["correlation_id"],
            }
        )
        == 1
    )
    return {k: v for k, v in (message.headers | message.properties).items() if k not in ids}


def test_it_differs_only_in_its_ids(send):
    send("first", headers={"only": "the first"})
    with mock.patch.object(Stencils, "fill", autospec=True, side_effect=Stencils.fill) as fill:
        repeated = send("second", headers={"tenant": "acme"})
    with mock.patch.object(Stencils, "find", return_value=None):
        made = send("second", headers={"tenant": "acme"})
    assert (fill.call_count, without_ids(repeated)) == (1, without_ids(made))
    assert repeated.headers["id"] != made.headers["id"]


def test_a_late_signal_handler_or_patch_sees_the_next_message(send):
    send(1)
    seen = []

    def watch(body, **_):
        seen.append(body[0])

    signals.before_task_publish.connect(watch)
    send(2)
    signals.before_task_publish.disconnect(watch)
    with mock.patch.object(send.task, "apply_async", wraps=send.task.apply_async) as patched:
        send(3)
    assert (seen, patched.call_count) == ([[2]], 1)


def test_a_router_function_is_asked_each_time(send):
    send.app.conf.task_routes = [lambda name, args, *_, **__: {"tenant": args[0]}]
    assert [send(tenant).properties["tenant"] for tenant in "ab"] == ["a", "b"]


def test_an_integer_too_long_to_print_is_sent(send):
    shown = [send(value).headers["argsrepr"] for value in (1, 10**5000, 2)]
    assert shown == ["[1]", "(...)", "[2]"]
