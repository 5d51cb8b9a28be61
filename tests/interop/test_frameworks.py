"""Three server frameworks behind a guard, two clients in both eras, and a certified issuer."""

import asyncio
import json
import sys

import anyio.to_thread
import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.oauth import BrowserAuth

from tests.interop.calls import (
    ACCEPT,
    LEGACY,
    MODERN,
    RecordingAuth,
    build_bearer_header,
    call_whoami,
    connect,
    read_text,
)
from tests.support.node import INTEROP
from tests.support.ports import reserve_port
from tests.support.programs import Program
from tests.support.servers import wait_until


@pytest.fixture(scope="module", params=["mcp_2", "fastmcp", "mcp_1"])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def url(request, framework, shared_oidc):
    python = request.getfixturevalue("legacy_python") if framework == "mcp_1" else sys.executable
    port = reserve_port()
    with Program(python, INTEROP / "guarded_server.py", framework, port, shared_oidc.url, port=port) as server:
        yield f"{server.url}/mcp"


@pytest.fixture(params=["auto", "legacy"])
def era(request):
    return request.param


@pytest.fixture
def expected_version(framework, era):
    """The protocol version to negotiate. With era "auto", only the `mcp` 1.x server falls back to the legacy one."""
    return MODERN if era == "auto" and framework != "mcp_1" else LEGACY


@pytest.mark.parametrize("tool", ["whoami", "whoami_sync"])
async def test_tool_sees_principal_of_python_client(url, oidc, era, expected_version, tool):
    async with connect(url, RecordingAuth(oidc.obtain_token(url, scope="mcp files:read")), era=era) as client:
        assert client.protocol_version == expected_version
        alice = ["alice", oidc.client_id, ["files:read", "mcp"]]
        assert await call_whoami(client, tool) == {"principal": alice, "access_token": alice}


async def test_tool_sees_principal_of_typescript_client(url, oidc, era, expected_version, typescript_client):
    calls = ["callTool", {"name": "whoami"}], ["readResource", {"uri": "greeting://me"}]
    report = await typescript_client(url, *calls, era=era, token=oidc.obtain_token(url, account="bob"))

    called, read = report["results"]
    bob = ["bob", oidc.client_id, ["mcp"]]
    assert report["version"] == expected_version
    assert json.loads(called["content"][0]["text"]) == {"principal": bob, "access_token": bob}
    assert read["contents"][0]["text"] == "Hello, bob"


async def test_python_client_discovers_issuer_registers_and_logs_in(url, oidc, era):
    visits = []

    async def open_url(address):
        visits.append(asyncio.create_task(anyio.to_thread.run_sync(browse, address)))

    def browse(address):
        with httpx2.Client(follow_redirects=True) as browser:
            browser.get(address).raise_for_status()

    oidc.log_in_as("carol")
    async with Client(url, auth=BrowserAuth("tests", open_url=open_url), mode=era) as client:
        assert (await call_whoami(client))["principal"][0] == "carol"
    await asyncio.gather(*visits)
    assert [request["params"]["resource"] for request in oidc.get_requests("token")] == [url]


async def test_typescript_client_discovers_issuer_and_obtains_token(url, oidc, era, typescript_client):
    credentials = {"clientId": oidc.client_id, "clientSecret": oidc.client_secret}
    report = await typescript_client(url, ["callTool", {"name": "whoami"}], era=era, credentials=credentials)

    identity = json.loads(report["results"][0]["content"][0]["text"])
    assert identity["principal"] == [oidc.client_id, oidc.client_id, ["mcp"]]
    assert [request["params"]["resource"] for request in oidc.get_requests("token")] == [url]


@pytest.mark.parametrize("token_type", ["for another server", "ID token", "refresh token"])
async def test_other_tokens_of_issuer_are_rejected_within_session(url, oidc, era, token_type):
    tokens = oidc.obtain_token_response(url, scope="openid mcp")
    auth = RecordingAuth(tokens["access_token"])
    async with connect(url, auth, era=era) as client:
        auth.token = {
            "for another server": oidc.obtain_token("https://other.example.com/mcp"),
            "ID token": tokens["id_token"],
            "refresh token": tokens["refresh_token"],
        }[token_type]
        with pytest.raises(MCPError):
            await call_whoami(client)

    error_response = auth.responses[-1]
    assert error_response.status_code == 401
    assert 'error="invalid_token"' in error_response.headers["www-authenticate"]


