"""`CachingTransport` and `OAuth`."""

import asyncio
import time
from functools import partial

import httpx2
from mcp import Client
from mcp.client import oauth as sdk_oauth
from mcp.client.streamable_http import streamable_http_client

from benchmarks.messages import RESOURCE, TTL_MS, MCPRequest, create_tool_list, encode_response
from benchmarks.oauth_server import ISSUER_URL, OAUTH_CLIENT, TRANSPORT, create_oauth, send_authorized_request
from benchmarks.peers import TOOL_COUNT, create_sdk_app
from benchmarks.processes import run_app_server
from benchmarks.registry import Result, register_benchmark
from benchmarks.timing import measure_interleaved
from mcpguard.client import CachingTransport

LATENCY_SECONDS = 0.02


@register_benchmark("client.hit", "Client cache hit in memory", target=1.5)
async def measure_hit(context):
    request = MCPRequest("tools/list", context.token)
    body, headers = encode_response(create_tool_list(50, ttlMs=TTL_MS)), {"content-type": "application/json"}
    origin = httpx2.MockTransport(lambda _: httpx2.Response(200, content=body, headers=headers))
    cache = CachingTransport(origin)

    def create_operation(transport):
        return partial(
            httpx2.AsyncClient(transport=transport).post, RESOURCE, content=request.body, headers=request.headers
        )

    times = await context.measure_cpu_times(measured=create_operation(cache), baseline=create_operation(origin))
    assert cache.stats.misses == 1, cache.stats
    return Result(**times, baseline_name="httpx2 with a mock transport")


@register_benchmark(
    "client.connect", "New client connects and lists, with a warm SQLite cache (elapsed)", metric="speedup", target=5
)
async def measure_connect(context):
    server = await context.enter_context(run_app_server(create_delayed_app))
    store_url = await context.create_store_url("sqlite")

    async def connect_and_list(create_transport):
        start = time.perf_counter()
        async with (
            httpx2.AsyncClient(transport=create_transport()) as http,
            Client(streamable_http_client(server.url, http_client=http)) as client,
        ):
            result = await client.list_tools()
            await client.list_prompts()
            await client.list_resources()
            elapsed_seconds = time.perf_counter() - start
        assert len(result.tools) == TOOL_COUNT, result
        return elapsed_seconds * 1000

    samplers = {
        "measured": partial(connect_and_list, partial(CachingTransport, store=store_url)),
        "baseline": partial(connect_and_list, httpx2.AsyncHTTPTransport),
    }
    await measure_interleaved(samplers, 1)  # Fills the cache.
    times = await measure_interleaved(samplers, 1 if context.quick else 9)
    return Result(**times, baseline_name="SDK client", unit="ms")


@register_benchmark("client.oauth", "Overhead of `OAuth` on a request, with tokens in files", target=1)
async def measure_oauth(context):
    def set_header(request):
        request.headers["authorization"] = "Bearer token"
        return request

    auths = {
        "header": set_header,
        "mcpguard": create_oauth(context.directory / "mcpguard"),
        "sdk": _create_sdk_oauth(context.directory / "sdk"),
    }
    operations = {name: partial(send_authorized_request, auth) for name, auth in auths.items()}
    times = await context.measure_cpu_times(**operations)
    return Result(times["mcpguard"] - times["header"], times["sdk"] - times["header"], "SDK OAuth")


def create_delayed_app():
    app = create_sdk_app()

    async def delay_request(scope, receive, send):
        await asyncio.sleep(LATENCY_SECONDS)
        await app(scope, receive, send)

    return delay_request


def _create_sdk_oauth(token_directory):
    client = sdk_oauth.RegisteredClient(issuer=ISSUER_URL, client_id=OAUTH_CLIENT.id, client_secret=OAUTH_CLIENT.secret)
    settings = sdk_oauth.ServerSettings(client=client, issuer=ISSUER_URL, grant=sdk_oauth.client_credentials, scopes=[])
    app = sdk_oauth.OAuthApp(
        "benchmark",
        store=sdk_oauth.FileOAuthStore(token_directory, encryption_key=None),
        server_settings={RESOURCE: settings},
        http_client_factory=partial(httpx2.AsyncClient, transport=TRANSPORT),
    )
    return app.auth(RESOURCE, user_id="local")
