"""Token files under concurrent processes, SIGKILL and cancellation."""

import asyncio
import json
import signal
import stat
import sys
from asyncio.subprocess import PIPE

import anyio
import httpx2
import pytest

from mcpguard.client import StoredOnly
from mcpguard.oauth.errors import OAuthError
from tests.support.logins import build_tool_call, call_tool_as

# Prints a line when ready, waits for a line of input, and sends one request. Optionally kills itself during a write.
PROGRAM = """
import json, os, signal, sys, httpx2
from mcpguard.client import OAuth, StoredOnly

url, headers, body, kill_during_write = sys.argv[1:]
if kill_during_write:
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
with httpx2.Client(auth=OAuth(url, login=StoredOnly()), timeout=60) as http:
    print(flush=True)
    input()
    print(http.post(url, headers=json.loads(headers), content=body).status_code)
"""


@pytest.fixture
async def url(start_guarded_server, oidc, new_auth):
    url = await start_guarded_server(oidc.url)
    await new_auth(url).login()
    return url


@pytest.fixture
def token_file(url, token_directory):
    [path] = token_directory.glob("session-*.json")
    return path


def update_record(path, **changes):
    stored = json.loads(path.read_text())
    stored["record"] |= changes
    path.write_text(json.dumps(stored))


def get_refresh_statuses(oidc):
    return [request["status"] for request in oidc.get_requests() if request["params"]["grant_type"] == "refresh_token"]


async def run_concurrently(count, url, kill_during_write=""):
    call = build_tool_call()
    command = sys.executable, "-c", PROGRAM, url, json.dumps(call["headers"]), call["content"], kill_during_write
    processes = [await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE) for _ in range(count)]
    for process in processes:
        await process.stdout.readline()
    outputs = await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    return [process.returncode or int(output) for process, (output, _) in zip(processes, outputs, strict=True)]


async def assert_session_is_refreshable(url, new_auth, token_file, oidc):
    update_record(token_file, renew_at=0)
    assert await call_tool_as(url, new_auth(url, login=StoredOnly())) == "alice mcp"
    assert set(get_refresh_statuses(oidc)) == {200}


async def test_token_files_are_readable_only_by_owner(token_file, token_directory):
    assert stat.S_IMODE(token_directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in token_directory.iterdir()} == {0o600}
    assert json.loads(token_file.read_text())["version"] == 1


@pytest.mark.parametrize("change", [{"renew_at": 0}, {"access_token": "rejected"}])
async def test_refresh_in_ten_processes_runs_once(url, new_auth, token_file, oidc, change):
    update_record(token_file, **change)
    assert await run_concurrently(10, url) == [200] * 10
    assert get_refresh_statuses(oidc) == [200]
    await assert_session_is_refreshable(url, new_auth, token_file, oidc)


async def test_token_file_write_killed_before_rename_is_recovered(url, new_auth, token_file, oidc):
    update_record(token_file, renew_at=0)
    assert await run_concurrently(1, url, kill_during_write="yes") == [-signal.SIGKILL]
    assert get_refresh_statuses(oidc) == [200]
    assert await call_tool_as(url, new_auth(url, login=StoredOnly())) == "alice mcp"
    await assert_session_is_refreshable(url, new_auth, token_file, oidc)


async def test_token_file_partial_write_is_discarded(url, new_auth, token_file, oidc):
    token_file.with_suffix(".new").write_bytes(token_file.read_bytes()[:100])
    await assert_session_is_refreshable(url, new_auth, token_file, oidc)


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_refresh_of_cancelled_request_completes(url, new_auth, token_file, oidc, library):
    scope = anyio.CancelScope()

    class CancellingTransport(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            (task if library == "asyncio" else scope).cancel()
            await asyncio.sleep(0.05)
            return response

    async def call_tool(transport):
        with scope:
            return await call_tool_as(url, new_auth(url, transport=transport))

    update_record(token_file, renew_at=0)
    async with CancellingTransport() as transport:
        task = asyncio.create_task(call_tool(transport))
        await asyncio.wait([task])
    assert task.cancelled() or scope.cancelled_caught
    assert get_refresh_statuses(oidc) == [200]
    await assert_session_is_refreshable(url, new_auth, token_file, oidc)


async def test_token_file_corrupt_starts_new_login(url, new_auth, token_file, caplog):
    token_file.write_bytes(b"\xff{")
    assert await call_tool_as(url, new_auth(url)) == "alice mcp"
    assert "corrupt" in caplog.text


async def test_token_file_newer_version_raises_and_is_preserved(url, new_auth, token_file):
    token_file.write_text('{"version": 2}')
    with pytest.raises(OAuthError, match="format 2"):
        await call_tool_as(url, new_auth(url))
    assert token_file.read_text() == '{"version": 2}'


async def test_token_directory_unusable_raises_with_path(url, new_auth, token_file):
    with pytest.raises(OAuthError, match=token_file.name):
        await call_tool_as(url, new_auth(url, tokens=token_file))
