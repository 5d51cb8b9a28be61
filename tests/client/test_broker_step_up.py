"""A step-up of `OAuth` at the broker, which recognizes it by the client id."""

from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client
from mcp.server import MCPServer

from mcpguard import Guard, current_principal
from mcpguard.client import Browser, OAuth, OAuthError
from mcpguard.testing import ScriptedBrowser
from tests.broker.fakes import Browser as FormBrowser
from tests.broker.fakes import parse_form
from tests.support.logins import call_tool_as


@pytest.fixture
async def url(live_server):
    server = MCPServer("files")

    @server.tool()
    def write_file() -> str:
        return f"written by {current_principal().subject}"

    url = f"{live_server.url}/mcp"
    rules = [{"tools": ["write_file"], "scopes": ["files:write"], "visible": True}]
    broker = {"upstream": "development"}
    await live_server.serve(
        Guard(
            server.streamable_http_app(json_response=True),
            resource=url,
            scopes=["mcp"],
            unmatched="deny",
            rules=rules,
            broker=broker,
        )
    )
    return url


async def test_step_up_for_unadvertised_scope_keeps_client_id(url):
    browser = ScriptedBrowser(user="bob")
    async with Client(url, auth=OAuth(url, login=Browser(browser), tokens=":memory:")) as client:
        assert (await client.call_tool("write_file")).content[0].text == "written by bob"

    login, step_up = (httpx2.URL(login_url).params for login_url in browser.urls)
    assert "files:write" not in login["scope"] and "files:write" in step_up["scope"]
    assert step_up["client_id"] == login["client_id"]


@pytest.mark.parametrize("final_user", ["alice", "bob"])
async def test_step_up_after_switch_at_broker_keeps_session_and_allows_either_account(url, final_user):
    user = SimpleNamespace(name="alice", prompts=[], last_page="")

    async def complete_login(login_url):
        user.prompts.append(httpx2.URL(login_url).params.get("prompt", "").split())
        page = await browser.get(login_url)
        while "<form" in page.text:
            if page.status_code == 409:
                page = await browser.click_button(page, f"Switch to {user.name}")
            elif 'name="decision"' in page.text:
                page = await browser.submit_form(page, decision="allow")
            else:
                action, form = parse_form(page)
                page = await browser.get(action, params=form | {"code": user.name})
        user.last_page = page.text

    auth = OAuth(url, login=Browser(complete_login), tokens=":memory:")
    async with FormBrowser(follow_redirects=True, verify=False) as browser:
        await auth.login()
        user.name = "bob"
        with pytest.raises(OAuthError, match=f"'bob@.* belongs to 'alice@.* run: mcpguard login {url}"):
            await call_tool_as(url, auth, "write_file")
        assert f"mcpguard login {url}" in user.last_page
        assert (await auth.session()).identity.display_name == "alice@example.com"

        user.name = final_user
        if final_user == "bob":
            await auth.login()
        assert await call_tool_as(url, auth, "write_file") == f"written by {final_user}"
    assert "login" not in user.prompts[1]
    assert ("login" in user.prompts[2]) == (final_user == "alice")
