"""`mcpguard token`, `status`, `cache`, `call -H`, and logins without a local browser."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE

import pytest
from click.testing import CliRunner

from mcpguard.cli import main
from tests.support.asgi import VERSION, RecordingApp


@pytest.fixture
def run_cli(token_directory, monkeypatch, fake_browser):
    monkeypatch.setattr("webbrowser.open", lambda url: asyncio.run(fake_browser(url)))
    return lambda *arguments, **options: asyncio.to_thread(CliRunner().invoke, main, arguments, **options)


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


async def test_token_prints_token_that_call_can_send(run_cli, url):
    result = await run_cli("token", url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"mcpguard login {url}" in result.stderr
    token = (await run_cli("token", url, "--login")).stdout.strip()
    result = await run_cli("call", url, "whoami", "--account=other", "-H", f"Authorization: Bearer {token}")
    assert "alice mcp" in result.stdout


async def test_status_lists_accounts_without_tokens(run_cli, url, clock):
    assert "No logins" in (await run_cli("status")).stdout
    await run_cli("login", url)
    assert " as bob through " in (await run_cli("login", url, "--account=work", "--login-hint=bob")).stdout
    text = (await run_cli("status")).stdout
    assert "Account: work" in text and (await run_cli("token", url)).stdout.strip() not in text
    clock.shift(3601)
    logins = json.loads((await run_cli("status", "--json")).stdout)
    assert [(login["server"], login["account"], login["user"], login["state"]) for login in logins] == [
        (url, "", "alice", "refreshable"),
        (url, "work", "bob", "refreshable"),
    ]


async def test_login_denied_prints_next_step(run_cli, url, oidc):
    oidc.log_in_as(None)
    result = await run_cli("login", url)
    assert (result.exit_code, "Access was not granted. To connect, log in again" in result.stderr) == (1, True)


async def test_login_without_browser_accepts_pasted_url(url, oidc, token_directory):
    command = sys.executable, "-m", "mcpguard", "login", url, "--no-browser"
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    await process.stderr.readuntil(b"\n\n")
    callback_url = oidc.authorize((await process.stderr.readline()).decode().strip())
    stdout, stderr = await process.communicate(f"http://127.0.0.1/?code=1&state=other\n {callback_url} \n".encode())
    assert (process.returncode, stderr.count(b"not the redirect URL")) == (0, 1)
    assert b" as alice " in stdout


async def test_call_header_is_sent(run_cli, live_server):
    app = RecordingApp(lambda call: {"supportedVersions": [VERSION], "content": []})
    await live_server.serve(app, lifespan="off")
    assert (await run_cli("call", live_server.url, "search", "-H", "X-Tenant: acme")).exit_code == 0
    assert [call.headers["x-tenant"] for call in app.calls] == ["acme", "acme"]


@pytest.mark.parametrize("header", ["secret", "X: secret\r\nY: 1", "Mcp-Method: secret", "X Y: secret"])
async def test_call_invalid_header_is_usage_error_without_value(run_cli, live_server, header):
    result = await run_cli("call", live_server.url, "search", "-H", header)
    assert (result.exit_code, "secret" in result.output) == (2, False)


async def test_cache_commands_list_and_clear_by_server(run_cli, url, start_guarded_server, oidc, tmp_path):
    assert "empty" in (await run_cli("cache", "list")).stdout
    assert (await run_cli("cache", "clear")).exit_code == 0
    assert not (tmp_path / "cache").exists()
    other_url = await start_guarded_server(oidc.url)
    for server in (url, other_url):
        await run_cli("call", server, "tools/list", "--login")

    async def list_tool_list_servers(*arguments):
        entries = json.loads((await run_cli("cache", "list", "--json", *arguments)).stdout)
        return {entry["url"] for entry in entries if entry["method"] == "tools/list"}

    assert await list_tool_list_servers() == {url, other_url}
    assert await list_tool_list_servers(url) == {url}
    assert "tools/list" in (await run_cli("cache", "list")).stdout
    assert (await run_cli("cache", "clear", "not-a-url")).exit_code == 2
    await run_cli("cache", "clear", url)
    assert await list_tool_list_servers() == {other_url}
    await run_cli("cache", "clear")
    assert await list_tool_list_servers() == set()


async def test_logout_leaves_no_cached_result_on_disk(run_cli, url, tmp_path, use_secrets):
    def read_cache_files():
        return b"".join(path.read_bytes() for path in (tmp_path / "cache/mcpguard").iterdir())

    use_secrets()
    await run_cli("call", url, "tools/list", "--login")
    assert b"whoami" in read_cache_files()
    assert (await run_cli("logout", url)).exit_code == 0
    assert b"whoami" not in read_cache_files()
