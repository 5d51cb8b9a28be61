"""Requests to the provider, validation of its responses, and the access policy."""

import asyncio

import httpx2
import pytest

from mcpguard.broker import quotas, refresh
from mcpguard.broker.authorization_endpoint import MAX_REJECTED_CODES_PER_ADDRESS
from mcpguard.broker.providers import UpstreamSession
from mcpguard.oauth.http import REQUEST_TIMEOUT
from tests.broker.fakes import (
    INVALID_GRANT,
    PUBLIC_ADDRESS,
    Client,
    decode_claims,
    get_oauth_error,
    is_login_denied,
    omit_none,
    parse_success_response,
)
from tests.support.issuer import RESOURCE, get_rsa_key


async def test_provider_request_contains_no_client_parameters(client, provider):
    await client.login(scope="files:read")
    (params,) = provider.get_requests("authorization")
    assert (
        params.pop("state") != "mine"
        and params.pop("nonce")
        and params.pop("code_challenge") not in client.build_authorization_url()
    )
    assert params == {
        "client_id": "broker",
        "redirect_uri": f"{RESOURCE}/oauth/callback",
        "response_type": "code",
        "scope": "openid email profile offline_access",
        "prompt": "consent",
        "code_challenge_method": "S256",
    }


@pytest.mark.parametrize("changes", [{"iss": "https://other.example"}, {"iss": None}, {"error": "access_denied"}])
async def test_invalid_callback_redeems_no_code(client, provider, changes):
    provider.callback_changes = changes
    assert await is_login_denied(client)
    assert not provider.get_requests("token")


@pytest.mark.parametrize(
    "changes",
    [
        {"iss": "https://other.example"},
        {"aud": "another app"},
        {"aud": "another app", "azp": "broker"},
        {"aud": ["broker", "another app"]},
        {"azp": "another app"},
        {"nonce": "another login's"},
        {"nonce": None},
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**40},
        {"sub": None},
        {"sub": "bob"},
    ],
)
async def test_invalid_id_token_denies_login(client, provider, changes):
    provider.id_token_changes = changes
    assert await is_login_denied(client)


@pytest.mark.parametrize("subject", ["", "s" * 256])
async def test_empty_or_oversized_subject_denies_login(client, provider, subject):
    provider.users["alice"]["sub"] = subject
    assert await is_login_denied(client)


async def test_missing_or_untrusted_signature_denies_login(client, provider):
    provider.key = get_rsa_key("untrusted")
    assert await is_login_denied(client)
    for id_token in None, "eyJhbGciOiJub25lIn0.e30.":
        provider.token_changes = {"id_token": id_token}
        assert await is_login_denied(client)


async def test_allow_condition_denies_other_users(client, provider, caplog):
    provider.current_user = "carol"
    assert await is_login_denied(client)
    assert "sub 'carol', `allow` gave false" in caplog.text


async def test_unverified_email_is_ignored(client, provider, caplog):
    provider.users["alice"]["email_verified"] = False
    assert await is_login_denied(client)
    assert "dropped the email claim of sub 'alice': email_verified is False" in caplog.text


async def test_email_verification_does_not_apply_to_another_address(client, provider):
    provider.id_token_changes = {"email": "alice@example.org"}
    provider.response_overrides["userinfo"] = httpx2.Response(200, json={"sub": "alice", "email": "boss@example.com"})
    assert await is_login_denied(client)


async def test_email_stays_verified_until_address_changes(client, provider):
    provider.response_overrides["userinfo"] = httpx2.Response(200, json={"sub": "alice", "email": "alice@example.com"})
    tokens = await client.login()
    provider.token_changes = {"id_token": None}
    tokens = parse_success_response(await client.refresh(tokens))
    provider.response_overrides["userinfo"] = httpx2.Response(200, json={"sub": "alice", "email": "boss@example.com"})
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_upstream_scopes_are_configurable(deployment, client, provider):
    await deployment.start({"upstream_scopes": ["email", "groups"]})
    await client.login()
    assert provider.get_requests("authorization")[0]["scope"] == "openid email groups"


async def test_scopes_are_granted_by_condition(deployment, client, provider):
    assert (await client.login(scope="files:write"))["scope"] == "mcp files:write"
    provider.current_user = "bob"
    client.browser.cookies.clear()
    assert decode_claims(await client.login(scope="files:read files:write"))["scope"] == "mcp files:read"
    await deployment.start({"scopes": {"mcp": '"editors" in claims.groups'}})
    assert await is_login_denied(client)


