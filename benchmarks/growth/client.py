"""`CachingTransport` and the token files of `OAuth`."""

import itertools

import httpx2

from benchmarks.growth import register_check
from benchmarks.messages import (
    DOCUMENT_URI,
    RESOURCE,
    TTL_MS,
    MCPRequest,
    create_tool_list,
    encode_event,
    encode_response,
    split_into_chunks,
)
from benchmarks.oauth_server import create_oauth, send_authorized_request
from mcpguard.client import CachingTransport


@register_check("client.list-hit", 50, "tools", expect_hit=True)
@register_check("client.list-hit-sqlite", 50, "tools", expect_hit=True, store_kind="sqlite")
@register_check("client.list-miss", 50, "tools")
@register_check("client.list-miss-sqlite", 50, "tools", store_kind="sqlite")
@register_check("client.list-miss-event-stream", 50, "tools", as_events=True)
async def create_list(context, tool_count, **options):
    return await _create_operation(context, MCPRequest("tools/list", ""), create_tool_list(tool_count), **options)


@register_check("client.read-hit", 500_000, "bytes", expect_hit=True)
@register_check("client.read-hit-sqlite", 500_000, "bytes", expect_hit=True, store_kind="sqlite")
@register_check("client.read-miss", 500_000, "bytes")
@register_check("client.read-miss-sqlite", 500_000, "bytes", store_kind="sqlite")
@register_check("client.read-miss-event-stream", 500_000, "bytes", as_events=True)
async def create_read(context, size, **options):
    result = {"contents": [{"uri": DOCUMENT_URI, "text": 'A "line" of text.\n' * (size // 21)}]}
    return await _create_operation(context, MCPRequest("resources/read", "", uri=DOCUMENT_URI), result, **options)


@register_check("client.token-files", 20, "servers")
async def create_many_servers(context, server_count):
    async def call_each_server():
        for index in range(server_count):
            url = f"https://mcp{index}.example.com/mcp"
            await send_authorized_request(create_oauth(context.directory / str(server_count), url), url)

    return call_each_server


async def _create_operation(context, request, result, *, expect_hit=False, store_kind=None, as_events=False):
    body = encode_response(result | {"ttlMs": TTL_MS})
    chunks = split_into_chunks(encode_event(body) if as_events else body)
    response_headers = {"content-type": "text/event-stream" if as_events else "application/json"}

    async def stream_chunks():
        for chunk in chunks:
            yield chunk

    origin = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=response_headers, content=stream_chunks()))
    cache = CachingTransport(origin, await context.create_store_url(store_kind) if store_kind else None)
    http = await context.enter_context(httpx2.AsyncClient(transport=cache))
    tokens = itertools.repeat(0) if expect_hit else itertools.count()  # A new token causes a miss.

    async def send_request():
        headers = request.headers | {"authorization": f"Bearer {next(tokens)}"}
        await http.post(RESOURCE, content=request.body, headers=headers)
        assert (cache.stats.misses == 1) if expect_hit else (cache.stats.hits == 0), cache.stats

    return send_request
