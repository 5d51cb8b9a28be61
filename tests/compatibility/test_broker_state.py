"""What a release's broker stored, and what it sent to clients and browsers."""

import asyncio

import jwt
import platformdirs
import pytest

from tests.compatibility import deployment
from tests.compatibility.deployment import BrokerClient, create_callback_query, parse_form
from tests.compatibility.snapshots import restore_store

MAX_GRANTS_PER_USER = 100

with_one_backend = pytest.mark.parametrize("store_backend", ["sqlite"])


@pytest.fixture
def values(store_values):
    return store_values["broker"]


@pytest.fixture
async def client(restored_store_url, values):
    async with deployment.connect_guard(deployment.create_broker(restored_store_url)) as http:
        yield BrokerClient(http, values["registration"])


def get_identity(tokens):
    """Return `sub`, `name` and `scope` of the access token in a token response."""
    assert "access_token" in tokens, tokens
    claims = jwt.decode(tokens["access_token"], options={"verify_signature": False})
    return claims["sub"], claims["name"], claims["scope"]


@with_one_backend
async def test_signing_key_with_same_secret_equals_released_key(client, values):
    assert (await client.http.get("oauth/jwks")).json() == values["jwks"]


async def test_access_token_from_release_is_accepted(client, values):
    response = await deployment.send_request(client.http, "tools/list", token=values["alice"]["access_token"])
    assert response.status_code == 200


@with_one_backend
async def test_client_id_from_release_keeps_name_and_secret(client, values):
    page = await client.request_authorization()
    assert page.status_code == 200
    assert "Released client" in page.text
    client.credentials["client_secret"] = "incorrect"
    assert (await client.redeem_code(values["code"]))["error"] == "invalid_client"


@with_one_backend
async def test_consent_form_from_release_completes_login(client, values):
    client.http.cookies.update(values["consent_page_cookies"])
    response = await client.submit_consent(values["consent_form"])
    assert response.status_code == 303
    query = await client.send_callback(create_callback_query(response.headers["location"], "erin"))
    assert query["state"] == "client-state"
    assert get_identity(await client.redeem_code(query["code"])) == ("erin", "Erin", "mcp")


@with_one_backend
async def test_consent_cookie_from_release_skips_consent_page_until_expiry(client, values, release_clock):
    client.http.cookies.update(values["login_cookies"])
    response = await client.request_authorization()
    assert response.status_code == 303
    assert response.headers["location"].startswith(f"{deployment.ISSUER}/authorize?")
    release_clock.shift(30 * 86400)
    assert (await client.request_authorization()).status_code == 200


@with_one_backend
async def test_login_cookie_from_release_completes_login(client, values, mock_network):
    client.http.cookies.update(values["login_cookies"])
    query = await client.send_callback(create_callback_query(values["upstream_url"], "erin"))
    assert query["state"] == "client-state"
    assert get_identity(await client.redeem_code(query["code"])) == ("erin", "Erin", "mcp")
    verifier = parse_form(mock_network.get_requests("/token")[0])["code_verifier"]
    assert deployment.hash_base64url(verifier) == deployment.parse_query(values["upstream_url"])["code_challenge"]


@with_one_backend
@pytest.mark.parametrize("override", [{"code": "erin.other-nonce"}, {"iss": None}], ids=["wrong_nonce", "missing_iss"])
async def test_login_cookie_from_release_rejects_invalid_response(client, values, override):
    client.http.cookies.update(values["login_cookies"])
    query = create_callback_query(values["upstream_url"], "erin") | override
    redirect_query = await client.send_callback({name: value for name, value in query.items() if value})
    assert redirect_query.get("error") == "access_denied"


async def test_code_from_release_is_redeemed_once(client, values):
    assert get_identity(await client.redeem_code(values["code"])) == ("dave", "Dave", "mcp")
    assert (await client.redeem_code(values["code"]))["error"] == "invalid_grant"


async def test_refresh_token_from_release_refreshes_upstream_session(client, values, mock_network, release_clock):
    release_clock.shift(86400)
    assert get_identity(await client.refresh_token(values["alice"]["refresh_token"])) == ("alice", "Alice", "mcp")
    assert [parse_form(request)["refresh_token"] for request in mock_network.get_requests("/token")] == [
        "refresh-alice"
    ]


@with_one_backend
async def test_grant_without_upstream_refresh_token_uses_stored_access_token(client, values, mock_network):
    assert get_identity(await client.refresh_token(values["bob"]["refresh_token"])) == ("bob", "Bob", "mcp")
    assert mock_network.get_requests("/userinfo")[0].headers["authorization"] == "Bearer access-bob"


@with_one_backend
async def test_refresh_token_used_at_release_revokes_grant_after_grace_period(client, values, release_clock):
    assert get_identity(await client.refresh_token(values["used_refresh_token"])) == ("alice", "Alice", "mcp")
    release_clock.shift(660)
    assert (await client.refresh_token(values["used_refresh_token"]))["error"] == "invalid_grant"
    assert (await client.refresh_token(values["alice"]["refresh_token"]))["error"] == "invalid_grant"


@with_one_backend
async def test_grant_locked_by_release_is_refreshed_after_lock_expiry(client, values, mock_network, release_clock):
    refresh = asyncio.create_task(client.refresh_token(values["carol"]["refresh_token"]))
    await asyncio.wait([refresh], timeout=1)
    assert mock_network.get_requests("/token") == []
    release_clock.shift(60)
    assert get_identity(await refresh) == ("carol", "Carol", "mcp")


@with_one_backend
async def test_grant_from_release_counts_against_user_limit(client, values):
    client.http.cookies.update(values["login_cookies"])
    for _ in range(MAX_GRANTS_PER_USER):
        assert "access_token" in await client.redeem_code(await client.fetch_code("bob"))
    assert (await client.refresh_token(values["bob"]["refresh_token"])).get("error") == "invalid_grant"


@with_one_backend
async def test_broker_without_store_opens_default_database(
    mock_network, release_directory, values, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    path = platformdirs.user_state_path("mcpguard", ensure_exists=True) / "broker.sqlite3"
    restore_store(f"sqlite:///{path}", (release_directory / "sqlite.sql").read_text())
    async with deployment.connect_guard(deployment.create_broker()) as http:
        tokens = await BrokerClient(http, values["registration"]).refresh_token(values["alice"]["refresh_token"])
    assert get_identity(tokens) == ("alice", "Alice", "mcp")
