"""The authorization endpoint: metadata, request validation and redirects."""

import re

import pytest

from tests.broker.fakes import (
    REDIRECT_URI,
    WEB_REDIRECT_URI,
    Client,
    decode_claims,
    parse_error_page,
    parse_redirect_params,
    parse_success_response,
)
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE


async def test_metadata_is_discoverable_from_challenge(deployment):
    browser = deployment.create_browser()
    challenge = (await send_rpc(deployment, "tools/list")).headers["www-authenticate"]
    protected = (await browser.get(re.search('resource_metadata="(.*?)"', challenge)[1])).json()
    assert protected["authorization_servers"] == [RESOURCE]
    url = "https://mcp.example.com/.well-known/oauth-authorization-server/mcp"
    metadata = (await browser.get(url, headers={"host": "other.example", "x-forwarded-host": "other.example"})).json()
    assert metadata["issuer"] == RESOURCE
    assert metadata["token_endpoint"] == f"{RESOURCE}/oauth/token"
    assert metadata["code_challenge_methods_supported"] == ["S256"]
    assert metadata["authorization_response_iss_parameter_supported"]
    assert metadata["client_id_metadata_document_supported"]
    assert (await browser.get(f"{RESOURCE}/.well-known/openid-configuration")).json().items() >= metadata.items()
    assert not deployment.app.calls


async def test_authorization_response_has_code_state_and_issuer(client):
    params = await client.authorize(state="a b&c=é")
    assert params.keys() == {"code", "state", "iss"}
    assert (params["state"], params["iss"]) == ("a b&c=é", RESOURCE)


async def test_redirect_preserves_redirect_uri_query(deployment):
    client = await deployment.register_client(redirect_uris=[f"{WEB_REDIRECT_URI}?tenant=a%20b"])
    assert (await client.authorize())["tenant"] == "a b"


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"code_challenge": None, "code_challenge_method": None}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge_method": None}, "invalid_request"),
        ({"code_challenge": "short"}, "invalid_request"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"response_type": 'é"'}, "unsupported_response_type"),
        ({"response_type": None}, "invalid_request"),
        ({"resource": "https://mcp.example.com/other"}, "invalid_target"),
        ({"resource": [RESOURCE, "https://other.example/mcp"]}, "invalid_target"),
    ],
)
async def test_authorize_invalid_request_redirects_with_iss_without_forwarding(client, provider, changes, error):
    params = parse_redirect_params(await client.request_authorization(**changes))
    assert (params["error"], params["state"], params["iss"]) == (error, "mine", RESOURCE)
    assert not provider.request_log


@pytest.mark.parametrize("resource", [None, "HTTPS://MCP.example.com:443/mcp/"])
async def test_audience_is_resource_for_omitted_or_equivalent_parameter(client, resource):
    assert decode_claims(await client.login(resource=resource))["aud"] == RESOURCE


async def test_authorize_invalid_request_does_not_redirect_to_unapproved_uri(deployment):
    client = await deployment.register_client(redirect_uris=[WEB_REDIRECT_URI])
    page = await client.request_authorization(resource="https://other.example")
    assert parse_error_page(page) == (400, "invalid_target")
    assert f"{WEB_REDIRECT_URI}?error=invalid_target" in page.text and "iss=" in page.text
    await client.authorize()
    assert (
        parse_redirect_params(await client.request_authorization(resource="https://other.example"))["error"]
        == "invalid_target"
    )


@pytest.mark.parametrize(
    "uri",
    [
        f"{WEB_REDIRECT_URI}/",
        f"{WEB_REDIRECT_URI}?more",
        f"{WEB_REDIRECT_URI}#more",
        "https://notes.example.net:8443/callback",
        "https://NOTES.example.net/callback",
        "https://notes.example.net.other.example/callback",
        "http://127.0.0.1:7000/other",
        "http://localhost:7000/callback",
        "http://127.0.0.1:7000@other.example/callback",
        "http://127.0.0.1:99999/callback",
        "javascript:alert(1)",
        None,
    ],
)
async def test_authorize_unregistered_redirect_uri_is_rejected(deployment, uri):
    client = await deployment.register_client(redirect_uris=[WEB_REDIRECT_URI, REDIRECT_URI])
    for changes in {}, {"response_type": "token"}:
        page = await client.request_authorization(redirect_uri=uri, **changes)
        assert parse_error_page(page)[0] == 400
        assert "href" not in page.text


