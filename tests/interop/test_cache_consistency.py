"""The guard's cache and the client's cache return what a real server would."""

import contextlib
from collections import Counter

import fastmcp
import httpx2
import pytest
from fastmcp.server.auth import require_roles
from mcp import MCPError
from mcp.server import CacheHint, MCPServer
from mcp.server.mcpserver import Context
from pydantic import BaseModel

from mcpguard import Guard
from mcpguard.client import CachingTransport
from mcpguard.proxy import Proxy
from tests.interop.calls import RecordingAuth, connect, read_text

NOTE = "note://today"
ERAS = pytest.mark.parametrize("era", ["modern", "legacy"])


def create_notes_server(**options):
    """Return an SDK server with public hints, which counts the requests that reach it."""

    async def count_request(context, call_next):
        server.counts[context.method] += 1
        return await call_next(context)

    hints = dict.fromkeys(("tools/list", "resources/read"), CacheHint(ttl_ms=60_000, scope="public"))
    server = MCPServer("notes", cache_hints=hints, middleware=[count_request], **options)
    server.counts, server.text = Counter(), "a"
    server.resource(NOTE, name="note")(lambda: server.text)

    @server.tool()
    async def save(text: str, context: Context) -> None:
        server.text = text
        await context.notify_resource_updated(NOTE)

    @server.tool()
    async def install(name: str, context: Context) -> None:
        server.add_tool(lambda: "", name=name)
        await context.notify_tools_changed()

    server.add_tool(lambda: "", name="look", annotations={"readOnlyHint": True})
    return server


@pytest.fixture
def start_guard(new_live_server, issuer):
    """Serve `app` behind a guard. The result has `connect(user)` and the `upstream` server, if `is_proxied`."""

    async def start_guard(app, *, is_proxied=False, **settings):
        server = new_live_server()
        url = f"{server.url}/mcp"
        if is_proxied:
            server.upstream = await new_live_server().serve(app)
            app = Proxy(f"{server.upstream.url}/mcp")
        server.create_guard = lambda app: Guard(app, resource=url, issuer=issuer.url, **settings)
        server.create_auth = lambda user, **claims: RecordingAuth(issuer.create_token(aud=url, sub=user, **claims))
        server.connect = lambda auth, **options: connect(url, auth, **options)
        return await server.serve(server.create_guard(app))

    return start_guard


async def list_tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


@ERAS
@pytest.mark.parametrize("cache", ["guard", "proxy", "client"])
async def test_user_reads_own_writes(start_guard, era, cache):
    settings = {"cache": {"max_size": 0}} if cache == "client" else {}
    server = await start_guard(create_notes_server().streamable_http_app(), is_proxied=cache == "proxy", **settings)
    auth, transport = server.create_auth("alice"), CachingTransport() if cache == "client" else None
    for suffix in "bc":
        async with server.connect(auth, era=era, http={"transport": transport}) as client:
            await read_text(client, NOTE)
            text = await read_text(client, NOTE)
            assert auth.was_hit
            await client.call_tool("save", {"text": text + suffix})
            assert await read_text(client, NOTE) == text + suffix
    assert text + suffix == "abc"


@pytest.mark.parametrize("store", ["default", "redis"])
async def test_user_reads_unannounced_write_on_another_worker(start_guard, new_live_server, request, store):
    settings = {"store": request.getfixturevalue("redis_server").url} if store == "redis" else {}
    notes = create_notes_server()
    notes.add_tool(lambda: setattr(notes, "text", "b"), name="overwrite")
    server = await start_guard(notes.streamable_http_app(), is_proxied=True, **settings)
    worker = await new_live_server().serve(server.create_guard(Proxy(f"{server.upstream.url}/mcp")))
    auth = server.create_auth("alice")
    async with server.connect(auth) as reader, connect(f"{worker.url}/mcp", auth) as writer:
        assert [await read_text(reader, NOTE), await read_text(reader, NOTE), auth.was_hit] == ["a", "a", True]
        await writer.call_tool("overwrite")
        assert await read_text(reader, NOTE) == "b"


