"""OpenTelemetry traces and metrics. Until the app sets up an SDK, nothing here imports its API."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_tsumugi.telemetry.meters import Metrics
    from celery_tsumugi.telemetry.spans import Tracing


def tracing() -> "Tracing | None":
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from celery_tsumugi.telemetry.spans import active

    return active()


def metrics(*, set_up: bool = True) -> "Metrics | None":
    """Without ``set_up``, it is enough that the SDK is loaded and may yet be given a provider."""
    if "opentelemetry.sdk.metrics" not in sys.modules:
        return None
    from celery_tsumugi.telemetry.meters import active, instruments

    return active() if set_up else instruments()
