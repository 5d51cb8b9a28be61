from types import SimpleNamespace

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.responses import JSONResponse

from tests.support.asgi import send_http, send_rpc

CALL = "tools/call", {"name": "add", "arguments": {"password": "hunter2"}}
TRACE_ID, PARENT_SPAN_ID = 0x0AF7651916CD43DD8448EB211C80319C, 0x00F067AA0BA902B7
TRACE_CONTEXT = {"traceparent": f"00-{TRACE_ID:032x}-{PARENT_SPAN_ID:016x}-01", "tracestate": "vendor=1"}


@pytest.fixture
def telemetry(monkeypatch):
    """Return a tracer for the app, and accessors for the spans and the metric that this test exported.

    OpenTelemetry's global providers can be set only once per process, so each test patches the lookups instead.
    """
    span_exporter, metric_reader = InMemorySpanExporter(), InMemoryMetricReader()
    tracer_provider, meter_provider = TracerProvider(), MeterProvider([metric_reader])
    tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
    monkeypatch.setattr(trace, "get_tracer", tracer_provider.get_tracer)
    monkeypatch.setattr(metrics, "get_meter", meter_provider.get_meter)
    yield SimpleNamespace(
        tracer=tracer_provider.get_tracer("app"),
        get_spans=span_exporter.get_finished_spans,
        get_metric=lambda: metric_reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0],
    )
    tracer_provider.shutdown()
    meter_provider.shutdown()


@pytest.fixture
def guard(new_guard, telemetry):
    return new_guard(telemetry=True)


def build_error_response(call, code=-32602):
    return JSONResponse({"jsonrpc": "2.0", "id": call.id, "error": {"code": code, "message": "hunter2 is wrong"}})


async def test_span_continues_trace_from_request_meta(guard, app, issuer, telemetry):
    def handle_call(call):
        telemetry.tracer.start_span("query").end()
        return {}

    app.handler = handle_call
    with telemetry.tracer.start_as_current_span("POST") as http_span:
        await send_rpc(guard, *CALL, id=7, meta=TRACE_CONTEXT, token=issuer.create_token())
    query_span, span, _ = telemetry.get_spans()
    assert (span.name, span.kind, span.status.is_ok) == ("tools/call add", trace.SpanKind.SERVER, True)
    assert (span.context.trace_id, span.parent.span_id, span.context.trace_state["vendor"]) == (
        TRACE_ID,
        PARENT_SPAN_ID,
        "1",
    )
    assert [link.context for link in span.links] == [http_span.get_span_context()]
    assert query_span.parent == span.context
    labels = {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": "2026-07-28",
        "gen_ai.tool.name": "add",
        "gen_ai.operation.name": "execute_tool",
        "mcpguard.decision": "allowed",
        "mcpguard.cache": "bypass",
    }
    network = {"network.transport": "tcp", "network.protocol.name": "http", "client.address": "127.0.0.1"}
    assert dict(span.attributes) == labels | network | {"jsonrpc.request.id": "7"}

    metric = telemetry.get_metric()
    (point,) = metric.data.data_points
    assert (metric.name, metric.unit, point.count) == ("mcp.server.operation.duration", "s", 1)
    assert (dict(point.attributes), point.explicit_bounds[0], point.explicit_bounds[-1]) == (labels, 0.01, 300)


@pytest.mark.parametrize("traceparent", [None, "nonsense", 7, ["00"]])
async def test_span_without_valid_traceparent_uses_current_trace(guard, issuer, telemetry, traceparent):
    with telemetry.tracer.start_as_current_span("POST") as http_span:
        await send_rpc(
            guard, "resources/read", {"uri": "a://b"}, meta={"traceparent": traceparent}, token=issuer.create_token()
        )
    span = telemetry.get_spans()[0]
    assert (span.name, span.attributes["mcp.resource.uri"]) == ("resources/read", "a://b")
    assert (span.parent, span.links) == (http_span.get_span_context(), ())


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("handler", "error_type"),
    [
        (lambda call: build_error_response(call, -32603), "-32603"),
        (lambda call: {"isError": True}, "_OTHER"),
        (lambda call: JSONResponse({}, 500), "500"),
    ],
)
async def test_span_has_app_error_type_without_error_message(
    guard, app, issuer, telemetry, streams, handler, error_type
):
    app.handler, app.streams = handler, streams
    await send_rpc(guard, *CALL, token=issuer.create_token())
    (span,) = telemetry.get_spans()
    assert (span.attributes["error.type"], span.status.is_ok) == (error_type, False)
    assert "hunter2" not in span.to_json()


