"""One trace for each run. Its context lies in the run's headers, which reach every node."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import SpanKind, StatusCode

from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.records import NodeRecord

Headers = Mapping[str, Any] | None


def active() -> "Tracing | None":
    provider = trace.get_tracer_provider()
    idle = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if idle else _tracing(provider)


@cache
def _tracing(provider: trace.TracerProvider) -> "Tracing":
    return Tracing(provider.get_tracer("celery_tsumugi"))


def _celery_is_instrumented() -> bool:
    module = sys.modules.get("opentelemetry.instrumentation.celery")
    instance = module and module.CeleryInstrumentor._instance
    return bool(instance and instance.is_instrumented_by_opentelemetry)


class Tracing:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    @contextmanager
    def starting(self, flow: str, run_id: str, headers: Headers) -> Iterator[Headers]:
        """Gives the run's headers. A context that the caller has put there stands."""
        attributes = {"tsumugi.flow": flow, "tsumugi.run.id": run_id}
        parent = propagate.extract(headers or {}, context.get_current())
        with self._tracer.start_as_current_span(
            f"start {flow}", parent, SpanKind.PRODUCER, attributes
        ):
            carrier = dict(headers or {})
            propagate.inject(carrier)
            yield carrier

    def new_trace(self, flow: str) -> Headers:
        """For a run that nobody calls. The span is never ended, as the commit may be refused."""
        root = self._tracer.start_span(f"start {flow}", context.Context())
        carrier: dict[str, str] = {}
        propagate.inject(carrier, trace.set_span_in_context(root, context.Context()))
        return carrier

    @contextmanager
    def within(self, headers: Headers) -> Iterator[None]:
        """So that the spans of Celery's own instrumentation join the run's trace."""
        token = context.attach(propagate.extract(headers or {}, context.Context()))
        try:
            yield
        finally:
            context.detach(token)

    @contextmanager
    def node(self, node: NodeRecord) -> Iterator[None]:
        """Around one pass of the body. Where Celery's task has a span already, that one serves."""
        attributes: dict[str, str | int] = {
            "tsumugi.flow": node.run.flow,
            "tsumugi.run.id": node.run.id,
            "tsumugi.node.id": node.id,
            "tsumugi.attempt": node.attempts,
        }
        if _celery_is_instrumented():
            trace.get_current_span().set_attributes(attributes)
            yield
            return
        with (
            self.within(node.run.headers),
            self._span(f"run {node.task}", SpanKind.CONSUMER, attributes),
        ):
            yield

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        with self._span(f"step {name}", SpanKind.INTERNAL, {"tsumugi.step": name}):
            yield

    def slept(self, name: str, began: float, ended: float) -> None:
        """No process was there for it, so its span is written afterwards."""
        attributes = {"tsumugi.step": name}
        span = self._tracer.start_span(
            f"wait {name}", attributes=attributes, start_time=int(began * 1e9)
        )
        span.end(int(ended * 1e9))

    @contextmanager
    def _span(
        self, name: str, kind: SpanKind, attributes: Mapping[str, str | int]
    ) -> Iterator[None]:
        with self._tracer.start_as_current_span(
            name,
            kind=kind,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            # A suspension is no `Exception`, and so no error.
            except Exception as error:
                failure = Failure.of(error)
                details = {
                    "type": failure.type,
                    "message": failure.message,
                    "stacktrace": failure.traceback,
                }
                span.add_event("exception", {f"exception.{k}": text for k, text in details.items()})
                span.set_status(StatusCode.ERROR, failure.summary)
                raise
