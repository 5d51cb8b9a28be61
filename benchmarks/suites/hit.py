"""Cache hits, compared with the faster of the SDK and FastMCP with their own authentication."""

from functools import partial

from benchmarks.context import FIVE_RULES
from benchmarks.messages import DOCUMENT_URI, RESOURCE, MCPRequest, is_cache_hit
from benchmarks.peers import PEER_FACTORIES, create_sdk_app
from benchmarks.processes import run_app_server
from benchmarks.registry import Result, register_benchmark
from benchmarks.wrk import measure_server_cpu_times
from mcpguard import Guard


@register_benchmark("hit.list", "Cached list of 50 tools", metric="speedup", target=50)
async def measure_list_hit(context):
    return await _compare_with_peers(context, MCPRequest("tools/list", context.token))


@register_benchmark("hit.list-rules", "Cached list of 50 tools, filtered by rules", metric="speedup", target=40)
async def measure_filtered_list_hit(context):
    return await _compare_with_peers(context, MCPRequest("tools/list", context.token), rules=FIVE_RULES)


@register_benchmark("hit.list-http", "Cached list of 50 tools, over HTTP", metric="speedup")
async def measure_list_hit_over_http(context):
    return await _compare_over_http(context, MCPRequest("tools/list", context.token))


@register_benchmark("hit.read-http", "Cached 1 MiB resource, over HTTP", metric="speedup")
async def measure_read_hit_over_http(context):
    return await _compare_over_http(context, MCPRequest("resources/read", context.token, uri=DOCUMENT_URI))


def create_guarded_sdk_app(issuer_url):
    return Guard(create_sdk_app(), resource=RESOURCE, issuer=issuer_url)


async def _compare_with_peers(context, request, **settings):
    issuer = context.issuer
    apps = {name: factory(issuer.url, issuer.public_key_pem) for name, factory in PEER_FACTORIES.items()}
    apps["mcpguard"] = context.create_guard(create_sdk_app(), **settings)
    for app in apps.values():
        await request.fetch_result(await context.start_app(app))
    times = await context.measure_cpu_times(**{name: partial(request.send_to, app) for name, app in apps.items()})
    cache_status = await request.fetch_cache_status(apps["mcpguard"])
    assert is_cache_hit(cache_status), cache_status
    return _create_result(times)


async def _compare_over_http(context, request):
    issuer = context.issuer
    servers = {"mcpguard": await context.enter_context(run_app_server(create_guarded_sdk_app, issuer_url=issuer.url))}
    for name, factory in PEER_FACTORIES.items():
        server = run_app_server(factory, issuer_url=issuer.url, public_key_pem=issuer.public_key_pem)
        servers[name] = await context.enter_context(server)
    return _create_result(await measure_server_cpu_times(context, servers, request, expect_hit=True))


def _create_result(times):
    fastest_peer = min(PEER_FACTORIES, key=times.get)
    return Result(times["mcpguard"], times[fastest_peer], fastest_peer)
