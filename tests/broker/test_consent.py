"""The consent page, and the cookies that bind a login to its browser."""

import pytest
from markupsafe import escape

from mcpguard.broker.cookies import MAX_CSRF_TOKENS
from tests.broker.fakes import (
    WEB_REDIRECT_URI,
    Client,
    parse_error_page,
    parse_form,
    parse_redirect_params,
    parse_success_response,
)
from tests.support.issuer import RESOURCE


async def test_consent_page_is_shown_before_forwarding(client, provider):
    page = await client.request_authorization(scope="mcp files:read")
    for text in "Notes", "127.0.0.1:7000", "<code>files:read</code>", "id.example.com", "email, profile", "any program":
        assert text in page.text
    assert page.headers["x-frame-options"] == "DENY"
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert (page.headers["cache-control"], page.headers["referrer-policy"]) == ("no-store", "same-origin")
    assert not provider.request_log


async def test_consent_page_escapes_client_metadata(deployment):
    name = '<img src=x onerror="go()">{form}'
    page = await (
        await deployment.register_client(client_name=f"{name}\u202e", redirect_uris=[f"{WEB_REDIRECT_URI}?a='&b"])
    ).request_authorization()
    assert escape(name) in page.text
    assert "<img" not in page.text and "\u202e" not in page.text and "?a='" not in page.text


async def test_consent_page_truncates_long_client_name(deployment):
    page = await (await deployment.register_client(client_name="n" * 500)).request_authorization()
    assert f"<bdi>{'n' * 80}</bdi>" in page.text


async def test_cookies_are_host_only_and_secure(deployment, client):
    await client.authorize()
    cookies = [cookie for response in deployment.responses for cookie in response.headers.get_list("set-cookie")]
    assert len(cookies) == 6
    for cookie in cookies:
        assert cookie.startswith("__Host-")
        assert {"Secure", "HttpOnly", "SameSite=lax", "Path=/"} <= set(cookie.split("; "))


async def test_consent_denial_redirects_to_client_without_consent(client, provider):
    params = parse_redirect_params(
        await client.browser.submit_form(await client.request_authorization(), decision="deny")
    )
    assert (params["error"], params["state"], params["iss"]) == ("access_denied", "mine", RESOURCE)
    assert (await client.request_authorization()).status_code == 200
    assert not provider.request_log


async def test_consent_without_decision_denies_and_clears_earlier_consent(client):
    first, second = await client.request_authorization(), await client.request_authorization()
    await client.browser.submit_form(first, decision="allow")
    assert parse_redirect_params(await client.browser.submit_form(second))["error"] == "access_denied"
    assert (await client.request_authorization()).status_code == 200


async def test_consent_is_specific_to_browser_client_redirect_uri_and_scopes(deployment, client, clock):
    await client.authorize(scope="files:read")
    assert (await client.request_authorization(scope="files:read")).status_code == 303
    assert (await client.request_authorization(scope="mcp")).status_code == 303

    same_name_client = await Client(client.browser, RESOURCE).register()
    assert (await same_name_client.request_authorization()).status_code == 200
    assert (await deployment.create_browser().get(client.build_authorization_url())).status_code == 200
    assert (await client.request_authorization(scope="files:write")).status_code == 200
    assert (await client.request_authorization(redirect_uri="http://127.0.0.1:7001/callback")).status_code == 200
    clock.shift(29 * 86400)
    await same_name_client.authorize()
    clock.shift(2 * 86400)
    assert (
        (await client.request_authorization()).status_code,
        (await same_name_client.request_authorization()).status_code,
    ) == (200, 303)


async def test_consent_page_loaded_repeatedly_accepts_each_form(deployment, client):
    # Simulate two page loads that both start before either response arrives.
    other_tab = deployment.create_browser()
    concurrent_page = await other_tab.get(client.build_authorization_url())
    pages = [await client.request_authorization(), await client.request_authorization(), concurrent_page]
    client.browser.cookies.update(other_tab.cookies)
    redirects = [await client.browser.submit_form(page, decision="allow") for page in pages]
    for redirect in redirects:
        parse_success_response(
            await client.redeem_code(parse_redirect_params(await client.browser.follow_login(redirect))["code"])
        )