@pytest.mark.parametrize("code", [-32700, -32600, -32601, -32602, -32002])
async def test_span_with_caller_error_code_is_not_an_error(guard, app, issuer, telemetry, code):
    app.handler = lambda call: build_error_response(call, code)
    await send_rpc(guard, *CALL, token=issuer.create_token())
    (span,) = telemetry.get_spans()
    assert (span.attributes["rpc.status_code"], span.status.is_ok) == (str(code), True)
    assert "error.type" not in span.attributes


async def test_span_redacts_resource_uri(guard, issuer, telemetry):
    await send_rpc(guard, "resources/read", {"uri": "db://app:hunter2@db/a?key=hunter2"}, token=issuer.create_token())
    (span,) = telemetry.get_spans()
    assert span.attributes["mcp.resource.uri"] == "db://***@db/a?key=***"
    assert "hunter2" not in span.to_json()


async def test_error_before_body_is_read_has_span_and_metric(guard, telemetry):
    await send_http(guard, "GET", "/.well-known/oauth-protected-resource")
    await send_rpc(guard, *CALL, meta=TRACE_CONTEXT)
    (span,), (point,) = telemetry.get_spans(), telemetry.get_metric().data.data_points
    assert (span.parent, span.status.description) == (None, "missing_token")
    assert (point.attributes["error.type"], point.attributes["mcpguard.reason"]) == ("401", "missing_token")


async def test_metric_labels_exclude_unverified_names(guard, app, issuer, telemetry):
    token = issuer.create_token()
    app.handler = lambda call: {} if call.params.get("name") == "add" else build_error_response(call)
    for index in range(50):
        await send_rpc(guard, "tools/call", {"name": f"tool{index}"}, token=token)
        await send_rpc(guard, f"method{index}", token=token)
        await send_rpc(guard, "ping", headers={"mcp-protocol-version": f"v{index}"})
    await send_rpc(guard, *CALL, token=token)
    assert sorted(point.count for point in telemetry.get_metric().data.data_points) == [1, 50, 50, 50]
    assert {span.name for span in telemetry.get_spans()} == {"tools/call", "tools/call add", "_OTHER"}
    assert telemetry.get_spans()[0].attributes["gen_ai.tool.name"] == "tool0"


async def test_metric_tool_name_cardinality_is_bounded(guard, issuer, telemetry):
    token = issuer.create_token()
    for index in range(520):
        await send_rpc(guard, "tools/call", {"name": f"tool{index}"}, token=token)
    assert len(telemetry.get_metric().data.data_points) == 501


async def test_metric_error_code_cardinality_is_bounded(guard, app, issuer, telemetry):
    token, app.handler = issuer.create_token(), lambda call: build_error_response(call, code=call.id)
    for index in range(40):
        await send_rpc(guard, *CALL, id=index, token=token)
    assert len(telemetry.get_metric().data.data_points) == 31


async def test_long_tool_name_is_excluded_from_labels_and_truncated_in_span(guard, issuer, telemetry):
    await send_rpc(guard, "tools/call", {"name": "n" * 1000}, token=issuer.create_token())
    (span,), (point,) = telemetry.get_spans(), telemetry.get_metric().data.data_points
    assert (point.attributes["gen_ai.tool.name"], span.attributes["gen_ai.tool.name"]) == ("_OTHER", "n" * 300)


async def test_telemetry_is_disabled_by_default(new_guard, issuer, telemetry):
    await send_rpc(new_guard(), *CALL, token=issuer.create_token())
    assert telemetry.get_spans() == ()
