"""Brokers that say nothing, throttle, or refuse a message."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from celery import Celery
from kombu.transport import memory

from celery_tsumugi import Args, Tsumugi
from celery_tsumugi.broker import transports
from celery_tsumugi.model.messages import UNKNOWN
from tests.support import servers
from tests.support.cluster import unique

OUTAGE = "QUEUED", "the broker to come back"

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def connect(tmp_path, monkeypatch):
    monkeypatch.setattr(transports, "TIMEOUT", 0.5)

    def connect(url, **settings):
        store = f"db+sqlite:///{tmp_path}/runs.sqlite"
        app = stack.enter_context(Celery(broker=url, backend=store, set_as_current=False))
        app.conf.update(task_default_queue=unique(), broker_connection_timeout=0.5)
        app.conf.update(settings)
        tsumugi = Tsumugi(app)
        stack.callback(tsumugi.close)
        return tsumugi

    with ExitStack() as stack:
        yield connect


def start(tsumugi, **options):
    node = tsumugi.start("remote", Args(), **options).node("main")
    return node.state, node.waiting_for


def backlog(tsumugi):
    return tsumugi._cluster.scheduler.publisher.backlog(tsumugi.app.conf.task_default_queue)


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_no_call_hangs_on_a_frozen_broker(connect, request, kind):
    server = request.getfixturevalue(f"{kind}_server")
    sending, counting, closing, new = (connect(server.url) for _ in range(4))
    for tsumugi in sending, counting, closing:
        servers.eventually(lambda tsumugi=tsumugi: start(tsumugi) != OUTAGE)
    with servers.frozen(server):
        # A queue that is yet to be declared needs an answer, as a plain AMQP publish does not.
        assert start(sending, queue=unique()) == OUTAGE
        assert start(new) == OUTAGE
        assert backlog(counting) is None
        closing.close()
    servers.eventually(lambda: start(sending) != OUTAGE)
    assert sending.app.connection_for_write().transport_options == {}


@pytest.mark.slow
def test_no_call_hangs_under_a_rabbitmq_disk_alarm(connect):
    server = servers.RabbitMQ()
    (server.folder / "rabbitmq.conf").write_text("disk_free_limit.absolute = 100000GB\n")
    with server:
        tsumugi = connect(server.url, broker_transport_options={"confirm_publish": True})
        assert start(tsumugi) == OUTAGE
        tsumugi = connect(server.url)
        # A publish blocks once the socket's buffers are full, and its connection is then given up.
        with mock.patch.object(transports, "drop", wraps=transports.drop) as drop:
            headers = {"padding": "x" * 15_000}
            servers.eventually(lambda: start(tsumugi, headers=headers) and drop.called)
        tsumugi.close()


def test_a_call_that_finds_every_connection_busy_gives_up(connect, redis_server):
    tsumugi = connect(redis_server.url, broker_pool_limit=1)
    connections = tsumugi._cluster.scheduler.publisher._connections
    assert connections.use(lambda producer: start(tsumugi)) == OUTAGE
    assert start(tsumugi) != OUTAGE


def test_a_full_pool_of_celerys_holds_up_no_node(connect, redis_server):
    tsumugi = connect(redis_server.url, broker_pool_limit=10)
    with ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(tsumugi.app.producer_or_acquire())
        assert start(tsumugi) != OUTAGE


class FakeSQS(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, body = 200, {"Attributes": {"ApproximateNumberOfMessages": "0"}}
        if self.headers["X-Amz-Target"].endswith("SendMessage") and self.server.answer:
            status, code = self.server.answer
            body = {"__type": f"com.amazonaws.sqs#{code}", "message": "no"}
        text = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


@pytest.fixture
def sqs(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeSQS) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_sqs_that_throttles_or_is_down_is_an_outage_and_a_refusal_fails_the_node(connect, sqs):
    address = f"127.0.0.1:{sqs.server_port}"
    credentials = {"access_key_id": "fake", "secret_access_key": "fake"}
    queues = {"jobs": {"url": f"http://{address}/1/jobs", **credentials}}
    options = {"is_secure": False, "region": "us-east-1", "predefined_queues": queues}
    tsumugi = connect(
        f"sqs://fake:fake@{address}", task_default_queue="jobs", broker_transport_options=options
    )
    for sqs.answer in [
        (400, "RequestThrottled"),
        (400, "ThrottlingException"),
        (403, "OverLimit"),
        (500, "InternalError"),
        (503, "ServiceUnavailable"),
    ]:
        assert start(tsumugi) == OUTAGE, sqs.answer
    sqs.answer = 400, "InvalidParameterValue"
    assert start(tsumugi)[0] == "FAILED"
    sqs.answer = None
    assert start(tsumugi) not in (OUTAGE, ("FAILED", None))


def test_a_transport_that_cannot_count_does_not_say_empty(connect, monkeypatch):
    assert backlog(connect("memory://")) == 0
    monkeypatch.setattr(memory.Transport, "driver_type", "kafka")
    assert backlog(connect("memory://")) == UNKNOWN
    monkeypatch.undo()
    monkeypatch.delattr(memory.Channel, "_size")
    assert backlog(connect("memory://")) == UNKNOWN
