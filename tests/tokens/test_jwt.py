import base64
import json
import time

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from jwt.algorithms import RSAAlgorithm

from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE, build_public_jwk, get_rsa_key


def encode_segment(value):
    return base64.urlsafe_b64encode(value if isinstance(value, bytes) else json.dumps(value).encode()).rstrip(b"=")


async def assert_rejected(guard, app, token, reason):
    reply = await send_rpc(guard, "tools/list", token=token)
    assert reply.status_and_reason == (401, reason)
    assert 'error="invalid_token"' in reply.headers["www-authenticate"]
    assert not app.calls
    assert not reply.body_was_read


async def test_jwt_claims_populate_principal(guard, app, issuer):
    expiry = int(time.time()) + 60
    await send_rpc(guard, "tools/list", token=issuer.create_token(scope="a b", exp=expiry, team=["red"]))
    principal = app.calls[0].principal
    assert (principal.issuer, principal.subject, principal.client) == (issuer.url, "alice", "app")
    assert (principal.scopes, principal.expiry, principal.claims["team"]) == ({"a", "b"}, expiry, ["red"])


async def test_jwt_claims_mutation_does_not_affect_next_request(guard, app, issuer):
    token = issuer.create_token(roles=["reader"])
    await send_rpc(guard, "ping", token=token)
    app.calls[0].principal.claims["roles"].append("admin")
    await send_rpc(guard, "ping", token=token)
    assert app.calls[1].principal.claims["roles"] == ["reader"]


@pytest.mark.parametrize("claim", ["scope", "scp"])
@pytest.mark.parametrize("value", ["a b", ["a", "b"], " a  b "])
async def test_jwt_scopes_are_parsed_from_string_or_array(guard, app, issuer, claim, value):
    await send_rpc(guard, "ping", token=issuer.create_token(**{"scope": None, claim: value}))
    assert app.calls[0].principal.scopes == {"a", "b"}


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": ["https://other.example.com", RESOURCE]},
        {"aud": "HTTPS://MCP.Example.com:443/mcp/"},
        {"aud": "api://orders"},
        {"sub": None},
        {"scope": None},
        {"nonce": "n", "typ": "Bearer"},
        {"nonce": "n", "headers": {"typ": "at+JWT"}},
        {"headers": {"typ": None}},
        {"headers": {"kid": None}},
        {"algorithm": "PS384"},
    ],
)
async def test_jwt_valid_variant_is_accepted(new_guard, issuer, claims):
    guard = new_guard(issuers=[{"url": issuer.url, "audiences": ["api://orders"]}])
    assert (await send_rpc(guard, "ping", token=issuer.create_token(**claims))).status == 200


