"""Dynamically registered clients and clients that the policy lists."""

import asyncio

import jwt
import msgspec
import pytest

from mcpguard.broker import routes
from tests.broker.fakes import (
    REDIRECT_URI,
    Client,
    decode_claims,
    get_oauth_error,
    parse_error_page,
    parse_redirect_params,
    parse_success_response,
)
from tests.support.issuer import RESOURCE

REGISTRATION_URL = f"{RESOURCE}/oauth/register"
DOCUMENT_URL = "https://notes.example.net/client.json"
APP_URI = "notes://accounts.example.com/callback"
LISTED = [{"id": "notes", "name": "Notes", "redirect_uris": [REDIRECT_URI], "secret_env": "NOTES_SECRET"}]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({}, "invalid_client_metadata"),
        ([], "invalid_client_metadata"),
        ({"redirect_uris": REDIRECT_URI}, "invalid_client_metadata"),
        ({"redirect_uris": [REDIRECT_URI], "token_endpoint_auth_method": "tls"}, "invalid_client_metadata"),
        ({"redirect_uris": []}, "invalid_redirect_uri"),
        ({"redirect_uris": ["http://notes.example.net/callback"]}, "invalid_redirect_uri"),
        ({"redirect_uris": ["javascript:alert(1)"]}, "invalid_redirect_uri"),
        ({"redirect_uris": ["https://notes.example.net/#callback"]}, "invalid_redirect_uri"),
        ({"redirect_uris": [f"https://notes.example.net/{'a' * 1500}"]}, "invalid_redirect_uri"),
    ],
)
async def test_registration_invalid_metadata_is_rejected(deployment, body, error):
    assert get_oauth_error(await deployment.create_browser().post(REGISTRATION_URL, json=body)) == (400, error)


async def test_oversized_or_deeply_nested_body_is_rejected(deployment):
    browser = deployment.create_browser()
    assert get_oauth_error(await browser.post(REGISTRATION_URL, content=b" " * 40_000)) == (413, "invalid_request")
    assert get_oauth_error(await browser.post(REGISTRATION_URL, content=b'{"a":' + b"[" * 30_000))[0] == 400
    assert get_oauth_error(await browser.post(f"{RESOURCE}/oauth/token", data={"a": "b" * 40_000})) == (
        413,
        "invalid_request",
    )
    assert not deployment.app.calls


@pytest.mark.parametrize("sends_first_chunk", [True, False])
async def test_incomplete_body_times_out(deployment, monkeypatch, sends_first_chunk):
    async def stream_body():
        if sends_first_chunk:
            yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(routes, "BODY_TIMEOUT", 0.01)
    assert get_oauth_error(await deployment.create_browser().post(REGISTRATION_URL, content=stream_body())) == (
        408,
        "invalid_request",
    )


async def test_registration_response_is_not_cacheable(deployment):
    await deployment.register_client(token_endpoint_auth_method="client_secret_post")
    assert deployment.responses[0].headers["cache-control"] == "no-store"


async def test_registration_drops_insecure_redirect_uris(deployment):
    client = await deployment.register_client(redirect_uris=["notes://callback", REDIRECT_URI])
    assert client.redirect_uri == REDIRECT_URI
    assert parse_error_page(await client.request_authorization(redirect_uri="notes://callback")) == (
        400,
        "invalid_request",
    )


async def test_confidential_client_must_send_secret(deployment):
    client = await deployment.register_client(token_endpoint_auth_method="client_secret_basic")
    code = (await client.authorize())["code"]
    for secret in None, "wrong", "é":
        assert get_oauth_error(await client.redeem_code(code, client_secret=secret)) == (401, "invalid_client")
    tokens = parse_success_response(
        await client.redeem_code(code, client_id=None, client_secret=None, auth=(client.id, client.secret))
    )
    assert get_oauth_error(await client.refresh(tokens, client_secret=None)) == (401, "invalid_client")
    parse_success_response(await client.refresh(tokens))


