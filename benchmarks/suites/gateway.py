"""`mcpguard serve --upstream`, compared with Envoy and its JWT filter in front of the same server."""

import asyncio
import resource
from collections import Counter
from functools import partial

import aiohttp

from benchmarks.agent_session import AgentSession
from benchmarks.apps import SUBSCRIPTION_EVENT, create_upstream_app
from benchmarks.gateways import start_envoy, start_mcpguard
from benchmarks.messages import TTL_MS, MCPRequest, create_tool_call
from benchmarks.peers import LIST_METHODS, create_sdk_app
from benchmarks.processes import run_app_server
from benchmarks.registry import Result, register_benchmark
from benchmarks.timing import measure_interleaved
from benchmarks.wrk import measure_server_cpu_times

USER_COUNT = 200
CONCURRENT_SESSIONS = 16
STREAM_COUNT = 900  # Envoy's default circuit breaker allows 1,024 upstream connections.

# The SDK omits its cache hints from legacy responses, so the policy repeats them.
_POLICY_HINTS = "[cache.hints]\n" + "".join(
    f'"{method}" = {{ttl = {TTL_MS // 1000}, scope = "public"}}\n' for method in LIST_METHODS
)


@register_benchmark("gateway.call", "Uncached call through the gateway", target=2)
async def measure_call(context):
    return await _compare_requests(context, create_tool_call(context.token), expect_hit=False)


@register_benchmark("gateway.hit", "Cached list of 50 tools from the gateway", target=0.75)
async def measure_hit(context):
    return await _compare_requests(context, MCPRequest("tools/list", context.token), expect_hit=True)


@register_benchmark(
    "gateway.sessions-stateless", "Stateless agent session, gateway and server together", metric="speedup", target=1.5
)
async def measure_stateless_sessions(context):
    return await _compare_sessions(context, legacy=False)


@register_benchmark(
    "gateway.sessions-legacy", "Legacy agent session, gateway and server together", metric="speedup", target=1.2
)
async def measure_legacy_sessions(context):
    return await _compare_sessions(context, legacy=True)


@register_benchmark("gateway.stream-memory", "Resident memory per open subscription")
async def measure_stream_memory(context):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8 * STREAM_COUNT, hard_limit), hard_limit))
    _, gateways = await _start_gateways(context, create_upstream_app)
    tokens = [context.issuer.create_token(sub=f"user-{n}") for n in range(100 if context.quick else STREAM_COUNT)]
    requests = [MCPRequest("subscriptions/listen", token, notifications={"toolsListChanged": True}) for token in tokens]
    sizes = {name: await _measure_stream_size(gateway, requests) for name, gateway in gateways.items()}
    return Result(sizes["mcpguard"], sizes["Envoy"], "Envoy", "KB")


async def _start_gateways(context, upstream_factory, extra_policy="", **keywords):
    upstream = await context.enter_context(run_app_server(upstream_factory, **keywords))
    gateways = {
        "mcpguard": await start_mcpguard(context, upstream, extra_policy),
        "Envoy": await start_envoy(context, upstream),
    }
    # The comparison is valid only if both gateways verify tokens.
    request = create_tool_call(context.issuer.create_token(exp=1))
    async with aiohttp.ClientSession(headers=request.headers) as http:
        for name, gateway in gateways.items():
            async with http.post(gateway.url, data=request.body) as response:
                assert response.status == 401, f"{name} returned status {response.status} for an expired token"
    return upstream, gateways


async def _compare_requests(context, request, *, expect_hit):
    _, gateways = await _start_gateways(context, create_upstream_app)
    times = await measure_server_cpu_times(context, gateways, request, expect_hit=expect_hit)
    return Result(times["mcpguard"], times["Envoy"], "Envoy")


async def _compare_sessions(context, *, legacy):
    upstream, gateways = await _start_gateways(
        context, create_sdk_app, _POLICY_HINTS, cache_scope="public", json_response=False
    )
    http = await context.enter_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2)))
    semaphore = asyncio.Semaphore(CONCURRENT_SESSIONS)
    hit_counts = Counter()

    async def run_session(session):
        async with semaphore:
            await session.run()

    async def run_round(name, user_count):
        """Run one session per user, each with a new token, and return the CPU milliseconds per session."""
        servers = gateways[name], upstream
        tokens = [context.issuer.create_token(sub=f"user-{index}") for index in range(user_count)]
        sessions = [
            AgentSession(http, gateways[name].url, token, index, legacy=legacy) for index, token in enumerate(tokens)
        ]
        start = sum(server.read_cpu_seconds() for server in servers)
        await asyncio.gather(*map(run_session, sessions))
        cpu_seconds = sum(server.read_cpu_seconds() for server in servers) - start
        hit_counts[name] += sum(session.list_hit_count for session in sessions)
        return cpu_seconds / user_count * 1000

    for name in gateways:
        await run_round(name, CONCURRENT_SESSIONS)  # Warm-up.
    hit_counts.clear()
    round_count, user_count = (1, 20) if context.quick else (3, USER_COUNT)
    times = await measure_interleaved({name: partial(run_round, name, user_count) for name in gateways}, round_count)
    hit_rate = hit_counts["mcpguard"] / (round_count * user_count * len(LIST_METHODS))
    return Result(times["mcpguard"], times["Envoy"], "Envoy", "ms", hit_rate)


async def _measure_stream_size(gateway, requests):
    """Return the growth of the gateway's resident memory, in kilobytes per stream after the first."""
    streams = [await _open_stream(gateway, requests[0])]
    initial_size = gateway.read_resident_bytes()
    streams += [await _open_stream(gateway, request) for request in requests[1:]]
    growth = gateway.read_resident_bytes() - initial_size
    for reader, writer in streams:
        assert not reader.at_eof(), f"the gateway on port {gateway.port} closed a stream"
        writer.close()
    return growth / (len(requests) - 1) / 1000


async def _open_stream(gateway, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(request.encode_head() + request.body)
    await asyncio.wait_for(reader.readuntil(SUBSCRIPTION_EVENT.strip()), 30)
    return reader, writer
