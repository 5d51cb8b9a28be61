"""Requests with a public `Host` and a web page's `Origin`, which the frameworks also validate."""

import ast
import re

import pytest
from fastmcp import FastMCP
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from playwright.async_api import async_playwright
from starlette.responses import HTMLResponse

from mcpguard import Guard
from tests.interop.calls import build_modern_request

RESOURCE, HOST, PAGE_ORIGIN = "https://mcp.example.com/mcp", "mcp.example.com", "https://app.example.com"


def create_sdk_app(**allowed):
    security = TransportSecuritySettings(**allowed) if allowed else None
    return MCPServer("orders").streamable_http_app(transport_security=security)


def create_fastmcp_app(**allowed):
    return FastMCP("orders").http_app(host_origin_protection=True, **allowed)


@pytest.fixture
def send_requests(live_server, oidc, http):
    """Serves `app` behind a guard, and returns the responses to two requests from `origin` to the public host."""

    async def send_requests(app, origin):
        await live_server.serve(Guard(app, resource=RESOURCE, issuer=oidc.url, origins=[PAGE_ORIGIN]))
        request = build_modern_request("tools/list", oidc.obtain_token(RESOURCE), {"host": HOST, "origin": origin})
        return [await http.post(f"{live_server.url}/mcp", **request) for _ in range(2)]

    return send_requests


@pytest.mark.parametrize("create_app", [create_sdk_app, create_fastmcp_app])
@pytest.mark.parametrize(("allowed", "status"), [({}, 421), ({"allowed_hosts": [HOST]}, 403)], ids=["host", "origin"])
async def test_app_host_or_origin_error_logs_one_working_hint(send_requests, caplog, create_app, allowed, status):
    assert [response.status_code for response in await send_requests(create_app(**allowed), PAGE_ORIGIN)] == [
        status,
        status,
    ]

    [hint] = [message for message in caplog.messages if "allowed_hosts=" in message]
    suggested_settings = {name: ast.literal_eval(value) for name, value in re.findall(r"(allowed_\w+)=(\[.*?\])", hint)}
    response, _ = await send_requests(create_app(**suggested_settings), PAGE_ORIGIN)
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == PAGE_ORIGIN


async def test_guard_rejects_origin_that_app_does_not_check(send_requests):
    response, _ = await send_requests(
        create_sdk_app(enable_dns_rebinding_protection=False), "https://elsewhere.example.com"
    )
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


FETCH = """async ([url, {json, headers}]) => {
    headers["content-type"] = "application/json";
    const response = await fetch(url, {method: "POST", body: JSON.stringify(json), headers}).catch(() => null);
    if (!response) return null;
    return {status: response.status, headers: Object.fromEntries(response.headers), body: await response.text()};
}"""


async def test_cors_in_browser_allows_only_listed_origin(new_live_server, oidc, chromium):
    live_server, listed, unlisted = new_live_server(), new_live_server(), new_live_server()
    url, calls = f"{live_server.url}/mcp", []
    server = MCPServer("orders")

    @server.tool()
    def order() -> str:
        calls.append("order")
        return "ordered"

    await live_server.serve(Guard(server.streamable_http_app(), resource=url, issuer=oidc.url, origins=[listed.url]))
    for page_server in listed, unlisted:
        await page_server.serve(HTMLResponse("<title>A page</title>"), lifespan="off")
    call = build_modern_request("tools/call", oidc.obtain_token(url), name="order")

    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=chromium)).new_page()
        await page.goto(unlisted.url)
        assert await page.evaluate(FETCH, [url, call]) is None
        assert calls == []

        await page.goto(listed.url)
        error_response = await page.evaluate(FETCH, [url, build_modern_request("tools/list")])
        assert error_response["status"] == 401
        assert "resource_metadata=" in error_response["headers"]["www-authenticate"]
        assert "ordered" in (await page.evaluate(FETCH, [url, call]))["body"]
