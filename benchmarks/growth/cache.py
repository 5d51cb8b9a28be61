"""Request and response sizes, the result cache, and its stores."""

import asyncio
import itertools
import secrets
from functools import partial

lazy from opentelemetry import trace
lazy from opentelemetry.sdk.trace import TracerProvider

from benchmarks.apps import create_event_stream_app, create_json_app
from benchmarks.growth import register_check
from benchmarks.messages import (
    DOCUMENT_URI,
    TTL_MS,
    MCPRequest,
    create_read_result,
    create_table_arguments,
    create_tool_call,
    create_tool_list,
    encode_progress_messages,
    encode_response,
)


@register_check("request.body", 1000, "objects")
async def create_large_request(context, row_count):
    return partial(create_tool_call(context.token, create_table_arguments(row_count)).send_to, context.create_guard())


@register_check("response.progress", 100, "events")
@register_check("telemetry.progress", 100, "events", telemetry=True)
async def create_progress_stream(context, event_count, telemetry=False):
    return _create_call(context, create_event_stream_app(*encode_progress_messages(event_count)), telemetry)


@register_check("telemetry.result", 100_000, "bytes")
async def create_traced_result(context, size):
    return _create_call(context, create_json_app(create_read_result(size), chunked=True), telemetry=True)


@register_check("cache.fill-json", 100_000, "bytes")
async def create_json_fill(context, size):
    return _create_misses(context, create_json_app(create_read_result(size, ttlMs=TTL_MS)))


@register_check("cache.fill-event-stream", 100_000, "bytes")
async def create_event_stream_fill(context, size):
    return _create_misses(context, create_event_stream_app(encode_response(create_read_result(size, ttlMs=TTL_MS))))


@register_check("cache.concurrent-misses", 100, "requests")
async def create_concurrent_misses(context, request_count):
    app = create_json_app(create_read_result(1000, ttlMs=TTL_MS))

    async def yield_then_respond(scope, receive, send):
        await asyncio.sleep(0)
        await app(scope, receive, send)

    return _create_misses(context, yield_then_respond, request_count)


@register_check("cache.legacy-hit", 50, "tools")
async def create_legacy_hit(context, tool_count):
    settings = {"hints": {"tools/list": {"ttl": "1h"}}}
    guard = context.create_guard(create_json_app(create_tool_list(tool_count)), cache=settings)
    request = MCPRequest("tools/list", context.token, legacy=True)
    await request.send_to(guard)
    return partial(_assert_cache_status, "hit", request, guard)


@register_check("cache.legacy-fill", 50, "tools")
async def create_legacy_fill(context, tool_count):
    app = create_event_stream_app(encode_response(create_tool_list(tool_count)))
    guard = context.create_guard(app, cache={"hints": {"tools/list": {"ttl": "1h"}}})
    request = MCPRequest("tools/list", context.token, legacy=True)

    async def invalidate_and_list():
        await guard.invalidate()
        await request.send_to(guard)

    return invalidate_and_list


@register_check("redis.fill", 100_000, "bytes", store_kind="redis")
@register_check("sqlite.fill", 100_000, "bytes", store_kind="sqlite")
async def create_store_fill(context, size, store_kind):
    guard = await _start_guard(context, await context.create_store_url(store_kind), size)
    return lambda: _assert_cache_status("stored", _create_unique_read(context), guard)


@register_check("redis.hit", 100_000, "bytes", store_kind="redis")
@register_check("sqlite.hit", 100_000, "bytes", store_kind="sqlite")
async def create_store_hit(context, size, store_kind):
    guard = await _start_guard(context, await context.create_store_url(store_kind), size)
    request = _create_unique_read(context)
    await request.send_to(guard)
    return partial(_assert_cache_status, "hit", request, guard)


@register_check("redis.replica-hit", 100_000, "bytes", store_kind="redis")
@register_check("sqlite.replica-hit", 100_000, "bytes", store_kind="sqlite")
async def create_replica_hit(context, size, store_kind):
    store_url = await context.create_store_url(store_kind)
    writer = await _start_guard(context, store_url, size)
    # The reader's local cache holds fewer than half of the results, so every hit comes from the store.
    reader = await _start_guard(context, store_url, size, cache={"max_size": 9 * size})
    requests = [_create_unique_read(context) for _ in range(20)]
    for request in requests:
        await request.send_to(writer)
    request_cycle = itertools.cycle(requests)
    return lambda: _assert_cache_status("hit", next(request_cycle), reader)


@register_check("redis.invalidate", 500, "entries", store_kind="redis")
@register_check("sqlite.invalidate", 500, "entries", store_kind="sqlite")
async def create_invalidation(context, entry_count, store_kind):
    guard = await _start_guard(context, await context.create_store_url(store_kind), 1000)
    for _ in range(entry_count):
        await _create_unique_read(context).send_to(guard)
    return partial(guard.invalidate, "resources/read")


def _create_call(context, app, telemetry):
    if telemetry:
        trace.set_tracer_provider(TracerProvider())
    return partial(create_tool_call(context.token).send_to, context.create_guard(app, telemetry=telemetry))


def _create_misses(context, app, request_count=1):
    guard = context.create_guard(app)
    request = MCPRequest("resources/read", context.token, uri=DOCUMENT_URI)

    async def invalidate_and_read():
        await guard.invalidate()
        await asyncio.gather(*(request.send_to(guard) for _ in range(request_count)))

    return invalidate_and_read


async def _start_guard(context, store_url, result_size, **settings):
    app = create_json_app(create_read_result(result_size, ttlMs=TTL_MS))
    return await context.start_app(context.create_guard(app, store=store_url, **settings))


def _create_unique_read(context):
    return MCPRequest("resources/read", context.token, uri=f"data://{secrets.token_hex()}")


async def _assert_cache_status(expected, request, guard):
    cache_status = await request.fetch_cache_status(guard)
    assert expected in cache_status, cache_status
