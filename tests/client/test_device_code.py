"""The device authorization grant."""

import asyncio

import httpx2
import pytest

from mcpguard.client import DeviceCode, OAuthError, StoredOnly
from mcpguard.client.logins import device
from mcpguard.testing import ScriptedBrowser
from tests.support.logins import call_tool_as
from tests.support.mock_oauth import ISSUER, SERVER

AUTHORIZATION = {"device_code": "secret", "user_code": "ABCD", "verification_uri": f"{ISSUER}/device", "interval": 2}


@pytest.fixture
def poll_intervals(monkeypatch):
    """The intervals that the login waits for, which take no time."""
    intervals = []

    class FastAsyncio:
        timeout = asyncio.timeout

        async def sleep(interval):
            intervals.append(interval)
            await asyncio.sleep(0.01)

    monkeypatch.setattr(device, "asyncio", FastAsyncio)
    return intervals


@pytest.fixture
def auth(mock_oauth, new_auth, poll_intervals):
    mock_oauth.issuer["device_authorization_endpoint"] = f"{ISSUER}/device_authorization"
    mock_oauth.serve = lambda request: httpx2.Response(200, json=AUTHORIZATION)
    return new_auth(SERVER, login=DeviceCode(), transport=mock_oauth.transport)


async def test_device_code_at_oidc_provider_logs_in_and_steps_up(start_guarded_server, oidc, new_auth, poll_intervals):
    url = await start_guarded_server(oidc.url)
    auth = new_auth(url, login=DeviceCode(lambda codes: ScriptedBrowser()(codes.verification_uri_complete)))
    assert await call_tool_as(url, auth) == "alice mcp"
    assert await call_tool_as(url, auth, "write") == "alice files:write mcp"
    assert await call_tool_as(url, new_auth(url, login=StoredOnly())) == "alice files:write mcp"


async def test_device_code_polling_slows_down_when_told_or_on_outage(mock_oauth, auth, poll_intervals, capsys):
    errors = [httpx2.Response(400, json={"error": error}) for error in ("authorization_pending", "slow_down")]
    responses = [*errors, httpx2.Response(503), httpx2.Response(200, json={"access_token": "token"})]
    mock_oauth.token = lambda: responses.pop(0)
    assert await auth.get_access_token() == "token"
    assert poll_intervals == [2, 2, 7, 12]
    assert mock_oauth.get_forms("/device_authorization")[0]["resource"] == SERVER
    output = capsys.readouterr().err
    assert "ABCD" in output and f"{ISSUER}/device" in output and "secret" not in output


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        ({}, "access_denied", "issuer_refused"),
        ({"expires_in": 0.1}, "authorization_pending", "login_timeout"),
        ({"verification_uri_complete": "javascript:alert(1)"}, None, "unsafe_url"),
        ({"user_code": "\x1b[2J"}, None, "issuer_unavailable"),
    ],
)
async def test_device_code_failure_raises_and_stores_nothing(mock_oauth, auth, change, error, reason):
    mock_oauth.serve = lambda request: httpx2.Response(200, json=AUTHORIZATION | change)
    if error:
        mock_oauth.token = lambda: httpx2.Response(400, json={"error": error})
    with pytest.raises(OAuthError) as failure:
        await auth.login()
    assert (failure.value.reason, await auth.session()) == (reason, None)


async def test_device_code_unsupported_by_issuer_names_alternative(mock_oauth, auth):
    del mock_oauth.issuer["device_authorization_endpoint"]
    with pytest.raises(OAuthError, match="--no-browser"):
        await auth.login()
