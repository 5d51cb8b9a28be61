"""Event streams between the SDK's server and client, over real connections."""

import asyncio
import time
from types import SimpleNamespace

import jwt
import pytest
from mcp import MCPError
from mcp.client.subscriptions import ResourceUpdated, SubscriptionLost, ToolsListChanged
from mcp.server import CacheHint, MCPServer
from mcp.server.mcpserver import Context

from mcpguard import Guard
from tests.interop.calls import RecordingAuth, build_modern_request, connect, read_text
from tests.support.servers import wait_until


@pytest.fixture
async def notes(live_server, oidc):
    """A guarded server whose tool list and only resource are cached for an hour."""
    hour = CacheHint(ttl_ms=3_600_000, scope="public")
    server = MCPServer("notes", cache_hints={"tools/list": hour, "resources/read": hour})
    state = SimpleNamespace(text="first", read_count=0, proceed=asyncio.Queue(), cancelled=False)

    @server.resource("note://today")
    def today() -> str:
        state.read_count += 1
        return state.text

    @server.tool()
    async def write(text: str, ctx: Context) -> None:
        state.text = text
        await ctx.notify_resource_updated("note://today")

    @server.tool()
    async def install(name: str, ctx: Context) -> None:
        server.add_tool(lambda: None, name=name)
        await ctx.notify_tools_changed()

    @server.tool()
    async def write_in_session(text: str, ctx: Context) -> None:
        state.text = text
        await ctx.session.send_resource_updated("note://today")

    @server.tool()
    async def count(ctx: Context) -> str:
        try:
            for step in 1, 2, 3:
                await ctx.report_progress(step)
                await state.proceed.get()
        except asyncio.CancelledError:
            state.cancelled = True
            raise
        return "done"

    state.url = f"{live_server.url}/mcp"
    await live_server.serve(Guard(server.streamable_http_app(), resource=state.url, issuer=oidc.url))
    return state


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_stream_events_are_not_buffered(notes, oidc, era):
    steps = []

    async def on_progress(step, total, message):
        steps.append(step)
        notes.proceed.put_nowait(None)

    async with connect(notes.url, RecordingAuth(oidc.obtain_token(notes.url)), era=era) as client:
        result = await client.call_tool("count", progress_callback=on_progress)
    assert (steps, result.content[0].text) == ([1, 2, 3], "done")


async def test_client_disconnect_cancels_tool(notes, oidc, http):
    request = build_modern_request("tools/call", oidc.obtain_token(notes.url), name="count")
    request["json"]["params"]["_meta"]["progressToken"] = "count"
    async with http.stream("POST", notes.url, **request) as response:
        lines = response.aiter_lines()
        while "notifications/progress" not in await anext(lines):
            pass
        assert not notes.cancelled
    await wait_until(lambda: notes.cancelled)


async def test_resource_update_invalidates_before_delivery(notes, oidc):
    reader = RecordingAuth(oidc.obtain_token(notes.url))
    async with (
        connect(notes.url, reader) as client,
        connect(notes.url, RecordingAuth(oidc.obtain_token(notes.url, account="bob"))) as writer,
        client.listen(resource_subscriptions=["note://today"]) as changes,
    ):
        assert [await read_text(client, "note://today") for _ in range(2)] == ["first", "first"]
        assert notes.read_count == 1

        write_task = asyncio.create_task(writer.call_tool("write", {"text": "second"}))
        assert await anext(changes) == ResourceUpdated(uri="note://today")
        assert await read_text(client, "note://today") == "second"
        await write_task
        assert await read_text(writer, "note://today") == "second"
        assert notes.read_count == 2


async def test_legacy_resource_update_invalidates_for_modern_clients(notes, oidc):
    listener, notifications = RecordingAuth(oidc.obtain_token(notes.url, account="bob")), asyncio.Queue()
    async with (
        connect(notes.url, RecordingAuth(oidc.obtain_token(notes.url))) as reader,
        connect(notes.url, listener, era="legacy", message_handler=notifications.put) as writer,
    ):
        await wait_until(lambda: listener.streams)
        assert await read_text(reader, "note://today") == "first"
        await writer.call_tool("write_in_session", {"text": "second"})
        assert (await notifications.get()).method == "notifications/resources/updated"
        assert await read_text(reader, "note://today") == "second"


async def test_list_change_invalidates_only_that_list(notes, oidc):
    auth = RecordingAuth(oidc.obtain_token(notes.url))
    async with connect(notes.url, auth) as client, client.listen(tools_list_changed=True) as changes:
        await read_text(client, "note://today")
        await client.list_tools()
        await client.list_tools()
        assert auth.was_hit

        async with connect(notes.url, RecordingAuth(oidc.obtain_token(notes.url, account="bob"))) as installer:
            await installer.call_tool("install", {"name": "erase"})
        assert await anext(changes) == ToolsListChanged()
        assert "erase" in [tool.name for tool in (await client.list_tools()).tools]
        await read_text(client, "note://today")
        assert notes.read_count == 1


async def test_typescript_client_accepts_cache_hit(notes, oidc, typescript_client):
    for account in "alice", "bob":
        token = oidc.obtain_token(notes.url, account=account)
        report = await typescript_client(notes.url, ["readResource", {"uri": "note://today"}], token=token)

    [result] = report["results"]
    assert result["contents"][0]["text"] == "first"
    assert 0 < result["ttlMs"] < 3_600_000
    assert notes.read_count == 1


@pytest.fixture
def short_token(notes, oidc):
    oidc.configure_resource(notes.url, lifetime=3)
    token = oidc.obtain_token(notes.url)
    oidc.configure_resource(notes.url)
    return SimpleNamespace(value=token, expiry=jwt.decode(token, options={"verify_signature": False})["exp"])


async def test_subscription_ends_at_token_expiry_and_reopens_with_new_token(notes, oidc, short_token):
    auth = RecordingAuth(short_token.value)
    async with connect(notes.url, auth) as client:
        async with client.listen(tools_list_changed=True) as changes:
            with pytest.raises(SubscriptionLost) as raised:
                await anext(changes)
        assert raised.value.__cause__.data == {"reason": "token_expired"}
        assert time.time() > short_token.expiry - 0.1

        # If the expired token were accepted within the leeway, a client that reconnects would busy-loop.
        await wait_until(lambda: time.time() > short_token.expiry)
        with pytest.raises(MCPError):
            async with client.listen(tools_list_changed=True):
                pass
        assert auth.responses[-1].status_code == 401

        auth.token = oidc.obtain_token(notes.url)
        async with client.listen(tools_list_changed=True) as changes:
            await client.call_tool("install", {"name": "erase"})
            assert await anext(changes) == ToolsListChanged()


async def test_typescript_client_reports_token_expiry_as_remote_close(notes, oidc, typescript_client):
    oidc.configure_resource(notes.url, lifetime=8)
    call = ["waitForSubscriptionEnd", {"toolsListChanged": True}]
    report = await typescript_client(notes.url, call, token=oidc.obtain_token(notes.url))
    assert report["results"] == ["remote"]


async def test_legacy_stream_ends_at_token_expiry_and_session_continues(notes, oidc, short_token):
    auth = RecordingAuth(short_token.value)
    async with connect(notes.url, auth, era="legacy") as client:
        await wait_until(lambda: auth.streams)
        auth.token = oidc.obtain_token(notes.url)
        await wait_until(lambda: len(auth.streams) == 2, timeout=30)
        assert time.time() > short_token.expiry - 0.1
        assert [stream.status_code for stream in auth.streams] == [200, 200]
        assert await read_text(client, "note://today") == "first"
