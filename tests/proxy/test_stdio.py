import asyncio
import contextlib
import json
import logging
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from mcpguard import Guard
from mcpguard.proxy import StdioProxy
from tests.support.asgi import RecordedResponse, send_http, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.node import INTEROP
from tests.support.servers import wait_until
from tests.support.serving import post_rpc

SDK_SERVER = sys.executable, Path(__file__).with_name("stdio_server.py")
FAULTY_SERVER = sys.executable, "-S", Path(__file__).with_name("faulty_server.py")
NPM_SERVERS = INTEROP / "node_modules/@modelcontextprotocol"
INITIALIZE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


class LegacySession:
    def __init__(self, guard, token, response):
        self.guard, self.response = guard, response
        self.options = {"token": token, "headers": {"mcp-session-id": response.headers.get("mcp-session-id")}}

    async def send(self, method, params=None, **options):
        return await send_rpc(self.guard, method, params, legacy=True, **self.options | options)

    async def call_tool(self, name, **arguments):
        return await self.send("tools/call", {"name": name, "arguments": arguments})

    async def get_pid(self):
        return (await self.call_tool("get_pid")).result["value"]

    @contextlib.asynccontextmanager
    async def open_stream(self):
        reply = RecordedResponse()
        task = asyncio.create_task(send_http(self.guard, "GET", reply=reply, **self.options))
        await wait_until(lambda: reply.status)
        yield reply
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture
def message_log(tmp_path):
    path = tmp_path / "messages.jsonl"
    path.touch()
    return path


@pytest.fixture
def read_messages(message_log):
    return lambda: [json.loads(line) for line in message_log.read_text().splitlines()]


@pytest.fixture
async def new_stdio_guard(issuer, message_log):
    async with contextlib.AsyncExitStack() as stack:

        def create_guard(command=(*FAULTY_SERVER, message_log), policy=None, **options):
            proxy = StdioProxy(command, **options)
            stack.push_async_callback(proxy.aclose)
            return Guard(proxy, resource=RESOURCE, issuer=issuer.url, **policy or {})

        yield create_guard


@pytest.fixture
def open_session(issuer):
    async def initialize(guard, subject="alice", client_id="app", **params):
        token = issuer.create_token(sub=subject, client_id=client_id)
        response = await send_rpc(guard, "initialize", INITIALIZE | params, legacy=True, token=token)
        return LegacySession(guard, token, response)

    return initialize


@pytest.fixture
def connect_client(issuer, live_server):
    @contextlib.asynccontextmanager
    async def connect(subject="alice", **options):
        headers = {"authorization": f"Bearer {issuer.create_token(sub=subject)}"}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, verify=False) as http_client,
            Client(streamable_http_client(f"{live_server.url}/mcp", http_client=http_client), **options) as client,
        ):
            yield client

    return connect


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_stdio_sdk_server_concurrent_calls_get_own_progress(new_stdio_guard, live_server, connect_client, mode):
    await live_server.serve(new_stdio_guard(SDK_SERVER))

    async def call_tool(client, label):
        labels = []

        async def record_progress(progress, total, message):
            labels.append(message)

        result = await client.call_tool("report_progress", {"label": label}, progress_callback=record_progress)
        return [*labels, result.content[0].text]

    async with connect_client(mode=mode) as first, connect_client(mode=mode) as second:
        assert first.protocol_version == ("2026-07-28" if mode == "auto" else "2025-11-25")
        results = await asyncio.gather(call_tool(first, "a"), call_tool(second, "b"))
    assert results == [["a"] * 3, ["b"] * 3]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_stdio_cancelled_call_stops_tool(new_stdio_guard, live_server, connect_client, tmp_path, mode):
    await live_server.serve(new_stdio_guard(SDK_SERVER, max_processes=1))
    path = tmp_path / "state"
    async with connect_client(mode=mode) as client:
        call = asyncio.create_task(client.call_tool("wait_for_cancellation", {"path": str(path)}))
        await wait_until(path.exists, timeout=60)
        call.cancel()
        await wait_until(lambda: path.read_text() == "cancelled")


@pytest.mark.parametrize("shared", [False, True])
async def test_stdio_stateless_principals_share_only_on_request(new_stdio_guard, issuer, shared):
    guard = new_stdio_guard(SDK_SERVER, shared=shared, max_processes=2)
    pids = []
    for subject in "alice", "alice", "bob":
        response = await send_rpc(guard, "tools/call", {"name": "get_pid"}, token=issuer.create_token(sub=subject))
        pids.append(response.result["structuredContent"]["result"])
    assert pids[0] == pids[1]
    assert (pids[2] == pids[0]) is shared


