"""The pages, the cookies and the redirects in a real browser."""

import ssl

import httpx2
import pytest
from playwright.async_api import async_playwright, expect
from starlette.responses import HTMLResponse, JSONResponse

from mcpguard import Guard
from mcpguard.oauth import environment_transport, ssrf
from tests.broker.fakes import Browser, Client, decode_claims, parse_success_response
from tests.broker.servers import create_sdk_app
from tests.support.ports import reserve_port


@pytest.fixture
async def page(chromium):
    flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=[*flags, "--no-first-run"])
        yield await (
            await browser.new_context(viewport={"width": 760, "height": 700}, ignore_https_errors=True)
        ).new_page()
        await browser.close()


async def test_consent_flow_works_in_chromium(url, page, user, new_live_server, tmp_path):
    redirect_server, framing_server = (
        await new_live_server().serve(HTMLResponse("Done"), lifespan="off"),
        new_live_server(),
    )
    name = "Notes <b>& more</b>"
    client = await Client(user.browser, url, redirect_uri=f"{redirect_server.url}/back").register(client_name=name)
    authorization_url = client.build_authorization_url(scope="files:write")
    await framing_server.serve(HTMLResponse(f'<iframe src="{authorization_url}"></iframe>'), lifespan="off")
    console_messages = []
    page.on("console", lambda message: console_messages.append(message.text))

    await page.goto(authorization_url)
    await page.reload()
    await page.screenshot(path=tmp_path / "consent.png")
    assert await page.inner_text("h1") == f"Allow {name} to act for you?"
    assert not [text for text in console_messages if "Content Security Policy" in text]
    second_tab = await page.context.new_page()
    await second_tab.goto(framing_server.url)
    assert await second_tab.frames[1].locator("button[name=decision]").count() == 0
    await second_tab.goto(authorization_url)

    await page.get_by_role("button", name="Allow").click()
    await page.wait_for_url(f"{redirect_server.url}/back?*")
    assert (
        parse_success_response(await client.redeem_code(httpx2.URL(page.url).params["code"]))["scope"]
        == "mcp files:write"
    )
    await second_tab.get_by_role("button", name="Allow").click()
    await expect(second_tab.locator("h1")).to_have_text("You are already logged in")
    await page.goto(client.build_authorization_url(scope="files:write", state="second"))
    assert "code" in httpx2.URL(page.url).params

    # The remembered consent does not apply to a link on another origin.
    third_url = client.build_authorization_url(scope="files:write", state="third")
    await page.set_content(f'<a href="{third_url}">Log in</a>')
    await page.get_by_role("link").click()
    await page.get_by_role("button", name="Deny").click()
    await page.wait_for_url(f"{redirect_server.url}/back?error=access_denied*")
    await page.goto(third_url)
    await expect(page.locator("main")).to_contain_text("You denied this request.")


async def test_development_login_works_in_chromium(live_server, new_live_server, page, user, tmp_path):
    url, redirect_server = f"{live_server.url}/mcp", await new_live_server().serve(HTMLResponse("Done"), lifespan="off")
    await live_server.serve(Guard(create_sdk_app(), resource=url, broker={"upstream": "development"}))
    client = await Client(user.browser, url, redirect_uri=f"{redirect_server.url}/back").register()
    await page.goto(client.build_authorization_url())
    await page.get_by_role("button", name="Allow").click()
    await page.get_by_label("Name").wait_for()
    await page.keyboard.type("dana")
    await page.screenshot(path=tmp_path / "login.png")
    await page.keyboard.press("Enter")
    await page.wait_for_url(f"{redirect_server.url}/back?*")
    assert (
        decode_claims(parse_success_response(await client.redeem_code(httpx2.URL(page.url).params["code"])))["sub"]
        == "dana"
    )


async def test_login_works_behind_nginx_with_tls(
    live_server, new_live_server, create_brokered_guard, nginx, certificate, page
):
    port, redirect_server = reserve_port(), await new_live_server().serve(HTMLResponse("Done"), lifespan="off")
    url = f"https://localhost:{port}/team/mcp"
    await live_server.serve(create_brokered_guard(url))
    tls = f"listen 127.0.0.1:{port} ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate};"
    nginx(f"server {{ {tls} location /team/ {{ proxy_pass {live_server.url}/; }} }}", port=port)
    async with Browser(verify=ssl.create_default_context(cafile=certificate)) as http:
        client = await Client(http, url, redirect_uri=f"{redirect_server.url}/back").register()
        # The state is stored in a cookie, which must fit in nginx's default buffer.
        await page.goto(client.build_authorization_url(state="s" * 700))
        await page.get_by_role("button", name="Allow").click()
        await page.wait_for_url(f"{redirect_server.url}/back?*")
        claims = decode_claims(parse_success_response(await client.redeem_code(httpx2.URL(page.url).params["code"])))
    assert claims["iss"] == claims["aud"] == url
    assert [cookie["name"][:7] for cookie in await page.context.cookies(url)] == ["__Host-"] * 3


