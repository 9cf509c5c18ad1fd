"""Settings, and finding the store."""

import subprocess
from datetime import timedelta
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_tsumugi import Args, ConfigurationError, StoreUnavailableError, Tsumugi
from celery_tsumugi.broker.publisher import CeleryPublisher
from tests.support import features
from tests.support.cluster import unique
from tests.support.servers import Redis, eventually, free_port, program


def make(backend=None, **settings):
    app = Celery(broker="memory://", backend=backend, set_as_current=False)
    tsumugi = Tsumugi(app)
    # Settings are read late, so they may follow.
    app.conf.update(settings)
    return tsumugi


def start(tsumugi):
    return tsumugi.start("remote", Args(), delay=3600)


def test_defaults():
    settings = make(task_default_queue="main").settings
    assert (settings.lease, settings.keep_finished, settings.keep_failed) == (30, 86400, 7 * 86400)
    assert (settings.max_nodes, settings.max_depth, settings.max_value_size) == (
        10**6,
        3,
        8 * 2**20,
    )
    assert (settings.scheduler_queue, settings.namespace) == ("main", "default")


def test_settings_under_a_prefix():
    source = SimpleNamespace(CELERY_TSUMUGI_LEASE=timedelta(seconds=2), TSUMUGI_APP="other")
    tsumugi = Tsumugi(Celery(set_as_current=False))
    tsumugi.app.config_from_object(source, namespace="CELERY")
    assert tsumugi.settings.lease == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tsumugi_leese": 5}, "did you mean 'tsumugi_lease'"),
        ({"TSUMUGI_NAMESPACE": "prod"}, "did you mean 'tsumugi_namespace'"),
        ({"tsumugi_lease": 0}, "tsumugi_lease must be positive"),
        ({"tsumugi_max_nodes": "many"}, "whole number"),
        ({"tsumugi_namespace": "a}b"}, "ASCII"),
        ({"tsumugi_defaults": {"retries": 1}}, "tsumugi_defaults: unknown option 'retries'"),
        ({"task_protocol": 1}, "task_protocol"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        start(make("redis://127.0.0.1:1", **settings))


@pytest.mark.parametrize(
    "backend",
    [
        None,
        "rpc://",
        "cache+memory://",
        "mongodb://user:hunter2@127.0.0.1:1/db",
        "db+mysql://user:hunter2@127.0.0.1:1/db",
        "db+sqlite://",
        "db+:hunter2",
        "nonsense://user:hunter2@127.0.0.1:1",
        "user:hunter2@127.0.0.1:1",
        "hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:1/not-a-number",
        "redis://:hunter2/more@127.0.0.1:1",
    ],
)
def test_an_unsupported_backend_names_the_cure_and_no_password(backend):
    with pytest.raises(ConfigurationError, match="tsumugi_store_url") as refused:
        start(make(backend))
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("scheme", ["redis://:hunter2@", "db+postgresql://user:hunter2@"])
def test_a_store_that_is_down_raises_without_the_password(scheme):
    with pytest.raises(StoreUnavailableError) as refused:
        start(make(f"{scheme}127.0.0.1:{free_port()}/0"))
    assert "hunter2" not in str(refused.value)


def test_reports_hide_the_store_url():
    tsumugi = make(tsumugi_store_url="redis://:hunter2@127.0.0.1:1")
    assert "hunter2" not in tsumugi.app.bugreport() + repr(tsumugi.settings)


def test_celerys_old_upper_case_style():
    assert make(CELERY_TSUMUGI_NAMESPACE="old").settings.namespace == "old"


def test_the_store_url_stands_in_and_namespaces_separate_apps(tmp_path):
    url = f"db+sqlite:///{tmp_path}/runs.sqlite"
    first, same, other = (make("rpc://", tsumugi_store_url=url, tsumugi_namespace=n) for n in "aab")
    run = start(first)
    assert ([status.id for status in same.runs()], other.runs()) == ([run.id], [])


def test_the_store_url_gets_neither_the_backends_password_nor_its_tls(redis_server):
    backends = {"redis_password": "hunter2", "redis_backend_use_ssl": {"ssl_cert_reqs": "required"}}
    ours = {"tsumugi_store_url": redis_server.url, "tsumugi_namespace": unique()}
    assert start(make("rediss://127.0.0.1:1", **backends, **ours)).created


@pytest.mark.parametrize("url", ["rediss://127.0.0.1:1", "redis://127.0.0.1:1?ssl_cert_reqs=none"])
def test_a_mistake_in_tls_options_gets_celerys_advice(url):
    with pytest.raises(ConfigurationError, match=r"rediss://") as refused:
        start(make(url))
    assert "malformed" not in str(refused.value)


def test_a_redis_that_refuses_the_database_or_scripts_says_so():
    with Redis() as server:
        server.client.execute_command("ACL SETUSER app on >hunter2 ~* &* +@all -@scripting")
        for url in f"127.0.0.1:{server.port}/99", f"app:hunter2@127.0.0.1:{server.port}/0":
            with pytest.raises(ConfigurationError, match="a user who may run scripts"):
                start(make(f"redis://{url}"))


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes\n" * 100)
    with pytest.raises(ConfigurationError, match="not an SQLite database"):
        start(make(f"db+sqlite:///{path}"))
    assert path.read_text() == "notes\n" * 100


def test_the_engine_callback_is_honoured(tmp_path):
    features.require_settings("database_engine_callback")
    engines = []
    start(make(f"db+sqlite:///{tmp_path}/runs.sqlite", database_engine_callback=engines.append))
    assert [engine.name for engine in engines] == ["sqlite"]


def test_redis_keys_carry_the_global_prefix_and_a_hash_tag(redis_server):
    name = unique()
    options = {"result_backend_transport_options": {"global_keyprefix": "shop"}}
    tsumugi = make(redis_server.url, tsumugi_namespace=name, **options)
    start(tsumugi)
    prefixes = {key.partition("}")[0] for key in redis_server.client.scan_iter(f"*{name}*")}
    assert prefixes == {f"shop_tsumugi:{{{name}"}


def test_a_redis_that_may_evict_is_refused_and_close_releases_connections():
    with Redis("--maxmemory-policy", "allkeys-lru") as server:
        tsumugi = make(server.url)
        with pytest.raises(ConfigurationError, match=r"allkeys-lru.*noeviction"):
            start(tsumugi)
        server.client.config_set("maxmemory-policy", "volatile-lru")
        start(tsumugi)
        assert len(server.client.client_list()) == 2
        tsumugi.close()
        eventually(lambda: len(server.client.client_list()) == 1)


def test_redis_over_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run(
        [program("openssl", "openssl"), *request, *subject], check=True, capture_output=True
    )
    files = ["--tls-cert-file", certificate, "--tls-key-file", key]
    with Redis("--tls-port", port, "--tls-auth-clients", "no", *files):
        tsumugi = make(
            f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs=required&ssl_ca_certs={certificate}"
        )
        assert start(tsumugi).status().state == "SCHEDULED"


def test_the_schedulers_messages_go_to_its_queue(memory_rig, monkeypatch):
    rig, sent = memory_rig, []
    rig.configure(scheduler_queue="planning")
    rig.app.conf.broker_url = "memory://"
    monkeypatch.setattr(rig.app, "send_task", lambda *_, queue, **__: sent.append(queue))
    rig.flow(name="f")(lambda f: f.fan_out("each", rig.echo, over=lambda i, d: [1])).start()
    CeleryPublisher(rig.runtime.registry, rig.runtime.read, lambda task: None).advance(
        rig.broker.refs
    )
    assert sent == ["planning"]
