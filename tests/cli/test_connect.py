"""`mcpguard connect` between the SDK's stdio client, or raw lines, and a guarded SDK server with a real issuer."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from subprocess import PIPE
from typing import Annotated

import anyio
import pytest
from mcp import Client, StdioServerParameters
from mcp.server import CacheHint, MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp_types import ElicitResult
from pydantic import BaseModel, Field
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response

from mcpguard import Guard, current_principal
from tests.support.servers import wait_until

COMMAND = sys.executable, "-m", "mcpguard"
INITIALIZE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}
BROWSER_SCRIPT = f"""#!{sys.executable}
import sys, urllib.request
print("A browser may write to stdout.", flush=True)
urllib.request.build_opener(urllib.request.HTTPCookieProcessor()).open(sys.argv[1])
"""
ERAS = [("legacy", "legacy"), ("legacy", "stateless"), ("auto", "stateless"), ("auto", "legacy")]
"""The host's mode, and the only era that the server supports."""


class UserInput(BaseModel):
    text: str


class Remote:
    """A guarded server that supports only `era`. Requests wait while `is_reachable` is cleared."""

    def __init__(self, url, issuer_url):
        self.url, self.era, self.events, self.requests = url, "legacy", [], []
        self.is_reachable = asyncio.Event()
        self.is_reachable.set()
        self.expired_sessions = set()
        hints = {method: CacheHint(ttl_ms=600_000) for method in ("tools/list", "server/discover")}
        self.server = MCPServer("remote", log_level="ERROR", cache_hints=hints)
        self._add_tools(self.server)
        rules = [{"tools": ["write"], "scopes": ["files:write"], "visible": True}]
        policy = {"resource": url, "issuer": issuer_url, "scopes": ["mcp"], "unmatched": "allow", "rules": rules}
        self.guard = Guard(self.server.streamable_http_app(), cache={"max_size": 0}, **policy)

    def _add_tools(self, server):
        @server.tool()
        def write() -> str:
            return " ".join(sorted(current_principal().scopes))

        @server.tool()
        async def report_progress(context: Context) -> str:
            await context.report_progress(1, 2)
            return "done"

        @server.tool()
        def ask(user_input: Annotated[UserInput, Resolve(lambda: Elicit("Why?", UserInput))]) -> str:
            return user_input.text

        @server.tool()
        def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
            self.events.append(region)
            return region

        @server.tool()
        async def block() -> str:
            self.events.append("started")
            try:
                await anyio.sleep_forever()
            finally:
                self.events.append("cancelled")

        @server.tool()
        async def change_tools(context: Context) -> str:
            if self.era == "legacy":
                await context.session.send_tool_list_changed()
            else:
                await context.notify_tools_changed()
            return "changed"

    async def __call__(self, scope, receive, send):
        app = self.guard
        if scope["type"] == "http":
            await self.is_reachable.wait()
            headers = Headers(scope=scope)
            self.requests.append((scope["method"], headers))
            is_supported = ("mcp-method" in headers) == (self.era == "stateless")
            if headers.get("mcp-session-id") in self.expired_sessions:
                app = Response(status_code=404)
            elif scope["method"] == "POST" and not is_supported:
                error = {"code": -32600, "message": "Unsupported protocol version"}
                app = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
        await app(scope, receive, send)


class RawHost:
    def __init__(self, process):
        self.process = process

    def send_message(self, **members):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **members}).encode() + b"\n")

    async def read_message(self):
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), 60))

    async def call(self, method, params=None):
        self.send_message(id=1, method=method, params=params or {})
        return await self.read_message()

    async def initialize(self):
        response = await self.call("initialize", INITIALIZE)
        self.send_message(method="notifications/initialized")
        return response

    async def list_tools(self):
        return [tool["name"] for tool in (await self.call("tools/list"))["result"]["tools"]]


@pytest.fixture(autouse=True)
def snapshot_directory(tmp_path, monkeypatch, token_directory):
    browser = tmp_path / "browser"
    browser.write_text(BROWSER_SCRIPT)
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/mcpguard/connect"


@pytest.fixture
async def remote(live_server, oidc):
    remote = Remote(f"{live_server.url}/mcp", oidc.url)
    await live_server.serve(remote)
    yield remote
    remote.is_reachable.set()


@asynccontextmanager
async def start_raw_host(*arguments):
    process = await asyncio.create_subprocess_exec(*COMMAND, "connect", *arguments, stdin=PIPE, stdout=PIPE)
    try:
        yield RawHost(process)
        process.stdin.close()
        assert await asyncio.wait_for(process.wait(), 60) == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def create_sdk_host(url, **options):
    parameters = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "connect", url], env=dict(os.environ))
    return Client(parameters, cache=None, **options)


