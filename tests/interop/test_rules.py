"""Rules between the real SDKs' servers and clients."""

import asyncio

import anyio
import httpx2
import pytest
from fastmcp import FastMCP
from mcp import Client, MCPError
from mcp.client.oauth import BearerAuth, BrowserAuth, RegisteredClient, ServerSettings
from mcp.client.sse import sse_client
from mcp.server import MCPServer

from mcpguard import Guard, current_principal
from tests.support.asgi import build_message
from tests.support.ports import reserve_port

RULES = [
    {"tools": ["status"], "anonymous": True},
    {"tools": ["read"], "scopes": ["files:read"]},
    {"tools": ["delete"], "scopes": ["files:write"], "when": "args.force != true", "visible": True},
]
parametrize_era = pytest.mark.parametrize("era", ["auto", "legacy"])


def add_handlers(server, deleted):
    @server.tool()
    def status() -> str:
        return "up"

    @server.tool()
    def read() -> str:
        return "text"

    @server.tool()
    def delete(force: bool) -> str:
        deleted.append(force)
        return current_principal().subject

    @server.resource("users://{number}/mail")
    def mail(number: int) -> str:
        return f"mail of {number}"

    return server


@pytest.fixture
def deleted():
    return []


@pytest.fixture(params=["mcp", "fastmcp"])
def mcp_app(request, deleted):
    if request.param == "mcp":
        return add_handlers(MCPServer("files"), deleted).streamable_http_app()
    return add_handlers(FastMCP("files"), deleted).http_app()


@pytest.fixture
async def browser(live_server, oidc):
    """Browser auth with a pre-registered client. Re-registering for more scopes would change the client id.

    A session is bound to the client id, so the new client could not continue it.
    """
    visits, redirect_uri = [], f"http://127.0.0.1:{reserve_port()}/callback"
    oidc.add_client("desktop", redirect_uris=[redirect_uri])
    client = RegisteredClient(client_id="desktop", issuer=oidc.url)
    settings = ServerSettings(client=client, redirect_uri=redirect_uri, allow_fixed_redirect_uri=True)

    def browse(address):
        with httpx2.Client(follow_redirects=True) as client:
            client.get(address).raise_for_status()

    async def open_url(address):
        visits.append(asyncio.create_task(anyio.to_thread.run_sync(browse, address)))

    yield BrowserAuth("tests", open_url=open_url, server_settings={f"{live_server.url}/mcp": settings})
    await asyncio.gather(*visits)


async def list_tool_names(client):
    return sorted(tool.name for tool in (await client.list_tools()).tools)


def get_granted_scopes(oidc):
    return [set(request["response"]["scope"].split()) for request in oidc.get_requests("token")]


@parametrize_era
async def test_sdk_client_steps_up_for_missing_scope(live_server, mcp_app, oidc, browser, era):
    url = f"{live_server.url}/mcp"
    await live_server.serve(
        Guard(mcp_app, resource=url, issuer=oidc.url, scopes=["mcp"], rules=RULES[1:], unmatched="deny")
    )
    async with Client(url, auth=browser, mode=era) as client:
        assert await list_tool_names(client) == ["delete", "read"]
        assert (await client.call_tool("delete", {"force": False})).content[0].text == "alice"
    assert get_granted_scopes(oidc) == [{"mcp", "files:read"}, {"mcp", "files:read", "files:write"}]


@parametrize_era
async def test_anonymous_client_continues_after_login(live_server, mcp_app, oidc, browser, era):
    url = f"{live_server.url}/mcp"
    await live_server.serve(
        Guard(mcp_app, resource=url, issuer=oidc.url, scopes=["mcp"], rules=RULES, unmatched="deny")
    )
    async with Client(url, auth=browser, mode=era) as client:
        assert await list_tool_names(client) == ["delete", "status"]
        assert (await client.call_tool("status")).content[0].text == "up"
        assert not get_granted_scopes(oidc)
        if era == "auto":
            assert (await client.call_tool("read")).content[0].text == "text"
        else:
            with pytest.raises(MCPError, match=r"(?i)session"):
                await client.call_tool("read")
    async with Client(url, auth=browser, mode=era) as client:
        assert (await client.call_tool("read")).content[0].text == "text"
    assert get_granted_scopes(oidc) == [{"mcp", "files:read"}]


@parametrize_era
async def test_coercible_argument_does_not_reach_app(live_server, mcp_app, issuer, deleted, era):
    url = f"{live_server.url}/mcp"
    await live_server.serve(Guard(mcp_app, resource=url, issuer=issuer.url, rules=RULES, unmatched="deny"))
    async with Client(url, auth=BearerAuth(issuer.create_token(aud=url, scope="files:write")), mode=era) as client:
        assert (await client.call_tool("delete", {"force": False})).content[0].text == "alice"
        for arguments in {"force": "yes"}, {"force": 1}:
            assert (await client.call_tool("delete", arguments)).is_error
    assert deleted == [False]


async def test_http_sse_transport_is_filtered_and_validated(live_server, issuer, deleted):
    url = f"{live_server.url}/sse"
    app = add_handlers(MCPServer("files"), deleted).sse_app()
    await live_server.serve(Guard(app, resource=url, issuer=issuer.url, rules=RULES, unmatched="deny"))
    headers = {"authorization": f"Bearer {issuer.create_token(aud=url, scope='files:write')}"}
    async with Client(sse_client(url, headers=headers), mode="legacy") as client:
        assert (await client.call_tool("delete", {"force": False})).content[0].text == "alice"
        assert await list_tool_names(client) == ["delete", "status"]
        with pytest.raises(MCPError):
            await client.call_tool("delete", {"force": "yes"}, read_timeout_seconds=1)
    assert deleted == [False]


async def test_deny_rule_covers_every_uri_variant_that_app_accepts(live_server, new_live_server, mcp_app, issuer, http):
    url, rules = f"{live_server.url}/mcp", [{"resources": ["users://7/mail"], "deny": True}]
    guard = Guard(mcp_app, resource=url, issuer=issuer.url, rules=rules, unmatched="allow")
    await live_server.serve(guard)
    unguarded = await new_live_server().serve(mcp_app, lifespan="off")
    hosts = "7", "007", "%37", "+7", "%2B7", "7.0", "0_7", "%207", "7%0A", "7%20"
    uri_variants = [f"{scheme}://{host}/mail" for scheme in ("users", "USERS") for host in hosts]
    uri_variants += [f"users://7/{path}" for path in ("mail/", "mail?a=1", "mail#a", "./mail", "a/../mail", "m%61il")]
    accepted_count = 0
    for uri in uri_variants:
        body, headers = build_message("resources/read", {"uri": uri})
        headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        accepted_count += "mail of 7" in (await http.post(f"{unguarded.url}/mcp", content=body, headers=headers)).text
        headers["authorization"] = f"Bearer {issuer.create_token(aud=url)}"
        assert (await http.post(url, content=body, headers=headers)).status_code == 403, uri
    assert accepted_count > 5