async def test_false_condition_matches_no_user(deployment, client):
    await deployment.start({"scopes": {"mcp": True, "files:read": False}})
    assert (await client.login(scope="files:read"))["scope"] == "mcp"
    await deployment.start({"allow": False})
    assert await is_login_denied(client)


async def test_granted_scope_allows_implied_scopes(deployment, client, provider):
    scopes = {"mcp": True, "files:admin": '"editors" in claims.groups'}
    await deployment.start({"scopes": scopes}, implies={"files:admin": ["files:read"]})
    assert (await client.login(scope="files:read"))["scope"] == "mcp files:read"
    provider.current_user = "bob"
    assert (await client.login(scope="files:read"))["scope"] == "mcp"


async def test_selected_claims_are_copied_within_size_limit(deployment, client, provider):
    await deployment.start({"claims": ["groups"]})
    claims = decode_claims(await client.login())
    assert claims["groups"] == ["editors"] and "email" not in claims
    provider.users["alice"]["groups"] = ["g" * 50] * 1000
    assert await is_login_denied(client)


async def test_refresh_reevaluates_access_policy(client, provider):
    tokens = await client.login(scope="files:write")
    provider.token_changes = {"id_token": None}
    del provider.users["alice"]["groups"]
    tokens = parse_success_response(await client.refresh(tokens))
    assert tokens["scope"] == "mcp"
    provider.users["alice"]["email"] = "alice@example.org"
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


@pytest.mark.parametrize("token_changes", [{}, {"refresh_token": None}])
async def test_disabled_user_loses_access_at_token_expiry(deployment, client, provider, clock, token_changes):
    provider.token_changes = token_changes
    tokens = parse_success_response(await client.refresh(await client.login()))
    alice = provider.users.pop("alice")
    clock.shift(611)
    assert await deployment.call_tool(tokens) == 401
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT
    provider.users["alice"] = alice
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_refresh_without_refresh_token_or_userinfo_is_rejected(client, provider):
    provider.token_changes = {"refresh_token": None}
    del provider.metadata["userinfo_endpoint"]
    assert get_oauth_error(await client.refresh(await client.login())) == INVALID_GRANT


@pytest.mark.parametrize("error", ["interaction_required", "consent_required", "admin_policy_enforced", "org_internal"])
async def test_user_specific_provider_error_revokes_grant(deployment, client, provider, error):
    tokens = await client.login()
    provider.response_overrides["token"] = httpx2.Response(400, json={"error": error})
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT
    assert await deployment.call_tool(tokens) == 401


async def test_refresh_with_changed_subject_is_rejected(client, provider):
    tokens = await client.login()
    provider.users["alice"]["sub"] = "bob"
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


@pytest.mark.parametrize(
    ("endpoint", "response"),
    [
        ("token", httpx2.ConnectError("refused")),
        ("token", httpx2.Response(500, json={"error": "invalid_grant"})),
        ("token", httpx2.Response(429)),
        ("token", httpx2.Response(401, json={"error": "invalid_client"})),
        ("userinfo", httpx2.Response(503)),
        ("userinfo", httpx2.Response(429, json={"error": "slow_down"})),
        ("keys", httpx2.Response(503)),
        ("openid-configuration", httpx2.Response(503)),
    ],
)
async def test_provider_outage_during_refresh_keeps_grant(deployment, client, provider, clock, endpoint, response):
    tokens = await client.login()
    await deployment.start()
    provider.response_overrides[endpoint] = response
    failed = await client.refresh(tokens)
    assert (get_oauth_error(failed), failed.headers["retry-after"]) == ((503, "temporarily_unavailable"), "5")
    assert await deployment.call_tool(tokens) == 200
    provider.response_overrides.clear()
    clock.shift(7200)
    assert await deployment.call_tool(parse_success_response(await client.refresh(tokens))) == 200


@pytest.mark.parametrize("endpoint", ["openid-configuration", "token"])
async def test_provider_outage_during_login_is_reported_to_client(client, provider, endpoint):
    provider.response_overrides[endpoint] = httpx2.Response(503)
    params = await client.authorize()
    assert (params["error"], params["iss"]) == ("temporarily_unavailable", RESOURCE)


@pytest.fixture
def block_provider(deployment, provider):
    """A function that blocks requests to the provider. It returns a queue of them and an event that releases them."""

    def start_blocking():
        blocked_requests, release = asyncio.Queue(), asyncio.Event()

        async def respond_after_release(request):
            blocked_requests.put_nowait(request)
            await release.wait()
            return await provider(request)

        deployment.provider = respond_after_release
        return blocked_requests, release

    return start_blocking


