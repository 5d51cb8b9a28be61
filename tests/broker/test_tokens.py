"""Codes, access tokens, refresh tokens and revocation."""

import asyncio
import logging

import jwt
import pytest

from tests.broker.fakes import INVALID_GRANT, PROVIDER_SECRET, decode_claims, get_oauth_error, parse_success_response
from tests.support.issuer import RESOURCE


async def test_access_token_follows_rfc_9068_and_is_accepted(deployment, client):
    response = await client.redeem_code((await client.authorize(scope="openid files:read"))["code"])
    tokens = parse_success_response(response)
    assert response.headers["cache-control"] == "no-store"
    assert (tokens["token_type"], tokens["expires_in"], tokens["scope"]) == ("Bearer", 600, "mcp files:read")

    keys = jwt.PyJWKSet.from_dict((await client.browser.get(f"{RESOURCE}/oauth/jwks")).json())
    header = jwt.get_unverified_header(tokens["access_token"])
    claims = jwt.decode(tokens["access_token"], keys[header["kid"]], audience=RESOURCE, issuer=RESOURCE)
    assert header["typ"] == "at+jwt"
    assert claims.keys() == {
        "iss",
        "aud",
        "sub",
        "client_id",
        "scope",
        "iat",
        "exp",
        "jti",
        "sid",
        "email",
        "name",
        "client_name",
    }
    assert claims["client_name"] == "Notes"

    assert await deployment.call_tool(tokens) == 200
    principal = deployment.app.calls[0].principal
    assert (principal.subject, principal.client, principal.claims["email"]) == ("alice", client.id, "alice@example.com")


async def test_server_accepts_only_unexpired_broker_access_token(deployment, client, provider, clock):
    code = (await client.authorize())["code"]
    tokens = parse_success_response(await client.redeem_code(code))
    for other in code, tokens["refresh_token"], *provider.issued_tokens:
        assert await deployment.call_tool({"access_token": other}) == 401
    clock.shift(611)
    assert await deployment.call_tool(tokens) == 401
    assert not deployment.app.calls


async def test_secrets_are_absent_from_responses_store_and_log(deployment, client, provider, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "mcpguard")
    caplog.set_level(logging.DEBUG, "authlib")
    first = await client.login()
    second = parse_success_response(await client.refresh(first))
    await client.refresh(second, resource="https://other.example")
    sent = "".join(f"{response.headers.multi_items()}{response.text}" for response in deployment.responses) + str(
        decode_claims(second)
    )
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("broker.sqlite3*")).decode("latin-1")
    assert stored and "invalid_target" in caplog.text
    for text in sent, stored, caplog.text:
        assert "upstream-" not in text and PROVIDER_SECRET not in text
    for text in stored, caplog.text:
        for secret in "alice@example.com", second["access_token"], second["refresh_token"]:
            assert secret not in text


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"code_verifier": "w" * 43}, "invalid_grant"),
        ({"code_verifier": None}, "invalid_request"),
        ({"code_verifier": "é" * 43}, "invalid_request"),
        ({"redirect_uri": "http://127.0.0.1:7001/callback"}, "invalid_grant"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"client_id": "unknown"}, "invalid_client"),
        ({"client_id": "https://other.example/client.json"}, "invalid_grant"),
        ({"code_verifier": ["w" * 43, "v" * 43]}, "invalid_request"),
    ],
)
async def test_invalid_redemption_is_rejected_and_leaves_code_redeemable(client, changes, error):
    code = (await client.authorize())["code"]
    assert get_oauth_error(await client.redeem_code(code, **changes)) == (400, error)
    parse_success_response(await client.redeem_code(code))


@pytest.mark.parametrize("grant_type", ["password", 'é"', None])
async def test_unsupported_grant_type_is_rejected(client, grant_type):
    assert get_oauth_error(await client.post("token", grant_type=grant_type)) == (400, "unsupported_grant_type")


