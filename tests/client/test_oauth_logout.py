"""Revocation of the tokens that a login replaces, and the login id that a cache uses."""

import httpx2
import pytest

from mcpguard.client import OAuthClient, OAuthError
from tests.support.logins import call_tool_as
from tests.support.mock_oauth import ISSUER


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


def is_refresh_token_active(oidc, session):
    form = {"token": session.refresh_token, "client_id": session.client.id}
    return httpx2.post(f"{oidc.url}/token/introspection", data=form, verify=False).json()["active"]


async def test_logout_after_step_up_revokes_both_refresh_tokens(url, new_auth, oidc, token_directory):
    auth = new_auth(url)
    first = await auth.login()
    assert await call_tool_as(url, auth, "write") == "alice files:write mcp"
    second = await auth.session()
    assert [is_refresh_token_active(oidc, session) for session in (first, second)] == [True, True]
    assert await new_auth(url).logout()
    assert [is_refresh_token_active(oidc, session) for session in (first, second)] == [False, False]
    assert [path.name.partition("-")[0] for path in token_directory.glob("*.json")] == ["client"]


async def test_login_as_other_user_revokes_previous_tokens_immediately(url, new_auth, oidc, token_directory):
    auth = new_auth(url)
    first = await auth.login()
    oidc.log_in_as("bob")
    second = await auth.login()
    assert [is_refresh_token_active(oidc, session) for session in (first, second)] == [False, True]
    assert not any(first.refresh_token in path.read_text() for path in token_directory.iterdir())


@pytest.fixture
def rotating_tokens(mock_oauth):
    def create_response():
        number = len(mock_oauth.get_requests("/token"))
        tokens = {"access_token": f"access-{number}", "refresh_token": f"refresh-{number}", "expires_in": 100}
        return httpx2.Response(200, json=tokens)

    mock_oauth.issuer["revocation_endpoint"] = f"{ISSUER}/revoke"
    mock_oauth.token = create_response


async def test_logout_retries_revocation_that_failed_at_login(mock_oauth, create_browser_auth, rotating_tokens):
    await create_browser_auth().login()
    mock_oauth.serve = lambda request: httpx2.Response(503)
    auth = create_browser_auth(client=OAuthClient(issuer=ISSUER, id="app"))
    await auth.login()
    mock_oauth.serve = lambda request: httpx2.Response(200)
    mock_oauth.requests.clear()
    await auth.logout()
    revoked = {(form["client_id"], form["token"]) for form in mock_oauth.get_forms("/revoke")}
    assert revoked == {("new", "refresh-1"), ("new", "access-1"), ("app", "refresh-2"), ("app", "access-2")}


async def test_logout_one_failed_revocation_still_revokes_others(mock_oauth, create_browser_auth, rotating_tokens):
    auth = create_browser_auth()
    for _ in range(2):
        await auth.login()
    mock_oauth.serve = lambda request: httpx2.Response(503 if b"refresh-1" in request.content else 200)
    with pytest.raises(OAuthError, match="not revoked"):
        await auth.logout()
    assert "refresh-2" in [form["token"] for form in mock_oauth.get_forms("/revoke")]


async def get_login_id(mock_oauth, auth):
    return (await mock_oauth.post(auth)).request.extensions["mcpguard.login_id"]


async def test_login_id_changes_with_login_and_not_with_refresh(
    mock_oauth, create_browser_auth, rotating_tokens, clock
):
    first = await get_login_id(mock_oauth, create_browser_auth())
    clock.shift(95)
    assert await get_login_id(mock_oauth, create_browser_auth()) == first
    assert mock_oauth.get_forms()[-1]["grant_type"] == "refresh_token"

    clock.shift(95)
    mock_oauth.token = lambda: httpx2.Response(200, json={"access_token": "other", "scope": "other"})
    after_scope_change = await get_login_id(mock_oauth, create_browser_auth())
    await create_browser_auth().login()
    after_login = await get_login_id(mock_oauth, create_browser_auth())
    other_account = await get_login_id(mock_oauth, create_browser_auth(account="other"))
    assert len({first, after_scope_change, after_login, other_account}) == 4


async def test_login_id_of_client_credentials_survives_new_token(mock_oauth, create_machine_auth):
    auth = create_machine_auth()
    first = await get_login_id(mock_oauth, auth)
    await auth.login()
    assert (await get_login_id(mock_oauth, auth), len(mock_oauth.get_forms())) == (first, 2)
