import asyncio
import base64
import hashlib
import json
import secrets
import time

import httpx2
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from mcpguard.oauth.dpop import compute_thumbprint
from mcpguard.tokens import dpop_replay
from mcpguard.tokens.claims import LEEWAY
from tests.support.asgi import send_http, send_rpc
from tests.support.issuer import RESOURCE, build_public_jwk, sign_jwt

KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
JWK, OTHER_JWK = (build_public_jwk(key, "any", "ES256") for key in (KEY, OTHER_KEY))
BINDING_CLAIMS = {"cnf": {"jkt": compute_thumbprint(JWK)}}


def create_proof(token, *, key=KEY, algorithm="ES256", headers=None, age=0, **claims):
    token_hash = base64.urlsafe_b64encode(hashlib.sha256(token.encode()).digest()).decode().rstrip("=")
    default_claims = {"jti": secrets.token_hex(), "htm": "POST", "htu": RESOURCE, "iat": int(time.time()) - age}
    headers = {"typ": "dpop+jwt", "jwk": JWK} | (headers or {})
    return sign_jwt(default_claims | {"ath": token_hash} | claims, key, algorithm, headers)


def build_dpop_headers(token, proof):
    return {"authorization": f"DPoP {token}", "dpop": proof}


def send_dpop_request(guard, token, proof=None, **options):
    return send_rpc(guard, "ping", headers=build_dpop_headers(token, proof or create_proof(token)), **options)


@pytest.fixture
def token(issuer):
    return issuer.create_token(**BINDING_CLAIMS)


async def test_dpop_replayed_or_missing_proof_is_rejected(guard, app, token):
    proof = create_proof(token)
    assert (await send_dpop_request(guard, token, proof)).status == 200
    assert (await send_dpop_request(guard, token, proof)).status_and_reason == (401, "proof_replayed")
    assert (await send_rpc(guard, "ping", headers=build_dpop_headers(token, None))).status_and_reason == (
        401,
        "missing_proof",
    )
    assert (await send_rpc(guard, "ping", token=token)).status_and_reason == (401, "sender_bound_token")
    assert len(app.calls) == 1
    assert (await send_dpop_request(guard, token)).status == 200


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"key": OTHER_KEY, "headers": {"jwk": OTHER_JWK}}, "proof_wrong_key"),
        ({"key": OTHER_KEY}, "proof_bad_signature"),
        ({"key": None, "algorithm": "none"}, "proof_bad_signature"),
        ({"key": "k" * 32, "algorithm": "HS256"}, "proof_bad_signature"),
        ({"headers": {"jwk": JWK | {"d": "AAAA"}}}, "proof_bad_signature"),
        ({"headers": {"jwk": {"kty": "oct", "k": "AAAA"}}}, "malformed_proof"),
        ({"headers": {"jwk": "key"}}, "malformed_proof"),
        ({"headers": {"typ": "JWT"}}, "malformed_proof"),
        ({"jti": None}, "malformed_proof"),
        ({"ath": None}, "malformed_proof"),
        ({"iat": "now"}, "malformed_proof"),
        ({"padding": "x" * 9000}, "malformed_proof"),
        ({"htm": "GET"}, "proof_wrong_method"),
        ({"htu": "https://other.example.com/mcp"}, "proof_wrong_url"),
        ({"htu": "http://mcp.example.com/mcp"}, "proof_wrong_url"),
        ({"htu": "https://mcp.example.com/other"}, "proof_wrong_url"),
        ({"htu": "/mcp"}, "proof_wrong_url"),
        ({"ath": "another"}, "proof_wrong_token"),
        ({"age": 61}, "proof_expired"),
        ({"age": -60}, "proof_expired"),
    ],
)
async def test_dpop_invalid_proof_is_rejected(guard, app, token, overrides, reason):
    reply = await send_dpop_request(guard, token, create_proof(token, **overrides))
    assert reply.status_and_reason == (401, reason) and not app.calls
    error = "invalid_token" if reason == "proof_wrong_key" else "invalid_dpop_proof"
    assert reply.headers["www-authenticate"].startswith(f'DPoP error="{error}"')


async def test_dpop_duplicate_header_is_rejected(guard, app, token):
    assert (await send_dpop_request(guard, token, [create_proof(token), create_proof(token)])).status_and_reason == (
        401,
        "malformed_proof",
    )
    assert not app.calls


