"""Custom verifiers, in-process issuers and policy reloads."""

import hashlib
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from mcpguard import Policy, PolicyError, Principal
from mcpguard.oauth.http import create_http_client
from mcpguard.testing import sandbox
from mcpguard.tokens import TokenVerifier
from mcpguard.tokens.jwks import KeySetCache
from mcpguard.wire.errors import InvalidToken
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE, build_public_jwk, get_rsa_key


class ApiKeyVerifier:
    def __init__(self, prefix="key_", **principals):
        self.prefix, self.principals, self.received_tokens = prefix, principals, []

    async def verify(self, token):
        self.received_tokens.append(token)
        return self.principals[token]


def create_principal(**overrides):
    return Principal(**{"issuer": "keys", "subject": "script", "scopes": ["admin"]} | overrides)


async def test_verifier_receives_only_tokens_with_its_prefix(new_guard, app, issuer):
    verifier = ApiKeyVerifier(key_1=create_principal())
    guard = new_guard(verifiers=[verifier], scopes=["mcp"], implies={"admin": ["mcp"]})
    statuses = [
        (await send_rpc(guard, "ping", token=token)).status for token in ("key_1", issuer.create_token(), "other")
    ]
    assert statuses == [200, 200, 401] and verifier.received_tokens == ["key_1"]
    assert app.calls[0].principal.claims == {"iss": "keys", "sub": "script"}


async def test_verifier_with_empty_prefix_receives_no_jwt(new_guard, issuer):
    verifier = ApiKeyVerifier("", anything=create_principal())
    guard = new_guard(verifiers=[verifier])
    assert [(await send_rpc(guard, "ping", token=token)).status for token in ("anything", issuer.create_token())] == [
        200,
        200,
    ]
    assert verifier.received_tokens == ["anything"]


async def test_verifier_with_longest_prefix_is_selected(new_guard):
    general, specific = ApiKeyVerifier("key_"), ApiKeyVerifier("key_live_", key_live_1=create_principal())
    assert (await send_rpc(new_guard(verifiers=[general, specific]), "ping", token="key_live_1")).status == 200
    assert not general.received_tokens


async def test_verifier_revoked_key_is_rejected_immediately(new_guard):
    verifier = ApiKeyVerifier(key_1=create_principal())
    guard = new_guard(verifiers=[verifier])
    assert (await send_rpc(guard, "ping", token="key_1")).status == 200
    verifier.principals["key_1"] = None
    assert (await send_rpc(guard, "ping", token="key_1")).status_and_reason == (401, "token_rejected")


@pytest.mark.parametrize(
    ("principals", "expected"),
    [
        ({"key_1": create_principal(expiry=1)}, (401, "token_expired")),
        ({"key_1": create_principal()}, (403, "insufficient_scope")),
        ({"key_1": True}, (503, "verifier_failed")),
        *(({"key_1": create_principal(subject=subject)}, (503, "verifier_failed")) for subject in (None, "", 7)),
        ({}, (503, "verifier_failed")),
    ],
)
async def test_verifier_invalid_result_is_rejected(new_guard, app, caplog, principals, expected):
    guard = new_guard(verifiers=[ApiKeyVerifier(**principals)], scopes=["mcp"])
    assert (await send_rpc(guard, "ping", token="key_1")).status_and_reason == expected
    assert not app.calls and "key_1" not in caplog.text


@pytest.mark.parametrize(
    ("verifier", "expected_message"),
    [
        (ApiKeyVerifier, r"pass ApiKeyVerifier\(\)"),
        (ApiKeyVerifier(prefix=None), "prefix must be a str"),
        (SimpleNamespace(prefix="key_", verify=lambda token: None), "async def verify"),
    ],
)
async def test_verifier_with_invalid_interface_raises_type_error(new_guard, verifier, expected_message):
    with pytest.raises(TypeError, match=expected_message):
        new_guard(verifiers=[verifier])


async def test_verifier_duplicate_prefix_raises_policy_error(new_guard):
    with pytest.raises(PolicyError, match="same token prefix"):
        new_guard(verifiers=[ApiKeyVerifier(), ApiKeyVerifier()])


