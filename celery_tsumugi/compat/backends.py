"""Reaches into Celery's result backends, and the Redis client that one of them makes."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from celery import Celery
from celery.backends.base import Backend


def new_backend(app: Celery) -> Any:
    """``app.backend`` gives each thread the same one every time."""
    return app._get_backend()


def is_awaited(backend: Any, task_ids: Iterable[str]) -> bool:
    """Tells whether a result object waits for one of these ids. No public name lists those."""
    waiting = getattr(backend, "_pending_results", ())
    return any(task_id in results for task_id in task_ids for results in waiting)


def is_result_backend(value: object) -> bool:
    return isinstance(value, Backend)


def call_errbacks(backend: Any, request: Any, error: BaseException, traceback: str | None) -> None:
    """``mark_as_failure`` would also go on with the request's chord, and store the failure."""
    backend._call_task_errbacks(request, error, traceback)


def is_backend(backend_class: type, kind: Literal["redis", "database"]) -> bool:
    """Goes by the names of Celery's modules, since importing one needs its driver."""
    return any(cls.__module__ == f"celery.backends.{kind}" for cls in backend_class.__mro__)


def redis_client(backend: Any, options: Mapping[str, Any], for_sentinels: Mapping[str, Any]) -> Any:
    """A client for the backend's server. ``backend.client`` takes no options of ours."""
    given = backend._transport_options
    sentinel_kwargs = {**for_sentinels, **(given.get("sentinel_kwargs") or {})}
    backend._transport_options = {**given, "sentinel_kwargs": sentinel_kwargs}
    return backend._create_client(**{**backend.connparams, **options})


def plain_redis_handshake() -> dict[str, Any]:
    """The options that keep the installed redis-py from sending HELLO and CLIENT SETINFO."""
    from redis import Redis

    known = inspect.signature(Redis).parameters
    names = ["driver_info"] if "driver_info" in known else ["lib_name", "lib_version"]
    options = dict.fromkeys(names) | {"protocol": 2}
    return {name: value for name, value in options.items() if name in known}


def is_tls_advice(error: ValueError) -> bool:
    """Whether the backend's error is one that quotes no part of the URL. Only its text tells."""
    from celery.backends import redis

    names = "E_REDIS_SSL_CERT_REQS_MISSING_INVALID", "E_REDIS_SSL_PARAMS_AND_SCHEME_MISMATCH"
    return any(str(error) == getattr(redis, name, None) for name in names)