async def test_unlisted_clients_disabled_accepts_only_listed_clients(deployment, client, monkeypatch):
    monkeypatch.setenv("NOTES_SECRET", "test-secret")
    unlisted_tokens = await client.login()
    await deployment.start({"clients": LISTED, "unlisted_clients": False})
    listed = Client(deployment.create_browser(), RESOURCE, "notes")
    listed.secret = "test-secret"
    assert "Listed by" in (await listed.request_authorization()).text
    assert decode_claims(await listed.login())["client_id"] == "notes"

    assert parse_error_page(await client.request_authorization()) == (400, "invalid_client")
    assert parse_error_page(await client.request_authorization(client_id=DOCUMENT_URL)) == (400, "invalid_client")
    assert get_oauth_error(await client.refresh(unlisted_tokens))[1] == "invalid_client"
    assert (await client.browser.post(REGISTRATION_URL, json={"redirect_uris": [REDIRECT_URI]})).status_code == 401
    metadata = (await client.browser.get(f"{RESOURCE}/.well-known/openid-configuration")).json()
    assert "registration_endpoint" not in metadata and not metadata["client_id_metadata_document_supported"]


@pytest.mark.parametrize("uri", ["http://notes.example.net/callback", "javascript:alert(1)", APP_URI])
async def test_forged_client_id_cannot_use_disallowed_redirect_uri(client, uri):
    def encode_client_id(uri):
        return "mcpguard1." + jwt.utils.base64url_encode(msgspec.msgpack.encode([b"", "", [uri], None])).decode()

    assert (await client.request_authorization(client_id=encode_client_id(REDIRECT_URI))).status_code == 200
    assert parse_error_page(await client.request_authorization(client_id=encode_client_id(uri), redirect_uri=uri)) == (
        400,
        "invalid_request",
    )


async def test_custom_scheme_redirect_uri_requires_policy_entry(deployment, caplog):
    assert (
        get_oauth_error(await deployment.create_browser().post(REGISTRATION_URL, json={"redirect_uris": [APP_URI]}))[0]
        == 400
    )
    assert "app_redirect_uris" in caplog.text and APP_URI in caplog.text

    await deployment.start({"app_redirect_uris": [APP_URI]})
    client = await deployment.register_client(redirect_uris=[f"{APP_URI}/other", APP_URI])
    assert client.redirect_uri == APP_URI
    page = await client.request_authorization()
    assert "<strong>the app that opens notes: links</strong>" in page.text and "any program" in page.text
    response = await client.browser.follow_login(page)
    assert response.headers["location"].startswith(f"{APP_URI}?code=")
    assert (
        await deployment.call_tool(
            parse_success_response(await client.redeem_code(parse_redirect_params(response)["code"]))
        )
        == 200
    )
    for other in f"{APP_URI}/other", APP_URI.replace(".com", ".com:1"):
        assert parse_error_page(await client.request_authorization(redirect_uri=other)) == (400, "invalid_request")

    await deployment.start()
    assert parse_error_page(await client.request_authorization()) == (400, "invalid_request")


async def test_listed_client_may_use_listed_custom_scheme_uri(deployment):
    await deployment.start({"app_redirect_uris": [APP_URI], "clients": [{"id": "notes", "redirect_uris": [APP_URI]}]})
    assert (
        await deployment.call_tool(await Client(deployment.create_browser(), RESOURCE, "notes", APP_URI).login()) == 200
    )


@pytest.mark.parametrize(
    "alter_id", [lambda value: value.removeprefix("mcpguard1."), lambda value: f"{value[:14]}\r\n\r\n{value[14:]}"]
)
async def test_noncanonical_client_id_is_rejected(client, alter_id):
    assert parse_error_page(await client.request_authorization(client_id=alter_id(client.id))) == (
        400,
        "invalid_client",
    )
