"""The page that the browser shows for each outcome of a loopback login."""

import asyncio

import httpx2
import pytest
from playwright.async_api import async_playwright

from mcpguard.client import Browser, OAuthError
from tests.support.logins import call_tool_as, create_http_client
from tests.support.mock_oauth import SERVER


@pytest.fixture
def log_in(mock_oauth, new_auth):
    """`await log_in(**callback_parameters)` sends the callback twice at once, and returns the second response."""

    async def log_in(**parameters):
        pages = []

        async def send_callback(url):
            query = httpx2.URL(url).params
            callback = httpx2.URL(query["redirect_uri"], params={"state": query["state"], **parameters})
            async with create_http_client() as browser:
                pages.extend(await asyncio.gather(browser.get(callback), browser.get(callback)))

        auth = new_auth(SERVER, transport=mock_oauth.transport, login=Browser(send_callback))
        await asyncio.gather(auth.login(), return_exceptions=True)
        assert pages[0].text == pages[1].text
        return pages[1]

    return log_in


@pytest.mark.parametrize(
    ("parameters", "status", "expected_texts"),
    [
        ({"code": "code"}, 200, ["You are logged in", SERVER]),
        ({"error": "access_denied", "error_description": "<b>No</b>"}, 400, ["not granted", "&lt;b&gt;No"]),
        ({"error": "temporarily_unavailable"}, 503, ["unavailable", "Try again"]),
        ({"error": "server_error"}, 400, ["not a problem with your account", "server_error"]),
        ({"code": "code", "iss": "https://id2.test"}, 400, ["could not be verified", "iss_mismatch"]),
    ],
)
async def test_loopback_page_describes_outcome(log_in, mock_oauth, parameters, status, expected_texts):
    page = await log_in(**parameters)
    assert (page.status_code, [text for text in expected_texts if text not in page.text]) == (status, [])
    assert page.headers["cache-control"] == "no-store"
    assert len(mock_oauth.get_forms()) == (status == 200)


async def test_loopback_page_after_failed_code_exchange_reports_failure(log_in, mock_oauth):
    mock_oauth.token = lambda: httpx2.Response(401, json={"error": "invalid_client"})
    assert "not configured correctly" in (await log_in(code="code")).text


async def test_browser_open_error_propagates(mock_oauth, new_auth):
    with pytest.raises(ZeroDivisionError):
        await new_auth(SERVER, transport=mock_oauth.transport, login=Browser(lambda url: 1 / 0)).login()


async def test_loopback_pages_in_chromium_name_account_and_fit_phone(
    chromium, start_guarded_server, oidc, new_auth, tmp_path
):
    url = await start_guarded_server(oidc.url)
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        page = await browser.new_page(viewport={"width": 360, "height": 640}, color_scheme="dark")
        auth = new_auth(url, login=Browser(page.goto))

        async def read_page(name):
            await page.wait_for_selector("h1")
            await page.screenshot(path=tmp_path / f"{name}.png")
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360
            await page.context.clear_cookies()
            return await page.inner_text("body")

        await auth.login()
        assert "alice" in await read_page("success")
        oidc.log_in_as("bob")
        with pytest.raises(OAuthError, match="account 'bob'"):
            await call_tool_as(url, auth, "write")
        text = await read_page("account_changed")
        assert "alice" in text and "bob" in text
        oidc.log_in_as(None)
        with pytest.raises(OAuthError, match="access_denied"):
            await auth.login()
        assert "Access was not granted" in await read_page("denied")
        await browser.close()
