"""Servers and issuers that deviate from the specifications as widely used ones do."""

import json
import time

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mcpguard.client import Browser, OAuth, OAuthClient, OAuthError
from tests.support.logins import create_http_client
from tests.support.mock_oauth import ISSUER, SERVER

RESOURCE_METADATA_URL = "https://mcp.test/.well-known/oauth-protected-resource/mcp"
ROOT_METADATA_URL = "https://mcp.test/.well-known/oauth-authorization-server"
ISSUER_METADATA_URL = f"{ISSUER}/.well-known/oauth-authorization-server"


@pytest.fixture
def documents(mock_oauth):
    """The only documents that the mock serves at well-known URLs. A value is JSON or a response."""
    documents = {RESOURCE_METADATA_URL: mock_oauth.resource, ISSUER_METADATA_URL: mock_oauth.issuer}

    def handle_request(request):
        url = f"https://{request.headers['host']}{request.url.path}"
        if "/.well-known/" not in url and url not in documents:
            return mock_oauth.handle_request(request)
        mock_oauth.requests.append(request)
        document = documents.get(url, httpx2.Response(404))
        return document if isinstance(document, httpx2.Response) else httpx2.Response(200, json=document)

    mock_oauth.transport = httpx2.MockTransport(handle_request)
    return documents


async def assert_rejected(mock_oauth, auth, reason):
    with pytest.raises(OAuthError) as failure:
        await mock_oauth.post(auth)
    assert (failure.value.reason, mock_oauth.get_forms()) == (reason, [])


@pytest.mark.parametrize(("listed", "named"), [(f"{ISSUER}/", ISSUER), (ISSUER, f"{ISSUER}/")])
@pytest.mark.parametrize("pinned", [None, ISSUER, f"{ISSUER}/"])
async def test_issuer_differing_by_slash_logs_in_once(mock_oauth, create_browser_auth, listed, named, pinned):
    mock_oauth.resource["authorization_servers"], mock_oauth.issuer["issuer"] = [listed], named
    client = OAuthClient(issuer=pinned, id="app", secret="secret") if pinned else ()
    for _ in range(2):
        assert (await mock_oauth.post(create_browser_auth(client=client))).status_code == 200
    assert [login["client_id"] for login in mock_oauth.logins] == ["app" if pinned else "new"]
    assert ("authorization" in mock_oauth.get_requests("/token")[0].headers) == bool(pinned)


async def test_issuer_differing_by_slash_requires_exact_iss(mock_oauth, new_auth):
    async def consent(url):
        query = httpx2.URL(url).params
        async with create_http_client() as browser:
            await browser.get(query["redirect_uri"], params={"code": "c", "state": query["state"], "iss": f"{ISSUER}/"})

    mock_oauth.resource["authorization_servers"] = [f"{ISSUER}/"]
    auth = new_auth(SERVER, transport=mock_oauth.transport, login=Browser(consent))
    await assert_rejected(mock_oauth, auth, "iss_mismatch")


@pytest.mark.parametrize(
    "response",
    [
        httpx2.Response(404),
        httpx2.Response(401),
        httpx2.Response(200, text="<html>"),
        {"detail": "not found"},
        {"resource": SERVER},
    ],
)
async def test_server_with_only_root_issuer_metadata_logs_in(mock_oauth, documents, create_browser_auth, response):
    documents[RESOURCE_METADATA_URL] = response
    documents[ROOT_METADATA_URL] = mock_oauth.issuer | {"issuer": "https://mcp.test/"}
    assert (await mock_oauth.post(create_browser_auth())).status_code == 200
    assert mock_oauth.logins[0]["resource"] == SERVER


async def test_root_metadata_of_other_issuer_supplies_no_endpoint(mock_oauth, documents, create_browser_auth):
    del documents[RESOURCE_METADATA_URL]
    documents[ROOT_METADATA_URL] = mock_oauth.issuer | {"token_endpoint": "https://mcp.test/token"}
    assert (await mock_oauth.post(create_browser_auth())).status_code == 200
    assert [request.headers["host"] for request in mock_oauth.get_requests("/token")] == ["id.test"]


async def test_server_without_metadata_uses_only_pinned_issuer(mock_oauth, documents, create_browser_auth):
    del documents[RESOURCE_METADATA_URL]
    await assert_rejected(mock_oauth, create_browser_auth(), "no_resource_metadata")
    assert (await mock_oauth.post(create_browser_auth(issuer=ISSUER))).status_code == 200