async def test_list_behind_proxy_has_tool_that_previous_call_added(start_guard):
    server = await start_guard(create_notes_server().streamable_http_app(), is_proxied=True)
    async with server.connect(server.create_auth("alice")) as client:
        for index in range(40):
            await client.call_tool("install", {"name": f"tool{index}"})
            assert f"tool{index}" in await list_tool_names(client)


async def test_other_user_sees_announced_write_without_subscription(start_guard):
    server = await start_guard(create_notes_server().streamable_http_app())
    bob = server.create_auth("bob")
    async with server.connect(server.create_auth("alice")) as writer, server.connect(bob) as reader:
        assert [await read_text(reader, NOTE), await read_text(reader, NOTE), bob.was_hit] == ["a", "a", True]
        await writer.call_tool("save", {"text": "b"})
        assert await read_text(reader, NOTE) == "b"


async def test_public_list_hits_while_many_users_call_tools(start_guard):
    notes = create_notes_server()
    server = await start_guard(notes.streamable_http_app())
    auth = server.create_auth("nobody")
    async with server.connect(auth) as client:
        for index in range(100):
            auth.token = server.create_auth(f"user{index}").token
            await client.list_tools()
            await client.call_tool("save", {"text": "b"})
            if index % 10 == 0:
                await client.list_tools()
    assert notes.counts["tools/list"] == 1


async def test_public_result_does_not_cross_fastmcp_roles(start_guard):
    app = fastmcp.FastMCP("roles", cache_ttl=60, cache_scope="public")
    is_admin = require_roles("admin", extract=lambda claims: claims.get("roles", []))
    app.resource(NOTE, name="note", auth=is_admin)(lambda: "secret")
    server = await start_guard(app.http_app())
    for user, is_hit in ("alice", False), ("bob", True):
        async with server.connect(auth := server.create_auth(user, roles=["admin"])) as client:
            assert (await read_text(client, NOTE), auth.was_hit) == ("secret", is_hit)
    async with server.connect(server.create_auth("carol", roles=["staff"])) as client:
        with pytest.raises(MCPError):
            await read_text(client, NOTE)


@pytest.mark.parametrize("restarted", ["upstream", "app"])
async def test_restart_invalidates_results_of_previous_version(start_guard, tmp_path, restarted):
    app, settings = create_notes_server().streamable_http_app(), {"store": f"sqlite:///{tmp_path}/store.db"}
    server = await start_guard(app, is_proxied=restarted == "upstream", **settings)
    auth, new_version = server.create_auth("alice"), create_notes_server()
    new_version.text = "new"
    async with server.connect(auth) as client:
        assert [await read_text(client, NOTE), await read_text(client, NOTE), auth.was_hit] == ["a", "a", True]
    app = new_version.streamable_http_app()
    await (server.upstream.serve(app) if restarted == "upstream" else server.serve(server.create_guard(app)))
    async with server.connect(auth) as client:
        assert await read_text(client, NOTE) == "new"


class OldOutput(BaseModel):
    old: int


class NewOutput(BaseModel):
    new: int


def create_versioned_app(tool_name, output_type):
    def get_output() -> output_type:
        return output_type(old=1, new=2)

    get_output.__annotations__ = {"return": output_type}
    server = MCPServer("versions", cache_hints={"tools/list": CacheHint(ttl_ms=60_000)})
    server.add_tool(get_output, name=tool_name, annotations={"readOnlyHint": True})
    return server.streamable_http_app()


@pytest.mark.parametrize(("tool_name", "output_type"), [("get", NewOutput), ("fetch", OldOutput)])
async def test_client_cache_recovers_from_redeploy_after_one_failure(live_server, tmp_path, tool_name, output_type):
    async def call_first_tool():
        transport = CachingTransport(store=f"sqlite:///{tmp_path}/cache.db")
        async with connect(f"{live_server.url}/mcp", None, http={"transport": transport}) as client:
            with contextlib.suppress(RuntimeError, MCPError):
                return (await client.call_tool((await list_tool_names(client))[0])).structured_content, transport.stats
        return None, transport.stats

    await live_server.serve(create_versioned_app("get", OldOutput))
    await call_first_tool()
    output, stats = await call_first_tool()
    assert (output, stats.misses) == ({"old": 1}, 0)
    await live_server.serve(create_versioned_app(tool_name, output_type))
    assert (await call_first_tool())[0] is None
    assert (await call_first_tool())[0] == output_type(old=1, new=2).model_dump()


