"""What a release's OAuth client stored: plain token files, and the sealed records and cookies of `WebLogin`."""

import asyncio
import json
import shutil
from contextlib import aclosing

import filelock
import httpx2
import jwt
import platformdirs
import pytest

from mcpguard.client import Browser, OAuthError
from tests.compatibility import deployment
from tests.compatibility.deployment import ISSUER, REMOTE_RESOURCE, create_oauth, fetch_accepted_token, parse_form

REFRESH_FORM = {
    "grant_type": "refresh_token",
    "refresh_token": "refresh-alice",
    "resource": REMOTE_RESOURCE,
    "client_id": "registered-client",
    "client_secret": "registered-secret",
}


@pytest.fixture
def auth(mock_network, restored_token_directory):
    return create_oauth(mock_network, restored_token_directory)


@pytest.fixture
async def logins(mock_network, restored_store_url):
    async with aclosing(deployment.create_web_login(mock_network, restored_store_url)) as web_login:
        yield web_login


def flatten_json(value, prefix=""):
    """Return the leaves of nested JSON objects by dotted path."""
    if not isinstance(value, dict):
        return {prefix.removeprefix("."): value}
    return {path: leaf for key, item in value.items() for path, leaf in flatten_json(item, f"{prefix}.{key}").items()}


async def test_token_file_from_release_is_used_without_issuer_request(auth, mock_network, release_values):
    session = await auth.session()
    assert (session.issuer, session.scopes) == (ISSUER, ("mcp",))
    assert await fetch_accepted_token(mock_network, auth) == "access-alice"
    [request] = mock_network.requests
    assert request.headers["authorization"] == "DPoP access-alice"
    assert jwt.get_unverified_header(request.headers["dpop"])["jwk"] == release_values["token_files"]["dpop_jwk"]


async def test_token_file_after_expiry_is_refreshed(auth, mock_network, release_clock):
    release_clock.shift(600)
    assert await fetch_accepted_token(mock_network, auth) == "renewed-alice"
    assert [parse_form(request) for request in mock_network.get_requests("/token")] == [REFRESH_FORM]


async def test_token_file_after_refresh_keeps_every_released_field(
    auth, mock_network, restored_token_directory, release_values, release_clock
):
    """A renamed field that has a default decodes without an error, so only the rewritten file shows it."""
    path = restored_token_directory / release_values["token_files"]["session_file"]
    expected = flatten_json(json.loads(path.read_text()))
    expected["record.access_token"] = "renewed-alice"
    expected["record.renew_at"] += 601
    release_clock.shift(600)
    await fetch_accepted_token(mock_network, auth)
    actual = flatten_json(json.loads(path.read_text()))
    assert {field: actual.get(field, "missing") for field in expected} == expected


async def test_token_file_of_client_credentials_is_used_without_issuer_request(mock_network, restored_token_directory):
    auth = deployment.create_service_oauth(mock_network, restored_token_directory)
    assert await fetch_accepted_token(mock_network, auth) == "access-service"
    assert mock_network.get_requests("/token") == []


async def test_token_file_in_default_directory_is_found(mock_network, restored_token_directory, monkeypatch, tmp_path):
    monkeypatch.delenv("MCPGUARD_TOKENS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    shutil.copytree(restored_token_directory, platformdirs.user_state_path("mcpguard") / "tokens")
    assert await fetch_accepted_token(mock_network, create_oauth(mock_network, None)) == "access-alice"


async def test_registration_file_of_rejected_client_is_deleted(
    mock_network, restored_token_directory, release_values, release_clock
):
    """Deletion needs the file's name and contents. Unlike a second login, it does not need the registered port."""
    [path] = restored_token_directory.glob("client-*.json")
    urls = []
    login = Browser(open=urls.append, redirect_uri=release_values["token_files"]["redirect_uri"], timeout=1)
    mock_network.token_error = "invalid_client"
    release_clock.shift(600)
    async with httpx2.AsyncClient(transport=mock_network.transport) as http:
        await http.post(REMOTE_RESOURCE, auth=create_oauth(mock_network, restored_token_directory, login))
    assert (path.exists(), urls) == (False, [])


async def test_session_lock_file_held_by_release_blocks_logout(auth, restored_token_directory, release_values):
    with filelock.FileLock(restored_token_directory / release_values["token_files"]["lock_files"]["session"]):
        logout = asyncio.create_task(auth.logout())
        await asyncio.wait([logout], timeout=0.5)
        assert not logout.done()
    assert await logout is True


async def test_login_lock_file_held_by_release_blocks_login(auth, restored_token_directory, release_values):
    with filelock.FileLock(restored_token_directory / release_values["token_files"]["lock_files"]["turn"]):
        login = asyncio.create_task(auth.login())
        await asyncio.wait([login], timeout=0.5)
        assert not login.done()
    with pytest.raises(OAuthError) as raised:
        await login
    assert raised.value.reason == "login_required"


async def test_web_session_from_release_is_used_and_refreshed(logins, mock_network, release_clock):
    auth = logins.auth(REMOTE_RESOURCE, "alice")
    assert await fetch_accepted_token(mock_network, auth) == "access-alice"
    release_clock.shift(600)
    assert await fetch_accepted_token(mock_network, auth) == "renewed-alice"
    assert [parse_form(request) for request in mock_network.get_requests("/token")] == [REFRESH_FORM]


async def test_web_registration_from_release_is_reused(logins, mock_network):
    async with deployment.create_web_client(logins) as browser:
        response = await browser.get("/login", params={"user": "erin"})
    assert deployment.parse_query(response.headers["location"])["client_id"] == "registered-client"
    assert mock_network.get_requests("/register") == []


async def test_web_login_started_at_release_completes(logins, mock_network, store_values):
    url = store_values["web"]["authorization_url"]
    async with deployment.create_web_client(logins, store_values["web"]["cookies"]) as browser:
        response = await browser.get("/callback", params=deployment.create_callback_query(url, "dave"))
    assert response.status_code == 200, response.text
    assert response.json() == {"user": "dave", "server": REMOTE_RESOURCE, "issuer": ISSUER, "scopes": ["mcp"]}
    verifier = parse_form(mock_network.get_requests("/token")[0])["code_verifier"]
    assert deployment.hash_base64url(verifier) == deployment.parse_query(url)["code_challenge"]
    assert await fetch_accepted_token(mock_network, logins.auth(REMOTE_RESOURCE, "dave")) == "access-dave"


@pytest.mark.parametrize("store_backend", ["sqlite"])  # Redis expires the lock by the real clock.
async def test_web_session_lock_held_by_release_blocks_logout_until_expiry(logins, release_clock):
    logout = asyncio.create_task(logins.auth(REMOTE_RESOURCE, "carol").logout())
    await asyncio.wait([logout], timeout=1)
    assert not logout.done()
    release_clock.shift(60)
    assert await logout is True