async def log_in(url):
    """Log in beforehand. In `auto` mode, the SDK host falls back to the legacy era if discovery takes ten seconds."""
    await anyio.run_process([*COMMAND, "login", url])


async def warm_snapshot(url, directory):
    async with start_raw_host(url) as host:
        await host.initialize()
        await wait_until(lambda: [*directory.glob("*.v1")], 60)
    [path] = directory.iterdir()
    return path


@pytest.mark.parametrize(("mode", "era"), ERAS)
async def test_connect_forwards_every_message_type_between_eras(remote, oidc, mode, era):
    remote.era, progress, notifications = era, [], []

    async def handle_elicitation(context, params):
        return ElicitResult(action="accept", content={"text": f"{params.message} Because."})

    async def handle_progress(value, total, message):
        progress.append((value, total))

    async def handle_message(message):
        notifications.append(getattr(message, "method", None))

    if mode == "auto":
        await log_in(remote.url)
    options = {"mode": mode, "elicitation_callback": handle_elicitation, "message_handler": handle_message}
    async with asyncio.timeout(120), create_sdk_host(remote.url, **options) as client:

        async def call_tool(name, arguments=None, **options):
            return (await client.call_tool(name, arguments, **options)).content[0].text

        assert "ask" in [tool.name for tool in (await client.list_tools()).tools]
        assert await call_tool("report_progress", progress_callback=handle_progress) == "done"
        assert await wait_until(lambda: progress) == [(1, 2)]
        assert await call_tool("ask") == "Why? Because."
        assert await call_tool("route", {"region": "zürich"}) == "zürich"

        blocked_call = asyncio.create_task(call_tool("block"))
        await wait_until(lambda: "started" in remote.events)
        blocked_call.cancel()
        await wait_until(lambda: "cancelled" in remote.events)
        assert remote.events == ["zürich", "started", "cancelled"]

        if (mode, era) == ("auto", "stateless"):
            async with client.listen(tools_list_changed=True) as subscription:
                await call_tool("change_tools")
                assert type(await anext(aiter(subscription))).__name__ == "ToolsListChanged"
        else:
            await call_tool("change_tools")
            await wait_until(lambda: "notifications/tools/list_changed" in notifications)

        assert await call_tool("write") == "files:write mcp"
    assert [request["params"]["grant_type"] for request in oidc.get_requests()] == ["authorization_code"] * 2


async def test_connect_concurrent_processes_share_one_login(remote, oidc):
    async def list_tools():
        async with start_raw_host(remote.url) as host:
            await host.initialize()
            return await host.list_tools()

    assert ["ask" in names for names in await asyncio.gather(list_tools(), list_tools(), list_tools())] == [True] * 3
    assert len(oidc.get_requests()) == 1


@pytest.mark.parametrize("has_secret", [False, True])
async def test_connect_warm_start_needs_no_network_and_reports_changes(remote, snapshot_directory, request, has_secret):
    if has_secret:
        request.getfixturevalue("with_secret")
    path = await warm_snapshot(remote.url, snapshot_directory)
    assert (path.stat().st_mode & 0o777, b"report_progress" in path.read_bytes()) == (0o600, not has_secret)
    (snapshot_directory.parent / "results.db").unlink()
    remote.server.add_tool(lambda: "", name="added")
    remote.is_reachable.clear()
    async with start_raw_host(remote.url) as host:
        assert (await host.initialize())["result"]["capabilities"]["tools"]["listChanged"]
        old_names = await host.list_tools()
        remote.is_reachable.set()
        assert (await host.read_message())["method"] == "notifications/tools/list_changed"
        assert await host.list_tools() == [*old_names, "added"]


async def test_connect_stateless_host_is_served_from_persistent_cache(remote):
    remote.era = "stateless"
    await log_in(remote.url)
    for _ in range(2):
        remote.requests.clear()
        async with create_sdk_host(remote.url) as client:
            assert (await client.list_tools()).tools
    assert not remote.requests


@pytest.mark.parametrize("change", ["login", "corruption", "no-cache", "capabilities"])
async def test_connect_snapshot_is_not_used_after_change(remote, oidc, snapshot_directory, change):
    path = await warm_snapshot(remote.url, snapshot_directory)
    path.write_bytes(b"[" if change == "corruption" else path.read_bytes().replace(b'"remote"', b'"stored"'))
    if change == "login":
        oidc.log_in_as("bob")
        await log_in(remote.url)
    async with start_raw_host(remote.url, *["--no-cache"] * (change == "no-cache")) as host:
        params = INITIALIZE | ({"capabilities": {"roots": {}}} if change == "capabilities" else {})
        assert (await host.call("initialize", params))["result"]["serverInfo"]["name"] == "remote"


