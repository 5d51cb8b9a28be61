from urllib.parse import urlencode

import httpx2
import pytest

from mcpguard.oauth.errors import OAuthError

FORM_HEADERS = {"content-type": "application/x-www-form-urlencoded; charset=utf-8"}


async def test_token_error_message_contains_no_newline(mock_oauth, create_machine_auth):
    mock_oauth.token = lambda: httpx2.Response(400, json={"error": "one\ntwo", "error_description": "three\nfour"})
    with pytest.raises(OAuthError, match="four") as raised:
        await mock_oauth.post(create_machine_auth())
    assert "\n" not in str(raised.value)


async def test_token_response_429_is_not_treated_as_rejection(mock_oauth, create_machine_auth):
    mock_oauth.token = lambda: httpx2.Response(429, json={"error": "invalid_grant"})
    with pytest.raises(OAuthError, match="no usable response"):
        await mock_oauth.post(create_machine_auth())


async def test_token_request_without_endpoint_raises_oauth_error(mock_oauth, create_machine_auth):
    del mock_oauth.issuer["token_endpoint"]
    with pytest.raises(OAuthError, match="names no endpoint"):
        await mock_oauth.post(create_machine_auth())


async def test_token_response_as_form_is_accepted(mock_oauth, create_machine_auth):
    members = {"access_token": "a+b", "token_type": "bearer", "expires_in": "60", "scope": "read write"}
    mock_oauth.token = lambda: httpx2.Response(200, text=urlencode(members), headers=FORM_HEADERS)
    auth = create_machine_auth()
    assert (await mock_oauth.post(auth)).request.headers["authorization"] == "Bearer a+b"
    session = await auth.session()
    assert session.scopes == ("read", "write") and session.expires_at is not None


@pytest.mark.parametrize(
    ("body", "headers", "expected_message"),
    [
        (b"error=invalid_client&error_description=Wrong+secret", FORM_HEADERS, "invalid_client.*Wrong secret"),
        (b"access_token=a%0D%0Ab", FORM_HEADERS, "malformed"),
        (b"access_token=\xff", FORM_HEADERS, "malformed"),
        (b"<a href='?a=1&access_token=b'>", {"content-type": "text/html"}, "neither a JSON object nor a form"),
        (b"", {}, "is empty"),
    ],
)
async def test_token_response_without_valid_token_names_cause(
    mock_oauth, create_machine_auth, body, headers, expected_message
):
    mock_oauth.token = lambda: httpx2.Response(200, content=body, headers=headers)
    with pytest.raises(OAuthError, match=expected_message):
        await mock_oauth.post(create_machine_auth())
