"""The OpenTelemetry metrics. Their names and units are public, and listed in docs/operations.md.

Each process counts and times its own work. The gauges describe the whole namespace, and a worker's
main process supplies their readings.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider

from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.messages import Notice

# A gauge's callback, which returns (attributes, value) pairs.
Gauge = Callable[[], Iterable[tuple[Mapping[str, str], int]]]

# Exporters leave a unit in braces out of a metric's name.
_GAUGE_UNITS = {
    "tsumugi.work.waiting": "{item}",
    "tsumugi.runs.delayed": "{run}",
    "tsumugi.runs.active": "{run}",
    "tsumugi.runs.failed": "{run}",
}


def active() -> "Metrics | None":
    return instruments() if isinstance(metrics.get_meter_provider(), MeterProvider) else None


@cache
def instruments() -> "Metrics":
    """They may be made before the app sets its provider, since the API's proxies forward to it."""
    return Metrics(metrics.get_meter("celery_tsumugi"))


class Metrics:
    def __init__(self, meter: metrics.Meter) -> None:
        self._meter = meter
        self._runs = meter.create_counter("tsumugi.runs.finished", "{run}")
        self._nodes = meter.create_counter("tsumugi.nodes.finished", "{node}")
        self._failures = meter.create_counter("tsumugi.attempts.failed", "{attempt}")
        self._stalls = meter.create_counter("tsumugi.attempts.lost", "{attempt}")
        # The conventions prefer seconds, but the SDK's default buckets are made for milliseconds.
        histogram = partial(meter.create_histogram, unit="ms")
        self._waits = histogram("tsumugi.node.queue_wait")
        self._durations = histogram("tsumugi.node.duration")

    def count(self, notice: Notice) -> None:
        details = notice.details
        attributes = {"flow": notice.flow}
        attributes |= {k: str(details[k]) for k in ("task", "state", "outcome") if k in details}
        if notice.signal == "run_finished":
            self._runs.add(1, attributes)
        elif notice.signal == "node_finished":
            self._nodes.add(1, attributes)
        elif notice.signal == "attempt_failed":
            (self._stalls if details["outcome"] == "lost" else self._failures).add(1, attributes)

    def time(self, flow: str, task: str, waited: float, took: float) -> None:
        attributes = {"flow": flow, "task": task}
        self._waits.record(max(waited, 0) * 1000, attributes)
        self._durations.record(took * 1000, attributes)

    def observe(self, gauges: Mapping[str, Gauge]) -> None:
        for name, gauge in gauges.items():
            callback = partial(_observations, gauge)
            self._meter.create_observable_gauge(name, [callback], _GAUGE_UNITS[name])


def _observations(gauge: Gauge, options: CallbackOptions) -> list[Observation]:
    with suppress(StoreUnavailableError):
        return [Observation(value, attributes) for attributes, value in gauge()]
    return []
