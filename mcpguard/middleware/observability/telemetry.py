"""OpenTelemetry spans and duration metrics. Only the API is used: the application configures the exporters."""

import time

from opentelemetry import context as otel_context
from opentelemetry import metrics, propagate, trace
from starlette.types import ASGIApp, Receive, Scope, Send

from ...asgi.context import RequestContext
from ...wire.constants import TRACE_KEYS
from ..base import Middleware, Stage
from .base import MAX_TEXT_LENGTH, Observer
from .metric_labels import (
    DURATION_BUCKETS,
    DURATION_DESCRIPTION,
    DURATION_METRIC_NAME,
    OTHER,
    MetricLabels,
    OperationObservation,
)

_INSTRUMENTATION_NAME = "mcpguard"
_SCOPE_KEY = "mcpguard.telemetry"


class _TracedObservation(OperationObservation):
    span: trace.Span | None = None

    def __init__(self, scope: Scope, context: RequestContext) -> None:
        super().__init__({**scope, _SCOPE_KEY: self}, context)
        self._arrival_time_ns = time.time_ns()

    def start_span(self, tracer: trace.Tracer) -> tuple[trace.Span, otel_context.Context]:
        """Start the span at the request's arrival time. Return it and a context in which it is the current span."""
        request, parent, links = self.context.request, otel_context.get_current(), []
        meta = {} if request is None else request.meta
        if carrier := {key: meta[key] for key in TRACE_KEYS if type(meta.get(key)) is str}:
            ambient_span = trace.get_current_span(parent).get_span_context()
            parent = propagate.extract(carrier, parent)
            # The HTTP request may belong to a different trace than the MCP message that it carries.
            if ambient_span.is_valid and trace.get_current_span(parent).get_span_context() != ambient_span:
                links.append(trace.Link(ambient_span))
        name = request.method[:MAX_TEXT_LENGTH] if request and request.method else OTHER
        self.span = tracer.start_span(
            name, parent, trace.SpanKind.SERVER, links=links, start_time=self._arrival_time_ns
        )
        return self.span, trace.set_span_in_context(self.span, parent)


class Telemetry(Observer[_TracedObservation]):
    """Record a span and a duration for each MCP operation. `ContinueTrace` makes the app's spans its children."""

    observation_class = _TracedObservation

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app)
        self._tracer = trace.get_tracer(_INSTRUMENTATION_NAME)
        self._labels = MetricLabels()
        self._duration = metrics.get_meter(_INSTRUMENTATION_NAME).create_histogram(
            DURATION_METRIC_NAME, "s", DURATION_DESCRIPTION, explicit_bucket_boundaries_advisory=DURATION_BUCKETS
        )

    def report_observation(self, observation: _TracedObservation) -> None:
        if not observation.is_operation:
            return
        span = observation.span or observation.start_span(self._tracer)[0]
        labels = self._labels.build_labels(observation)
        self._duration.record(observation.duration, labels, trace.set_span_in_context(span))
        if span.is_recording():
            method = labels["mcp.method.name"]
            target = labels.get("gen_ai.tool.name") or labels.get("gen_ai.prompt.name")
            span.update_name(method if target in (None, OTHER) else f"{method} {target}")
            span.set_attributes({**labels, **_build_span_attributes(observation, labels)})
            if "error.type" in labels:
                # The app's error message is omitted, because it may contain a tool argument.
                span.set_status(trace.StatusCode.ERROR, labels.get("mcpguard.reason"))
        span.end()


class ContinueTrace(Middleware):
    """Start the span of `Telemetry` once `Protocol` has parsed the trace context in the request's `_meta`."""

    stage = Stage.CONTINUE_TRACE

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app)
        self._tracer = trace.get_tracer(_INSTRUMENTATION_NAME)

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        if context.request is None:
            await self.app(scope, receive, send)
            return
        observation: _TracedObservation = scope[_SCOPE_KEY]
        _, trace_context = observation.start_span(self._tracer)
        token = otel_context.attach(trace_context)
        try:
            await self.app(scope, receive, send)
        finally:
            otel_context.detach(token)


def _build_span_attributes(observation: _TracedObservation, labels: dict[str, str]) -> dict[str, str]:
    """Return the attributes that a span has in addition to `labels`, including those of unbounded cardinality."""
    request, client = observation.context.request, observation.scope.get("client")
    attributes = {"network.transport": "tcp", "network.protocol.name": "http", "client.address": client and client[0]}
    if request is not None:
        attributes["mcp.method.name"] = request.method
        attributes["jsonrpc.request.id"] = request.id
        attributes |= {label: request.name for label in ("gen_ai.tool.name", "gen_ai.prompt.name") if label in labels}
        if request.method and request.method.startswith("resources/"):
            attributes["mcp.resource.uri"] = observation.target_name
    return {key: str(value)[:MAX_TEXT_LENGTH] for key, value in attributes.items() if value is not None}
