"""A server on the TypeScript SDK behind `mcpguard serve --upstream`, called by that SDK's client."""

import json

import httpx2
import pytest

from tests.support.asgi import build_message
from tests.support.ports import reserve_port

READ = ["readResource", {"uri": "count://reads"}]


@pytest.fixture
async def url(run_serve, policy_file, typescript_server):
    port = reserve_port()
    url = f"http://127.0.0.1:{port}/mcp"
    policy = policy_file('public_paths = ["/status"]', resource=url)
    await run_serve("--upstream", typescript_server, "--policy", policy, port=port)
    return url


@pytest.mark.parametrize(("era", "version"), [("modern", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_upstream_receives_identity_but_not_token(url, issuer, typescript_client, era, version):
    calls = (
        ["listTools"],
        ["callTool", {"name": "add", "arguments": {"a": 2, "b": 3}}],
        ["callTool", {"name": "headers"}],
    )
    report = await typescript_client(url, *calls, era=era, token=issuer.create_token(aud=url))
    listed, added, echoed = report["results"]
    assert report["version"] == version
    assert [tool["name"] for tool in listed["tools"]] == ["add", "headers"]
    assert added["content"][0]["text"] == "5"
    headers = json.loads(echoed["content"][0]["text"])
    assert headers["mcpguard-subject"] == "alice" and "authorization" not in headers


async def test_private_results_are_cached_per_token(url, issuer, typescript_client):
    alice, bob = issuer.create_token(aud=url), issuer.create_token(aud=url, sub="bob")
    reports = [await typescript_client(url, READ, token=token) for token in (alice, alice, bob)]
    first, repeated, other = (report["results"][0]["contents"][0]["text"] for report in reports)
    assert first == repeated != other


async def test_mcp_request_on_public_path_is_rejected(url, typescript_server):
    """The TypeScript server handles MCP requests on every path."""
    body, headers = build_message("tools/call", {"name": "add", "arguments": {"a": 2, "b": 3}}, legacy=True)
    headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=headers) as client:
        direct, guarded = [
            await client.post(endpoint.replace("/mcp", "/status"), content=body)
            for endpoint in (typescript_server, url)
        ]
    assert (direct.status_code, guarded.status_code) == (200, 403)