@pytest.mark.parametrize("cache", ["guard", "client"])
async def test_legacy_sessions_share_list_without_new_fields(start_guard, cache):
    notes = create_notes_server()
    server = await start_guard(notes.streamable_http_app(), **{"cache": {"max_size": 0}} if cache == "client" else {})
    auth, transport = server.create_auth("alice"), CachingTransport() if cache == "client" else None
    for is_hit in False, True, True:
        async with server.connect(auth, era="legacy", http={"transport": transport}) as client:
            result = await client.list_tools()
            assert (auth.was_hit, result.model_fields_set) == (is_hit, {"tools"})
            await client.call_tool("look")
    assert notes.counts["tools/list"] == 2  # The first request, and the request for its hint.


async def test_typescript_client_gets_hit_in_second_session(start_guard, typescript_client):
    notes = create_notes_server()
    server = await start_guard(notes.streamable_http_app())
    for user in "alice", "bob":
        await typescript_client(f"{server.url}/mcp", ["listTools"], era="legacy", token=server.create_auth(user).token)
    assert notes.counts["initialize"] == 2
    assert notes.counts["tools/list"] == 2


@pytest.mark.parametrize("cache", ["guard", "client"])
async def test_tool_enabled_for_one_session_is_visible_only_there(start_guard, cache):
    app = fastmcp.FastMCP("sessions", cache_ttl=60, cache_scope="public")
    app.tool(lambda: "", name="hidden", tags={"extra"})
    app.disable(tags={"extra"})

    @app.tool
    async def unlock(context: fastmcp.Context) -> None:
        await context.enable_components(tags={"extra"})

    server = await start_guard(app.http_app(), **{"cache": {"max_size": 0}} if cache == "client" else {})
    auth = server.create_auth("alice")
    options = {"era": "legacy", "http": {"transport": CachingTransport() if cache == "client" else None}}
    async with server.connect(auth, **options) as first, server.connect(auth, **options) as second:
        assert [await list_tool_names(first), await list_tool_names(second), auth.was_hit] == [["unlock"]] * 2 + [True]
        await first.call_tool("unlock")
        for _ in range(2):
            assert sorted(await list_tool_names(first)) == ["hidden", "unlock"]
            assert await list_tool_names(second) == ["unlock"]


@pytest.mark.parametrize("cause", ["deleted", "expired"])
async def test_ended_session_gets_404_instead_of_hit(start_guard, monkeypatch, cause):
    monkeypatch.setattr("mcpguard.cache.sessions.LIVENESS_TTL", 0 if cause == "expired" else 60)
    app, session_ids = create_notes_server().streamable_http_app(), []

    async def recording_app(scope, receive, send):
        session_ids.extend(value for name, value in scope.get("headers", ()) if name == b"mcp-session-id")
        await app(scope, receive, send)

    server = await start_guard(recording_app, is_proxied=True)
    auth = server.create_auth("alice")
    async with server.connect(auth, era="legacy") as client, httpx2.AsyncClient() as http:
        await client.list_tools()
        await client.list_tools()
        assert auth.was_hit
        request = auth.responses[-1].request
        headers = {name: request.headers[name] for name in ("mcp-session-id", "authorization")}
        target = server
        if cause == "expired":
            target, headers = server.upstream, {"mcp-session-id": session_ids[-1]}
        assert (await http.delete(f"{target.url}/mcp", headers=headers)).is_success
        assert (await http.send(request)).status_code == 404


async def test_legacy_result_without_any_hint_is_not_stored(start_guard):
    server = await start_guard(MCPServer("plain").streamable_http_app())
    auth, transport = server.create_auth("alice"), CachingTransport()
    async with server.connect(auth, era="legacy", http={"transport": transport}) as client:
        await client.list_tools()
        await client.list_tools()
        assert auth.responses[-1].headers["cache-status"] == "mcpguard; fwd=miss; detail=no-ttl"
    assert (transport.stats.hits, transport.stats.not_cached) == (0, {"no-ttl": 2})
