"""An app with an OpenTelemetry SDK whose exporters keep everything in memory."""

import logging

from opentelemetry import metrics, trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from celery_tsumugi import Args, Backoff, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
spans, reader = InMemorySpanExporter(), InMemoryMetricReader()


@app.task(name="set_up")
def set_up(instrument_celery):
    """In the worker alone: providers can be set only once in a process."""
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([reader]))
    if instrument_celery:
        CeleryInstrumentor().instrument()


@app.task(name="begin")
def begin():
    with trace.get_tracer("test").start_as_current_span("request"):
        # Headers that a propagator reads, but which are not text.
        tsumugi.start(flaky, delay=3600, headers={"traceparent": 1, "baggage": 2})
        return outer.start().id


@app.task(name="dump")
def dump():
    found = [
        {
            "name": span.name,
            "trace": hex(span.context.trace_id),
            "id": hex(span.context.span_id),
            "parent": span.parent and hex(span.parent.span_id),
            "ok": span.status.is_ok,
            "seconds": (span.end_time - span.start_time) / 1e9,
            **span.attributes,
        }
        for span in spans.get_finished_spans()
    ]
    scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = [
        [
            metric.name,
            dict(point.attributes),
            getattr(point, "value", None) or getattr(point, "count", 0),
        ]
        for scope in scopes
        for metric in scope.metrics
        for point in metric.data.data_points
    ]
    return found, points, {metric.name: metric.unit for scope in scopes for metric in scope.metrics}


@tsumugi.performer(max_attempts=2, backoff=Backoff.fixed(0.05))
@app.task(name="flaky")
def flaky():
    if context().attempt == 1:
        raise ConnectionError("redis://user:hunter2@host is down")
    trace.get_current_span().set_attribute("mine", "in a task")
    logging.getLogger("shop").warning("a line of the task")


@tsumugi.workflow
def inner(_, step):
    step.do("first", lambda: trace.get_current_span().set_attribute("mine", "in a step") or None)
    step.wait("nap", 0.2)


@app.task(name="last")
def last(_):
    pass


@tsumugi.flow
def outer(f):
    sub = f.subflow("sub", inner, after=[f.node("flaky", flaky)])
    f.fan_out(
        "each", last, after=[sub], over=lambda i, d: [1, 2], input=lambda n, i, d: Args(n), batch=2
    )
