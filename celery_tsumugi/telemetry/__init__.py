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


def metrics() -> "Metrics | None":
    if "opentelemetry.sdk.metrics" not in sys.modules:
        return None
    from celery_tsumugi.telemetry.meters import active

    return active()