async def test_token_endpoint_accepts_only_posted_forms(client):
    url = f"{RESOURCE}/oauth/token"
    assert get_oauth_error(await client.browser.get(url)) == (405, "invalid_request")
    assert get_oauth_error(await client.browser.post(url, json={})) == (400, "invalid_request")


async def test_code_expires_after_one_minute(client, clock):
    code = (await client.authorize())["code"]
    clock.shift(62)
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT


async def test_code_reuse_revokes_grant(deployment, client):
    code = (await client.authorize())["code"]
    tokens = parse_success_response(await client.redeem_code(code))
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT
    assert await deployment.call_tool(tokens) == 401
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT


async def test_concurrent_redemptions_succeed_once(deployment, client):
    await deployment.start(replicas=2)
    code = (await client.authorize())["code"]
    responses = await asyncio.gather(*(client.redeem_code(code) for _ in range(8)))
    assert sorted(response.status_code for response in responses) == [200] + [400] * 7
    (tokens,) = [response.json() for response in responses if response.is_success]
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_refresh_token_rotates_and_reuse_revokes_grant(deployment, client, clock):
    unrelated_tokens = await client.login()
    first = await client.login()
    second = parse_success_response(await client.refresh(first))
    assert second["refresh_token"] != first["refresh_token"]
    assert await deployment.call_tool(second) == 200
    clock.shift(31)
    third = parse_success_response(await client.refresh(second))
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT
    assert get_oauth_error(await client.refresh(third)) == INVALID_GRANT
    assert await deployment.call_tool(third) == 401
    parse_success_response(await client.refresh(unrelated_tokens))


async def test_concurrent_refreshes_succeed_with_one_provider_request(deployment, client, provider, clock):
    await deployment.start(replicas=2)
    tokens = await client.login()
    results = [
        parse_success_response(response)
        for response in await asyncio.gather(*(client.refresh(tokens) for _ in range(6)))
    ]
    assert len({result["refresh_token"] for result in results}) == 1
    assert len(provider.get_requests("token")) == 2

    newest = parse_success_response(await client.refresh(results[0]))
    assert parse_success_response(await client.refresh(tokens))["refresh_token"] == newest["refresh_token"]
    clock.shift(600)
    parse_success_response(await client.refresh(newest))


async def test_code_and_refresh_token_are_not_interchangeable(client):
    code = (await client.authorize())["code"]
    assert get_oauth_error(await client.refresh({"refresh_token": code})) == INVALID_GRANT
    assert (
        get_oauth_error(
            await client.redeem_code(parse_success_response(await client.redeem_code(code))["refresh_token"])
        )
        == INVALID_GRANT
    )


async def test_expired_code_reuse_does_not_revoke_grant(deployment, client, clock):
    code = (await client.authorize())["code"]
    tokens = parse_success_response(await client.redeem_code(code))
    clock.shift(62)
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT
    assert await deployment.call_tool(tokens) == 200


async def test_tokens_of_another_client_are_rejected(deployment, client):
    tokens = await client.login()
    other = await deployment.register_client()
    assert get_oauth_error(await other.refresh(tokens)) == INVALID_GRANT
    assert get_oauth_error(await other.post("revoke", token=tokens["refresh_token"])) == INVALID_GRANT
    assert get_oauth_error(await other.post("revoke", token=tokens["access_token"])) == INVALID_GRANT
    assert get_oauth_error(await client.refresh({"refresh_token": tokens["access_token"]})) == INVALID_GRANT
    parse_success_response(await client.refresh(tokens))


async def test_refresh_narrows_but_never_widens_scopes(client):
    tokens = await client.login(scope="files:read")
    assert get_oauth_error(await client.refresh(tokens, scope="files:write")) == (400, "invalid_scope")
    assert get_oauth_error(await client.refresh(tokens, resource="https://other.example")) == (400, "invalid_target")
    narrowed = parse_success_response(await client.refresh(tokens, scope="mcp offline_access"))
    assert decode_claims(narrowed)["scope"] == "mcp"
    assert parse_success_response(await client.refresh(narrowed))["scope"] == "mcp files:read"


