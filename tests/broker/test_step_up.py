"""Step-up, changes of account, and requests that a browser repeats."""

import pytest

from tests.broker.fakes import (
    Client,
    decode_claims,
    get_oauth_error,
    parse_link,
    parse_redirect_params,
    parse_success_response,
)
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE

RULES = [{"tools": ["work"], "scopes": ["files:write"]}, {"prompts": ["work"], "scopes": ["files:write"]}]
NAVIGATION = {"sec-fetch-mode": "navigate"}


@pytest.fixture
async def deployment(deployment):
    await deployment.start(rules=RULES, unmatched="allow", replicas=2)
    return deployment


async def send_callback(client, response):
    """Continue a login from `response`, and return the broker's response to the provider's callback."""
    return await client.browser.send((await client.browser.follow_login(response, "/oauth/callback")).next_request)


async def get_subject(client, response):
    code = parse_redirect_params(await client.browser.follow_login(response))["code"]
    return decode_claims(parse_success_response(await client.redeem_code(code)))["sub"]


async def test_refresh_right_after_challenge_fails_once_and_keeps_grant(deployment, client, clock):
    tokens = await client.login(scope="files:read")
    reply = await send_rpc(deployment, "tools/call", {"name": "work"}, token=tokens["access_token"])
    assert reply.status == 403 and "files:read" in reply.headers["www-authenticate"]
    assert get_oauth_error(await client.refresh(tokens)) == (503, "server_error")
    tokens = parse_success_response(await client.refresh(tokens))
    assert await deployment.call_tool(tokens) == 403
    clock.shift(11)
    parse_success_response(await client.refresh(tokens))
    assert not deployment.app.calls


async def test_refresh_of_revoked_grant_after_challenge_is_invalid_grant(deployment, client):
    tokens = await client.login(scope="files:read")
    assert await deployment.call_tool(tokens) == 403
    assert (await client.post("revoke", token=tokens["refresh_token"])).status_code == 200
    assert get_oauth_error(await client.refresh(tokens)) == (400, "invalid_grant")
    assert not deployment.app.calls


async def test_authorization_after_rejected_refresh_adds_scopes_only_for_that_user(deployment, client, provider):
    other_user = Client(deployment.create_browser(), RESOURCE, client.id)
    tokens = await client.login()
    provider.current_user = "bob"
    await other_user.login()
    assert await deployment.call_tool(tokens) == 403
    assert (await client.request_authorization()).status_code == 303
    await client.refresh(tokens)
    assert "<mark><code>files:write" in (await client.request_authorization()).text
    assert (await other_user.request_authorization()).status_code == 303


async def test_scope_that_user_is_never_granted_yields_no_challenge(deployment, client, provider):
    provider.current_user = "bob"
    tokens = await client.login(scope="files:write")
    for method, expected_status in ("tools/call", 200), ("prompts/get", 403):
        reply = await send_rpc(deployment, method, {"name": "work"}, token=tokens["access_token"])
        assert reply.status == expected_status and "www-authenticate" not in reply.headers
        assert b"not granted the scopes: files:write" in reply.body
    assert not deployment.app.calls
    provider.users["bob"]["groups"] = ["editors"]
    assert await deployment.call_tool(parse_success_response(await client.refresh(tokens))) == 200
    assert len(deployment.app.calls) == 1


async def test_step_up_page_marks_new_scopes_and_names_account(client, provider):
    assert "<mark>" not in (await client.request_authorization(scope="files:read")).text
    await client.login(scope="files:read")
    page = await client.request_authorization(scope="files:read files:write")
    assert page.text.count("<mark>") == 1 and "<mark><code>files:write" in page.text
    assert "alice@example.com" in page.text
    assert await get_subject(client, page) == "alice"
    assert provider.get_requests("authorization")[-1]["login_hint"] == "alice@example.com"


@pytest.mark.parametrize(
    ("label", "user"), [("Log in as alice@example.com", "alice"), ("Switch to bob@example.com", "bob")]
)
async def test_step_up_with_other_account_issues_code_only_after_choice(client, provider, label, user):
    await client.login()
    provider.current_user = "bob"
    page = await send_callback(client, await client.request_authorization(scope="files:read"))
    assert page.status_code == 409 and "error=access_denied" in parse_link(page)
    provider.current_user = user
    assert await get_subject(client, await client.browser.click_button(page, label)) == user


async def test_denied_account_page_offers_another_account(client, provider):
    provider.current_user = "carol"
    page = await send_callback(client, await client.request_authorization(login_hint="carol"))
    assert page.status_code == 403 and "carol@example.org" in page.text
    provider.current_user = "bob"
    assert await get_subject(client, await client.browser.click_button(page, "Use another account")) == "bob"
    params = provider.get_requests("authorization")[-1]
    assert params["prompt"] == "login consent" and "login_hint" not in params


async def test_prompt_consent_shows_page_despite_remembered_consent(client):
    await client.login()
    assert (await client.request_authorization(prompt="consent")).status_code == 200


async def test_completed_request_repeated_by_browser_shows_result(client):
    client.browser.headers.update(NAVIGATION)
    second_tab = await client.request_authorization()
    await client.login()
    for page in await client.request_authorization(), await client.browser.submit_form(second_tab, decision="allow"):
        assert page.status_code == 200 and "already logged in" in page.text and "alice@example.com" in page.text
    assert "code" in await client.authorize(state="new")


async def test_denied_request_allowed_afterwards_shows_next_step(client, provider):
    client.browser.headers.update(NAVIGATION)
    page = await client.request_authorization()
    for _ in range(2):
        assert (
            parse_redirect_params(await client.browser.submit_form(page, decision="deny"))["error"] == "access_denied"
        )
    result_page = await client.browser.submit_form(page, decision="allow")
    assert "You denied this request" in result_page.text and "start a new login" in result_page.text
    assert not provider.request_log
