"""`mcpguard serve` in front of an app whose allowed hosts may not include the public host."""

import pytest
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import Response

from mcpguard import Guard
from mcpguard.cli.serve.host_rewrite import HostRewriter
from tests.support.asgi import send_http, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.serving import post_rpc

PUBLIC_HOST, ALLOWED_ORIGIN = "mcp.example.com", "https://app.example.com"
CALL = "tools/call", {"name": "order"}


@pytest.fixture
def create_guard(issuer):
    settings = {"resource": RESOURCE, "issuer": issuer.url, "origins": [ALLOWED_ORIGIN], "token_paths": ["/files"]}
    return lambda app: Guard(HostRewriter(app, RESOURCE, 8000), **settings)


@pytest.mark.parametrize(
    "security", [None, TransportSecuritySettings(allowed_hosts=[PUBLIC_HOST, f"{PUBLIC_HOST}:443"])]
)
async def test_host_rewriter_sdk_app_serves_only_public_host(create_guard, live_server, issuer, security):
    server, tool_calls, token = MCPServer("orders"), [], issuer.create_token()
    server.tool(name="order")(lambda: tool_calls.append(1))
    await live_server.serve(create_guard(server.streamable_http_app(transport_security=security)))

    async def fetch_status(**headers):
        return (await post_rpc(live_server.url, *CALL, token=token, headers=headers)).status

    assert await fetch_status(host="rebound.example.com") == 421
    assert [
        await fetch_status(host=host, origin=ALLOWED_ORIGIN)
        for host in (PUBLIC_HOST, PUBLIC_HOST, f"{PUBLIC_HOST}:443")
    ] == [200] * 3
    assert await fetch_status(host="rebound.example.com") == 421
    assert await fetch_status(host=PUBLIC_HOST, origin="https://disallowed.example.com") == 403
    assert len(tool_calls) == 3

    response = await post_rpc(live_server.url, *CALL, path="/mcp/", token=token, headers={"host": PUBLIC_HOST})
    assert (response.status, len(tool_calls)) == (200, 4)


async def test_host_rewriter_app_accepting_public_host_is_never_rewritten(create_guard, app, issuer):
    guard = create_guard(app)
    await send_rpc(guard, *CALL, token=issuer.create_token())
    app.handler = lambda call: Response(status_code=421)
    assert (await send_rpc(guard, *CALL, token=issuer.create_token())).status == 421
    assert [call.headers["host"] for call in app.calls] == [PUBLIC_HOST, PUBLIC_HOST]


async def test_host_rewriter_selects_host_only_after_success(create_guard, app, issuer):
    guard, statuses = create_guard(app), iter([404, 421, 421, 421, 200, 200, 200])
    app.handler = lambda call: Response(status_code=next(statuses))
    assert [(await send_rpc(guard, *CALL, token=issuer.create_token())).status for _ in range(4)] == [
        404,
        421,
        200,
        200,
    ]
    local_host = "localhost:8000"
    assert [call.headers["host"] for call in app.calls] == [
        PUBLIC_HOST,
        PUBLIC_HOST,
        local_host,
        PUBLIC_HOST,
        local_host,
        local_host,
    ]

    await send_http(guard, "GET", "/files", token=issuer.create_token(), headers={"origin": ALLOWED_ORIGIN})
    assert (app.calls[-1].headers["host"], app.calls[-1].headers["origin"]) == (PUBLIC_HOST, ALLOWED_ORIGIN)