async def test_refresh_does_not_extend_session_lifetime(deployment, client, clock):
    await deployment.start({"session_lifetime": "1h"})
    tokens = await client.login()
    clock.shift(3000)
    tokens = parse_success_response(await client.refresh(tokens))
    clock.shift(601)
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


@pytest.mark.parametrize("token_type", ["refresh_token", "access_token"])
async def test_revocation_of_either_token_revokes_grant(deployment, client, token_type):
    unrelated_tokens, first = await client.login(), await client.login()
    second = parse_success_response(await client.refresh(first))
    assert await deployment.call_tool(second) == 200
    parse_success_response(await client.post("revoke", token=second[token_type]))
    assert [await deployment.call_tool(tokens) for tokens in (first, second, unrelated_tokens)] == [401, 401, 200]
    assert len(deployment.app.calls) == 2
    assert get_oauth_error(await client.refresh(second)) == INVALID_GRANT
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT


async def test_revocation_reaches_replicas_within_30_seconds(deployment, client, clock):
    await deployment.start(replicas=2)
    tokens = await client.login()
    clock.shift(100)
    assert [await deployment.call_tool(tokens) for _ in deployment.replicas] == [200, 200]
    parse_success_response(await client.post("revoke", token=tokens["refresh_token"]))
    clock.shift(30)
    assert [await deployment.call_tool(tokens) for _ in deployment.replicas] == [401, 401]


async def test_revocation_works_with_clock_skew(client, clock):
    tokens = await client.login()
    clock.shift(-5)
    parse_success_response(await client.post("revoke", token=tokens["access_token"]))
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_revocation_with_forged_token_has_no_effect(deployment, client):
    tokens, other = await client.login(), await client.login()
    forged = f"{tokens['access_token'].rpartition('.')[0]}.{other['access_token'].rpartition('.')[2]}"
    parse_success_response(await client.post("revoke", token=forged))
    assert await deployment.call_tool(tokens) == 200


async def test_revocation_of_unknown_token_succeeds(client):
    for token in "unknown", "é.é.é":
        parse_success_response(await client.post("revoke", token=token))
    assert get_oauth_error(await client.post("revoke")) == (400, "invalid_request")
    assert get_oauth_error(await client.post("revoke", token="unknown", client_id=None)) == (401, "invalid_client")


async def test_code_expires_with_session(deployment, client, clock):
    await deployment.start({"token_lifetime": "5s", "session_lifetime": "5s"})
    code = (await client.authorize())["code"]
    clock.shift(6)
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT


async def test_refresh_token_reuse_logs_subject(client, clock, caplog):
    first = await client.login()
    parse_success_response(await client.refresh(first))
    clock.shift(601)
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT
    assert "was used before" in caplog.text and "sub alice" in caplog.text


async def test_oauth_2_1_requests_without_redirect_uri_or_client_id_are_accepted(deployment, client):
    tokens = parse_success_response(await client.redeem_code((await client.authorize())["code"], redirect_uri=None))
    tokens = parse_success_response(await client.refresh(tokens, client_id=None))
    assert decode_claims(tokens)["client_id"] == client.id
    assert await deployment.call_tool(tokens) == 200


async def test_refresh_without_credentials_of_confidential_client_is_rejected(deployment):
    client = await deployment.register_client(token_endpoint_auth_method="client_secret_post")
    response = await client.refresh(await client.login(), client_id=None, client_secret=None)
    assert get_oauth_error(response) == (401, "invalid_client")


async def test_resource_with_query_yields_token_for_resource(client):
    resource = f"{RESOURCE}?toolset=docs"
    code = (await client.authorize(resource=resource))["code"]
    assert decode_claims(parse_success_response(await client.redeem_code(code, resource=resource)))["aud"] == RESOURCE
