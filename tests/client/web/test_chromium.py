"""A web login in a real browser."""

from playwright.async_api import async_playwright
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Route

from mcpguard.client import Callback, WebLogin
from tests.support.logins import call_tool_as

BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


async def test_web_login_from_fetch_survives_denial_and_repetition(
    chromium, start_guarded_server, oidc, live_server, tmp_path
):
    url = await start_guarded_server(oidc.url)
    logins = WebLogin(f"{live_server.url}/callback", store=None, secret="a secret that every replica has been given")
    callback_urls = []

    async def show_user(request):
        return HTMLResponse(await call_tool_as(url, logins.auth(url, "ann")))

    async def callback(request):
        callback_urls.append(str(request.url))
        return RedirectResponse(request.state.login.return_to, 303)

    routes = [Route("/user", show_user), Route("/callback", callback), Route("/dashboard", HTMLResponse("Dashboard"))]
    await live_server.serve(Starlette(routes=routes, middleware=[Middleware(Callback, logins)]))
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page = await browser.new_page(viewport={"width": 1024, "height": 640})
        await page.goto(f"{live_server.url}/dashboard")
        login_url = (await page.evaluate("fetch('/user').then(response => response.json())"))["login_url"]

        oidc.log_in_as(None)
        await page.goto(login_url)
        await page.screenshot(path=tmp_path / "denied.png")
        assert await page.get_by_role("link", name="Start again").get_attribute("href") == "/dashboard"

        oidc.log_in_as("alice")
        await page.goto(login_url)
        assert await page.inner_text("body") == "Dashboard"
        await page.goto(callback_urls[0])
        assert (await page.inner_text("body"), len(callback_urls)) == ("Dashboard", 1)
        assert await page.evaluate("fetch('/user').then(response => response.text())") == "alice mcp"
        await browser.close()