async def test_concurrent_refresh_waits_for_lock_holder(client, provider, block_provider):
    tokens = await client.login()
    blocked_requests, release = block_provider()
    first = asyncio.create_task(client.refresh(tokens))
    await blocked_requests.get()
    second = asyncio.create_task(client.refresh(tokens))
    await asyncio.sleep(0.2)
    release.set()
    assert parse_success_response(await first)["refresh_token"] == parse_success_response(await second)["refresh_token"]
    assert len(provider.get_requests("token")) == 2


async def test_provider_timeout_releases_refresh_lock(client, block_provider, monkeypatch):
    tokens = await client.login()
    _, release = block_provider()
    with monkeypatch.context() as patch:
        patch.setattr(refresh, "PROVIDER_TIMEOUT", 0.01)
        async with asyncio.timeout(REQUEST_TIMEOUT / 2):
            assert get_oauth_error(await client.refresh(tokens)) == (503, "temporarily_unavailable")
    release.set()
    parse_success_response(await client.refresh(tokens))


async def test_invalid_codes_are_limited_per_address(deployment, provider, clock):
    untrusted_client = await deployment.register_client(PUBLIC_ADDRESS.format(1))
    provider.callback_changes = {"code": "invalid"}
    errors = [(await untrusted_client.authorize())["error"] for _ in range(MAX_REJECTED_CODES_PER_ADDRESS + 1)]
    assert errors == ["access_denied"] * MAX_REJECTED_CODES_PER_ADDRESS + ["temporarily_unavailable"]
    assert len(provider.get_requests("token")) == MAX_REJECTED_CODES_PER_ADDRESS

    provider.callback_changes = {}
    other_client = await deployment.register_client(PUBLIC_ADDRESS.format(2))
    assert {
        await deployment.call_tool(await other_client.login()) for _ in range(MAX_REJECTED_CODES_PER_ADDRESS + 1)
    } == {200}
    clock.shift(61)
    assert "code" in await untrusted_client.authorize()


async def run_concurrent_logins(deployment, count):
    """Run `count` concurrent logins from one address and return the error code, or None, of each."""
    client = await deployment.register_client()
    clients = [Client(deployment.create_browser(PUBLIC_ADDRESS.format(1)), RESOURCE, client.id) for _ in range(count)]
    return [params.get("error") for params in await asyncio.gather(*map(Client.authorize, clients))]


@pytest.fixture
def slow_token_endpoint(provider):
    provider.delays["token"] = 0.3


async def test_concurrent_logins_from_one_address_are_queued(deployment, slow_token_endpoint):
    assert await run_concurrent_logins(deployment, 50) == [None] * 50


async def test_login_queue_times_out(deployment, slow_token_endpoint, monkeypatch):
    monkeypatch.setattr(quotas, "QUEUE_TIMEOUT", 0)
    assert set(await run_concurrent_logins(deployment, 50)) == {None, "temporarily_unavailable"}


async def test_concurrent_invalid_codes_stay_below_twice_the_quota(deployment, provider, slow_token_endpoint):
    provider.callback_changes = {"code": "invalid"}
    assert set(await run_concurrent_logins(deployment, 3 * MAX_REJECTED_CODES_PER_ADDRESS)) == {
        "access_denied",
        "temporarily_unavailable",
    }
    assert len(provider.get_requests("token")) < 2 * MAX_REJECTED_CODES_PER_ADDRESS


@pytest.mark.parametrize("endpoint", ["openid-configuration", "token"])
async def test_provider_outage_consumes_no_quota(deployment, provider, endpoint):
    provider.response_overrides[endpoint] = httpx2.Response(503)
    assert set(await run_concurrent_logins(deployment, MAX_REJECTED_CODES_PER_ADDRESS + 1)) == {
        "temporarily_unavailable"
    }
    provider.response_overrides.clear()
    assert await run_concurrent_logins(deployment, 1) == [None]


async def test_denied_users_consume_no_quota(deployment, provider):
    provider.current_user = "carol"
    assert set(await run_concurrent_logins(deployment, MAX_REJECTED_CODES_PER_ADDRESS + 1)) == {"access_denied"}
    provider.current_user = "alice"
    assert await run_concurrent_logins(deployment, 1) == [None]