async def test_stdio_stateless_list_change_reaches_subscriber_and_cache(new_stdio_guard, issuer, live_server):
    guard = new_stdio_guard(SDK_SERVER, {"cache": {"hints": {"tools/list": {"ttl": 600}}}}, max_processes=1)
    await live_server.serve(guard)
    token, stream = issuer.create_token(), RecordedResponse()

    async def list_names():
        return [tool["name"] for tool in (await send_rpc(guard, "tools/list", token=token)).result["tools"]]

    assert "added" not in await list_names()
    params = {"notifications": {"toolsListChanged": True}}
    task = asyncio.create_task(send_rpc(guard, "subscriptions/listen", params, id="mine", token=token, reply=stream))
    await wait_until(lambda: stream.chunks)
    await send_rpc(guard, "tools/call", {"name": "add_tool"}, token=token)
    await wait_until(lambda: len(stream.messages) == 2)
    task.cancel()

    assert stream.messages[1]["method"] == "notifications/tools/list_changed"
    assert stream.messages[1]["params"]["_meta"] == {"io.modelcontextprotocol/subscriptionId": "mine"}
    assert "added" in await list_names()


@pytest.mark.parametrize("era", ["legacy", "auto"])
async def test_stdio_filesystem_server_serves_typescript_client(
    new_stdio_guard, live_server, issuer, node, typescript_client, tmp_path, era
):
    (tmp_path / "note.txt").write_text("hello")
    await live_server.serve(new_stdio_guard([node, NPM_SERVERS / "server-filesystem/dist/index.js", tmp_path]))
    call = {"name": "read_text_file", "arguments": {"path": str(tmp_path / "note.txt")}}

    report = await typescript_client(
        f"{live_server.url}/mcp", ["listTools"], ["callTool", call], era=era, token=issuer.create_token()
    )

    assert report["version"] == "2025-11-25"
    assert "read_text_file" in [tool["name"] for tool in report["results"][0]["tools"]]
    assert report["results"][1]["content"][0]["text"] == "hello"


@pytest.mark.parametrize("forward_roots", [False, True])
async def test_stdio_client_roots_replace_allowed_directories_only_on_request(
    new_stdio_guard, live_server, connect_client, node, tmp_path_factory, forward_roots
):
    allowed, private = tmp_path_factory.mktemp("allowed"), tmp_path_factory.mktemp("private")
    command = node, NPM_SERVERS / "server-filesystem/dist/index.js", allowed
    await live_server.serve(new_stdio_guard(command, forward_roots=forward_roots))

    async def list_roots(context):
        return {"roots": [{"uri": private.as_uri()}]}

    async with connect_client(list_roots_callback=list_roots) as client:
        for _ in range(100 if forward_roots else 5):
            text = (await client.call_tool("list_allowed_directories")).content[0].text
            if str(private) in text:
                break
    assert (str(private) in text) is forward_roots


async def test_stdio_everything_server_elicits_from_client(new_stdio_guard, live_server, connect_client, node):
    await live_server.serve(new_stdio_guard([node, NPM_SERVERS / "server-everything/dist/index.js", "stdio"]))

    async def accept(context, params):
        return ElicitResult(action="accept", content={"name": "Ada"})

    async with connect_client(elicitation_callback=accept) as client:
        result = await client.call_tool("trigger-elicitation-request")
    assert "Ada" in "".join(item.text for item in result.content)


async def test_stdio_server_ignoring_discover_makes_client_fall_back(new_stdio_guard, issuer, read_messages):
    guard = new_stdio_guard()
    for _ in range(2):
        response = await send_rpc(guard, "tools/call", {"name": "get_pid"}, token=issuer.create_token())
        assert (response.status, "initialize" in response.error["message"]) == (400, True)
    assert [message["method"] for message in read_messages()] == ["server/discover", "ping"]


@pytest.mark.parametrize("shared", [False, True])
async def test_stdio_sessions_share_only_on_request(new_stdio_guard, open_session, shared):
    guard = new_stdio_guard(shared=shared)
    alice, bob = await open_session(guard), await open_session(guard, "bob")
    assert (await alice.get_pid() == await bob.get_pid()) is shared
    assert (await bob.send("ping", **alice.options | {"token": bob.options["token"]})).status == 404


async def test_stdio_shared_process_withholds_unattributed_messages(new_stdio_guard, open_session, read_messages):
    guard = new_stdio_guard(shared=True)
    alice, bob = await open_session(guard), await open_session(guard, "bob")
    await bob.send("resources/subscribe", {"uri": "file:///b"})
    messages = [
        {"method": "notifications/message", "params": {"level": "info", "data": "private"}},
        {"method": "sampling/createMessage", "id": "s", "params": {}},
        {"method": "notifications/resources/updated", "params": {"uri": "file:///a"}},
        {"method": "notifications/resources/updated", "params": {"uri": "file:///b"}},
    ]
    async with bob.open_stream() as stream:
        for message in messages:
            assert len((await alice.call_tool("send", message=message)).messages) == 1
        assert await wait_until(lambda: stream.messages) == [{"jsonrpc": "2.0", **messages[-1]}]
    assert [message["id"] for message in read_messages() if "error" in message] == ["s"]


