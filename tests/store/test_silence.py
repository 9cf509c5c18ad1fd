"""A server that takes bytes and says nothing holds no call for ever.

If a timeout is missing, the test's own time limit strikes.
"""

from contextlib import ExitStack
from functools import partial

import pytest
from celery import Celery

from celery_tsumugi import Args, StoreUnavailableError, Tsumugi
from celery_tsumugi.model.transaction import Cell, Transaction
from tests.support.servers import PgBouncer, Postgres, Redis, Sentinel

pytestmark = pytest.mark.timeout(60)

KINDS = ["redis", "socket", "sentinel", "sentinel's master", "postgres", "behind pgbouncer"]


@pytest.fixture(scope="module")
def peers():
    """For each kind, the URL and the server to freeze."""
    with ExitStack() as stack:
        redis = stack.enter_context(Redis("--unixsocket", "redis.sock"))
        sentinel = stack.enter_context(Sentinel(redis))
        postgres = stack.enter_context(Postgres("-c", "fsync=off"))
        bouncer = stack.enter_context(PgBouncer(postgres))
        # Or a freeze would leave the next test with no master.
        sentinel.client.sentinel_set("main", "down-after-milliseconds", 600_000)
        database = f"db+{postgres.new_database()}?connect_timeout=2"
        yield {
            "redis": (redis.url, redis),
            "socket": (f"redis+socket://{redis.folder}/redis.sock", redis),
            "sentinel": (sentinel.url, sentinel),
            "sentinel's master": (sentinel.url, redis),
            "postgres": (database, postgres),
            "behind pgbouncer": (bouncer.in_front_of(database), postgres),
        }


@pytest.fixture
def open_app():
    with ExitStack() as stack:

        def open_app(url):
            app = Celery(broker="memory://", backend=url, set_as_current=False)
            app.conf.result_backend_transport_options = {"master_name": "main"}
            stack.callback((tsumugi := Tsumugi(app)).close)
            return tsumugi

        yield open_app


@pytest.mark.parametrize("kind", KINDS)
def test_every_call_ends_and_the_store_serves_again(peers, open_app, kind, monkeypatch):
    url, server = peers[kind]
    for module in "store.postgres.connections", "backends.sql_engines", "backends.opening":
        monkeypatch.setattr(f"celery_tsumugi.{module}.TIMEOUT", 0.5)
    used, unused = (open_app(url)._cluster.scheduler.store for _ in range(2))
    big = Transaction(cells={Cell("h", "a"): "x" * 2**20})
    used.transact(big)
    with ExitStack() as thaw:
        with used.listen("channel") as wait:
            wait(0.01)
            used.transact(big)
            thaw.enter_context(server.frozen())
            wait(0.01)
        # Connections to the master outlast a Sentinel.
        calls = [] if kind == "sentinel" else [partial(used.transact, big)]
        for call in *calls, unused.describe:
            with pytest.raises(StoreUnavailableError):
                call()
        used.close()
    monkeypatch.undo()
    assert open_app(url)._cluster.scheduler.store.transact(big).committed


@pytest.mark.parametrize("kind", KINDS)
def test_a_wait_ends_without_the_stores_own_timeout(peers, open_app, kind, monkeypatch):
    url, server = peers[kind]
    for module in "store.postgres.connections", "backends.sql_engines", "backends.opening":
        monkeypatch.setattr(f"celery_tsumugi.{module}.TIMEOUT", 3600)
    monkeypatch.setattr("celery_tsumugi.backends.opening.LONGEST_TIMEOUT", 3600)
    tsumugi = open_app(url.replace("connect_timeout=2", "connect_timeout=3600"))
    run = tsumugi.start("remote", Args(), delay=3600)
    tsumugi.close()
    with server.frozen(), pytest.raises(TimeoutError, match=r"0.1 s \(.*answer"):
        run.wait(0.1)
    assert run.status().state == "SCHEDULED"


@pytest.mark.parametrize(("given", "used"), [("0.5", 0.5), ("0", 10), ("600", 30)])
def test_a_redis_url_can_change_the_timeout_but_not_remove_it(open_app, redis_server, given, used):
    store = open_app(f"{redis_server.url}?socket_timeout={given}")._cluster.scheduler.store
    assert store.client.connection_pool.connection_kwargs["socket_timeout"] == used