@pytest.mark.parametrize("tool", ["whoami", "whoami_sync"])
async def test_tool_sees_new_token_within_legacy_session(url, oidc, tool):
    auth = RecordingAuth(oidc.obtain_token(url, scope="mcp files:write"))
    async with connect(url, auth, era="legacy") as client:
        assert (await call_whoami(client, tool))["principal"][2] == ["files:write", "mcp"]
        auth.token = oidc.obtain_token(url, scope="mcp")
        narrowed = ["alice", oidc.client_id, ["mcp"]]
        assert await call_whoami(client, tool) == {"principal": narrowed, "access_token": narrowed}

    assert len({response.request.headers.get("mcp-session-id") for response in auth.responses[1:]}) == 1


async def test_principal_is_current_with_mcp_1_server_auth(legacy_python, run_program, oidc):
    port = reserve_port()
    command = legacy_python, INTEROP / "guarded_server.py", "mcp_1_with_auth", port, oidc.url
    url = run_program(*command, port=port).url + "/mcp"
    auth = RecordingAuth(oidc.obtain_token(url, scope="mcp files:write"))
    async with connect(url, auth, era="legacy") as client:
        auth.token = oidc.obtain_token(url)
        assert (await call_whoami(client))["principal"] == ["alice", oidc.client_id, ["mcp"]]


async def test_concurrent_principals_are_isolated(url, oidc, era):
    async def read_greetings(token):
        async with connect(url, RecordingAuth(token), era=era) as client:
            return set(await asyncio.gather(*(read_text(client, "greeting://me") for _ in range(5))))

    tokens = [oidc.obtain_token(url, account=account) for account in ("alice", "bob")]
    assert await asyncio.gather(*map(read_greetings, tokens)) == [{"Hello, alice"}, {"Hello, bob"}]


async def test_cache_serves_both_eras_if_server_has_hints(url, oidc, era, framework):
    auth = RecordingAuth(oidc.obtain_token(url))
    async with connect(url, auth, era=era) as client:
        assert await read_text(client, "greeting://me") == "Hello, alice"
        assert not auth.was_hit
        assert await read_text(client, "greeting://me") == "Hello, alice"
        assert auth.was_hit == (framework != "mcp_1")


async def test_legacy_session_opens_stream_and_is_deleted(url, oidc, http):
    auth = RecordingAuth(oidc.obtain_token(url))
    async with connect(url, auth, era="legacy"):
        await wait_until(lambda: auth.streams)

    responses = {response.request.method: response for response in auth.responses}
    assert responses["GET"].headers["content-type"].startswith("text/event-stream")
    assert responses["DELETE"].is_success
    assert (await send_ping(http, url, auth.token, get_session_headers(auth))).status_code == 404


async def test_legacy_session_rejects_other_users(url, oidc, http):
    alice, bob = RecordingAuth(oidc.obtain_token(url)), oidc.obtain_token(url, account="bob")
    async with connect(url, alice, era="legacy") as client:
        session = get_session_headers(alice)
        assert (await send_ping(http, url, alice.token, session)).status_code == 200
        assert (await send_ping(http, url, bob, session)).status_code == 404
        assert (await http.delete(url, headers=session | build_bearer_header(bob))).status_code == 404
        assert (await http.delete(url, headers=session)).status_code == 401
        assert (await http.get(url, headers=session | ACCEPT)).status_code == 401
        assert (await call_whoami(client))["principal"][0] == "alice"


def get_session_headers(auth):
    return {"mcp-session-id": auth.responses[0].headers["mcp-session-id"], "mcp-protocol-version": LEGACY}


async def send_ping(http, url, token, session):
    message = {"jsonrpc": "2.0", "id": "ping", "method": "ping"}
    return await http.post(url, json=message, headers=ACCEPT | session | build_bearer_header(token))