async def assert_page_layout(page, heading, directory):
    """Assert that the page with `heading` fits desktop and phone widths in both themes, and save screenshots."""
    await expect(page.locator("h1")).to_have_text(heading)
    backgrounds = set()
    for width, color_scheme in (1100, "light"), (1100, "dark"), (360, "light"), (360, "dark"):
        await page.set_viewport_size({"width": width, "height": 740})
        await page.emulate_media(color_scheme=color_scheme)
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        await page.screenshot(path=directory / f"{heading}-{width}-{color_scheme}.png")
    assert len(backgrounds) == 2


async def submit_username(page, username):
    await page.get_by_label("Name").fill(username)
    await page.keyboard.press("Enter")


async def test_pages_over_https_with_metadata_document_lead_to_client(
    live_server, new_live_server, certificate, page, monkeypatch, tmp_path
):
    document_server, redirect_server = (
        new_live_server(),
        await new_live_server().serve(HTMLResponse("Done"), lifespan="off"),
    )
    url, client_id = (
        f"https://localhost:{live_server.port}/mcp",
        f"https://localhost:{document_server.port}/client.json",
    )
    document = {"client_id": client_id, "client_name": "Notes", "redirect_uris": ["http://127.0.0.1/back"]}
    await document_server.serve(JSONResponse(document), lifespan="off", ssl_certfile=certificate)
    broker = {"upstream": "development", "allow": 'claims.sub != "carol"', "scopes": {"files:write": True}}
    await live_server.serve(
        Guard(create_sdk_app(), resource=url, scopes=["mcp"], broker=broker), ssl_certfile=certificate
    )

    async def resolve(name):
        return ["127.0.0.1"]

    # Treat the loopback document server as a public host.
    ssl_context = ssl.create_default_context(cafile=certificate)
    monkeypatch.setattr(ssrf, "resolve_host", resolve)
    monkeypatch.setattr(ssrf, "is_public_address", lambda address: address == "127.0.0.1")
    monkeypatch.setattr(environment_transport, "get_ssl_context", lambda: ssl_context)

    async with Browser(verify=ssl_context) as http:
        client = Client(http, url, client_id, f"{redirect_server.url}/back")

        async def redeem_code():
            await page.wait_for_url(f"{redirect_server.url}/back?code=*")
            return decode_claims(parse_success_response(await client.redeem_code(httpx2.URL(page.url).params["code"])))

        await page.goto(client.build_authorization_url())
        await assert_page_layout(page, "Allow Notes to act for you?", tmp_path)
        await page.get_by_role("button", name="Allow").dblclick()
        await assert_page_layout(page, "Sign in for development", tmp_path)
        await submit_username(page, "carol")
        await assert_page_layout(page, "This account has no access", tmp_path)
        await page.get_by_role("button", name="Use another account").click()
        await page.get_by_role("button", name="Sign in").dblclick()
        claims = await redeem_code()
        assert (claims["sub"], claims["client_name"]) == ("alice", "Notes")

        await page.go_back()
        await submit_username(page, "bob")
        await assert_page_layout(page, "You are already logged in", tmp_path)

        await page.goto(client.build_authorization_url(scope="files:write", state="step-up"))
        await assert_page_layout(page, "Allow Notes more access?", tmp_path)
        await page.get_by_role("button", name="Allow").click()
        await submit_username(page, "bob")
        await assert_page_layout(page, "You logged in with another account", tmp_path)
        await page.get_by_role("button", name="Switch to bob").click()
        await submit_username(page, "")
        claims = await redeem_code()
        assert (claims["sub"], claims["scope"]) == ("bob", "mcp files:write")

    await page.goto(f"{url}/oauth/callback?state=unknown")
    await assert_page_layout(page, "The login cannot continue", tmp_path)
    assert {cookie["name"][:7] for cookie in await page.context.cookies(url)} == {"__Host-"}
