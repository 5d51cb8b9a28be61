"""Ordinary browser behaviour during a web login: return paths, scripts, Back, several tabs and a change of user."""

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Route

from mcpguard.client import Callback, LoginRequired, WebLogin
from tests.support.logins import call_tool_as

APP_URL = "https://app.example.com"


@pytest.fixture
def completed_logins():
    return []


@pytest.fixture
async def browser(start_guarded_server, oidc, completed_logins):
    url = await start_guarded_server(oidc.url)
    logins = WebLogin(f"{APP_URL}/callback", store=None, secret="a secret that every replica has been given")

    async def get_user(request):
        return request.cookies.get("user")

    async def call_tool(request):
        auth = logins.auth(url, await get_user(request))
        return PlainTextResponse(await call_tool_as(url, auth, request.path_params["tool"]))

    async def connect(request):
        try:
            await logins.auth(url, await get_user(request), prompt=request.query_params.get("prompt")).login()
        except LoginRequired as login_required:
            if "next" not in request.query_params:
                raise
            return login_required.redirect(request.query_params["next"])

    async def callback(request):
        completed_logins.append(request.state.login)
        return RedirectResponse(request.state.login.return_to, 303)

    routes = [Route("/callback", callback), Route("/connect", connect), Route("/tools/{tool}", call_tool)]
    app = Starlette(routes=routes, middleware=[Middleware(Callback, logins, current_user=get_user)])
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=APP_URL, cookies={"user": "ann"})


async def get_location(browser, url, **options):
    return (await browser.get(url, **options)).headers["location"]


async def test_login_returns_to_requested_page(browser, oidc):
    path = "/tools/whoami?q=a%26b"
    assert await get_location(browser, oidc.authorize(await get_location(browser, path))) == path


@pytest.mark.parametrize(
    ("path", "referer", "expected"),
    [
        ("/connect", f"{APP_URL}/settings?tab=1", "/settings?tab=1"),
        ("/connect", f"{APP_URL}.other.test/", "/"),
        ("/connect?next=/inbox", "", "/inbox"),
        *(
            (f"/connect?next={value}", "", "/")
            for value in ("//other.test", "/%5Cother.test", "/%09/other.test", "a:b")
        ),
    ],
)
async def test_explicit_login_returns_only_to_other_page_of_app(browser, oidc, path, referer, expected):
    login_url = await get_location(browser, path, headers={"referer": referer})
    assert await get_location(browser, oidc.authorize(login_url)) == expected


@pytest.mark.parametrize("headers", [{"sec-fetch-mode": "cors"}, {"accept": "application/json"}])
async def test_script_request_gets_401_with_usable_login_url(browser, oidc, headers):
    response = await browser.get("/tools/whoami", headers=headers | {"referer": f"{APP_URL}/dashboard"})
    assert (response.status_code, response.json()["error"]) == (401, "login_required")
    assert await get_location(browser, oidc.authorize(response.json()["login_url"])) == "/dashboard"


async def test_second_tab_and_back_end_in_app(browser, oidc, completed_logins):
    first, second = [oidc.authorize(await get_location(browser, "/tools/whoami")) for _ in range(2)]
    for callback_url in (first, second, first):
        assert (await browser.get(callback_url, follow_redirects=True)).text == "alice mcp"
    assert len(completed_logins) == len(oidc.get_requests()) == 1


async def test_deny_then_allow_ends_in_app(browser, oidc):
    login_url = await get_location(browser, "/tools/whoami")
    oidc.log_in_as(None)
    page = (await browser.get(oidc.authorize(login_url))).text
    assert "Access was not granted" in page and 'href="/tools/whoami"' in page
    oidc.log_in_as("alice")
    assert (await browser.get(oidc.authorize(login_url), follow_redirects=True)).text == "alice mcp"


async def test_login_after_denial_uses_new_authorization_url(browser, oidc):
    denied_url = await get_location(browser, "/tools/whoami")
    oidc.log_in_as(None)
    await browser.get(oidc.authorize(denied_url))
    login_url = await get_location(browser, "/tools/whoami")
    assert login_url != denied_url
    assert await get_location(browser, "/tools/whoami") == login_url
    oidc.log_in_as("alice")
    assert (await browser.get(oidc.authorize(login_url), follow_redirects=True)).text == "alice mcp"


async def test_callback_after_change_of_user_is_rejected(browser, oidc, completed_logins):
    callback_url = oidc.authorize(await get_location(browser, "/tools/whoami"))
    browser.cookies.set("user", "ben")
    page = (await browser.get(callback_url)).text
    assert "user_changed" in page and 'href="/"' in page
    assert completed_logins == oidc.get_requests() == []


async def test_step_up_as_other_account_is_rejected_and_next_login_prompts(browser, oidc, completed_logins):
    await browser.get(oidc.authorize(await get_location(browser, "/tools/whoami")))
    oidc.log_in_as("bob")
    assert "account_changed" in (await browser.get(oidc.authorize(await get_location(browser, "/tools/write")))).text
    assert ((await browser.get("/tools/whoami")).text, len(completed_logins)) == ("alice mcp", 1)
    login_url = await get_location(browser, "/tools/write")
    assert "login" in httpx2.URL(login_url).params["prompt"].split()
    oidc.log_in_as("alice")
    assert (await browser.get(oidc.authorize(login_url), follow_redirects=True)).text == "alice files:write mcp"


async def test_login_with_other_prompt_does_not_reuse_pending_login(browser):
    await browser.get("/connect")
    assert httpx2.URL(await get_location(browser, "/connect?prompt=login")).params["prompt"] == "login consent"