async def test_api_keys_example_accepts_key_and_jwt(monkeypatch):
    monkeypatch.setenv("API_KEYS", json.dumps({hashlib.sha256(b"key_secret").hexdigest(): "nightly-report"}))
    guard = runpy.run_path(Path(__file__).parents[2] / "examples/api_keys.py")["app"]
    async with sandbox(guard) as test_sandbox:
        for token, name in (
            ("key_secret", "nightly-report of api-keys"),
            (test_sandbox.token(), "of https://id.example.com"),
        ):
            async with test_sandbox.client(token) as client:
                assert (await client.call_tool("whoami")).content[0].text.endswith(name)
        assert (await send_rpc(guard, "ping", token="key_unknown")).status_and_reason == (401, "token_rejected")


async def test_local_issuer_verification_sends_no_request(issuer, clock):
    policy = Policy(resource=RESOURCE, issuers=[{"url": "https://id.example.com"}])
    token_verifier = TokenVerifier(
        policy, KeySetCache(create_http_client), create_http_client, local_keys={issuer.url: issuer.keys}
    )
    clock.shift(7 * 86400)
    assert (await token_verifier.verify_token(issuer.create_token().encode())).principal.issuer == issuer.url
    issuer.rotate_key("second")
    with pytest.raises(InvalidToken, match="unknown_key"):
        await token_verifier.verify_token(issuer.create_token().encode())
    assert not issuer.requests


async def test_reload_during_outage_keeps_keys_and_revalidates_tokens(new_guard, issuer):
    guard = new_guard(issuers=[{"url": issuer.url, "audiences": ["api://old"]}])
    old_token = issuer.create_token(aud="api://old")
    assert (await send_rpc(guard, "ping", token=old_token)).status == 200
    issuer.down = True
    await guard.reload(guard.policy.replace(issuers=[{"url": issuer.url}]))
    assert (await send_rpc(guard, "ping", token=old_token)).status_and_reason == (401, "wrong_audience")
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == 200


async def test_reload_with_changed_jwks_url_discards_keys(guard, issuer, new_issuer):
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == 200
    other_issuer = await new_issuer()
    await guard.reload(guard.policy.replace(issuers=[{"url": issuer.url, "jwks_url": f"{other_issuer.url}/jwks"}]))
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status_and_reason == (401, "bad_signature")


def test_guard_construction_does_not_import_pyjwt():
    statement = f"mcpguard.Guard(None, resource={RESOURCE!r}, issuer='https://id.example.com')"
    subprocess.run(
        [sys.executable, "-c", f"import sys, mcpguard; {statement}; assert 'jwt' not in sys.modules"], check=True
    )


class AcceptAllVerifier:
    prefix = "key_"

    def __init__(self, **fields):
        self.principal = Principal(issuer="keys", subject="script", **fields)

    async def verify(self, token):
        return self.principal


async def test_local_keys_are_not_reused_for_remote_issuer(issuer):
    policy, old_key = Policy(resource=RESOURCE, issuers=[{"url": issuer.url}]), get_rsa_key("local")
    key_sets = KeySetCache(create_http_client)
    previous = TokenVerifier(
        policy, key_sets, create_http_client, local_keys={issuer.url: [build_public_jwk(old_key, issuer.kid)]}
    )
    token = issuer.create_token(key=old_key).encode()
    assert (await previous.verify_token(token)).principal.subject == "alice"
    with pytest.raises(InvalidToken, match="bad_signature"):
        await TokenVerifier(policy, key_sets, create_http_client).verify_token(token)


async def test_verifier_principal_is_rejected_after_expiry(new_guard, app, clock):
    guard = new_guard(verifiers=[AcceptAllVerifier(expiry=time.time() + 60)])
    assert (await send_rpc(guard, "ping", token="key_1")).status == 200
    clock.shift(61)
    assert (await send_rpc(guard, "ping", token="key_1")).status_and_reason == (401, "token_expired")
    assert len(app.calls) == 1


@pytest.mark.parametrize("authorization", ["Bearer", "Bearer  ", ["Bearer key_1", "Bearer key_2"]])
async def test_authorization_header_empty_or_duplicate_is_rejected(new_guard, app, authorization):
    guard = new_guard(
        verifiers=[AcceptAllVerifier()], rules=[{"tools": ["status"], "anonymous": True}], unmatched="allow"
    )
    assert (await send_rpc(guard, "ping", headers={"authorization": authorization})).status_and_reason == (
        401,
        "malformed_token",
    )
    assert not app.calls