async def test_resource_metadata_outage_does_not_fall_back_to_root(mock_oauth, documents, create_browser_auth):
    documents[RESOURCE_METADATA_URL] = httpx2.Response(503)
    documents[ROOT_METADATA_URL] = mock_oauth.issuer | {"issuer": "https://mcp.test"}
    await assert_rejected(mock_oauth, create_browser_auth(), "no_resource_metadata")


@pytest.mark.parametrize("url", ["https://mcp.test/.well-known/missing", "http://intranet.test/metadata", "/relative"])
async def test_challenge_with_unusual_metadata_url_logs_in(mock_oauth, documents, create_browser_auth, url):
    mock_oauth.challenge = f'Bearer resource_metadata="{url}"'
    if url == "/relative":
        documents["https://mcp.test/relative"] = documents.pop(RESOURCE_METADATA_URL)
    assert (await mock_oauth.post(create_browser_auth())).status_code == 200
    assert "intranet.test" not in [request.headers["host"] for request in mock_oauth.requests]


async def test_metadata_redirect_is_followed_only_within_origin(mock_oauth, documents, create_browser_auth):
    documents["https://id2.test/moved"] = documents[f"{ISSUER}/moved"] = mock_oauth.issuer
    documents[ISSUER_METADATA_URL] = httpx2.Response(301, headers={"location": "https://id2.test/moved"})
    await assert_rejected(mock_oauth, create_browser_auth(), "issuer_unavailable")
    documents[ISSUER_METADATA_URL] = httpx2.Response(301, headers={"location": "/moved"})
    assert (await mock_oauth.post(create_browser_auth())).status_code == 200


@pytest.mark.parametrize("named", [f"{ISSUER}/common/v2.0", f"{ISSUER}/{{tenantid}}/v2.0"])
async def test_issuer_metadata_below_path_logs_in(mock_oauth, documents, create_browser_auth, named):
    mock_oauth.resource["authorization_servers"] = [issuer := f"{ISSUER}/common/v2.0"]
    body = b"\xef\xbb\xbf" + json.dumps(mock_oauth.issuer | {"issuer": named}).encode()
    documents[f"{issuer}/.well-known/oauth-authorization-server"] = httpx2.Response(200, content=body)
    assert (await create_browser_auth().login()).issuer == issuer


@pytest.mark.parametrize(
    ("document", "change"),
    [
        ("resource", {"authorization_servers": ISSUER, "scopes_supported": "read write"}),
        ("resource", {"resource": ["https://mcp.test/other", SERVER], "dpop_bound_access_tokens_required": "false"}),
        ("issuer", {"revocation_endpoint": "", "jwks_uri": False, "scopes_supported": [None, "read"]}),
        ("issuer", {"code_challenge_methods_supported": "plain s256", "grant_types_supported": None}),
        ("issuer", {"token_endpoint": "/token", "registration_endpoint": f" {ISSUER}/register\n"}),
        ("issuer", {"authorization_endpoint": f"{ISSUER}/autorisé?p=a|b&response_type=code&state=#/login"}),
    ],
)
async def test_metadata_with_unusual_values_logs_in(mock_oauth, create_browser_auth, document, change):
    getattr(mock_oauth, document).update(change)
    auth = create_browser_auth()
    assert (await mock_oauth.post(auth)).status_code == 200
    [query] = mock_oauth.logins
    assert len(query.multi_items()) == len(query)
    assert query.get("p") == ("a|b" if "authorization_endpoint" in change else None)
    assert await auth.logout()


async def test_iss_support_as_string_still_requires_iss(mock_oauth, create_browser_auth):
    mock_oauth.issuer["authorization_response_iss_parameter_supported"] = "true"
    await assert_rejected(mock_oauth, create_browser_auth(), "iss_missing")


@pytest.mark.parametrize(
    "response",
    [
        {"access_token": "token", "token_type": "user", "scope": "read,write"},
        {"access_token": "token", "token_type": None, "expires_in": "", "scope": ["read", "write"]},
        {"access_token": "token", "expires_in": -1, "refresh_token": None, "scope": "read write"},
        {"ok": True, "authed_user": {"access_token": "token", "token_type": "user", "scope": "read,write"}},
    ],
)
async def test_token_response_with_unusual_values_is_bearer_token(mock_oauth, create_browser_auth, response):
    mock_oauth.token = lambda: httpx2.Response(200, json=response)
    auth = create_browser_auth()
    assert (await mock_oauth.post(auth)).request.headers["authorization"] == "Bearer token"
    assert (await auth.session()).scopes == ("read", "write")


