"""The guard's overhead on an uncached tool call, and the cost of each optional feature."""

import logging
from functools import partial

lazy from opentelemetry import metrics, trace
lazy from opentelemetry.sdk.metrics import MeterProvider
lazy from opentelemetry.sdk.metrics.export import InMemoryMetricReader
lazy from opentelemetry.sdk.trace import TracerProvider

from benchmarks.apps import create_json_app, noop_app
from benchmarks.context import FIVE_RULES
from benchmarks.messages import create_table_arguments, create_tool_call, create_tool_list, cycle_requests
from benchmarks.peers import create_authentication_only_apps
from benchmarks.registry import Result, register_benchmark

UNREACHABLE_LIMIT = {"rate": "1000000000/hour"}


@register_benchmark("call.known-token", "Overhead on a call with a known token", target=0.25)
async def measure_known_token(context):
    return await _compare_with_authentication(context, context.create_guard(), [context.token])


@register_benchmark("call.rules", "Overhead on a call with rules and binding", target=0.25)
async def measure_rules(context):
    return await _compare_with_authentication(context, context.create_guard(rules=FIVE_RULES), [context.token])


@register_benchmark("call.new-token", "Overhead on a call with a new token", target=1.5)
async def measure_new_token(context):
    # The token cache holds about a tenth of the tokens, so each is evicted before it is used again.
    tokens = [context.issuer.create_token() for _ in range(500)]
    return await _compare_with_authentication(context, context.create_guard(token_memory="75KB"), tokens)


@register_benchmark("call.1000-rules", "Call under 1,000 rules", target=1.5)
async def measure_many_rules(context):
    extra_rules = [{"tools": [f"tool_{n}", f"group_{n}_*"], "scopes": [f"scope_{n}"]} for n in range(995)]
    guard = context.create_guard(rules=FIVE_RULES + extra_rules)
    return await compare_guards(context, guard, context.create_guard(rules=FIVE_RULES), "5 rules")


@register_benchmark("call.condition", "Call with schema validation and a condition on its arguments")
async def measure_condition(context):
    app = create_json_app(create_tool_list(1))
    guard = context.create_guard(app, rules=[{"tools": ["*"], "when": "args.rows[0].id == 0"}])
    baseline = context.create_guard(app, rules=[{"tools": ["*"]}])
    request = create_tool_call(context.token, create_table_arguments(1))
    return await compare_guards(context, guard, baseline, "no condition", request)


@register_benchmark("call.rate-limit", "Call under a rate limit, with the default store")
async def measure_rate_limit(context):
    guard = context.create_guard(limits=[UNREACHABLE_LIMIT])
    return await compare_guards(context, guard, context.create_guard(), "no limit")


@register_benchmark("call.audit", "Call with an audit record written to a file")
async def measure_audit(context):
    log_path = context.directory / "audit.log"
    logging.disable(logging.NOTSET)
    logger = logging.getLogger("mcpguard.audit")
    logger.propagate = False
    logger.addHandler(logging.FileHandler(log_path))
    result = await compare_guards(context, context.create_guard(audit=True), context.create_guard(), "no audit")
    assert '"decision"' in log_path.read_text(), f"{log_path} contains no audit record"
    return result


@register_benchmark("call.telemetry", "Call with OpenTelemetry recording, without an exporter")
async def measure_telemetry(context):
    trace.set_tracer_provider(TracerProvider())
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    return await compare_guards(context, context.create_guard(telemetry=True), context.create_guard(), "no telemetry")


async def compare_guards(context, guard, baseline, baseline_name, request=None):
    """Time `request`, by default a tool call, through two guards."""
    request = request or create_tool_call(context.token)
    for app in guard, baseline:
        await request.fetch_result(app)
    times = await context.measure_cpu_times(
        measured=partial(request.send_to, guard), baseline=partial(request.send_to, baseline)
    )
    return Result(**times, baseline_name=baseline_name)


async def _compare_with_authentication(context, guard, tokens):
    """Compare the time that `guard` adds to `noop_app` with the time that the faster peer's authentication adds."""
    requests = [create_tool_call(token) for token in tokens]
    await requests[0].fetch_result(guard)
    peers = create_authentication_only_apps(context.issuer)
    apps = {"noop": noop_app, "mcpguard": guard, **peers}
    times = await context.measure_cpu_times(**{name: cycle_requests(app, requests) for name, app in apps.items()})
    fastest_peer = min(peers, key=times.get)
    overheads = times["mcpguard"] - times["noop"], times[fastest_peer] - times["noop"]
    return Result(*overheads, f"{fastest_peer} authentication")
