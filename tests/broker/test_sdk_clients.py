"""The Python SDK, both TypeScript SDKs and Inspector, logging in at `oidc-provider` through the broker."""

import asyncio
import functools
import json
import os
import re
from contextlib import asynccontextmanager, suppress

import pytest
from mcp.client.oauth import BrowserAuth
from starlette.applications import Starlette

from tests.broker.fakes import Client, get_oauth_error, parse_success_response
from tests.interop.calls import build_modern_request, connect
from tests.support.node import INTEROP
from tests.support.ports import reserve_port

INSPECTOR = INTEROP / "node_modules/@modelcontextprotocol/inspector/clients/launcher/build/index.js"


@pytest.fixture
def python_sdk(user):
    async def open_url(start):
        await user.browser.get(await user.complete_login(start))

    @asynccontextmanager
    async def open_session(url):
        async with connect(url, BrowserAuth("Python", open_url=open_url)) as client:

            async def call_tool(tool):
                return (await client.call_tool(tool)).content[0].text

            yield call_tool

    return open_session


@pytest.fixture
def typescript_sdk(user, node):
    @asynccontextmanager
    async def open_session(url, script="oauth-client.mjs"):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(node, INTEROP / script, url, **pipes)

        async def call_tool(line):
            process.stdin.write(f"{line}\n".encode())
            output = json.loads(await process.stdout.readline())
            return output.get("result") or await call_tool(await user.complete_login(output["visit"]))

        try:
            yield call_tool
        finally:
            process.stdin.close()
            await process.wait()

    return open_session


@pytest.fixture
def typescript_sdk_v1(typescript_sdk):
    return functools.partial(typescript_sdk, script="oauth-client-v1.mjs")


@pytest.fixture(params=["python_sdk", "typescript_sdk", "typescript_sdk_v1"])
def sdk(request, python_sdk, typescript_sdk, typescript_sdk_v1):
    return request.getfixturevalue(request.param)


@pytest.fixture
def inspector(user, node, tmp_path):
    """`await inspector(url, tool)` runs the Inspector CLI on a terminal, and returns the tool result."""
    env = {
        "HOME": str(tmp_path),
        "NO_COLOR": "1",
        "MCP_AUTO_OPEN_ENABLED": "false",
        "MCP_INSPECTOR_SECRET_STORE": "file",
        "MCP_OAUTH_CALLBACK_URL": f"http://127.0.0.1:{reserve_port()}/callback",
    }

    async def call_tool(url, tool):
        controller, terminal = os.openpty()
        arguments = "--cli", url, "--transport", "http", "--method", "tools/call", "--tool-name", tool
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(node, INSPECTOR, *arguments, stdin=terminal, env=env, **pipes)
        os.write(controller, b"y\n")  # The response to the step-up prompt.
        messages = ""
        try:
            async for line in process.stderr:
                messages += line.decode()
                if match := re.search(r"navigate to: (\S+)", line.decode()):
                    await user.browser.get(await user.complete_login(match[1]))
            output = await process.stdout.read()
            assert output, messages
            return json.loads(output)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            os.close(controller)
            os.close(terminal)

    return call_tool


async def test_inspector_logs_in_and_steps_up(inspector, url, user):
    for tool, scopes, login_count in (
        ("read", "mcp", 1),
        ("write", "files:write mcp", 2),
        ("write", "files:write mcp", 2),
    ):
        result = await inspector(url, tool)
        assert (result["content"][0]["text"], user.login_count) == (f"alice@example.com {scopes}", login_count)


async def test_inspector_scope_never_granted_reports_tool_error(inspector, url, upstream, user):
    upstream.log_in_as("bob")
    result = await inspector(url, "write")
    assert result["isError"] and "not granted the scopes: files:write" in result["content"][0]["text"]
    assert user.login_count == 1


async def test_sdk_scope_never_granted_reports_tool_error(sdk, url, upstream, user):
    upstream.log_in_as("bob")
    async with sdk(f"{url}?toolset=docs") as call_tool:
        for _ in range(2):
            assert "not granted the scopes: files:write" in await call_tool("write")
    assert user.login_count == 1


async def test_sdk_logs_in_steps_up_and_refreshes(sdk, url, upstream, user, clock):
    async with sdk(url) as call_tool:
        assert (await call_tool("read"), user.login_count) == ("alice@example.com mcp", 1)
        assert (await call_tool("write"), user.login_count) == ("alice@example.com files:write mcp", 2)
        clock.shift(700)
        assert (await call_tool("write"), user.login_count) == ("alice@example.com files:write mcp", 2)
    grants = [request["params"]["grant_type"] for request in upstream.get_requests()]
    assert grants == ["authorization_code", "authorization_code", "refresh_token"]


async def test_sdk_discovers_broker_at_host_root(sdk, live_server, create_brokered_guard):
    await live_server.serve(create_brokered_guard(live_server.url, "/"))
    async with sdk(live_server.url) as call_tool:
        assert await call_tool("read") == "alice@example.com mcp"


async def test_sdk_discovers_broker_under_starlette_mount(sdk, live_server, create_brokered_guard):
    guard = create_brokered_guard(f"{live_server.url}/files/mcp")
    api = Starlette(lifespan=lambda _: guard.app.router.lifespan_context(guard.app))
    api.mount("/files", guard)
    await live_server.serve(api)
    async with sdk(guard.policy.resource) as call_tool:
        assert await call_tool("read") == "alice@example.com mcp"


async def test_refresh_of_disabled_user_is_rejected(url, upstream, user):
    client = await Client(user.browser, url).register()
    tokens = parse_success_response(
        await client.refresh(parse_success_response(await client.refresh(await client.login())))
    )
    upstream.disable("alice")
    assert get_oauth_error(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_mounted_brokers_share_no_consent_or_tokens(live_server, create_brokered_guard, user, python_sdk):
    api, urls = Starlette(), [f"{live_server.url}/{name}/mcp" for name in ("orders", "files")]
    for name, url in zip(("orders", "files"), urls, strict=True):
        create_brokered_guard(url).mount(api, f"/{name}")
    await live_server.serve(api)
    for url in urls:
        metadata = await user.browser.get(
            url.replace(live_server.url, f"{live_server.url}/.well-known/oauth-authorization-server")
        )
        assert metadata.json()["issuer"] == url
        async with python_sdk(url) as call_tool:
            assert await call_tool("read") == "alice@example.com mcp"

    orders = await Client(user.browser, urls[0]).register()
    files = Client(user.browser, urls[1], orders.id)
    tokens = await orders.login()
    assert (await files.request_authorization()).status_code == 200
    await files.login()
    assert (await orders.request_authorization()).status_code == 303
    assert (
        await user.browser.post(urls[1], **build_modern_request("tools/list", tokens["access_token"]))
    ).status_code == 401
    assert get_oauth_error(await files.refresh(tokens)) == (400, "invalid_grant")


async def test_sdk_requests_scopes_of_hidden_tools_at_first_login(sdk, live_server, create_brokered_guard, user):
    url, rules = f"{live_server.url}/mcp", [{"tools": ["write"], "scopes": ["files:write"]}]
    await live_server.serve(create_brokered_guard(url, rules=rules, unmatched="deny"))
    async with sdk(url) as call_tool:
        assert (await call_tool("write"), user.login_count) == ("alice@example.com files:write mcp", 1)