async def test_token_response_without_expires_in_uses_jwt_lifetime(mock_oauth, create_browser_auth):
    token = jwt.encode({"iat": 1000, "exp": 1600}, None, "none")
    mock_oauth.token = lambda: httpx2.Response(200, json={"access_token": token})
    assert (await create_browser_auth().login()).expires_at == pytest.approx(time.time() + 600, abs=60)


async def test_refresh_rejected_without_error_code_logs_in_again(mock_oauth, create_browser_auth, clock):
    tokens = {"access_token": "first", "refresh_token": "refresh", "expires_in": 100}
    responses = [httpx2.Response(200, json=tokens), httpx2.Response(401), httpx2.Response(200, json=tokens)]
    mock_oauth.token = lambda: responses.pop(0)
    await create_browser_auth().ensure_login()
    clock.shift(101)
    await create_browser_auth().ensure_login()
    assert len(mock_oauth.logins) == 2


async def test_registration_rejected_for_refresh_grant_is_repeated_without_it(mock_oauth, create_browser_auth):
    def register():
        is_rejected = b"refresh_token" in mock_oauth.requests[-1].content
        return httpx2.Response(200, json={"error": "invalid_client_metadata"} if is_rejected else {"client_id": "new"})

    mock_oauth.issuer["grant_types_supported"], mock_oauth.register = ["authorization_code"], register
    assert (await mock_oauth.post(create_browser_auth())).status_code == 200


@pytest.mark.parametrize(
    ("issuer", "expected_query", "refresh_scope"),
    [
        (ISSUER, {"scope": "read offline_access", "prompt": "consent"}, None),
        ("https://accounts.google.com", {"scope": "read", "prompt": "consent", "access_type": "offline"}, None),
        ("https://login.microsoftonline.com/tenant/v2.0", {"scope": "read offline_access"}, "read"),
    ],
)
async def test_refresh_token_is_requested_as_issuer_requires(
    mock_oauth, create_browser_auth, clock, issuer, expected_query, refresh_scope
):
    mock_oauth.resource["authorization_servers"] = [issuer]
    mock_oauth.issuer |= {"issuer": issuer, "scopes_supported": ["offline_access"]}
    mock_oauth.token = lambda: httpx2.Response(200, json={"access_token": "a", "refresh_token": "r", "expires_in": 9})
    auth = create_browser_auth(scopes=["read"], allow_private=True)
    await auth.login()
    clock.shift(10)
    await auth.ensure_login()
    [query] = mock_oauth.logins
    assert {name: query[name] for name in ("scope", "prompt", "access_type") if name in query} == expected_query
    assert mock_oauth.get_forms()[1].get("scope") == refresh_scope


async def test_unadvertised_pkce_requires_option_and_pinned_issuer(mock_oauth, create_browser_auth):
    with pytest.raises(ValueError, match="requires issuer="):
        OAuth(SERVER, require_pkce_metadata=False)
    auth = create_browser_auth(issuer=ISSUER, require_pkce_metadata=False)
    mock_oauth.issuer["code_challenge_methods_supported"] = ["plain"]
    await assert_rejected(mock_oauth, auth, "pkce_unsupported")
    del mock_oauth.issuer["code_challenge_methods_supported"]
    await assert_rejected(mock_oauth, create_browser_auth(issuer=ISSUER), "pkce_unsupported")
    assert (await mock_oauth.post(auth)).status_code == 200
    assert mock_oauth.logins[0]["code_challenge_method"] == "S256"


async def test_assertion_audience_token_endpoint_requires_origin_of_issuer(mock_oauth, create_machine_auth):
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    client = OAuthClient(issuer=ISSUER, id="app", private_key=key.decode(), assertion_audience="token_endpoint")
    mock_oauth.issuer["token_endpoint"] = "https://id2.test/token"
    await assert_rejected(mock_oauth, create_machine_auth(client=client), "unsafe_url")
    mock_oauth.issuer["token_endpoint"] = f"{ISSUER}/token"
    await mock_oauth.post(create_machine_auth(client=client))
    claims = jwt.decode(mock_oauth.get_forms()[0]["client_assertion"], options={"verify_signature": False})
    assert claims["aud"] == f"{ISSUER}/token"
