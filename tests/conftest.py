from contextlib import ExitStack
from functools import partial

import pytest

from celery_tsumugi.store.memory import MemoryStore
from tests.support import servers, stores
from tests.support.cluster import Cluster
from tests.support.rig import Clock, ClockedStore, Rig


@pytest.fixture(scope="session")
def redis_server():
    with servers.Redis() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with servers.Postgres("-c", "fsync=off") as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server():
    with servers.RabbitMQ() as server:
        yield server


def backend_url(request, kind, folder):
    if kind == "sqlite":
        return f"db+sqlite:///{folder}/store.sqlite"
    if kind == "postgres":
        return "db+" + request.getfixturevalue("postgres_server").new_database()
    return request.getfixturevalue("redis_server").url


def broker_url(request, kind, folder):
    if kind == "sqlite":
        return f"sqla+sqlite:///{folder}/broker.sqlite"
    return request.getfixturevalue(f"{kind}_server").url


def _cluster(request, stack, folders, app, store="redis", broker="redis", **settings):
    """``store`` and ``broker`` are kinds, or URLs of servers that the test has started."""
    folder = folders.mktemp("cluster")
    broker = broker if "://" in broker else broker_url(request, broker, folder)
    store = store if "://" in store else backend_url(request, store, folder)
    return stack.enter_context(Cluster(f"tests.apps.{app}", folder, broker, store, **settings))


@pytest.fixture
def new_cluster(request, tmp_path_factory):
    """Makes clusters that last for one test."""
    with ExitStack() as stack:
        yield partial(_cluster, request, stack, tmp_path_factory)


@pytest.fixture(scope="module")
def new_shared_cluster(request, tmp_path_factory):
    """Makes clusters that last for one module."""
    with ExitStack() as stack:
        yield partial(_cluster, request, stack, tmp_path_factory)


def pytest_collection_modifyitems(items):
    """Files of few, long tests come first, so that no process is left alone with one at the end."""
    long = {"canvas", "worker", "upgrade", "broker", "soak", "manual", "simulator"}
    items.sort(key=lambda item: item.path.parent.name not in long)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo:
        frames = (entry.frame.f_locals.values() for entry in call.excinfo.traceback)
        clusters = {id(v): v for values in frames for v in values if type(v) is Cluster}
        report.sections += [("worker logs", cluster.logs()) for cluster in clusters.values()]
    return report


@pytest.fixture(scope="session")
def postgres_url(postgres_server):
    return "db+" + postgres_server.new_database()


@pytest.fixture(params=stores.KINDS)
def opened(request, tmp_path):
    """An empty namespace, in each kind of store."""
    kind = request.param
    if kind == "postgres":
        url = request.getfixturevalue("postgres_url")
    else:
        url = None if kind == "memory" else backend_url(request, kind, tmp_path)
    opened = stores.OpenStore(url)
    yield opened
    opened.store.close()


@pytest.fixture
def rig(opened):
    """For rules, on every store."""
    return Rig(ClockedStore(opened.store, Clock()))


@pytest.fixture
def memory_rig():
    return Rig(ClockedStore(MemoryStore(), Clock()))
