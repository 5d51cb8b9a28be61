"""The snippets that call a server, from Python and from a shell."""

import json
from pathlib import Path

import pytest
from mcp.server import CacheHint, MCPServer
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Route

from mcpguard import current_principal
from tests.docs.snippets import use_snippets
from tests.interop.calls import RecordingAuth, connect
from tests.support.logins import create_http_client

pytestmark = pytest.mark.usefixtures("user_environment")


@pytest.fixture
def archive():
    hints = dict.fromkeys(["server/discover", "tools/list"], CacheHint(ttl_ms=60_000))
    server = MCPServer("archive", log_level="ERROR", cache_hints=hints)

    @server.tool()
    def search(query: str = "all", limit: int = 1) -> str:
        return f"{limit} {query} for {current_principal().subject}"

    @server.resource("file:///notes.txt")
    def notes() -> str:
        return "Buy tea."

    return server.streamable_http_app()


@pytest.fixture
async def url(start_guarded_server, archive, oidc, live_server):
    return await start_guarded_server(oidc.url, app=archive, live_server=live_server, rules=[])


@use_snippets("README", code="OAuth(url)")
async def test_readme_client_lists_tools(code, run_python, url):
    assert (await run_python(code.get_text())["list_tools"](url)).tools[0].name == "search"


@use_snippets("client", code="OAuth(URL)")
async def test_oauth_snippet_reuses_login(code, run_python, url, oidc):
    for _ in range(2):
        list_tools = run_python(code.get_text({"https://mcp.example.com/mcp": url}))["list_tools"]
        assert (await list_tools()).tools[0].name == "search"
    assert len(oidc.get_requests("token")) == 1


@use_snippets("client", code="ClientCredentials()")
async def test_client_credentials_snippet_calls_tool(code, run_python, url, oidc):
    oidc.add_client("nightly-report", secret="secret")
    create_machine_auth = run_python(
        code.get_text({"https://mcp.example.com/mcp": url, "https://id.example.com": oidc.url})
    )["robot"]
    async with connect(url, create_machine_auth("secret")) as client:
        assert (await client.call_tool("search")).content[0].text == "1 all for nightly-report"


@use_snippets("client", script="mcpguard logout")
async def test_client_commands_log_in_call_and_log_out(script, run_shell, url):
    commands = script.get_commands({"https://mcp.example.com/mcp": url})
    login, listed, found, read, logout = [await run_shell(command) for command in commands]
    assert "Scopes: mcp" in login
    assert json.loads(listed)["tools"][0]["name"] == "search"
    assert json.loads(found)["content"][0]["text"] == "5 invoices for alice"
    assert json.loads(read)["contents"][0]["text"] == "Buy tea."
    assert logout == "Logged out.\n"


@use_snippets("client-cache", code="sqlite:///")
async def test_persistent_cache_snippet_works_offline_on_second_run(code, run_python, url, oidc, live_server):
    auth = RecordingAuth(oidc.obtain_token(url))
    assert await run_python(code.get_text())["list_tool_names"](url, auth) == ["search"]
    await live_server.stop()
    assert await run_python(code.get_text())["list_tool_names"](url, auth) == ["search"]
    assert Path(".cache/my-agent/mcp.db").exists()


@use_snippets("client-cache", code="fastmcp.Client(")
async def test_fastmcp_cache_snippet_works_offline_on_second_run(code, run_python, archive, live_server):
    await live_server.serve(archive)
    client = run_python(code.get_text({"https://mcp.example.com": live_server.url}))["client"]
    for _ in range(2):
        async with client:
            assert (await client.list_tools())[0].name == "search"
        await live_server.stop()


@use_snippets("client-web", code="clients=clients")
async def test_callback_snippet_validates_issuer_for_other_library(code, run_python, new_live_server, with_secret):
    live_server, acme, globex = new_live_server(), new_live_server().url, new_live_server().url
    replacements = {
        "https://app.example.com": live_server.url,
        "https://id.acme.example": acme,
        "https://id.globex.example": globex,
    }
    login = Route("/login", RedirectResponse(f"{acme}/authorize?client_id=my-id-at-acme&state=abc"))
    app = Starlette(routes=[login, Route("/callback", PlainTextResponse("Signed in"))])
    await live_server.serve(run_python(code.get_text(replacements))["checked"](app))

    async with create_http_client(base_url=live_server.url) as browser:
        await browser.get("/login")
        query = {"code": "1", "state": "abc"}
        assert "iss_mismatch" in (await browser.get("/callback", params=query | {"iss": globex})).text
        assert (await browser.get("/callback", params=query | {"iss": acme})).text == "Signed in"
