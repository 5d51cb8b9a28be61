"""The snippets that create or guard a server in Python."""

import json
import logging
from pathlib import Path

import pytest
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import InputRequiredResult

from mcpguard import Guard
from mcpguard.testing import serving
from tests.docs.snippets import use_snippets
from tests.interop.calls import RecordingAuth, connect
from tests.support.asgi import CAPABILITIES_KEY, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.programs import find_program
from tests.support.serving import post_rpc

pytestmark = pytest.mark.usefixtures("user_environment")

PUBLIC_HEADERS = {"host": "mcp.example.com"}


@pytest.fixture
def serve_guarded(live_server, issuer):
    """Serves an app behind a guard, and returns a function that connects as the given subject."""

    async def serve(app):
        url = f"{live_server.url}/mcp"
        await live_server.serve(Guard(app, resource=url, issuer=issuer.url))
        return lambda name: connect(url, RecordingAuth(issuer.create_token(sub=name, aud=url)))

    return serve


async def call_tool(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


@use_snippets("README", code="app = Guard(")
async def test_readme_server_authenticates_and_caches(code, run_python, live_server, issuer):
    await live_server.serve(run_python(code.get_text({"https://id.example.com": issuer.url}))["app"])
    assert (await post_rpc(live_server.url, "tools/list", headers=PUBLIC_HEADERS)).status == 401
    auth = RecordingAuth(issuer.create_token(sub="alice"))
    async with connect(f"{live_server.url}/mcp", auth, http={"headers": PUBLIC_HEADERS}) as client:
        assert await call_tool(client, "whoami") == "alice"
        assert await client.list_tools() and await client.list_tools() and auth.was_hit


@use_snippets("wrapping", code="allowed_hosts")
async def test_wrapping_snippet_requires_token_and_scope(code, run_python, live_server, issuer):
    await live_server.serve(run_python(code.get_text({"https://id.example.com": issuer.url}))["app"])
    for token, status in (None, 401), (issuer.create_token(scope="other"), 403), (issuer.create_token(), 200):
        assert (await post_rpc(live_server.url, "tools/list", token=token, headers=PUBLIC_HEADERS)).status == status


@use_snippets("cache", sdk="CacheHint(", fastmcp="FastMCP(")
async def test_cache_hint_snippets_enable_caching(sdk, fastmcp, run_python, issuer):
    for app in (
        run_python(sdk.get_text())["server"].streamable_http_app(),
        run_python(fastmcp.get_text())["server"].http_app(),
    ):
        token = issuer.create_token()
        async with serving(Guard(app, resource=RESOURCE, issuer=issuer.url)) as url:
            miss, hit = [await post_rpc(url, "tools/list", token=token) for _ in range(2)]
        assert miss.result["ttlMs"] == 60_000
        assert "hit" in hit.headers["cache-status"].split("; ")


@use_snippets("binding", code="seal_handle(")
async def test_handle_snippet_rejects_other_user(code, run_python, serve_guarded, with_secret):
    namespace, server = run_python(code.get_text()), MCPServer("shop")
    server.tool()(namespace["create_basket"])
    server.tool()(namespace["basket_number"])
    connect_as = await serve_guarded(server.streamable_http_app())
    async with connect_as("alice") as alice, connect_as("bob") as bob:
        basket = await call_tool(alice, "create_basket")
        assert await call_tool(alice, "basket_number", basket_id=basket) == "4711"
        rejected = await bob.call_tool("basket_number", {"basket_id": basket})
        assert rejected.is_error and "basket" in rejected.content[0].text.partition(": ")[2]


@use_snippets("deployment", code="Proxy(")
async def test_proxy_snippet_forwards_claims(code, run_python, app, new_live_server, issuer):
    upstream = await new_live_server().serve(app, lifespan="off")
    replacements = {"http://127.0.0.1:3000": upstream.url, "https://id.example.com": issuer.url}
    live_server = await new_live_server().serve(run_python(code.get_text(replacements))["app"])
    assert (await post_rpc(live_server.url, "tools/call", {"name": "search"})).status == 401
    assert (
        await post_rpc(live_server.url, "tools/call", {"name": "search"}, token=issuer.create_token(email="a@b"))
    ).status == 200
    [call] = [call for call in app.calls if call.method == "tools/call"]
    assert json.loads(call.headers["mcpguard-claims"]) == {"email": "a@b"}


@use_snippets("deployment", code="RequestStateSecurity(")
async def test_request_state_snippet_works_across_replicas(code, run_python):
    def order(context: Context) -> str | InputRequiredResult:
        return context.request_state or InputRequiredResult(request_state="half done")

    async def call(key, **params):
        replica = build(key * 32)
        replica.tool()(order)
        async with serving(replica.streamable_http_app()) as url:
            return await post_rpc(url, "tools/call", {"name": "order"} | params)

    build = run_python(code.get_text())["build"]
    state = (await call("a")).result["requestState"]
    assert (await call("a", requestState=state)).result["content"][0]["text"] == "half done"
    assert (await call("b", requestState=state)).error["code"] == -32602


@use_snippets("testing", code="sandbox(guard)")
def test_sandbox_snippet_passes_its_assertions(code, run_python):
    """The snippet has its own assertions, and `run_python` verifies that its functions are called."""
    assert isinstance(run_python(code.get_text())["guard"], Guard)


@pytest.fixture
def audit_logger(monkeypatch):
    """Restore the audit logger after a snippet has configured it."""
    logger = logging.getLogger("mcpguard.audit")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    yield
    for handler in logger.handlers:
        handler.close()


@use_snippets("observability", policy="telemetry = true", code="FileHandler", documented='"duration_ms"', query="jq ")
async def test_audit_snippets_match_actual_records(
    policy, code, documented, query, run_python, run_shell, app, issuer, audit_logger
):
    find_program("jq")
    replacements = {"https://id.example.com": issuer.url}
    Path("policy.toml").write_text(policy.get_text(replacements))
    run_python(code.get_text())
    guard = Guard(app, "policy.toml")

    def search(agent, **options):
        identity = {"token": issuer.create_token(), "headers": {"user-agent": agent}, "client": ("203.0.113.7", 1)}
        return send_rpc(guard, "tools/call", {"name": "search"}, **identity, **options)

    await search("editor/2.1")
    record, expected = json.loads(Path("audit.jsonl").read_text()), json.loads(documented.get_text(replacements))
    times = {name: record[name] for name in ("time", "duration_ms")}
    assert list(record.items()) == list((expected | times).items())

    await search("old/1", legacy=True)
    await search("old/1", legacy=True)
    await search("rooted/1", meta={CAPABILITIES_KEY: {"roots": {}}})
    await send_rpc(guard, "tools/list")
    assert [line.split() for line in (await run_shell(query.get_text())).splitlines()] == [
        ["2", '{"client":"app","agent":"old/1","protocol_version":"2025-11-25","deprecated":[]}'],
        ["1", '{"client":"app","agent":"rooted/1","protocol_version":"2026-07-28","deprecated":["roots"]}'],
    ]
