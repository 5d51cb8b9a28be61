"""Reuse and renewal of stored tokens and registrations when options, servers and issuers change."""

import asyncio
import json

import httpx2
import pytest

from mcpguard.client import Browser, IdentityAssertion, OAuth, OAuthClient, StoredOnly
from mcpguard.oauth.errors import OAuthError
from tests.support.mock_oauth import ISSUER, SERVER

OTHER_ISSUER = "https://id2.test"
APP_CLIENT = OAuthClient(issuer=ISSUER, id="app", secret="s3cret")


def set_token_response(mock_oauth, status=200, **document):
    mock_oauth.token = lambda: httpx2.Response(status, json=document)


def reject_token(mock_oauth, token):
    mock_oauth.serve = lambda request: httpx2.Response(401 if request.headers["authorization"].endswith(token) else 200)


def switch_issuer(mock_oauth):
    mock_oauth.resource["authorization_servers"] = [OTHER_ISSUER]
    mock_oauth.issuer |= {
        "issuer": OTHER_ISSUER,
        "token_endpoint": f"{OTHER_ISSUER}/token",
        "registration_endpoint": f"{OTHER_ISSUER}/register",
    }


@pytest.fixture
def first_tokens(mock_oauth):
    set_token_response(mock_oauth, access_token="first", refresh_token="refresh-token", expires_in=100)


async def test_session_with_new_configured_scopes_steps_up(mock_oauth, create_browser_auth):
    for scopes in (["read"], ["write"], ["read"], ["write"]):
        await mock_oauth.post(create_browser_auth(scopes=scopes))
    assert [login["scope"] for login in mock_oauth.logins] == ["read", "read write"]


async def test_machine_clients_get_separate_tokens_for_resource(mock_oauth, create_machine_auth):
    for name in ("one", "two", "one"):
        await mock_oauth.post(create_machine_auth(client=OAuthClient(issuer=ISSUER, id=name, secret="s3cret")))
    assert [form["resource"] for form in mock_oauth.get_forms()] == [SERVER] * 2


async def test_session_of_other_client_is_not_used(mock_oauth, create_browser_auth):
    await mock_oauth.post(create_browser_auth())
    await mock_oauth.post(create_browser_auth(client=APP_CLIENT))
    assert [login["client_id"] for login in mock_oauth.logins] == ["new", "app"]


async def test_session_of_other_issuer_is_not_used(mock_oauth, create_browser_auth):
    await mock_oauth.post(create_browser_auth())
    assert await create_browser_auth(issuer=OTHER_ISSUER).session() is None


async def test_client_secret_is_used_only_with_its_id_and_not_stored(mock_oauth, create_browser_auth, token_directory):
    mock_oauth.issuer["revocation_endpoint"] = f"{ISSUER}/revoke"
    await mock_oauth.post(create_browser_auth())
    await create_browser_auth(client=APP_CLIENT).logout()
    assert mock_oauth.get_forms("/revoke")[0]["client_id"] == "new"
    await mock_oauth.post(create_browser_auth(client=APP_CLIENT))
    assert not any("s3cret" in path.read_text() for path in token_directory.iterdir())


async def test_issuer_change_reuses_no_registration_token_or_scope(mock_oauth, create_browser_auth, first_tokens):
    mock_oauth.challenge = 'Bearer scope="old"'
    await mock_oauth.post(create_browser_auth())
    switch_issuer(mock_oauth)
    reject_token(mock_oauth, "first")
    set_token_response(mock_oauth, access_token="second")
    assert (await mock_oauth.post(create_browser_auth())).status_code == 200
    assert [request.headers["host"] for request in mock_oauth.get_requests("/register")] == ["id.test", "id2.test"]
    assert [form["grant_type"] for form in mock_oauth.get_forms()] == ["authorization_code"] * 2
    assert [login.get("scope") for login in mock_oauth.logins] == ["old", None]


async def test_server_newly_requiring_dpop_starts_new_login(mock_oauth, create_browser_auth, first_tokens):
    await mock_oauth.post(create_browser_auth())
    mock_oauth.resource["dpop_bound_access_tokens_required"] = True
    reject_token(mock_oauth, "first")
    set_token_response(mock_oauth, access_token="bound", token_type="DPoP")
    await mock_oauth.post(create_browser_auth())
    assert ["dpop_jkt" in login for login in mock_oauth.logins] == [False, True]