@pytest.mark.parametrize("command", [["logout"], ["cache", "clear"]])
async def test_connect_snapshot_is_deleted_by_command(remote, snapshot_directory, command):
    path = await warm_snapshot(remote.url, snapshot_directory)
    await anyio.run_process([*COMMAND, *command, remote.url])
    assert not path.exists()


async def test_connect_reopens_expired_session_and_deletes_it_at_exit(remote):
    async with start_raw_host(remote.url, "--no-cache") as host:
        await host.initialize()
        await host.list_tools()
        expired_id = remote.requests[-1][1]["mcp-session-id"]
        remote.expired_sessions.add(expired_id)
        assert "result" in await host.call("tools/call", {"name": "route", "arguments": {"region": "north"}})
        host.process.terminate()
        await host.process.wait()
    assert remote.events == ["north"]
    [deletion] = await wait_until(lambda: [headers for method, headers in remote.requests if method == "DELETE"])
    assert deletion["mcp-session-id"] != expired_id


async def test_connect_invalid_input_and_unreachable_server_return_errors(live_server, oidc):
    async with start_raw_host(f"{live_server.url}/mcp") as host:
        for line in b"not json", b"[]", b"\xff", b" " * 2**26 + b"{}":
            host.process.stdin.write(line + b"\n\n")
            assert (await host.read_message())["error"]["code"] == -32700
        host.send_message(id=[1], method="ping")
        assert (await host.read_message())["error"]["code"] == -32600
        assert "Send `initialize` first" in (await host.call("tools/list"))["error"]["message"]
        assert f"{live_server.url}/mcp failed with ConnectError" in (await host.initialize())["error"]["message"]
        await live_server.serve(Remote(f"{live_server.url}/mcp", oidc.url))
        assert "result" in await host.initialize()


async def test_connect_resumes_response_stream_and_preserves_numbers(live_server):
    calls = []

    async def serve_resumable_stream(scope, receive, send):
        if scope["type"] != "http":
            return
        body, last_event_id = (await receive())["body"], Headers(scope=scope).get("last-event-id")
        message, response = json.loads(body or "{}"), Response(status_code=202 if body else 405)
        if message.get("method") == "initialize":
            response = JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": INITIALIZE})
        elif message.get("method") == "tools/call":
            calls.append(body)
            response = Response("id: 7\nretry: 10\ndata:\n\n", media_type="text/event-stream")
        elif last_event_id == "7":
            response = Response(
                'data: {"jsonrpc":"2.0","id":1,"result":{"n":1.10}}\n\n', media_type="text/event-stream"
            )
        await response(scope, receive, send)

    await live_server.serve(serve_resumable_stream)
    async with start_raw_host(f"{live_server.url}/mcp") as host:
        await host.initialize()
        host.process.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","n":1e400}}\n')
        assert b'"n":1.10' in await asyncio.wait_for(host.process.stdout.readline(), 60)
    assert [b'"n":1e400' in body for body in calls] == [True]


@pytest.mark.parametrize(
    ("argument", "status", "text"), [("--help", 0, b"--account"), ("http://example.com", 2, b"URL")]
)
async def test_connect_help_and_usage_error_do_not_start_server(argument, status, text):
    process = await anyio.run_process([*COMMAND, "connect", argument], check=False)
    assert process.returncode == status
    assert text in process.stdout + process.stderr


async def test_connect_emulated_session_delivers_resource_updates(remote):
    remote.era = "stateless"
    remote.server.resource("notes://a", name="note")(lambda: "text")

    @remote.server.tool()
    async def update(context: Context) -> str:
        await context.notify_resource_updated("notes://a")
        return "updated"

    async with start_raw_host(remote.url) as host:
        await host.initialize()
        assert (await host.call("resources/subscribe", {"uri": "notes://a"}))["result"] == {}
        messages = [await host.call("tools/call", {"name": "update"}), await host.read_message()]
        assert [message["params"]["uri"] for message in messages if "method" in message] == ["notes://a"]
        assert all("resultType" not in message.get("result", ()) for message in messages)


async def test_connect_unreachable_server_error_omits_query(live_server):
    async with start_raw_host(f"{live_server.url}/mcp?key=secret-value") as host:
        message = (await host.initialize())["error"]["message"]
    assert f"{live_server.url}/mcp failed" in message and "secret-value" not in message


async def test_connect_with_stored_token_does_not_import_login_libraries(remote, monkeypatch, capfd):
    await log_in(remote.url)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    async with start_raw_host(remote.url) as host:
        await host.initialize()
        assert "ask" in await host.list_tools()
    modules = {line.rpartition("|")[2].strip() for line in capfd.readouterr().err.splitlines()}
    assert modules & {"httpx2", "authlib", "jwt", "starlette.requests"} == {"httpx2"}
