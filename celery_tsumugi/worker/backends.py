"""Finds the store behind a Celery result backend."""

import re
from typing import Any

from celery import Celery
from celery.app.backends import by_url
from celery.exceptions import ImproperlyConfigured

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.store import Store, UnfitStoreError

# Drivers are imported where they are used: each takes long to load, and most apps need one.

_CURE = (
    "Use redis://, rediss://, sentinel://, db+sqlite://, db+postgresql:// or django-db as the "
    "result backend, or set tsumugi_store_url to one of them."
)
_MALFORMED = "it is malformed, perhaps by a password that is not percent-encoded"
# A server that stays silent this long counts as away.
_TIMEOUT = 10


def open_store(app: Celery, settings: Settings) -> Store:
    source = settings.store_url or app.backend_cls or app.conf.result_backend
    if not source or source == "disabled":
        raise ConfigurationError(f"the app has no result backend to keep runs in. {_CURE}")
    # Without a scheme, a password may come first.
    kind = re.split("[:+]", re.sub("^[^/]*@", "", source))[0] if isinstance(source, str) else source
    if kind == "django-db" or re.fullmatch(
        r"django_celery_results\..*DatabaseBackend", str(source)
    ):
        from celery_tsumugi.worker.django_db import open_django_store

        return open_django_store(f"{settings.namespace}:")
    refusal = ConfigurationError(f"runs cannot be kept in the backend {kind!r}. {_CURE}")
    try:
        backend_class, url = by_url(source, app.loader)
    except (ImportError, AttributeError, ImproperlyConfigured):
        raise refusal from None
    ancestry = {cls.__module__ for cls in backend_class.__mro__}
    try:
        if "celery.backends.redis" in ancestry:
            return _open_redis(backend_class, _without_redis_settings(app, settings), url, settings)
        if "celery.backends.database" in ancestry:
            from celery_tsumugi.worker.sql_engines import open_sql_store

            return open_sql_store(app, url or app.conf.database_url, settings)
    except ValueError as error:
        # A parser's message may quote a part of the password.
        problem = str(error) if isinstance(error, UnfitStoreError) else _MALFORMED
        raise ConfigurationError(f"the store's URL cannot serve: {problem}. {_CURE}") from None
    raise refusal


def _without_redis_settings(app: Celery, settings: Settings) -> Celery:
    """The backend's password and certificates are not meant for another server."""
    if settings.store_url is None:
        return app
    kept = {"result_backend_transport_options": app.conf.result_backend_transport_options}
    return Celery(set_as_current=False, fixups=[], config_source=kept)


def _open_redis(backend_class: type, app: Celery, url: str | None, settings: Settings) -> Store:
    from celery.backends import redis as celerys

    from celery_tsumugi.store.redis import RedisStore

    try:
        backend: Any = backend_class(app=app, url=url)
    except ValueError as error:
        advice = (
            celerys.E_REDIS_SSL_CERT_REQS_MISSING_INVALID,
            celerys.E_REDIS_SSL_PARAMS_AND_SCHEME_MISMATCH,
        )
        if str(error) in advice:
            raise ConfigurationError(" ".join(str(error).split())) from None
        raise
    # A pool of our own: the backend's belongs to one thread, is capped, and waits two minutes.
    ours = {
        "decode_responses": True,
        "max_connections": 2**31,
        "socket_timeout": _TIMEOUT,
        "socket_connect_timeout": _TIMEOUT,
    }
    if "path" in backend.connparams:
        del ours["socket_connect_timeout"]
    client = backend._create_client(**backend.connparams | ours)
    global_prefix = backend.task_keyprefix.decode().removesuffix(type(backend).task_keyprefix)
    return RedisStore(client, f"{global_prefix}tsumugi:{{{settings.namespace}}}:")