@pytest.mark.parametrize(
    ("response", "is_preserved"),
    [
        ({"access_token": "second"}, True),
        ({"status": 400, "error": "temporarily_unavailable"}, True),
        ({"status": 401, "error": "invalid_client"}, True),
        ({"status": 400, "error": "invalid_grant"}, False),
    ],
)
async def test_refresh_token_is_deleted_only_when_rejected(
    mock_oauth, create_browser_auth, first_tokens, clock, response, is_preserved
):
    auth = create_browser_auth(client=APP_CLIENT)
    await mock_oauth.post(auth)
    set_token_response(mock_oauth, **response)
    clock.shift(95)
    assert (await mock_oauth.post(auth)).status_code == 200
    assert (await auth.session()).refresh_token == ("refresh-token" if is_preserved else None)


async def test_registration_describes_native_client_and_reports_rejection(mock_oauth, create_browser_auth):
    mock_oauth.register = lambda: httpx2.Response(400, json={"error": "invalid_redirect_uri"})
    with pytest.raises(OAuthError, match="invalid_redirect_uri"):
        await mock_oauth.post(create_browser_auth())
    client_metadata = json.loads(mock_oauth.get_requests("/register")[0].content)
    assert (client_metadata["application_type"], httpx2.URL(*client_metadata["redirect_uris"]).host) == (
        "native",
        "127.0.0.1",
    )
    assert mock_oauth.logins == []


@pytest.mark.parametrize("cause", ["deleted", "expired"])
async def test_registration_expired_or_deleted_is_repeated(mock_oauth, create_browser_auth, first_tokens, clock, cause):
    await mock_oauth.post(create_browser_auth())
    if cause == "expired":
        clock.shift(31 * 24 * 3600)
    else:
        clock.shift(95)
        set_token_response(mock_oauth, 401, error="invalid_client")
        await mock_oauth.post(create_browser_auth())
    set_token_response(mock_oauth, access_token="second")
    await create_browser_auth().login()
    assert len(mock_oauth.get_requests("/register")) == 2


@pytest.mark.parametrize(("challenge", "logins"), [('Bearer error="insufficient_scope",', 2), ("Bearer", 1)])
async def test_status_403_starts_login_only_for_insufficient_scope(mock_oauth, create_browser_auth, challenge, logins):
    mock_oauth.serve = lambda request: httpx2.Response(403, headers={"www-authenticate": f'{challenge} scope="more"'})
    assert (await mock_oauth.post(create_browser_auth())).status_code == 403
    assert len(mock_oauth.logins) == logins


async def test_request_marked_non_interactive_opens_no_browser(mock_oauth, create_browser_auth):
    assert (
        await mock_oauth.post(create_browser_auth(), extensions={"mcp.no_interactive_login": True})
    ).status_code == 401
    assert mock_oauth.logins == []


async def test_logout_failed_revocation_raises_and_deletes_tokens(mock_oauth, create_browser_auth, first_tokens):
    mock_oauth.issuer["revocation_endpoint"] = f"{ISSUER}/revoke"
    auth = create_browser_auth()
    assert "first" not in repr(await auth.login())
    mock_oauth.serve = lambda request: httpx2.Response(503)
    with pytest.raises(OAuthError) as failure:
        await auth.logout()
    assert (failure.value.reason, await auth.session()) == ("not_revoked", None)


async def test_stored_only_error_suggests_login_command_for_same_account(mock_oauth, create_machine_auth):
    with pytest.raises(OAuthError) as failure:
        await mock_oauth.post(
            create_machine_auth(login=StoredOnly(), client=APP_CLIENT, account="my work", allow_private=True)
        )
    options = f"'--account=my work' --issuer={ISSUER} --client-id=app --allow-private"
    assert str(failure.value).endswith(f"Run: mcpguard login {SERVER} {options}")


@pytest.fixture
async def create_auth_during_outage(mock_oauth, create_browser_auth, first_tokens, clock):
    """A factory of `OAuth` objects whose token is due for refresh while the token endpoint fails after a delay."""

    async def handle_slowly(request):
        await asyncio.sleep(0.05 if request.url.path == "/token" else 0)
        return mock_oauth.handle_request(request)

    await mock_oauth.post(create_browser_auth())
    clock.shift(91)
    set_token_response(mock_oauth, 503)
    mock_oauth.requests.clear()
    return lambda: OAuth(SERVER, login=StoredOnly(), transport=httpx2.MockTransport(handle_slowly))


