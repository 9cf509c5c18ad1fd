"""Opens the store behind Celery's result backend, or behind ``tsumugi_store_url``.

It connects to nothing yet. No error that it raises may quote the URL, which holds a password.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from celery import Celery
from celery.app.backends import by_url
from celery.exceptions import ImproperlyConfigured

from celery_tsumugi import compat
from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.store import LONGEST_TIMEOUT, TIMEOUT, Store, UnsupportedStoreError

# Drivers are imported where they are used: each takes long to load, and most apps need one.

_ADVICE = (
    "Use redis://, rediss://, sentinel://, db+sqlite://, db+postgresql:// or django-db as the "
    "result backend, or set tsumugi_store_url to one of them."
)
_MALFORMED = "it is malformed, perhaps by a password that is not percent-encoded"


def open_store(app: Celery, settings: Settings) -> Store:
    source = settings.store_url or app.backend_cls or app.conf.result_backend
    if not source or source == "disabled":
        raise ConfigurationError(f"the app has no result backend to keep runs in. {_ADVICE}")
    # Without a scheme, a password may come first.
    kind = re.split("[:+]", re.sub("^[^/]*@", "", source))[0] if isinstance(source, str) else source
    if kind == "django-db" or re.fullmatch(
        r"django_celery_results\..*DatabaseBackend", str(source)
    ):
        from celery_tsumugi.backends.django_db import open_django_store

        return open_django_store(f"{settings.namespace}:")
    refusal = ConfigurationError(f"runs cannot be kept in the backend {kind!r}. {_ADVICE}")
    try:
        backend_class, url = by_url(source, app.loader)
    except (ImportError, AttributeError, ImproperlyConfigured):
        raise refusal from None
    try:
        if compat.is_backend(backend_class, "redis"):
            return _open_redis(backend_class, _without_redis_settings(app, settings), url, settings)
        if compat.is_backend(backend_class, "database"):
            from celery_tsumugi.backends.sql_engines import open_sql_store

            return open_sql_store(app, url or app.conf.database_url, settings)
    except ValueError as error:
        # A parser's message may quote a part of the password.
        problem = str(error) if isinstance(error, UnsupportedStoreError) else _MALFORMED
        raise ConfigurationError(f"the store's URL cannot serve: {problem}. {_ADVICE}") from None
    raise refusal


def _without_redis_settings(app: Celery, settings: Settings) -> Celery:
    """The backend's password and certificates are not meant for another server."""
    if settings.store_url is None:
        return app
    kept = {"result_backend_transport_options": app.conf.result_backend_transport_options}
    return Celery(set_as_current=False, fixups=[], config_source=kept)


def _open_redis(backend_class: type, app: Celery, url: str | None, settings: Settings) -> Store:
    from celery_tsumugi.store.redis.store import RedisStore

    try:
        backend: Any = backend_class(app=app, url=url)
    except ValueError as error:
        if compat.is_tls_advice(error):
            raise ConfigurationError(" ".join(str(error).split())) from None
        raise
    # A pool of our own: the backend's belongs to one thread, is capped, and waits two minutes.
    timeouts = _redis_timeouts(url or "")
    # A proxy may hang up on HELLO and CLIENT SETINFO, which we can do without.
    ours = compat.plain_redis_handshake()
    ours |= {"decode_responses": True, "max_connections": 2**31, "retry_on_timeout": False}
    if "protocol" in backend.connparams:
        ours["protocol"] = backend.connparams["protocol"]
    if "ssl_cert_reqs" in backend.connparams:
        ours["redis_connect_func"] = _connect_and_ping
    # Celery gives sentinels no timeout. They are asked in turn, so they share one.
    sentinels = len(backend.connparams.get("hosts") or ()) or 1
    shares = {name: seconds / sentinels for name, seconds in timeouts.items()}
    client = compat.redis_client(backend, ours | timeouts, for_sentinels=shares)
    global_prefix = backend.task_keyprefix.decode().removesuffix(type(backend).task_keyprefix)
    return RedisStore(client, f"{global_prefix}tsumugi:{{{settings.namespace}}}:")


def _connect_and_ping(connection: Any) -> None:
    """Reads the session tickets that TLS sends first, which the pool takes for stray data."""
    from redis import ResponseError

    connection.on_connect()
    connection.send_command("PING")
    with suppress(ResponseError):
        connection.read_response()


def _redis_timeouts(url: str) -> dict[str, float]:
    query = dict(parse_qsl(url.partition(";")[0].partition("?")[2]))
    return {
        name: min(float(query.get(name, 0)) or TIMEOUT, LONGEST_TIMEOUT)
        for name in ("socket_timeout", "socket_connect_timeout")
    }
