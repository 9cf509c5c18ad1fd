"""The OpenTelemetry spans. Each run is one trace.

Starting a run writes the trace's context into the run's headers. Those reach every node, so a span
on any worker can join the trace.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import SpanKind, StatusCode

from celery_tsumugi.blocks import contextmanager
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


def _context_of(headers: Headers, default: context.Context) -> context.Context:
    """A run's headers may hold any JSON, but propagators raise on values that are not text."""
    texts = {name: value for name, value in (headers or {}).items() if isinstance(value, str)}
    return propagate.extract(texts, default)


class Tracing:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    @contextmanager
    def starting(self, flow: str, run_id: str, headers: Headers) -> Iterator[Mapping[str, Any]]:
        """Yields the run's headers. If the caller put a context there, that is the parent."""
        attributes = {"tsumugi.flow": flow, "tsumugi.run.id": run_id}
        parent = _context_of(headers, context.get_current())
        with self._span(f"start {flow}", SpanKind.PRODUCER, attributes, parent):
            carrier = dict(headers or {})
            propagate.inject(carrier)
            yield carrier

    def new_trace(self, flow: str) -> Headers:
        """Headers for a scheduled run. The span is never ended, as the commit may be refused."""
        root = self._tracer.start_span(f"start {flow}", context.Context())
        carrier: dict[str, str] = {}
        propagate.inject(carrier, trace.set_span_in_context(root, context.Context()))
        return carrier

    @contextmanager
    def within(self, headers: Headers) -> Iterator[None]:
        """Makes the run's trace current, so that the spans of Celery's instrumentation join it."""
        token = context.attach(_context_of(headers, context.Context()))
        try:
            yield
        finally:
            context.detach(token)

    @contextmanager
    def node(self, node: NodeRecord) -> Iterator[None]:
        """Covers one pass of a body. If Celery's instrumentation has a span, that one is used."""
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

    def step(self, name: str) -> AbstractContextManager[None]:
        return self._span(f"step {name}", SpanKind.INTERNAL, {"tsumugi.step": name})

    def slept(self, name: str, began: float, ended: float) -> None:
        """No process runs during a sleep, so its span is written afterwards."""
        attributes = {"tsumugi.step": name}
        span = self._tracer.start_span(
            f"wait {name}", attributes=attributes, start_time=int(began * 1e9)
        )
        span.end(int(ended * 1e9))

    @contextmanager
    def _span(
        self,
        name: str,
        kind: SpanKind,
        attributes: Mapping[str, str | int],
        parent: context.Context | None = None,
    ) -> Iterator[None]:
        """Records an exception itself, because the SDK would export the passwords in its text."""
        # Not `start_as_current_span`, whose exit would replace a frozen exception.
        span = self._tracer.start_span(name, parent, kind, attributes)
        token = context.attach(trace.set_span_in_context(span))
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
            span.set_attribute("error.type", failure.type)
            span.set_status(StatusCode.ERROR, failure.summary)
            raise
        finally:
            context.detach(token)
            span.end()