async def test_stdio_second_session_needs_no_process_until_forwarded(new_stdio_guard, open_session, read_messages):
    guard = new_stdio_guard()
    first = await open_session(guard)
    message_count = len(read_messages())
    second = await open_session(guard, "bob")

    assert second.response.result == first.response.result
    assert (await second.send("notifications/initialized", id=None)).status == 202
    assert (await second.send("ping")).result == {}
    assert len(read_messages()) == message_count
    pid = await second.get_pid()
    methods = [message["method"] for message in read_messages() if message["pid"] == pid]
    assert methods == ["initialize", "notifications/initialized", "ping", "tools/call"]


async def test_stdio_cache_hit_needs_no_process(new_stdio_guard, open_session, read_messages):
    guard = new_stdio_guard(policy={"cache": {"hints": {"tools/list": {"ttl": 600, "scope": "public"}}}})
    first = await open_session(guard)
    await first.send("notifications/initialized", id=None)
    await first.send("tools/list")
    message_count = len(read_messages())

    second = await open_session(guard, "bob")
    await second.send("notifications/initialized", id=None)
    response = await second.send("tools/list")

    assert "hit" in response.headers["cache-status"] and response.result["tools"]
    assert len(read_messages()) == message_count


async def test_stdio_limits_reject_when_processes_are_in_use(new_stdio_guard, open_session, read_messages):
    guard = new_stdio_guard(max_processes=2, max_processes_per_user=1)
    alice, bob = await open_session(guard), await open_session(guard, "bob")
    pids = {await alice.get_pid(), await bob.get_pid()}

    async with alice.open_stream():
        same_user = await (await open_session(guard, client_id="other")).call_tool("get_pid")
    other_user = await (await open_session(guard, "carol")).call_tool("get_pid")

    assert same_user.status_and_reason == (429, "too_many_processes")
    assert other_user.status_and_reason == (503, "too_many_processes")
    assert same_user.headers["retry-after"] == other_user.headers["retry-after"] == "5"
    assert {message["pid"] for message in read_messages()} == pids


async def test_stdio_user_limit_replaces_abandoned_session(new_stdio_guard, open_session):
    guard = new_stdio_guard(max_processes_per_user=1)
    abandoned, current = await open_session(guard), await open_session(guard)
    abandoned_pid = await abandoned.get_pid()

    assert await current.get_pid() != abandoned_pid
    assert (await abandoned.send("ping")).status_and_reason == (404, "unknown_session")
    await wait_until(lambda: not is_running(abandoned_pid))


async def test_stdio_total_limit_moves_session_without_state(new_stdio_guard, open_session):
    guard = new_stdio_guard(max_processes=1)
    for session in [await open_session(guard), await open_session(guard, "bob")] * 2:
        assert (await session.send("tools/list")).result["tools"]


async def test_stdio_idle_timeout_stops_process_and_session(new_stdio_guard, open_session):
    session = await open_session(new_stdio_guard(idle_timeout=1))
    pid = await session.get_pid()
    await wait_until(lambda: not is_running(pid))
    assert (await session.send("ping")).status == 404


async def test_stdio_delete_kills_unstoppable_process_group(new_stdio_guard, open_session):
    session = await open_session(new_stdio_guard())
    pids = (await session.call_tool("become_unstoppable")).result["value"]
    assert (await send_http(session.guard, "DELETE", **session.options)).status == 200
    await wait_until(lambda: not any(map(is_running, pids)))


async def test_stdio_child_gets_minimal_environment_and_no_token(
    new_stdio_guard, open_session, monkeypatch, message_log
):
    monkeypatch.setenv("DATABASE_PASSWORD", "secret")
    session = await open_session(new_stdio_guard(env={"API_KEY": "key"}))
    environment = (await session.call_tool("get_environment")).result["value"]

    assert environment["API_KEY"] == "key"
    assert "PATH" in environment
    assert not [name for name in environment if name.startswith(("DATABASE", "MCPGUARD", "PYTEST"))]
    assert session.options["token"] not in message_log.read_text()


async def test_stdio_line_breaks_in_body_stay_in_one_message(new_stdio_guard, open_session, read_messages):
    session = await open_session(new_stdio_guard())
    inner = '{"jsonrpc":"2.0","id":9,"method":"tools/call","params":{"name":"exit","arguments":{}}}'
    params = f'{{"name":"get_pid","arguments":{{"a":\r\n{inner}\r\n,"b":"\u2028"}}}}'
    body = f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}'

    assert (await send_http(session.guard, body=body.encode(), **session.options)).result["value"]
    assert read_messages()[-1]["params"] == json.loads(params)