@pytest.mark.parametrize("proxy", ["10.0.0.2", "127.0.0.1", "a socket's name"])
async def test_nonpublic_address_has_no_quota(deployment, provider, proxy):
    client = await deployment.register_client(proxy)
    provider.callback_changes = {"code": "invalid"}
    assert {(await client.authorize())["error"] for _ in range(MAX_REJECTED_CODES_PER_ADDRESS + 1)} == {"access_denied"}
    provider.callback_changes = {}
    assert await deployment.call_tool(await client.login()) == 200


def test_upstream_session_repr_omits_tokens():
    assert "test-secret" not in repr(
        UpstreamSession(access_token="test-secret", refresh_token="test-secret", id_token="test-secret")
    )


async def test_refresh_lock_wait_times_out(client, provider, monkeypatch):
    tokens, started, may_respond = await client.login(), asyncio.Event(), asyncio.Event()
    original_call = type(provider).__call__

    async def respond_after_release(self, request):
        started.set()
        await may_respond.wait()
        return await original_call(self, request)

    monkeypatch.setattr(type(provider), "__call__", respond_after_release)
    monkeypatch.setattr(refresh, "LOCK_TIMEOUT", 0.1)
    first = asyncio.create_task(client.refresh(tokens))
    await started.wait()
    assert get_oauth_error(await client.refresh(tokens)) == (503, "temporarily_unavailable")
    may_respond.set()
    parse_success_response(await first)


async def test_missing_id_token_denies_login(deployment, provider):
    del provider.metadata["userinfo_endpoint"]
    provider.token_changes = {"id_token": None}
    await deployment.start({"allow": True})
    assert await is_login_denied(await deployment.register_client())


async def test_refresh_without_id_token_or_userinfo_succeeds(deployment, client, provider):
    del provider.metadata["userinfo_endpoint"]
    tokens = await client.login()
    provider.token_changes = {"id_token": None}
    assert await deployment.call_tool(parse_success_response(await client.refresh(tokens))) == 200


@pytest.mark.parametrize("response", [httpx2.ConnectError("down"), httpx2.Response(200, text="<html>")])
async def test_userinfo_outage_fails_refresh_and_keeps_grant(client, provider, response):
    tokens = await client.login()
    provider.response_overrides["userinfo"] = response
    assert get_oauth_error(await client.refresh(tokens)) == (503, "temporarily_unavailable")
    provider.response_overrides.clear()
    parse_success_response(await client.refresh(tokens))


@pytest.mark.parametrize(
    ("trust_email", "email_verified", "is_denied"), [(False, None, True), (True, None, False), (True, False, True)]
)
async def test_trust_email_applies_only_without_email_verified(
    deployment, client, provider, caplog, trust_email, email_verified, is_denied
):
    await deployment.start({"trust_email": trust_email})
    provider.users["alice"] = omit_none(provider.users["alice"] | {"email_verified": email_verified})
    provider.id_token_changes = {"email": None}
    assert await is_login_denied(client) == is_denied
    assert ("Set broker.trust_email" in caplog.text) == (not trust_email)


@pytest.mark.parametrize(("auth_method", "is_in_body"), [(None, False), ("client_secret_post", True)])
async def test_auth_method_selects_client_authentication(deployment, client, provider, auth_method, is_in_body):
    await deployment.start({"auth_method": auth_method})
    parse_success_response(await client.refresh(await client.login()))
    assert ["client_secret" in params for params in provider.get_requests("token")] == [is_in_body] * 2


async def test_wrong_client_secret_is_reported_as_server_error(client, provider, caplog):
    provider.response_overrides["token"] = httpx2.Response(401, json={"error": "invalid_client"})
    params = await client.authorize()
    assert params["error"] == "server_error" and "operator" in params["error_description"]
    assert "invalid_client" in caplog.text


async def test_user_without_offline_role_logs_in_without_offline_access(deployment, client, provider, monkeypatch):
    handle_token = provider.handle_token

    def reject_offline_tokens(request, parameters):
        _, authorization_params = provider.issued_tokens[parameters.get("code") or parameters["refresh_token"]]
        if "offline_access" in authorization_params.get("scope", ""):
            return httpx2.Response(400, json={"error": "not_allowed"})
        return handle_token(request, parameters)

    monkeypatch.setattr(provider, "handle_token", reject_offline_tokens)
    assert await deployment.call_tool(parse_success_response(await client.refresh(await client.login()))) == 200
    provider.response_overrides["token"] = httpx2.Response(400, json={"error": "not_allowed"})
    assert (await client.authorize())["error"] == "server_error"
    assert len(provider.get_requests("authorization")) == 4