@pytest.mark.parametrize(
    ("claims", "reason"),
    [
        ({"aud": None}, "wrong_audience"),
        ({"aud": []}, "wrong_audience"),
        ({"aud": {"a": RESOURCE}}, "wrong_audience"),
        ({"aud": "https://mcp.example.com"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com/MCP"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com/mcp//"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com/mcp/v2"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com/mcp?tenant=2"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com/mcp#part"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com/m\tcp"}, "wrong_audience"),
        ({"aud": "https://user@mcp.example.com/mcp"}, "wrong_audience"),
        ({"aud": "https://mcp.example.com:8443/mcp"}, "wrong_audience"),
        ({"aud": "http://mcp.example.com/mcp"}, "wrong_audience"),
        ({"exp": None}, "missing_claim"),
        ({"exp": "9999999999"}, "malformed_token"),
        ({"exp": True}, "malformed_token"),
        ({"exp": 1e300}, "malformed_token"),
        ({"exp": 1}, "token_expired"),
        ({"nbf": 2**40}, "token_not_yet_valid"),
        ({"iat": 2**40}, "token_not_yet_valid"),
        ({"scope": 7}, "malformed_token"),
        ({"scope": [["mcp"]]}, "malformed_token"),
        ({"scope": {"admin": False}}, "malformed_token"),
        ({"sub": 7}, "malformed_token"),
        ({"sub": None, "client_id": None}, "missing_claim"),
        ({"sub": None, "sid": "user-session"}, "missing_claim"),
        ({"cnf": {"x5t#S256": "thumbprint"}}, "sender_bound_token"),
        ({"cnf": {"jkt": "thumbprint"}}, "sender_bound_token"),
        ({"cnf": {"jkt": ""}}, "sender_bound_token"),
        ({"nonce": "n"}, "not_an_access_token"),
        ({"at_hash": "h"}, "not_an_access_token"),
        ({"token_use": "id"}, "not_an_access_token"),
        ({"typ": "ID"}, "not_an_access_token"),
        ({"typ": "Refresh"}, "not_an_access_token"),
        ({"headers": {"typ": "logout+jwt"}}, "not_an_access_token"),
        ({"headers": {"typ": "oauth-id-jag+jwt"}}, "not_an_access_token"),
        ({"headers": {"crit": ["unknown"], "unknown": 1}}, "malformed_token"),
        ({"headers": {"kid": "another"}}, "unknown_key"),
        ({"padding": "x" * 20_000}, "token_too_large"),
    ],
)
async def test_jwt_invalid_or_expired_is_rejected(guard, app, issuer, claims, reason):
    await assert_rejected(guard, app, issuer.create_token(**claims), reason)


@pytest.mark.parametrize("azp", [None, "the-client"])
async def test_jwt_scopeless_with_client_id_audience_is_rejected_as_id_token(new_guard, app, issuer, azp):
    guard = new_guard(issuers=[{"url": issuer.url, "audiences": ["the-client"]}])
    token = issuer.create_token(aud="the-client", azp=azp, scope=None, client_id=None)
    await assert_rejected(guard, app, token, "not_an_access_token")


async def test_jwt_clock_skew_is_accepted_only_within_leeway(guard, issuer, clock):
    async def get_status(**claims):
        return (await send_rpc(guard, "ping", token=issuer.create_token(**claims))).status

    now = time.time()
    assert (await get_status(exp=now - 3), await get_status(nbf=now + 5), await get_status(iat=now + 5)) == (
        200,
        200,
        200,
    )
    assert (await get_status(exp=now - 11), await get_status(nbf=now + 20)) == (401, 401)


async def test_jwt_unknown_issuer_is_rejected_without_request(guard, app, issuer, new_issuer):
    untrusted_issuer = await new_issuer()
    tokens = [issuer.create_token(iss=iss) for iss in (issuer.url + "/", issuer.url.upper(), None, [issuer.url])]
    for token in *tokens, untrusted_issuer.create_token():
        await assert_rejected(guard, app, token, "unknown_issuer")
    assert issuer.requests == untrusted_issuer.requests == []


async def test_jwt_with_key_or_audience_of_other_issuer_is_rejected(new_guard, app, issuer, new_issuer):
    second_issuer = await new_issuer()
    guard = new_guard(issuers=[{"url": issuer.url, "audiences": ["api://orders"]}, {"url": second_issuer.url}])
    await assert_rejected(guard, app, second_issuer.create_token(iss=issuer.url), "bad_signature")
    await assert_rejected(guard, app, second_issuer.create_token(aud="api://orders"), "wrong_audience")
    assert (await send_rpc(guard, "ping", token=second_issuer.create_token())).status == 200


async def test_jwt_embedded_jwk_and_jku_are_ignored(guard, app, issuer, new_issuer):
    untrusted_issuer = await new_issuer()
    key_headers = {"jwk": untrusted_issuer.keys[0], "jku": f"{untrusted_issuer.url}/jwks"}
    await assert_rejected(
        guard, app, untrusted_issuer.create_token(iss=issuer.url, headers=key_headers), "bad_signature"
    )
    assert untrusted_issuer.requests == []


async def test_jwt_with_altered_claims_is_rejected(guard, app, issuer):
    header, _, signature = issuer.create_token().split(".")
    await assert_rejected(
        guard, app, f"{header}.{issuer.create_token(sub='root').split('.')[1]}.{signature}", "bad_signature"
    )


@pytest.mark.parametrize("algorithm", ["none", "HS256", None, ["RS256"]])
async def test_jwt_without_asymmetric_algorithm_is_rejected(guard, app, issuer, algorithm):
    secret = b"s" * 32
    issuer.keys.append({"kty": "oct", "kid": "shared", "k": encode_segment(secret).decode()})
    token = issuer.create_token(key=secret, algorithm="HS256", headers={"kid": "shared"})
    if algorithm != "HS256":
        token = f"{encode_segment({'alg': algorithm}).decode()}.{token.split('.')[1]}."
    await assert_rejected(guard, app, token, "unsupported_algorithm")


@pytest.mark.parametrize(
    ("algorithm", "key"),
    [
        ("ES256", ec.generate_private_key(ec.SECP256R1())),
        ("ES512", ec.generate_private_key(ec.SECP521R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    ],
)
async def test_jwt_signed_with_ec_or_okp_key_is_accepted(guard, issuer, algorithm, key):
    issuer.keys.append(build_public_jwk(key, "other", algorithm))
    token = issuer.create_token(key=key, algorithm=algorithm, headers={"kid": "other"})
    assert (await send_rpc(guard, "ping", token=token)).status == 200


async def test_jwt_with_ed25519_algorithm_name_is_accepted(guard, issuer):
    key = ed25519.Ed25519PrivateKey.generate()
    issuer.keys.append(build_public_jwk(key, "ed", "EdDSA", alg="Ed25519"))
    signing_input = (
        encode_segment({"alg": "Ed25519", "kid": "ed"}) + b"." + issuer.create_token().split(".")[1].encode()
    )
    assert (
        await send_rpc(guard, "ping", token=(signing_input + b"." + encode_segment(key.sign(signing_input))).decode())
    ).status == 200


@pytest.mark.parametrize("members", [{"use": "enc"}, {"key_ops": ["encrypt"]}, {"alg": "RSA-OAEP"}, {"alg": "RS512"}])
async def test_jwk_with_other_use_or_algorithm_is_rejected(guard, app, issuer, members):
    issuer.keys[0] |= members
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == 401
    assert not app.calls


@pytest.mark.filterwarnings("ignore:The RSA key is 1024 bits")
async def test_jwk_short_or_private_is_rejected(guard, app, issuer):
    short_key = get_rsa_key("short", 1024)
    issuer.keys[:] = (
        build_public_jwk(short_key, "short"),
        RSAAlgorithm.to_jwk(issuer.key, as_dict=True) | {"kid": issuer.kid},
    )
    del issuer.keys[1]["key_ops"]
    await assert_rejected(guard, app, issuer.create_token(key=short_key, headers={"kid": "short"}), "unknown_key")
    await assert_rejected(guard, app, issuer.create_token(), "unknown_key")


async def test_jwks_malformed_keys_are_skipped(guard, issuer):
    issuer.keys[:0] = [None, 7, "key", {}, {"kty": "RSA", "n": 1, "e": []}, {"kty": "EC", "crv": "P-256", "x": "!"}]
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status == 200


@pytest.mark.parametrize(
    "token",
    ["opaque", "a.b", "a.b.c", "a.b.c.d.e", "é.é.é", "W10.W10.", f"e30.{encode_segment(b'[' * 9000).decode()}."],
)
async def test_jwt_malformed_is_rejected(guard, app, token):
    await assert_rejected(guard, app, token, "malformed_token")


@pytest.mark.parametrize(
    "alter_encoding",
    [
        lambda token: f"{token}!!!!",
        lambda token: f"{token}=",
        lambda token: f"{token}==",
        lambda token: f"{token}.",
        lambda token: token[:-1] + chr(ord(token[-1]) + 1),  # The last character of an RS256 signature has spare bits.
        lambda token: token.replace(".", "!!!!.", 1),
    ],
)
async def test_jwt_non_canonical_base64_is_rejected(guard, app, issuer, alter_encoding):
    await assert_rejected(guard, app, alter_encoding(issuer.create_token()), "malformed_token")


@pytest.mark.parametrize("members", [{"b64": False}, {"crit": []}, {"kid": 7}, {"kid": None}])
async def test_jwt_unsupported_header_is_rejected(guard, app, issuer, members):
    signing_input = encode_segment({"alg": "RS256"} | members) + b"." + issuer.create_token().split(".")[1].encode()
    signature = RSAAlgorithm(RSAAlgorithm.SHA256).sign(signing_input, issuer.key)
    await assert_rejected(guard, app, (signing_input + b"." + encode_segment(signature)).decode(), "malformed_token")


@pytest.mark.parametrize("value", [b"[" * 201 + b"]" * 201, b"NaN", b'"\\ud800"'], ids=["deep", "nan", "surrogate"])
async def test_jwt_invalid_claims_json_is_rejected(guard, app, value):
    claims = encode_segment(b'{"iss": %b}' % value).decode()
    await assert_rejected(guard, app, f"e30.{claims}.", "malformed_token")


async def test_jwt_larger_than_token_cache_is_accepted(new_guard, issuer):
    assert (await send_rpc(new_guard(token_memory="1KB"), "ping", token=issuer.create_token())).status == 200


async def test_jwt_rejection_logs_expected_and_received_without_token(guard, issuer, caplog):
    token = issuer.create_token(aud="https://other.example.com/\nforged line")
    reply = await send_rpc(guard, "ping", token=token)
    assert f"expected=['{RESOURCE}'] received='https://other.example.com/\\nforged line'" in caplog.text
    assert not any(part in caplog.text or part.encode() in reply.body for part in token.split("."))


@pytest.mark.parametrize("claim", ["c_hash", "s_hash", "events"])
async def test_jwt_with_id_or_logout_token_claim_is_rejected(guard, app, issuer, claim):
    assert (await send_rpc(guard, "ping", token=issuer.create_token(**{claim: "x"}))).status_and_reason == (
        401,
        "not_an_access_token",
    )
    assert not app.calls


async def test_jwt_forged_without_kid_is_rejected_as_bad_signature(guard, app, issuer):
    forged_token = issuer.create_token(key=get_rsa_key("untrusted"), headers={"kid": None})
    assert (await send_rpc(guard, "ping", token=forged_token)).status_and_reason == (401, "bad_signature")
    assert not app.calls
