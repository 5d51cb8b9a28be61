import asyncio
from contextlib import asynccontextmanager

import pytest
from fastmcp import FastMCP
from mcp.server import MCPServer
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from mcpguard import Guard, PolicyError
from mcpguard.asgi.lifespan import run_lifespan
from tests.support.asgi import RecordedResponse, send_http, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until


@pytest.fixture
def guard(new_guard):
    return new_guard(public_paths=["/healthz", "/static/*", "/*.png"], token_paths=["/files/*"])


async def test_public_path_is_forwarded_unchecked(guard, app):
    assert (await send_http(guard, "PUT", "/static/a/b", body=b"bytes", headers={"origin": "null"})).status == 200
    assert (app.calls[0].body, app.calls[0].principal) == (b"bytes", None)


@pytest.mark.parametrize(
    "path",
    [
        "/healthz/",
        "/HEALTHZ",
        "/healthz\n",
        "/static/../mcp",
        "/static/%2e%2e/mcp",
        "/static/..;/mcp",
        "/static/.\t./mcp",
        "/mcp?.png",
        "/mcp#.png",
        "/static/..\\mcp",
    ],
)
async def test_public_path_lookalike_requires_token(guard, app, path):
    assert (await send_rpc(guard, "ping", path=path)).status == 401
    assert not app.calls


async def test_token_path_requires_token_and_is_not_parsed(guard, app, issuer):
    assert (await send_http(guard, "PUT", "/files/a", body=b"bytes")).status == 401
    assert (await send_http(guard, "PUT", "/files/../mcp", body=b"bytes", token=issuer.create_token())).status == 405
    assert not app.calls
    assert (await send_http(guard, "PUT", "/files/a", body=b"bytes", token=issuer.create_token())).status == 200
    assert (app.calls[0].body, app.calls[0].principal.subject) == (b"bytes", "alice")


async def test_public_path_under_mount_excludes_endpoint(new_guard, app):
    guard = new_guard(resource="https://mcp.example.com/orders", public_paths=["/"])
    assert (await send_rpc(guard, "ping", path="/orders/", root_path="/orders")).status == 401
    assert not app.calls


@pytest.mark.parametrize("key", ["public_paths", "token_paths"])
async def test_bypass_paths_exclude_endpoint_with_trailing_slash(new_guard, app, issuer, key):
    guard, token = new_guard(resource="https://mcp.example.com/orders/mcp", **{key: ["/mcp/*"]}), None
    if key == "token_paths":
        token = issuer.create_token(aud=guard.policy.resource)
    reply = await send_http(guard, path="/mcp/", body=b"[]", token=token)
    assert reply.status_and_reason == ((400, "invalid_message") if token else (401, "missing_token"))
    assert not app.calls
    assert (await send_http(guard, "GET", "/mcp/logo", token=token)).status == 200


async def test_uninspected_response_is_streamed(new_guard, app, issuer):
    guard, reply = new_guard(bind=[]), RecordedResponse()

    async def generate_chunks():
        yield b'{"jsonrpc":"2.0",'
        await wait_until(lambda: reply.chunks)
        yield b'"id":1,"result":{}}'

    app.handler = lambda call: StreamingResponse(generate_chunks(), media_type="application/json")
    await send_rpc(guard, "prompts/get", {"name": "a"}, token=issuer.create_token(), reply=reply)
    assert reply.result == {}


def create_app_with_lifespan(name, log, routes=()):
    @asynccontextmanager
    async def lifespan(app):
        log.append(f"{name} up")
        yield {name: True}
        log.append(f"{name} down")

    return Starlette(routes=routes, lifespan=lifespan)


async def test_mount_runs_both_lifespans_while_issuer_is_down(issuer):
    log, issuer.down = [], True
    api = create_app_with_lifespan("api", log, [Route("/.well-known/{rest:path}", PlainTextResponse("caught"))])
    Guard(create_app_with_lifespan("mcp", log), resource="https://example.com/orders/mcp", issuer=issuer.url).mount(
        api, "/orders"
    )
    async with run_lifespan(api) as state:
        assert state == {"api": True, "mcp": True}
        metadata = await send_http(api, "GET", "/.well-known/oauth-protected-resource/orders/mcp")
        assert metadata.messages[0]["resource"] == "https://example.com/orders/mcp"
        assert (await send_rpc(api, "ping", path="/orders/mcp")).status == 401
    assert log == ["api up", "mcp up", "mcp down", "api down"]


async def test_mount_startup_failure_stops_host(issuer):
    @asynccontextmanager
    async def fail_startup(app):
        await asyncio.sleep(0)
        raise OSError("no database")
        yield

    api = Starlette()
    Guard(Starlette(lifespan=fail_startup), resource=RESOURCE, issuer=issuer.url).mount(api, "")
    with pytest.raises(RuntimeError, match="no database"):
        async with run_lifespan(api):
            pass


async def test_reload_reauthorizes_known_tokens_while_issuer_is_down(guard, issuer):
    token = issuer.create_token()
    assert (await send_rpc(guard, "ping", token=token)).status == 200
    issuer.down = True
    await guard.reload(guard.policy.replace(scopes=["admin"]))
    assert (await send_rpc(guard, "ping", token=token)).status == 403
    assert (await send_rpc(guard, "ping", token=issuer.create_token(scope="admin"))).status == 200


@pytest.mark.parametrize(
    "change", [{"resource": "https://other.example.com"}, {"cache": {"max_size": 0}}, {"issuers": []}]
)
async def test_reload_failure_keeps_old_policy(guard, issuer, change):
    with pytest.raises(PolicyError):
        await guard.reload(guard.policy.replace(scopes=["admin"], **change))
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == 200


async def test_reload_keeps_cache_unless_cache_settings_change(guard, app, issuer):
    app.handler, token = lambda call: {"ttlMs": 60_000}, issuer.create_token()
    counts = []
    for change in {}, {"scopes": ["mcp"]}, {"cache": {"max_ttl": 0}}, {}:
        await guard.reload(guard.policy.replace(**change))
        await send_rpc(guard, "tools/list", token=token)
        counts.append(len(app.calls))
    assert counts == [1, 1, 2, 3]


async def test_shutdown_closes_store_after_app(issuer, monkeypatch):
    async def close(store):
        log.append("store closed")

    log = []
    monkeypatch.setattr("mcpguard.stores.MemoryStore.aclose", close)
    async with run_lifespan(Guard(create_app_with_lifespan("mcp", log), resource=RESOURCE, issuer=issuer.url)):
        pass
    assert log == ["mcp up", "mcp down", "store closed"]


@pytest.mark.parametrize(("server_class", "method"), [(MCPServer, "streamable_http_app"), (FastMCP, "http_app")])
def test_guard_rejects_server_object_or_uncalled_method(server_class, method):
    server = server_class("orders")
    for invalid_app in server, getattr(server, method):
        with pytest.raises(TypeError, match=f"server.{method}"):
            Guard(invalid_app, resource=RESOURCE, issuer="https://id.example.com")


async def test_guard_suggests_argument_for_typo(new_guard):
    with pytest.raises(PolicyError, match="Did you mean 'audiences'"):
        new_guard(audience="api://orders")


@pytest.mark.parametrize("rest", ["%2e%2e/admin", "..;/admin", "..\\admin", "..\t/admin", "a\x00"])
async def test_public_path_with_traversal_requires_token(new_guard, app, rest):
    reply = await send_http(new_guard(public_paths=["/open/*"]), "GET", f"/open/{rest}")
    assert reply.status_and_reason == (401, "missing_token") and not app.calls