async def test_dpop_non_string_algorithm_is_rejected(guard, app, token):
    header = base64.urlsafe_b64encode(json.dumps({"typ": "dpop+jwt", "jwk": JWK, "alg": []}).encode())
    proof = f"{header.decode().rstrip('=')}.{create_proof(token).partition('.')[2]}"
    assert (await send_dpop_request(guard, token, proof)).status_and_reason == (401, "proof_bad_signature")
    assert not app.calls


async def test_dpop_token_with_additional_cnf_binding_is_rejected(guard, app, issuer):
    token = issuer.create_token(cnf=BINDING_CLAIMS["cnf"] | {"x5t#S256": "a certificate's thumbprint"})
    assert (await send_dpop_request(guard, token)).status_and_reason == (401, "sender_bound_token")
    assert not app.calls


async def test_dpop_proof_with_unbound_token_is_rejected(guard, app, issuer):
    assert (await send_dpop_request(guard, issuer.create_token())).status_and_reason == (401, "unbound_token")
    assert not app.calls


async def test_dpop_htu_check_ignores_host_header(guard, token):
    async def send_with_htu(htu):
        headers = build_dpop_headers(token, create_proof(token, htu=htu)) | {"host": "other.example.com"}
        return await send_rpc(guard, "ping", headers=headers)

    assert (await send_with_htu("https://other.example.com/mcp")).status_and_reason == (401, "proof_wrong_url")
    assert (await send_with_htu("https://MCP.example.com:443/mcp?page=2")).status == 200


@pytest.mark.parametrize(
    ("settings", "path", "public_path"),
    [
        ({}, "/mcp", "/orders/mcp"),
        ({}, "/files/a b", "/files/a%20b"),
        ({"endpoint": "/rpc"}, "/rpc", "/orders/mcp"),
        ({"endpoint": "/mcp"}, "/files/a", "/orders/files/a"),
    ],
)
async def test_dpop_htu_behind_proxy_must_be_public_url(new_guard, issuer, settings, path, public_path):
    resource = "https://mcp.example.com/orders/mcp"
    guard = new_guard(resource=resource, token_paths=["/files/*"], **settings)
    token = issuer.create_token(aud=resource, **BINDING_CLAIMS)
    for proof_path, status in ("/mcp", 401), (public_path, 200):
        proof = create_proof(token, htu=f"https://mcp.example.com{proof_path}")
        assert (await send_dpop_request(guard, token, proof, path=path)).status == status


async def test_dpop_replay_within_max_age_is_rejected(guard, app, token, clock):
    proof = create_proof(token, age=-9)
    assert (await send_dpop_request(guard, token, proof)).status == 200
    clock.shift(65)
    assert (await send_dpop_request(guard, token, proof)).status_and_reason == (401, "proof_replayed")
    assert len(app.calls) == 1


@pytest.mark.parametrize("clock_skew", [0, LEEWAY - 1])
async def test_dpop_replay_after_store_data_loss_fails_closed(new_guard, app, token, tmp_path, clock, clock_skew):
    guard, proof = new_guard(store=f"sqlite:///{tmp_path}/store.db"), create_proof(token, age=-clock_skew)
    assert (await send_dpop_request(guard, token, proof)).status == 200
    await guard.services.resources.aclose()
    (tmp_path / "store.db").unlink()
    assert (await send_dpop_request(guard, token, proof)).status_and_reason == (503, "replay_check_failed")
    assert len(app.calls) == 1
    clock.shift(LEEWAY + 1)
    assert (await send_dpop_request(guard, token)).status == 200
    await guard.services.resources.aclose()


async def test_dpop_replicas_share_replay_cache_and_fail_closed(
    new_guard, app, token, redis_server, monkeypatch, clock
):
    clock.shift(LEEWAY + 60)  # Redis cannot rule out the replay of a proof created before it started.
    monkeypatch.setenv("MCPGUARD_SECRET", secrets.token_urlsafe(32))
    monkeypatch.setattr("mcpguard.stores.redis.store.RECORD_TIMEOUT", 60)  # Prevent timeouts under CPU load.
    replicas = [new_guard(store=redis_server.url) for _ in range(2)]
    proofs = [create_proof(token) for _ in range(40)]
    replies = await asyncio.gather(
        *(send_dpop_request(replica, token, proof) for proof in proofs for replica in replicas)
    )
    assert [sorted(reply.status for reply in replies[n : n + 2]) for n in range(0, 80, 2)] == [[200, 401]] * 40
    redis_server.stop()
    assert (await send_dpop_request(replicas[0], token)).status_and_reason == (503, "replay_check_failed")
    assert len(app.calls) == 40
    for replica in replicas:
        await replica.services.resources.aclose()


