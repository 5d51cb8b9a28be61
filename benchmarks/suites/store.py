"""Shared stores, compared with the default in-memory store. Redis's own CPU time is not counted."""

from benchmarks.apps import create_json_app
from benchmarks.messages import TTL_MS, MCPRequest, create_tool_list, is_cache_hit
from benchmarks.registry import register_benchmark
from benchmarks.suites.call import UNREACHABLE_LIMIT, compare_guards


@register_benchmark("store.redis-hit", "Cached list of 50 tools, with Redis", target=1.2)
async def measure_redis_hit(context):
    return await _compare_hits(context, "redis")


@register_benchmark("store.sqlite-hit", "Cached list of 50 tools, with SQLite")
async def measure_sqlite_hit(context):
    return await _compare_hits(context, "sqlite")


@register_benchmark("store.redis-rate-limit", "Call under a rate limit in Redis")
async def measure_redis_rate_limit(context):
    guard = context.create_guard(limits=[UNREACHABLE_LIMIT], store=await context.create_store_url("redis"))
    baseline = context.create_guard(limits=[UNREACHABLE_LIMIT], with_secret=True)
    return await compare_guards(context, await context.start_app(guard), baseline, "default store")


async def _compare_hits(context, store_kind):
    app = create_json_app(create_tool_list(50, ttlMs=TTL_MS))
    guard = await context.start_app(context.create_guard(app, store=await context.create_store_url(store_kind)))
    request = MCPRequest("tools/list", context.token)
    result = await compare_guards(context, guard, context.create_guard(app, with_secret=True), "default store", request)
    # While its store is unreachable, the guard falls back to a local cache with a short TTL.
    cache_status = await request.fetch_cache_status(guard)
    assert is_cache_hit(cache_status) and int(cache_status.rpartition("ttl=")[2]) > 60, cache_status
    return result
