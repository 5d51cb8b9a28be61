from urllib.parse import urlencode

import httpx2
import msgspec
import pytest

from mcpguard.oauth.authorization_code import AuthorizationResponse, PendingRequest, create_authorization_request
from mcpguard.oauth.client_auth import OAuthClient
from mcpguard.oauth.discovery import IssuerMetadata, discover_issuer
from mcpguard.oauth.errors import InvalidResponse, IssuerRejected, OAuthError
from mcpguard.oauth.token_endpoint import TokenEndpoint

ISSUER = "https://id.example.com"
RESOURCE = "https://mcp.example.com/mcp"


def start_authorization(**overrides):
    defaults = {"authorization_endpoint": f"{ISSUER}/auth", "code_challenge_methods_supported": ("S256",)}
    metadata = IssuerMetadata(issuer=ISSUER, **defaults | overrides)
    return create_authorization_request(
        metadata, client_id="app", redirect_uri="http://127.0.0.1/cb", resource=RESOURCE, nonce=True
    )


def build_response(iss_supported=True, **parameters):
    _, pending = start_authorization(authorization_response_iss_parameter_supported=iss_supported)
    return AuthorizationResponse(pending, urlencode({"state": pending.state} | parameters, doseq=True))


def test_authorization_url_matches_pending_request_and_omits_verifier():
    url, pending = start_authorization()
    query = httpx2.URL(url).params
    assert (query["state"], query["nonce"], query["resource"]) == (pending.state, pending.nonce, RESOURCE)
    assert query["code_challenge_method"] == "S256"
    assert pending.verifier not in url + repr(pending)
    assert msgspec.json.decode(msgspec.json.encode(pending), type=PendingRequest) == pending


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"code_challenge_methods_supported": ("plain",)}, "pkce_unsupported"),
        ({"authorization_endpoint": "http://id.example.com/auth"}, "unsafe_url"),
        ({"authorization_endpoint": "javascript:alert(1)"}, "unsafe_url"),
        ({"authorization_endpoint": None}, "unsafe_url"),
    ],
)
def test_authorization_request_rejects_issuer_without_s256_or_secure_endpoint(metadata, reason):
    with pytest.raises(OAuthError) as raised:
        start_authorization(**metadata)
    assert raised.value.reason == reason


@pytest.mark.parametrize(("iss_supported", "iss"), [(True, {"iss": ISSUER}), (False, {"iss": ISSUER}), (False, {})])
def test_authorization_response_with_valid_iss_is_accepted(iss_supported, iss):
    assert build_response(iss_supported, code="c", **iss).code == "c"


@pytest.mark.parametrize("iss_supported", [True, False])
@pytest.mark.parametrize("iss", ["", f"{ISSUER}/", f"{ISSUER}:443", ISSUER.upper(), "https://id.example.%63om"])
@pytest.mark.parametrize("outcome", [{"code": "c"}, {"error": "call_us", "error_description": "call_us"}])
def test_authorization_response_iss_is_compared_without_normalization(iss_supported, iss, outcome):
    with pytest.raises(InvalidResponse) as raised:
        build_response(iss_supported, iss=iss, **outcome)
    assert raised.value.reason == "iss_mismatch"
    assert "call_us" not in str(raised.value)


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"code": "c"}, "iss_missing"),
        ({"error": "access_denied"}, "iss_missing"),
        ({"code": "c", "iss": ISSUER, "state": "änother"}, "state_mismatch"),
        ({"code": "c", "iss": [ISSUER, ISSUER]}, "malformed_response"),
        ({"code": "c" * 20_000, "iss": ISSUER}, "malformed_response"),
        ({"iss": ISSUER}, "malformed_response"),
    ],
)
def test_authorization_response_invalid_is_rejected(parameters, reason):
    with pytest.raises(InvalidResponse) as raised:
        build_response(**parameters)
    assert raised.value.reason == reason


def test_authorization_response_error_from_expected_issuer_is_reported():
    with pytest.raises(IssuerRejected, match=r"access_denied.*not today"):
        build_response(iss=ISSUER, error="access_denied", error_description="not today")


async def test_token_endpoint_redeems_only_validated_code_of_own_issuer_and_client(oidc):
    async with httpx2.AsyncClient() as http:
        metadata = await discover_issuer(http, oidc.url)
        endpoint = TokenEndpoint(
            http, metadata, OAuthClient(issuer=oidc.url, id=oidc.client_id, secret=oidc.client_secret)
        )
        with pytest.raises(OAuthError, match="The code is for"):
            await endpoint.redeem_code(build_response(code="c", iss=ISSUER))
        _, other_client_request = create_authorization_request(
            metadata, client_id="app", redirect_uri=oidc.redirect_uri, resource=RESOURCE
        )
        query = urlencode({"code": "c", "iss": oidc.url, "state": other_client_request.state})
        with pytest.raises(OAuthError, match="The code is for"):
            await endpoint.redeem_code(AuthorizationResponse(other_client_request, query))
        with pytest.raises(ValueError, match="redeem"):
            await endpoint.request_grant("authorization_code", resource=RESOURCE, code="c")
        with pytest.raises(OAuthError, match="belongs to"):
            TokenEndpoint(http, metadata, OAuthClient(issuer=ISSUER, id="app", secret="s"))
        assert oidc.get_requests() == []

        url, pending = create_authorization_request(
            metadata, client_id=oidc.client_id, redirect_uri=oidc.redirect_uri, resource=RESOURCE, scopes=["mcp"]
        )
        tokens = await endpoint.redeem_code(AuthorizationResponse(pending, oidc.authorize(url).partition("?")[2]))
        renewed = await endpoint.refresh_tokens(tokens.refresh_token, resource=RESOURCE)
        await endpoint.revoke_token(renewed.refresh_token, "refresh_token")
        with pytest.raises(IssuerRejected, match="invalid_grant"):
            await endpoint.refresh_tokens(renewed.refresh_token, resource=RESOURCE)
    assert [request["params"]["resource"] for request in oidc.get_requests()] == [RESOURCE] * 3
    assert tokens.access_token not in repr(tokens)


@pytest.mark.parametrize("secret", ["state", "verifier", "nonce"])
def test_authorization_request_secrets_are_unique(secret):
    metadata = IssuerMetadata(issuer=ISSUER, authorization_endpoint=ISSUER, code_challenge_methods_supported=("S256",))
    options = {"client_id": "app", "redirect_uri": "http://127.0.0.1/", "resource": None, "nonce": True}
    assert len({getattr(create_authorization_request(metadata, **options)[1], secret) for _ in range(2)}) == 2