async def test_dpop_cached_key_with_changed_use_is_rejected(new_guard, app, token):
    guard = new_guard()
    assert (await send_dpop_request(guard, token)).status == 200
    encryption_key_proof = create_proof(token, headers={"jwk": JWK | {"use": "enc"}})
    assert (await send_dpop_request(guard, token, encryption_key_proof)).status_and_reason == (
        401,
        "proof_bad_signature",
    )
    assert len(app.calls) == 1


async def test_dpop_replay_cache_enforces_quota_per_subject(new_guard, issuer, token, monkeypatch, clock):
    monkeypatch.setattr(dpop_replay, "CAPACITY", dpop_replay.RECORDS_PER_SUBJECT + 1)
    monkeypatch.setattr("mcpguard.stores.user_records.MAX_NONCES_PER_RECORD", 2)
    guard = new_guard()
    statuses = [(await send_dpop_request(guard, token)).status for _ in range(150)]
    assert set(statuses) == {200, 429} and statuses.count(200) <= 2 * dpop_replay.RECORDS_PER_SUBJECT
    assert (await send_dpop_request(guard, issuer.create_token(sub="bob", **BINDING_CLAIMS))).status == 200
    clock.shift(82)
    assert (await send_dpop_request(guard, token)).status == 200


@pytest.mark.parametrize(
    ("mode", "schemes", "bearer_status"),
    [("accepted", ["Bearer"], 200), ("offered", ["Bearer", "DPoP"], 200), ("required", ["DPoP"], 401)],
)
async def test_dpop_mode_controls_challenges_metadata_and_bearer_tokens(
    new_guard, issuer, token, mode, schemes, bearer_status
):
    guard = new_guard(issuers=[{"url": issuer.url, "dpop": mode}])
    challenges = (await send_rpc(guard, "ping")).headers.getlist("www-authenticate")
    assert [challenge.split()[0] for challenge in challenges] == schemes
    [metadata] = (await send_http(guard, "GET", "/.well-known/oauth-protected-resource")).messages
    assert ("ES256" in metadata.get("dpop_signing_alg_values_supported", ())) == ("DPoP" in schemes)
    assert metadata.get("dpop_bound_access_tokens_required", False) == (mode == "required")
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == bearer_status
    assert (await send_dpop_request(guard, token)).status == 200


@pytest.mark.parametrize("token_format", ["jwt", "opaque"])
async def test_dpop_with_oidc_provider_requires_bound_key(new_guard, app, start_oidc, monkeypatch, token_format):
    oidc = start_oidc(dpop=True)
    oidc.configure_resource(RESOURCE, format=token_format)
    monkeypatch.setenv("SECRET", oidc.client_secret)
    introspection = {"client_id": oidc.client_id, "client_secret_env": "SECRET"}
    guard = new_guard(issuers=[{"url": oidc.url, "dpop": "required", "introspection": introspection}])
    async with httpx2.AsyncClient(auth=(oidc.client_id, oidc.client_secret)) as client:
        form = {"grant_type": "client_credentials", "resource": RESOURCE, "scope": "mcp"}
        headers = {"dpop": create_proof("", htu=f"{oidc.url}/token", ath=None)}
        token = (await client.post(f"{oidc.url}/token", data=form, headers=headers)).json()["access_token"]

    other_key_proof = create_proof(token, key=OTHER_KEY, headers={"jwk": OTHER_JWK})
    assert (await send_dpop_request(guard, token, other_key_proof)).status_and_reason == (401, "proof_wrong_key")
    assert (await send_rpc(guard, "ping", token=token)).status_and_reason == (401, "sender_bound_token")
    assert (await send_rpc(guard, "ping", token=oidc.obtain_machine_token(RESOURCE))).status_and_reason == (
        401,
        "dpop_required",
    )
    assert not app.calls
    assert (await send_dpop_request(guard, token)).status == 200


async def test_dpop_htu_query_is_not_logged(guard, issuer, caplog):
    token = issuer.create_token(**BINDING_CLAIMS)
    reply = await send_dpop_request(guard, token, create_proof(token, htu="https://other.example.com/mcp?key=secret"))
    assert reply.status_and_reason == (401, "proof_wrong_url")
    assert "other.example.com" in caplog.text and "secret" not in caplog.text
