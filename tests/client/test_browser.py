"""The loopback redirect listener of `Browser`."""

import asyncio
import socket

import httpx2
import pytest

from mcpguard.client import Browser
from mcpguard.oauth.errors import OAuthError
from tests.support.logins import call_tool_as
from tests.support.ports import reserve_port


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


async def test_browser_unrelated_callback_requests_do_not_end_login(url, new_auth, fake_browser):
    async def open_after_unrelated_requests(login_url):
        callback = httpx2.URL(login_url).params["redirect_uri"]
        async with httpx2.AsyncClient() as http:
            for query in ("", "?state=guess&code=injected", "?error=access_denied"):
                assert (await http.get(callback + query)).status_code == 404
        await fake_browser(login_url)

    assert await call_tool_as(url, new_auth(url, login=Browser(open_after_unrelated_requests))) == "alice mcp"


async def test_browser_timeout_raises_and_releases_port(url, new_auth, fake_browser, oidc):
    redirect_uri = f"http://localhost:{reserve_port()}/redirect"
    with pytest.raises(OAuthError) as failure:
        await call_tool_as(url, new_auth(url, login=Browser(lambda url: None, redirect_uri=redirect_uri, timeout=0.05)))
    assert failure.value.reason == "login_timeout"
    assert await call_tool_as(url, new_auth(url, login=Browser(fake_browser, redirect_uri=redirect_uri))) == "alice mcp"
    assert len(oidc.get_requests("registration")) == 2


async def test_browser_busy_port_raises(url, new_auth, fake_browser):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(OAuthError, match="Cannot listen"):
        await call_tool_as(
            url, new_auth(url, login=Browser(fake_browser, redirect_uri=f"http://127.0.0.1:{busy.getsockname()[1]}/"))
        )


async def test_browser_connection_limit_closes_oldest_connection(url, new_auth, fake_browser):
    async def open_after_idle_connections(login_url):
        port = httpx2.URL(httpx2.URL(login_url).params["redirect_uri"]).port
        idle_connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(65)]
        assert await idle_connections[0][0].read() == b""
        await fake_browser(login_url)
        for _, writer in idle_connections:
            writer.close()

    assert await call_tool_as(url, new_auth(url, login=Browser(open_after_idle_connections, timeout=60))) == "alice mcp"