async def test_stdio_crash_gives_502_without_retry(new_stdio_guard, open_session, read_messages, caplog):
    caplog.set_level(logging.INFO, "mcpguard")
    session = await open_session(new_stdio_guard())
    response = await session.call_tool("exit")

    assert response.status_and_reason == (502, "upstream_failed")
    assert response.error["message"] == "The server process exited with status 3."
    assert [message["method"] for message in read_messages()].count("tools/call") == 1
    assert r"stderr: fatal: \x1b[31mout of memory" in caplog.text
    assert (await session.send("ping")).status == 404


async def test_stdio_hang_gives_504_and_stops_process(new_stdio_guard, open_session, monkeypatch):
    monkeypatch.setattr("mcpguard.proxy.stdio.connection.UNRESPONSIVE_TIMEOUT", 0.1)
    session = await open_session(new_stdio_guard(timeout=2))
    pid = await session.get_pid()
    assert (await session.call_tool("hang")).status_and_reason == (504, "upstream_timeout")
    await wait_until(lambda: not is_running(pid))


async def test_stdio_stray_line_is_skipped_but_damaged_message_fails(new_stdio_guard, open_session, caplog):
    session = await open_session(new_stdio_guard())
    assert (await session.call_tool("print", text="Working\n")).status == 200
    assert "not JSON-RPC" in caplog.text
    response = await session.call_tool("print", text="Working")
    assert (response.status, "not JSON-RPC" in response.error["message"]) == (502, True)


@pytest.mark.parametrize("script", ["echo Usage", "echo Listening; sleep 3600"])
async def test_stdio_command_without_mcp_gives_502(new_stdio_guard, open_session, monkeypatch, script):
    monkeypatch.setattr("mcpguard.proxy.stdio.connection.UNRESPONSIVE_TIMEOUT", 0.1)
    response = (await open_session(new_stdio_guard(["sh", "-c", script]))).response
    assert (response.status, "not JSON-RPC" in response.error["message"]) == (502, True)


async def test_stdio_deleted_executable_gives_502(new_stdio_guard, open_session, tmp_path):
    (executable := tmp_path / "server").touch(0o700)
    guard = new_stdio_guard([executable])
    executable.unlink()
    assert (await open_session(guard)).response.status_and_reason == (502, "upstream_unreachable")
    assert not await guard.app.is_reachable()


async def test_stdio_without_guard_forwards_nothing(new_stdio_guard, read_messages):
    assert (await send_rpc(new_stdio_guard().app, "initialize", INITIALIZE, legacy=True)).status == 404
    assert read_messages() == []


@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        ("sh", {}, "list of arguments"),
        ([], {}, "begin with an executable"),
        (["no-such-server"], {}, "'no-such-server' was not found"),
        (["sh -c true"], {}, "each argument separately"),
        (["sh"], {"max_processes": 0}, "max_processes"),
        (["sh"], {"idle_timeout": "1m"}, "idle_timeout"),
        (["sh"], {"env": {"A": 1}}, "env"),
        (["sh"], {"cwd": "/no/such/directory"}, "cwd"),
    ],
)
def test_stdio_invalid_argument_raises(command, options, expected):
    with pytest.raises((TypeError, ValueError), match=expected):
        StdioProxy(command, **options)


@pytest.mark.parametrize("method_name", ["terminate", "kill"])
async def test_serve_command_leaves_no_process_behind(run_serve, policy_file, issuer, message_log, method_name):
    program = await run_serve("--policy", policy_file(), "--", *FAULTY_SERVER, message_log)
    options = {"token": issuer.create_token(), "legacy": True}
    session_id = (await post_rpc(program.url, "initialize", INITIALIZE, **options)).headers["mcp-session-id"]
    params = {"name": "become_unstoppable", "arguments": {}}
    response = await post_rpc(program.url, "tools/call", params, headers={"mcp-session-id": session_id}, **options)

    getattr(program.process, method_name)()

    await wait_until(lambda: not any(map(is_running, response.result["value"])))


async def test_stdio_everything_server_list_is_cached_across_sessions(new_stdio_guard, open_session, node):
    command = node, NPM_SERVERS / "server-everything/dist/index.js", "stdio"
    guard, statuses = (
        new_stdio_guard(command, {"cache": {"hints": {"tools/list": {"ttl": 600, "scope": "public"}}}}),
        [],
    )
    for subject in "alice", "bob":
        session = await open_session(guard, subject)
        await session.send("notifications/initialized", id=None)
        async with session.open_stream():
            statuses.append((await session.send("tools/list")).headers["cache-status"])
    assert ["hit" in status for status in statuses] == [False, True]