async def test_forged_consent_is_rejected(deployment, client, provider, clock):
    await deployment.start(origins=["https://app.example.com"])
    page, other_browser = await client.request_authorization(), deployment.create_browser()
    assert parse_error_page(await other_browser.submit_form(page, decision="allow")) == (403, "invalid_request")
    await other_browser.get(client.build_authorization_url())
    assert parse_error_page(await other_browser.submit_form(page, decision="allow")) == (403, "invalid_request")
    for origin in "https://app.example.com", "https://other.example", "null":
        assert (await client.browser.submit_form(page, {"origin": origin}, decision="allow")).status_code == 403
    assert (await client.browser.submit_form(page, decision="allow", form="invalid")).status_code == 403
    action, form = parse_form(page)
    assert (await client.browser.get(action, params=form | {"decision": "allow"})).status_code == 405
    cookie_header = {"cookie": "; ".join(map("=".join, client.browser.cookies.items()))}
    clock.shift(3602)
    assert (await client.browser.submit_form(page, cookie_header, decision="allow")).status_code == 403
    assert not provider.request_log


async def test_callback_in_another_browser_is_rejected(deployment, client, provider):
    """The confused deputy: an attacker approves their own client and has a victim follow the link."""
    link = (await client.browser.submit_form(await client.request_authorization(), decision="allow")).headers[
        "location"
    ]
    other = deployment.create_browser()
    await other.get(client.build_authorization_url())
    assert parse_error_page(await other.get(link, follow_redirects=True)) == (400, "invalid_request")
    assert not provider.get_requests("token")


async def test_callback_yields_one_code_and_expires(client, clock):
    callback = (await client.browser.follow_login(await client.request_authorization(), "/oauth/callback")).headers[
        "location"
    ]
    code = parse_redirect_params(await client.browser.get(callback))["code"]
    assert parse_redirect_params(await client.browser.get(callback))["code"] == code
    parse_success_response(await client.redeem_code(code))
    assert "You are already logged in" in (await client.browser.get(callback)).text

    callback = (await client.browser.follow_login(await client.request_authorization(), "/oauth/callback")).headers[
        "location"
    ]
    cookies = "; ".join(f"{name}={value}" for name, value in client.browser.cookies.items())
    clock.shift(602)
    assert parse_error_page(await client.browser.get(callback, headers={"cookie": cookies})) == (400, "invalid_request")


async def test_cookie_size_is_bounded(deployment):
    browser = deployment.create_browser()
    for _ in range(40):
        client = await Client(browser, RESOURCE).register()
        redirect = await browser.submit_form(
            await client.request_authorization(scope="files:read files:write"), decision="allow"
        )
    assert sum(len(name + value) for name, value in browser.cookies.items()) < 5500
    assert "code" in parse_redirect_params(await browser.follow_login(redirect))


async def test_consent_form_is_checked_against_limited_csrf_tokens(client):
    page = await client.request_authorization()
    ((name, csrf_token),) = client.browser.cookies.items()
    for count, status in (MAX_CSRF_TOKENS - 1, 303), (MAX_CSRF_TOKENS, 403):
        others = "".join(f"{name[:-8]}{number:08}={number:032}; " for number in range(count))
        response = await client.browser.submit_form(page, {"cookie": f"{others}{name}={csrf_token}"}, decision="allow")
        assert response.status_code == status


async def test_malformed_csrf_token_is_replaced(deployment, client):
    await client.request_authorization()
    (name,) = client.browser.cookies
    page = await deployment.create_browser().get(
        client.build_authorization_url(), headers={"cookie": f"{name}=guessable"}
    )
    assert "guessable" not in page.headers["set-cookie"]


async def test_consent_page_escapes_scopes_and_sets_nosniff(deployment):
    await deployment.start({"scopes": {"mcp": True, "<b>": True}})
    page = await (await deployment.register_client()).request_authorization(scope="<b>")
    assert "&lt;b&gt;" in page.text and "<b>" not in page.text
    assert page.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize(
    ("site", "expected_status"), [("none", 303), ("same-origin", 303), ("same-site", 200), ("cross-site", 200)]
)
async def test_remembered_consent_navigation_from_other_origin_shows_page(client, site, expected_status):
    await client.authorize()
    response = await client.browser.get(client.build_authorization_url(state="new"), headers={"sec-fetch-site": site})
    assert response.status_code == expected_status
