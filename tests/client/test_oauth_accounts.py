"""`ensure_login`, `get_access_token`, and logins that could change the account."""

import asyncio

import httpx2
import jwt
import pytest

from mcpguard.client import Browser, OAuthError
from tests.support.logins import call_tool_as, create_notes_server
from tests.support.mock_oauth import SERVER


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


async def test_step_up_as_other_user_raises_and_keeps_session(url, new_auth, oidc):
    auth = new_auth(url)
    await auth.login()
    oidc.log_in_as("bob")
    with pytest.raises(OAuthError, match=r"account 'bob'.* belongs to 'alice'") as failure:
        await call_tool_as(url, auth, "write")
    assert failure.value.reason == "account_changed"
    assert await call_tool_as(url, auth) == "alice mcp"
    await auth.login()
    assert await call_tool_as(url, auth) == "bob mcp"


async def test_step_up_sends_login_name_as_hint(mock_oauth, create_browser_auth):
    id_token = jwt.encode({"sub": "1", "email": "ann@example.com"}, None, "none")
    mock_oauth.token = lambda: httpx2.Response(200, json={"access_token": "opaque", "id_token": id_token})
    await create_browser_auth(login_hint="ann", prompt="select_account").ensure_login()
    await create_browser_auth(scopes=["write"]).ensure_login()
    hints = [(login["login_hint"], login.get("prompt")) for login in mock_oauth.logins]
    assert hints == [("ann", "select_account"), ("ann@example.com", None)]


async def test_ensure_login_logs_in_once_and_then_needs_no_network(mock_oauth, create_browser_auth):
    await asyncio.gather(*(create_browser_auth().ensure_login() for _ in range(3)))
    mock_oauth.requests.clear()
    assert create_browser_auth().ensure_login_sync().resource == SERVER
    assert (len(mock_oauth.logins), mock_oauth.requests) == (1, [])


async def test_ensure_login_server_without_authorization_returns_none(live_server, new_auth, fake_browser):
    await live_server.serve(create_notes_server().streamable_http_app())
    assert (await new_auth(f"{live_server.url}/mcp").ensure_login(), fake_browser.visits) == (None, [])


async def test_get_access_token_expired_is_refreshed_or_raises(mock_oauth, create_browser_auth, clock):
    def set_token(token):
        tokens = {"access_token": token, "refresh_token": "refresh", "expires_in": 100}
        mock_oauth.token = lambda: httpx2.Response(200, json=tokens)

    auth = create_browser_auth()
    set_token("first")
    assert await auth.get_access_token() == "first"
    mock_oauth.token = lambda: httpx2.Response(503)
    clock.shift(101)
    assert (await auth.ensure_login()).is_expired
    with pytest.raises(OAuthError, match="no usable response"):
        await auth.get_access_token()
    set_token("second")
    assert (auth.get_access_token_sync(), len(mock_oauth.logins)) == ("second", 1)


async def test_get_access_token_bound_to_dpop_key_raises(mock_oauth, create_browser_auth):
    mock_oauth.resource["dpop_bound_access_tokens_required"] = True
    mock_oauth.token = lambda: httpx2.Response(200, json={"access_token": "bound", "token_type": "DPoP"})
    with pytest.raises(OAuthError, match=f"mcpguard login {SERVER} --no-dpop"):
        await create_browser_auth().get_access_token()


async def test_request_cancelled_during_login_logs_how_to_log_in(mock_oauth, new_auth, caplog):
    auth = new_auth(SERVER, transport=mock_oauth.transport, login=Browser(lambda url: timeout.reschedule(0)))
    with pytest.raises(TimeoutError) as failure:
        async with asyncio.timeout(None) as timeout:
            await mock_oauth.post(auth)
    assert f"ensure_login_sync(), or run: mcpguard login {SERVER}" in caplog.text
    assert "ensure_login()" in failure.value.__cause__.__notes__[0]
