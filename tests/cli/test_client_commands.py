"""`mcpguard login`, `call` and `logout`, and the command-line example."""

import asyncio
import json
import os
import sys
from typing import Annotated

import anyio
import pytest
from click.testing import CliRunner
from mcp.server import MCPServer
from pydantic import Field
from starlette.responses import JSONResponse, Response

from mcpguard import Guard
from mcpguard.cli import listing, main, mcp_client
from mcpguard.cli.call import connection
from tests.support.asgi import VERSION, RecordingApp
from tests.support.logins import create_notes_server
from tests.support.node import INTEROP
from tests.support.ports import reserve_port
from tests.support.programs import ROOT

BROWSER_SCRIPT = f"""#!{sys.executable}
import sys, httpx2
httpx2.get(sys.argv[1], follow_redirects=True)
"""
CLI_WITHOUT_EXTRAS_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["mcp", "fastmcp", "pydantic", "uvicorn", "redis", "jsonschema_rs", "httptools"]))
from mcpguard.cli import main, mcp_client
main()
"""


@pytest.fixture
def run_cli(token_directory, tmp_path, monkeypatch, fake_browser):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("webbrowser.open", lambda url: asyncio.run(fake_browser(url)))
    return lambda *arguments, **options: asyncio.to_thread(CliRunner().invoke, main, arguments, **options)


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


@pytest.fixture
def serve_response(live_server):
    async def start_server(response):
        server = RecordingApp(
            lambda call: {"supportedVersions": [VERSION]} if call.method == "server/discover" else response
        )
        await live_server.serve(server, lifespan="off")
        return server

    return start_server


def get_result_text(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["content"][0]["text"]


async def test_call_works_only_between_login_and_logout(run_cli, url, fake_browser):
    assert f"mcpguard login {url} --scope=mcp" in (await run_cli("call", url, "whoami")).stderr
    assert "Scopes: mcp." in (await run_cli("login", url)).stdout
    assert get_result_text(await run_cli("call", url, "tools/call", "whoami")) == "alice mcp"
    assert "--scope=files:write" in (await run_cli("call", url, "write")).stderr
    assert get_result_text(await run_cli("call", url, "write", "--login")) == "alice files:write mcp"
    assert (await run_cli("logout", url)).stdout == "Logged out.\n"
    assert (await run_cli("call", url, "whoami")).exit_code == 1
    assert len(fake_browser.visits) == 2


async def test_call_cached_list_needs_no_network(run_cli, start_guarded_server, oidc, live_server):
    server = RecordingApp(
        lambda call: {"resultType": "complete", "supportedVersions": [VERSION], "tools": [], "ttlMs": 60_000}
    )
    url = await start_guarded_server(oidc.url, app=server, live_server=live_server, rules=[])
    await run_cli("call", url, "tools/list", "--login")
    await live_server.stop()
    assert json.loads((await run_cli("call", url, "tools/list")).stdout)["tools"] == []
    for flag in ("--refresh", "--no-cache"):
        assert f"{url} failed with ConnectError" in (await run_cli("call", url, "tools/list", flag)).stderr


async def test_call_with_client_credentials_succeeds(run_cli, url, oidc):
    options = "--client-credentials", "--client-id", oidc.client_id, "--issuer", oidc.url
    environment = {"MCPGUARD_CLIENT_SECRET": oidc.client_secret}
    assert get_result_text(await run_cli("call", url, "whoami", *options, env=environment)) == "tests mcp"


async def test_call_legacy_server_deletes_session(run_cli, legacy_python, run_program, oidc):
    port = reserve_port()
    server = run_program(legacy_python, INTEROP / "guarded_server.py", "mcp_1", port, oidc.url, port=port)
    assert "alice" in get_result_text(await run_cli("call", f"{server.url}/mcp", "whoami", "--login"))
    assert '"DELETE /mcp HTTP/1.1" 200' in server.output


async def test_call_typescript_server_lists_tools(run_cli, typescript_server):
    assert json.loads((await run_cli("call", typescript_server, "tools/list")).stdout)["tools"]


async def test_call_sends_arguments_and_param_headers_and_reports_errors(run_cli, live_server):
    server = create_notes_server()

    @server.tool()
    def repeat(text: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Text"})], times: int) -> str:
        return text * times

    url = f"{(await live_server.serve(server.streamable_http_app())).url}/mcp"
    result = await run_cli("call", url, "repeat", "text=é=\x9b", "times:=2")
    assert get_result_text(result) == "é=\x9b" * 2
    assert "\x9b" not in result.stdout
    assert (await run_cli("call", url, "repeat", "text=a", "times=many")).exit_code == 1
    assert "-32601" in (await run_cli("call", url, "no/such")).stderr


def build_header_property(name, json_type="string"):
    return {"type": json_type, "x-mcp-header": name}


async def test_call_omits_tool_with_invalid_param_header(run_cli, live_server):
    invalid_schemas = {
        "empty": {"properties": {"a": build_header_property("")}},
        "spaced": {"properties": {"a": build_header_property("bad name")}},
        "numeric": {"properties": {"a": build_header_property(7)}},
        "twice": {"properties": {"a": build_header_property("Name"), "b": build_header_property("name")}},
        "fraction": {"properties": {"a": build_header_property("A", "number")}},
        "in_items": {"properties": {"a": {"items": build_header_property("A")}}},
        "in_union": {"anyOf": [{"properties": {"default": build_header_property("A")}}]},
        "at_root": build_header_property("A"),
    }
    nested = {
        "properties": {"x-mcp-header": build_header_property("A", ["integer", "null"])},
        "default": {"x-mcp-header": 1},
    }
    schemas = invalid_schemas | {"valid": {"properties": {"a": nested}}}
    tools = [{"name": name, "inputSchema": schema} for name, schema in schemas.items()]
    await live_server.serve(RecordingApp(lambda call: {"supportedVersions": [VERSION], "tools": tools}), lifespan="off")
    result = await run_cli("call", live_server.url, "tools/list")
    assert [tool["name"] for tool in json.loads(result.stdout)["tools"]] == ["valid"]
    assert all(f"Omitted the tool '{name}'" in result.stderr for name in invalid_schemas)


async def test_call_replaces_lone_surrogate(run_cli, live_server):
    server = RecordingApp(lambda call: {"supportedVersions": [VERSION], "content": [{"text": "a\ud83d"}]})
    server.streams = True
    await live_server.serve(server, lifespan="off")
    assert json.loads((await run_cli("call", live_server.url, "cut")).stdout)["content"] == [{"text": "a\ufffd"}]


async def test_call_paginated_list_merges_pages(run_cli, live_server):
    pages = {None: {"tools": [1], "nextCursor": ""}, "": {"tools": [2], "nextCursor": "last"}, "last": {"tools": [3]}}
    server = RecordingApp(lambda call: {"supportedVersions": [VERSION]} | pages[call.params.get("cursor")])
    await live_server.serve(server, lifespan="off")
    assert json.loads((await run_cli("call", live_server.url, "tools/list")).stdout)["tools"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("result", "expected_text"),
    [({"inputRequests": [1]}, "malformed"), ({"requestState": "again"}, "after 10 rounds")],
)
async def test_call_invalid_input_required_result_fails(run_cli, live_server, serve_response, result, expected_text):
    await serve_response({"resultType": "input_required"} | result)
    assert expected_text in (await run_cli("call", live_server.url, "anything")).stderr


@pytest.mark.parametrize(
    ("response", "expected_text"),
    [
        ({"tools": [], "nextCursor": "more"}, "more than 3 pages"),
        ({"tools": ["x" * 2000]}, "over 1000 bytes"),
        (Response(status_code=307, headers={"location": "/moved"}), "(HTTP 307), and the server redirects to '/moved'"),
    ],
)
async def test_call_unbounded_or_redirected_response_fails(
    run_cli, live_server, serve_response, monkeypatch, response, expected_text
):
    monkeypatch.setattr(listing, "MAX_PAGES", 3)
    monkeypatch.setattr(mcp_client, "MAX_MESSAGE_SIZE", 1000)
    await serve_response(response)
    assert expected_text in (await run_cli("call", live_server.url, "tools/list")).stderr


async def test_call_server_error_does_not_fall_back_to_legacy(run_cli, live_server):
    server = RecordingApp(lambda call: Response(status_code=500))
    await live_server.serve(server, lifespan="off")
    assert "HTTP 500" in (await run_cli("call", live_server.url, "tools/list")).stderr
    assert [call.method for call in server.calls] == ["server/discover"]


@pytest.mark.parametrize(("method", "code"), [("tools/call", -32603), ("prompts/get", -32020)])
async def test_call_failed_request_is_not_retried(run_cli, live_server, serve_response, method, code):
    server = await serve_response(JSONResponse({"jsonrpc": "2.0", "id": 2, "error": {"code": code}}, 400))
    assert str(code) in (await run_cli("call", live_server.url, method, "pay")).stderr
    assert [call.method for call in server.calls] == ["server/discover", method]


@pytest.mark.parametrize(
    ("flag", "method", "mode"),
    [
        ("--no-ask", "elicitation/create", "form"),
        ("--ask", "sampling/createMessage", "form"),
        ("--ask", "elicitation/create", "url"),
    ],
)
async def test_call_disabled_or_unsupported_input_request_fails(
    run_cli, live_server, serve_response, flag, method, mode
):
    input_request = {"method": method, "params": {"mode": mode, "message": "Sure?", "requestedSchema": {}}}
    server = await serve_response({"resultType": "input_required", "inputRequests": {"one": input_request}})
    assert (
        "Cannot provide the requested input"
        in (await run_cli("call", live_server.url, "pay", flag, input="y\n")).stderr
    )
    assert len(server.calls) == 2


async def test_call_confirmation_prompts_user(run_cli, start_guarded_server, oidc, with_secret):
    url = await start_guarded_server(oidc.url, rules=[{"tools": ["write"], "confirm": "Write it?"}])
    accepted = await run_cli("call", url, "write", "--login", "--ask", input="y\n")
    assert "Write it?" in accepted.stderr
    assert "alice mcp" in accepted.stdout
    for declined in (await run_cli("call", url, "write", "--ask", input="n\n"), await run_cli("call", url, "write")):
        assert declined.exit_code == 1
        assert "alice mcp" not in declined.output


@pytest.mark.parametrize(
    ("flag", "user_input", "expected_paths"),
    [("--ask", "y\n", ["a.txt"]), ("--ask", "n\n", []), ("--no-ask", "y\n", [])],
)
async def test_call_legacy_confirmation_prompts_user(
    run_cli, live_server, issuer, with_secret, monkeypatch, flag, user_input, expected_paths
):
    monkeypatch.setattr(connection, "STATELESS_VERSION", "unsupported")  # The SDK's server supports both eras.
    server, written_paths = MCPServer("files"), []

    @server.tool()
    def write(path: str) -> None:
        written_paths.append(path)

    url, rules = f"{live_server.url}/mcp", [{"tools": ["write"], "confirm": "Write it?"}]
    await live_server.serve(
        Guard(server.streamable_http_app(), resource=url, issuer=issuer.url, unmatched="allow", rules=rules)
    )
    header = f"Authorization: Bearer {issuer.create_token(aud=url)}"
    result = await run_cli("call", url, "write", "path=a.txt", "-H", header, flag, input=user_input)
    assert (written_paths, result.exit_code) == (expected_paths, 0 if expected_paths else 1)
    assert ("Write it?" if flag == "--ask" else "cannot_confirm") in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["login", "mcp.example.com"], "must begin with https://"),
        (["login", "URL", "--client-id", "app"], "--issuer"),
        (["call", "URL", "resources/read"], "must be followed by a uri"),
        (["call", "URL", "search", "argument"], "neither KEY=TEXT"),
        (["call", "URL", "search", "limit:=five"], "not JSON"),
        (["call", "URL", "search", "=text"], "neither KEY=TEXT"),
        (["call", "URL", "search", ":=1"], "neither KEY=TEXT"),
        (["call", "URL", "tools/list", "_meta=text"], "_meta must be"),
        (["login", "URL", "--issuer", "URL", "--client-credentials"], "Pass both"),
        (["login", "URL", "--issuer", "URL", "--private-key", __file__], "Pass both"),
    ],
)
async def test_client_command_invalid_usage_exits_with_2(run_cli, live_server, app, arguments, expected_text):
    await live_server.serve(app, lifespan="off")
    result = await run_cli(*(live_server.url if argument == "URL" else argument for argument in arguments))
    assert (result.exit_code, app.calls) == (2, [])
    assert expected_text in result.stderr


async def test_call_without_extras_reuses_login_of_example(url, token_directory, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(BROWSER_SCRIPT)
    browser.chmod(0o700)
    environment = os.environ | {"BROWSER": str(browser), "XDG_CACHE_HOME": str(tmp_path)}
    list_process = await anyio.run_process([sys.executable, ROOT / "examples/client_cli.py", url], env=environment)
    assert list_process.stdout.split() == [b"whoami", b"read", b"write"]
    call_process = await anyio.run_process(
        [sys.executable, "-c", CLI_WITHOUT_EXTRAS_SCRIPT, "call", url, "whoami"], env=environment
    )
    assert b"alice mcp" in call_process.stdout


@pytest.mark.parametrize(
    ("argument", "environment", "expected_text"),
    [
        ("a=b", {"MCPGUARD_SECRET": "short"}, "MCPGUARD_SECRET"),
        ("a=b", {"http_proxy": "gopher://127.0.0.1", "no_proxy": ""}, "proxy"),
        ("a=\udcff", {}, "utf-8"),
    ],
)
async def test_call_invalid_setting_or_argument_reports_cause(
    run_cli, live_server, argument, environment, expected_text
):
    await live_server.serve(create_notes_server().streamable_http_app())
    result = await run_cli("call", f"{live_server.url}/mcp", "whoami", argument, env=environment)
    assert (result.exit_code, expected_text in result.stderr) == (1, True)
