"""The ``tsumugi_*`` settings, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.names import (
    check_count,
    check_name,
    check_seconds,
    check_text,
    suggestion,
)
from celery_tsumugi.model.options import NO_OPTIONS, CheckedOptions, check_options

_DJANGO_APP = ("TSUMUGI_APP", "TSUMUGI_API_TOKENS")


@dataclass(frozen=True)
class Settings:
    store_url: str | None = field(default=None, repr=False)
    namespace: str = "default"
    defaults: CheckedOptions = NO_OPTIONS
    concurrency: int | None = None
    max_nodes: int = 1_000_000
    max_depth: int = 3
    max_value_size: int = 8 * 2**20
    keep_finished: float = 86400.0
    keep_failed: float = 7 * 86400.0
    lease: float = 30.0
    scheduler_queue: str = "celery"
    cancel_grace: float | None = None
    callback_timeout: float | None = None
    durable_canvas: bool = False

    @property
    def callback_seconds(self) -> float:
        return self.callback_timeout or 10 * self.lease

    @cached_property
    def fallback_delay(self) -> float:
        """How long work that a process or a message should do at once waits for a keeper."""
        return min(self.lease / 2, 2)

    @classmethod
    def read(cls, conf: Mapping[str, Any]) -> "Settings":
        """``conf`` is Celery's, which also finds a name behind a prefix such as ``CELERY_``."""
        values = {"scheduler_queue": conf.get("task_default_queue")}
        try:
            for name, check in _CHECKS.items():
                if (value := _look_up(conf, f"tsumugi_{name}")) is not None:
                    values[name] = check(value, f"tsumugi_{name}")
        except ValueError as error:
            raise ConfigurationError(str(error)) from None
        _refuse_unknown(conf)
        return cls(**values)  # type: ignore[arg-type]


def _look_up(conf: Mapping[str, Any], name: str) -> Any:
    """An app with Celery's old upper-case settings has no prefix to find this one by."""
    return conf.get(name, conf.get(f"CELERY_{name.upper()}"))


def _refuse_unknown(conf: Mapping[str, Any]) -> None:
    has_prefix = getattr(conf, "prefix", None)
    prefix = (has_prefix or "celery_").lower()
    known = [f"tsumugi_{name}" for name in _CHECKS]
    for key in map(str, conf):
        # Django's settings hold other TSUMUGI_* names, without the prefix, that are not ours.
        is_foreign = key.isupper() and not key.lower().startswith(prefix)
        if key in _DJANGO_APP or (is_foreign and (has_prefix or key.lower() not in known)):
            continue
        name = key.lower().removeprefix(prefix)
        if name.startswith("tsumugi_") and (
            name not in known or (conf[key] is not None and _look_up(conf, name) is None)
        ):
            raise ConfigurationError(f"unknown setting {key!r}{suggestion(name, known)}")


def _check_defaults(value: object, what: str) -> CheckedOptions:
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be a dict of node options")
    try:
        return check_options(value)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def has_durable_canvas(conf: Mapping[str, Any]) -> bool:
    """It is read for each canvas, and by itself: an app with it off is not ours to refuse."""
    name = "tsumugi_durable_canvas"
    try:
        return _check_flag(_look_up(conf, name) or False, name)
    except ValueError as error:
        raise ConfigurationError(str(error)) from None


def _check_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{what} must be True or False, not {value!r}")
    return value


def _check_url(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be a URL as a string")
    return value


_CHECKS: dict[str, Callable[[object, str], Any]] = {
    "store_url": _check_url,
    "namespace": check_name,
    "defaults": _check_defaults,
    "concurrency": check_count,
    "max_nodes": check_count,
    "max_depth": partial(check_count, least=0),
    "max_value_size": check_count,
    "keep_finished": partial(check_seconds, zero=True),
    "keep_failed": partial(check_seconds, zero=True),
    "lease": check_seconds,
    "scheduler_queue": check_text,
    "callback_timeout": check_seconds,
    "durable_canvas": _check_flag,
    "cancel_grace": partial(check_seconds, zero=True),
}