async def test_refresh_failure_is_shared_and_valid_token_is_still_used(mock_oauth, create_auth_during_outage, clock):
    responses = await asyncio.gather(*(mock_oauth.post(create_auth_during_outage()) for _ in range(5)))
    assert [response.status_code for response in (*responses, await mock_oauth.post(create_auth_during_outage()))] == [
        200
    ] * 6
    assert len(mock_oauth.get_forms()) == 1
    clock.shift(31)
    set_token_response(mock_oauth, access_token="second")
    assert (await mock_oauth.post(create_auth_during_outage())).request.headers["authorization"] == "Bearer second"


async def test_refresh_failure_with_rejected_token_is_shared_then_retried(mock_oauth, create_auth_during_outage):
    await mock_oauth.post(create_auth_during_outage())
    reject_token(mock_oauth, "first")
    failures = await asyncio.gather(
        *(mock_oauth.post(create_auth_during_outage()) for _ in range(5)), return_exceptions=True
    )
    assert ([failure.reason for failure in failures], len(mock_oauth.get_forms())) == (["issuer_unavailable"] * 5, 2)
    set_token_response(mock_oauth, access_token="second")
    assert (await mock_oauth.post(create_auth_during_outage())).status_code == 200


async def test_slow_login_with_memory_storage_opens_one_browser(mock_oauth, clock):
    async def consent_slowly(url):
        clock.shift(200)
        await asyncio.sleep(0.1)
        await mock_oauth.consent(url)

    auth = OAuth(SERVER, login=Browser(consent_slowly), tokens=":memory:", transport=mock_oauth.transport)
    await asyncio.gather(mock_oauth.post(auth), mock_oauth.post(auth))
    assert len(mock_oauth.logins) == 1


async def test_login_failure_does_not_affect_later_requests(mock_oauth, create_machine_auth):
    auth = create_machine_auth()
    set_token_response(mock_oauth, 503)
    with pytest.raises(OAuthError):
        await mock_oauth.post(auth)
    set_token_response(mock_oauth, access_token="first")
    assert (await mock_oauth.post(auth)).status_code == 200


async def test_login_cancellation_propagates_and_deletes_registration(mock_oauth, create_browser_auth, new_auth):
    auth = new_auth(SERVER, transport=mock_oauth.transport, login=Browser(lambda url: login.cancel()))
    login = asyncio.create_task(auth.login())
    await asyncio.wait([login])
    assert login.cancelled()
    await create_browser_auth().login()
    assert len(mock_oauth.get_requests("/register")) == 2


async def test_identity_assertion_without_provider_metadata_sends_no_id_token(mock_oauth, create_machine_auth):
    mock_oauth.serve = lambda request: httpx2.Response(404)
    with pytest.raises(OAuthError) as failure:
        await mock_oauth.post(
            create_machine_auth(login=IdentityAssertion(OAuthClient(issuer=OTHER_ISSUER, id="app"), "id token"))
        )
    assert (failure.value.reason, mock_oauth.get_forms()) == ("issuer_unavailable", [])


async def test_registration_with_client_metadata_document_is_skipped(mock_oauth, create_browser_auth):
    mock_oauth.issuer["client_id_metadata_document_supported"] = True
    await mock_oauth.post(create_browser_auth(client_metadata_url="https://app.test/client.json"))
    assert mock_oauth.logins[0]["client_id"] == "https://app.test/client.json"
    assert not mock_oauth.get_requests("/register")


@pytest.mark.parametrize(
    ("status", "response", "message"),
    [(400, {"error": "invalid_client_metadata"}, "invalid_client_metadata"), (201, {}, "response is invalid")],
)
async def test_registration_failure_is_not_retried_and_opens_no_browser(
    mock_oauth, create_browser_auth, status, response, message
):
    mock_oauth.register = lambda: httpx2.Response(status, json=response)
    with pytest.raises(OAuthError, match=message):
        await mock_oauth.post(create_browser_auth())
    assert len(mock_oauth.get_requests("/register")) == 1 and not mock_oauth.logins


async def test_registration_without_endpoint_raises(mock_oauth, create_browser_auth):
    del mock_oauth.issuer["registration_endpoint"]
    with pytest.raises(OAuthError, match="has no registration_endpoint"):
        await mock_oauth.post(create_browser_auth())


@pytest.mark.parametrize("token_fields", [{"refresh_token": "again"}, {"expires_in": 60}])
async def test_session_without_expiry_or_refresh_token_is_not_due_for_refresh(
    mock_oauth, create_browser_auth, clock, token_fields
):
    mock_oauth.token, auth = (
        lambda: httpx2.Response(200, json={"access_token": "token"} | token_fields),
        create_browser_auth(),
    )
    await mock_oauth.post(auth)
    clock.shift(120)
    assert not (await auth.session()).is_refresh_due
