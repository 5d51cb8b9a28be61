import pytest
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import RedirectResponse

from mcpguard import Guard
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE


@pytest.mark.parametrize("app_path", ["/mcp", "/mcp/"])
async def test_guard_serves_both_spellings_without_redirect(live_server, issuer, app_path):
    server, calls = MCPServer("orders"), []
    server.tool(name="add")(lambda: calls.append(None))
    security = TransportSecuritySettings(allowed_hosts=["mcp.example.com"])
    app = server.streamable_http_app(streamable_http_path=app_path, transport_security=security)
    guard = Guard(app, resource=RESOURCE, issuer=issuer.url)
    await live_server.serve(guard)

    for path in ["/mcp", "/mcp/"] * 2:
        response = await send_rpc(guard, "tools/call", {"name": "add"}, path=path, token=issuer.create_token())
        assert response.status == 200
    assert len(calls) == 4


async def test_guard_forwards_redirect_to_other_path(guard, app, issuer):
    app.handler = lambda call: RedirectResponse("/admin")
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == 307
    assert len(app.calls) == 1