async def test_loopback_redirect_uri_accepts_any_port(client):
    uri = "http://127.0.0.1:51234/callback"
    parse_success_response(
        await client.redeem_code((await client.authorize(redirect_uri=uri))["code"], redirect_uri=uri)
    )


async def test_single_redirect_uri_may_be_omitted(client):
    parse_success_response(
        await client.redeem_code((await client.authorize(redirect_uri=None))["code"], redirect_uri=None)
    )


@pytest.mark.parametrize("client_id", [None, "unknown", "mcpguard1.", "mcpguard1.é", "mcpguard1.AAAA", "http://a/b"])
async def test_authorize_unknown_client_shows_error_page(client, client_id):
    assert parse_error_page(await client.request_authorization(client_id=client_id)) == (400, "invalid_client")


async def test_authorize_repeated_or_oversized_parameters_are_rejected(client, provider):
    assert parse_error_page(await client.request_authorization(redirect_uri=[REDIRECT_URI, WEB_REDIRECT_URI])) == (
        400,
        "invalid_request",
    )
    assert parse_error_page(await client.request_authorization(state="s" * 9000)) == (414, "invalid_request")
    assert (await client.authorize(state="s" * 4000))["error"] == "invalid_request"
    assert parse_error_page(await client.request_authorization(**{f"p{number}": 1 for number in range(50)})) == (
        400,
        "invalid_request",
    )
    assert not provider.get_requests("authorization")
    assert "code" in await client.authorize(state="s" * 2000)


async def test_authorize_invalid_request_of_listed_client_redirects(deployment):
    await deployment.start({"clients": [{"id": "notes", "redirect_uris": [WEB_REDIRECT_URI]}]})
    response = await Client(deployment.create_browser(), RESOURCE, "notes", WEB_REDIRECT_URI).request_authorization(
        code_challenge=None
    )
    assert parse_redirect_params(response)["error"] == "invalid_request"


async def test_error_log_escapes_and_truncates_untrusted_text(client, caplog):
    await client.request_authorization(client_id="two\nlines" + "s" * 5000)
    assert "two\\nlines" in caplog.text and len(caplog.text) < 1500


async def test_code_redirect_is_not_cacheable(client):
    response = await client.browser.follow_login(await client.request_authorization())
    assert "code=" in response.headers["location"]
    assert (response.headers["cache-control"], response.headers["referrer-policy"]) == ("no-store", "same-origin")


@pytest.mark.parametrize(
    "path", ["/.well-known/oauth-authorization-server", "/mcp/.well-known/oauth-authorization-server"]
)
async def test_metadata_at_fallback_path_is_served_for_get_and_head(client, path):
    url = f"https://mcp.example.com{path}"
    metadata = (await client.browser.get(url)).json()
    assert (metadata["issuer"], metadata["scopes_supported"][-1]) == (RESOURCE, "offline_access")
    assert (await client.browser.head(url)).status_code == 200


async def test_head_request_starts_no_login(client):
    assert (await client.browser.head(client.build_authorization_url())).status_code == 405


@pytest.mark.parametrize(
    ("path", "method", "expected_status"),
    [
        ("/.well-known/oauth-protected-resource/mcp", "GET", 200),
        ("/.well-known/oauth-authorization-server/mcp", "GET", 200),
        ("/mcp/oauth/jwks", "GET", 200),
        ("/mcp/oauth/register", "POST", 400),
        ("/mcp/oauth/token", "POST", 400),
        ("/mcp/oauth/revoke", "POST", 400),
    ],
)
async def test_public_endpoint_allows_any_origin_without_credentials(deployment, path, method, expected_status):
    browser, url, origin = (
        deployment.create_browser(),
        f"https://mcp.example.com{path}",
        {"origin": "https://other.example"},
    )
    preflight = await browser.options(url, headers=origin | {"access-control-request-method": method})
    response = await browser.request(method, url, headers=origin)
    assert (preflight.status_code, response.status_code) == (204, expected_status)
    for headers in preflight.headers, response.headers:
        assert headers["access-control-allow-origin"] == "*" and "access-control-allow-credentials" not in headers


@pytest.mark.parametrize("path", ["/mcp", "/mcp/oauth/consent", "/.well-known/oauth-protected-resource/mcp"])
async def test_other_post_from_disallowed_origin_is_rejected(deployment, client, path):
    headers = {"origin": "https://other.example", "authorization": f"Bearer {(await client.login())['access_token']}"}
    response = await client.browser.post(f"https://mcp.example.com{path}", headers=headers)
    assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    assert not deployment.app.calls
