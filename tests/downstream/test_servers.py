"""Downstream tokens with real MCP servers, oidc-provider, and an API that validates the audience."""

import runpy

import httpx2
import jwt
import pytest
from fastmcp import FastMCP
from mcp.server import MCPServer
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from mcpguard import DownstreamUnavailable, Guard, get_downstream_token
from mcpguard.testing import sandbox
from tests.interop.calls import RecordingAuth, connect
from tests.support.programs import ROOT

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"


@pytest.fixture
async def orders_api(new_live_server, oidc):
    server = new_live_server()
    async with httpx2.AsyncClient() as http:
        key = jwt.PyJWK((await http.get(f"{oidc.url}/jwks")).json()["keys"][0])

    async def list_orders(scope, receive, send):
        token = Request(scope).headers["authorization"].removeprefix("Bearer ")
        try:
            claims = jwt.decode(token, key, ["RS256"], audience=server.url, issuer=oidc.url)
            response = PlainTextResponse(f"{claims['scope']} for {claims['sub']}")
        except jwt.InvalidAudienceError:
            response = PlainTextResponse("wrong audience", 401)
        await response(scope, receive, send)

    return await server.serve(list_orders, lifespan="off")


@pytest.fixture
async def example_url(new_live_server, oidc, orders_api, tmp_path, monkeypatch):
    """Serve examples/downstream_api.py with its URLs replaced."""
    server = new_live_server()
    oidc.add_client("orders-mcp", secret="orders secret", grant_types=[EXCHANGE], response_types=[], redirect_uris=[])
    monkeypatch.setenv("ORDERS_SECRET", "orders secret")
    for name in "examples/downstream_api.py", "policies/downstream.toml":
        text = (ROOT / name).read_text().replace("https://id.example.com", oidc.url)
        text = text.replace("https://api.example.com", orders_api.url).replace("https://mcp.example.com", server.url)
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text.replace("mcp.example.com", "127.0.0.1:*"))
    await server.serve(runpy.run_path(str(tmp_path / "examples/downstream_api.py"))["app"])
    return f"{server.url}/mcp"


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_example_calls_api_as_each_user(example_url, orders_api, oidc, era):
    for account in "alice", "bob":
        token = oidc.obtain_token(example_url, account=account)
        async with connect(example_url, RecordingAuth(token), era=era) as client:
            for _ in range(2):
                assert (await client.call_tool("list_orders")).content[0].text == f"orders:read for {account}"
    assert [request["params"]["grant_type"] for request in oidc.get_requests()].count(EXCHANGE) == 2
    async with httpx2.AsyncClient() as http:
        assert (await http.get(orders_api.url, headers={"authorization": f"Bearer {token}"})).status_code == 401


async def test_denied_exchange_is_tool_error_without_challenge(example_url, oidc):
    auth = RecordingAuth(oidc.obtain_token(example_url))
    oidc.disable("alice")
    async with connect(example_url, auth) as client:
        result = await client.call_tool("list_orders")
    assert result.is_error and "The issuer denied this user a token for 'orders'" in result.content[0].text
    assert {response.status_code for response in auth.responses} == {200}


@pytest.mark.parametrize("framework", ["mcp", "fastmcp"])
async def test_sandbox_fakes_tokens_and_errors(framework, monkeypatch):
    async def show_token() -> str:
        return await get_downstream_token("orders")

    monkeypatch.setenv("ORDERS_SECRET", "unused")
    server = MCPServer("orders") if framework == "mcp" else FastMCP("orders", mask_error_details=True)
    server.tool(name="list_orders")(show_token)
    app = server.streamable_http_app(host="mcp.example.com") if framework == "mcp" else server.http_app()
    async with (
        sandbox(Guard(app, ROOT / "policies/downstream.toml")) as environment,
        environment.client(environment.token(sub="alice")) as client,
    ):
        assert (await client.call_tool("list_orders")).content[0].text == "orders-token-for-alice"
        environment.downstream_tokens["orders"] = "custom"
        assert (await client.call_tool("list_orders")).content[0].text == "custom"
        environment.downstream_tokens["orders"] = DownstreamUnavailable("Try again later.")
        result = await client.call_tool("list_orders")
        assert result.is_error and result.content[0].text.endswith("Try again later.")
