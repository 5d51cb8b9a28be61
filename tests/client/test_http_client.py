"""`create_http_client`."""

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import CacheHint, MCPServer

from mcpguard.client import Browser, OAuthError, create_http_client
from mcpguard.client.persistent_cache import get_default_cache_path
from tests.support.mock_oauth import SERVER


@pytest.fixture(autouse=True)
def user_directories(token_directory, use_secrets):
    use_secrets()


@pytest.fixture
async def url(start_guarded_server, oidc, live_server):
    hints = dict.fromkeys(["server/discover", "tools/list"], CacheHint(ttl_ms=3_600_000, scope="public"))
    server = MCPServer("notes", log_level="ERROR", cache_hints=hints)
    server.tool("find_invoices")(lambda: "none")
    return await start_guarded_server(oidc.url, app=server.streamable_http_app(), live_server=live_server, rules=[])


async def list_tool_names(url, http):
    async with http, Client(streamable_http_client(url, http_client=http)) as client:
        return [tool.name for tool in (await client.list_tools()).tools]


async def test_http_client_public_result_survives_token_refresh(url, fake_browser, oidc, live_server, clock):
    oidc.configure_resource(url, lifetime=600)
    assert await list_tool_names(url, create_http_client(url, login=Browser(fake_browser))) == ["find_invoices"]
    await live_server.stop()
    clock.shift(601)
    assert await list_tool_names(url, create_http_client(url)) == ["find_invoices"]
    assert [request["params"]["grant_type"] for request in oidc.get_requests()][1:] == ["refresh_token"]


async def test_logout_erases_results_from_configured_store(url, fake_browser, tmp_path):
    def read_store_files():
        return b"".join(path.read_bytes() for path in tmp_path.glob("own.db*"))

    http = create_http_client(url, login=Browser(fake_browser), cache={"store": f"sqlite:///{tmp_path}/own.db"})
    await list_tool_names(url, http)
    assert b"find_invoices" in read_store_files()
    await http.auth.logout()
    assert b"find_invoices" not in read_store_files()
    assert not get_default_cache_path().exists()


async def test_logout_with_unusable_cache_deletes_tokens_and_raises(create_browser_auth):
    auth = create_browser_auth()
    await auth.login()
    get_default_cache_path().mkdir(parents=True)
    with pytest.raises(OAuthError) as failure:
        await auth.logout()
    assert (failure.value.reason, await auth.session()) == ("cache_not_cleared", None)


@pytest.mark.parametrize("options", [{"auth": httpx2.Auth(), "scopes": ["read"]}, {"cache": "file"}, {"scope": "read"}])
def test_http_client_invalid_options_raise(options):
    with pytest.raises(TypeError, match=r"scope|cache"):
        create_http_client(SERVER, **options)
