"""Traces and metrics for OpenTelemetry.

`tracing` and `metrics` return None unless the app has set up an SDK. OpenTelemetry is optional, so
nothing here imports it before the app has.
"""

import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from celery_tsumugi.telemetry.meters import Metrics
    from celery_tsumugi.telemetry.spans import Tracing


@cache
def _part(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def tracing() -> "Tracing | None":
    return _part("spans").active() if "opentelemetry.sdk.trace" in sys.modules else None


def metrics(*, set_up: bool = True) -> "Metrics | None":
    """Without ``set_up``, it is enough that the SDK is loaded and may yet be given a provider."""
    if "opentelemetry.sdk.metrics" not in sys.modules:
        return None
    found: Metrics | None = _part("meters").active() if set_up else _part("meters").instruments()
    return found
