"""`CachingTransport` with the SDK's client, the SDK's OAuth and FastMCP's client, against a real server."""

import asyncio
import contextlib
import sys

import fastmcp
import httpx2
import pytest
from fastmcp.client.transports import StreamableHttpTransport
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, BearerAuth, ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.caching import CACHEABLE_METHODS, CacheHint
from mcp.server.subscriptions import InMemorySubscriptionBus, ToolsListChanged

from mcpguard import Guard, current_principal
from mcpguard.client import CachingTransport, ClientCredentials, OAuth, OAuthClient

PROGRAM = """
import asyncio, sys, httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcpguard.client import CachingTransport

async def main(url, store, token):
    headers = {"authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(transport=CachingTransport(store=store), headers=headers) as http:
        async with Client(streamable_http_client(url, http_client=http)) as client:
            await client.list_prompts(), await client.list_resources()
            print((await client.list_tools()).tools[0].name)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def start_server(live_server):
    async def start_server(issuer):
        bus, hints = InMemorySubscriptionBus(), dict.fromkeys(CACHEABLE_METHODS, CacheHint(ttl_ms=60_000))
        server = MCPServer("test", cache_hints=hints, subscriptions=bus)
        server.add_tool(lambda: "", name="first")
        server.resource("me://name", name="me")(lambda: current_principal().subject)
        server.url, server.bus, server.requests = f"{live_server.url}/mcp", bus, []
        guard = Guard(server.streamable_http_app(), resource=server.url, issuer=issuer.url, cache={"max_size": 0})

        async def recording_app(scope, receive, send):
            if scope["type"] == "http":
                server.requests.append(dict(scope["headers"]).get(b"mcp-method"))
            await guard(scope, receive, send)

        await live_server.serve(recording_app)
        return server

    return start_server


@contextlib.asynccontextmanager
async def connect_client(server, cache, auth):
    async with (
        httpx2.AsyncClient(transport=cache, auth=auth) as http,
        Client(streamable_http_client(server.url, http_client=http), cache=None) as client,
    ):
        yield client


async def list_tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


@pytest.mark.parametrize("store_type", ["sqlite", "redis"])
async def test_cache_shared_store_serves_second_process_without_requests(
    start_server, issuer, tmp_path, request, monkeypatch, store_type
):
    store = f"sqlite:///{tmp_path}/cache.db"
    if store_type == "redis":
        store = request.getfixturevalue("redis_server").url
        monkeypatch.setenv("MCPGUARD_SECRET", "s" * 32)
    server = await start_server(issuer)
    command = sys.executable, "-c", PROGRAM, server.url, store, issuer.create_token(aud=server.url)
    for _ in range(2):
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        assert (await process.communicate())[0] == b"first\n"
        assert server.requests == [b"server/discover", b"prompts/list", b"resources/list", b"tools/list"]


async def test_cache_partitions_by_token_and_invalid_token_gets_no_hit(start_server, issuer):
    server, cache = await start_server(issuer), CachingTransport()
    for name in "alice", "bob", "alice":
        async with connect_client(server, cache, BearerAuth(issuer.create_token(aud=server.url, sub=name))) as client:
            for _ in range(2):
                assert (await client.read_resource("me://name")).contents[0].text == name
    assert server.requests.count(b"resources/read") == 3
    with pytest.raises(AuthorizationRequiredError):
        async with connect_client(server, cache, BearerAuth(issuer.create_token(aud=server.url, exp=1))):
            pass
    assert cache.stats.hits == 3


async def test_cache_with_sdk_oauth_serves_hits(start_server, oidc):
    server, cache = await start_server(oidc), CachingTransport()
    auth = ClientCredentialsAuth(
        server.url, client_id=oidc.client_id, client_secret=oidc.client_secret, issuer=oidc.url, scopes=[]
    )
    for _ in range(2):
        server.requests.clear()
        async with connect_client(server, cache, auth) as client:
            assert await list_tool_names(client) == ["first"]
    assert server.requests == []


async def test_cache_with_stored_tokens_needs_no_request_after_restart(start_server, oidc, tmp_path):
    server = await start_server(oidc)
    registered = OAuthClient(issuer=oidc.url, id=oidc.client_id, secret=oidc.client_secret)
    for _ in range(2):
        server.requests.clear()
        auth = OAuth(server.url, login=ClientCredentials(), client=registered, tokens=tmp_path / "tokens")
        async with connect_client(server, CachingTransport(store=f"sqlite:///{tmp_path}/cache.db"), auth) as client:
            assert await list_tool_names(client) == ["first"]
    assert server.requests == []


async def test_cache_with_sdk_client_honors_refreshing_and_notifications(start_server, issuer):
    server, cache = await start_server(issuer), CachingTransport()
    async with connect_client(server, cache, BearerAuth(issuer.create_token(aud=server.url))) as client:
        await list_tool_names(client)
        server.add_tool(lambda: "", name="second")
        assert await list_tool_names(client) == ["first"]
        with cache.refreshing():
            assert await list_tool_names(client) == ["first", "second"]
        async with client.listen(tools_list_changed=True) as changes:
            server.remove_tool("first")
            assert await list_tool_names(client) == ["first", "second"]
            await server.bus.publish(ToolsListChanged())
            await anext(changes)
            assert await list_tool_names(client) == ["second"]


async def test_cache_with_fastmcp_client_serves_hits_and_refreshes(start_server, issuer):
    server, cache = await start_server(issuer), CachingTransport()
    transport = StreamableHttpTransport(
        server.url,
        auth=issuer.create_token(aud=server.url),
        httpx_client_factory=lambda **options: httpx2.AsyncClient(transport=cache, **options),
    )
    for _ in range(2):
        async with fastmcp.Client(transport) as client:
            assert [tool.name for tool in await client.list_tools()] == ["first"]
    assert server.requests == [b"server/discover", b"tools/list"]
    server.add_tool(lambda: "", name="second")
    async with fastmcp.Client(transport) as client:
        with cache.refreshing():
            assert len(await client.list_tools()) == 2
