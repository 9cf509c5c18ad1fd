"""Traces and metrics for OpenTelemetry.

`tracing` and `metrics` return None unless the app has set up an SDK. OpenTelemetry is optional, so
nothing here imports it before the app has.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_tsumugi.telemetry.meters import Metrics
    from celery_tsumugi.telemetry.spans import Tracing


def tracing() -> "Tracing | None":
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from celery_tsumugi.telemetry import spans

    return spans.active()


def metrics(*, set_up: bool = True) -> "Metrics | None":
    """Without ``set_up``, it is enough that the SDK is loaded and may yet be given a provider."""
    if "opentelemetry.sdk.metrics" not in sys.modules:
        return None
    from celery_tsumugi.telemetry import meters

    return meters.active() if set_up else meters.instruments()
