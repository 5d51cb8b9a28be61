import pytest
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette

from mcpguard import Guard, current_principal
from mcpguard.testing import sandbox
from tests.properties.principals import ApiKeyVerifier
from tests.support.asgi import send_rpc
from tests.support.ports import reserve_port


def create_guard(**settings):
    server = MCPServer("orders")

    @server.tool()
    def whoami() -> str:
        principal = current_principal()
        return f"{principal.issuer} {principal.subject} {principal.claims.get('team')}"

    app = server.streamable_http_app(transport_security=TransportSecuritySettings(allowed_hosts=["mcp.example.com"]))
    defaults = {"resource": "https://mcp.example.com/mcp", "issuer": "https://id.example.com/", "scopes": ["mcp"]}
    return Guard(app, **defaults | settings)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_sandbox_client_connects_with_custom_claims(mode):
    async with sandbox(create_guard()) as box, box.client(box.token(sub="bo", team="red"), mode=mode) as client:
        assert (await client.call_tool("whoami")).content[0].text == "https://id.example.com/ bo red"


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"aud": "https://other.example.com/mcp"}, "wrong_audience"),
        ({"scope": None}, "insufficient_scope"),
        ({"exp": 1}, "token_expired"),
    ],
)
async def test_sandbox_enforces_policy(claims, reason):
    async with sandbox(create_guard()) as box, box.http(box.token(**claims)) as http:
        assert (await http.post("/mcp", json={})).json()["error"]["data"]["reason"] == reason


async def test_sandbox_client_without_token_is_rejected():
    async with sandbox(create_guard()) as box:
        with pytest.RaisesGroup(pytest.RaisesExc(MCPError, match="needs an access token"), flatten_subgroups=True):
            async with box.client():
                pass


async def test_sandbox_replaces_every_issuer_and_store():
    second = {"url": "https://second.example.com", "jwks_url": "https://keys.example.com/"}
    guard = create_guard(issuers=[second], store="redis://cache.example.com")
    async with sandbox(guard) as box, box.client(box.token(iss=second["url"])) as client:
        assert (await client.call_tool("whoami")).content[0].text.startswith(second["url"])


async def test_sandbox_serves_mounted_guard():
    guard, api = create_guard(resource="https://mcp.example.com/orders/mcp"), Starlette()
    guard.mount(api, "/orders")
    async with sandbox(guard, api) as box, box.client(box.token()) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["whoami"]


async def test_sandbox_token_is_rejected_after_exit(issuer):
    guard = create_guard(issuer=issuer.url)
    async with sandbox(guard) as box, box.client(token := box.token()):
        assert issuer.requests == []
    assert (await send_rpc(guard, "tools/list", token=token)).status == 401


async def test_sandbox_raises_if_app_fails_to_start():
    guard = create_guard()
    async with sandbox(guard):
        pass
    with pytest.raises(RuntimeError, match="starts only once"):
        async with sandbox(guard):
            pass


async def test_sandbox_misuse_raises_descriptive_errors():
    with pytest.raises(TypeError, match="guard must be a Guard, got Starlette"):
        async with sandbox(Starlette()):
            pass
    async with sandbox(Guard(Starlette(), resource="https://mcp.example.com/mcp", verifiers=[ApiKeyVerifier()])) as box:
        with pytest.raises(ValueError, match="has no issuers"):
            box.token()


async def test_reload_in_sandbox_keeps_mock_issuer():
    guard = create_guard()
    unreachable_issuer = {"url": "https://id.example.com/", "jwks_url": f"http://127.0.0.1:{reserve_port()}/keys"}
    async with sandbox(guard) as box:
        await guard.reload(guard.policy.replace(issuers=[unreachable_issuer]))
        async with box.client(box.token(sub="bo")) as client:
            assert " bo " in (await client.call_tool("whoami")).content[0].text
