"""A web app with many users, on two replicas that share only a store and a secret."""

import asyncio
import runpy

import fastmcp
import httpx2
import pytest
import redis
from mcp import Client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route

from mcpguard.client import Callback, LoginRequired, WebLogin
from mcpguard.client.storage import SealedTokenStorage, compute_record_name
from mcpguard.client.web.cookies import LoginCookieData
from mcpguard.crypto import Secret
from mcpguard.stores import MemoryStore
from tests.support.asgi import send_http
from tests.support.logins import call_tool_as
from tests.support.mock_oauth import SERVER
from tests.support.programs import ROOT

APP_URL = "https://app.example.com"
CALLBACK_URL = f"{APP_URL}/callback"
SECRET = "a secret that both replicas have been given"


class Replica:
    def __init__(self, url, store):
        self.logins = WebLogin(CALLBACK_URL, store=store, secret=SECRET)
        self.completed_logins = []

        async def call_tool(request):
            auth = self.logins.auth(url, request.path_params["user"])
            client_class = fastmcp.Client if "fastmcp" in request.query_params else Client
            async with client_class(url, auth=auth) as client:
                return PlainTextResponse((await client.call_tool(request.path_params["tool"], {})).content[0].text)

        async def get_login_link(request):
            try:
                await self.logins.auth(url, "ann").login()
            except LoginRequired as login_required:
                return login_required.bind(JSONResponse(login_required.url))

        async def callback(request):
            self.completed_logins.append(request.state.login)
            return PlainTextResponse("connected")

        routes = [Route("/callback", callback), Route("/link", get_login_link), Route("/{user}/{tool}", call_tool)]
        self.app = Starlette(routes=routes, middleware=[Middleware(Callback, self.logins)])


class BrowserSession:
    """A browser with its own cookies, whose requests go to the replica that the test specifies."""

    def __init__(self, oidc):
        self.oidc = oidc
        self.cookies = httpx2.Cookies().jar

    async def get(self, replica, url):
        transport = httpx2.ASGITransport(replica.app)
        return await httpx2.AsyncClient(transport=transport, base_url=APP_URL, cookies=self.cookies).get(url)

    async def get_callback_url(self, replica, path):
        response = await self.get(replica, path)
        assert response.status_code == 303
        return httpx2.URL(self.oidc.authorize(response.headers["location"]))

    async def connect(self, first, second, path):
        assert (await self.get(second, await self.get_callback_url(first, path))).text == "connected"
        return (await self.get(first, path)).text


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


@pytest.fixture
def store(request, tmp_path):
    on_redis = getattr(request, "param", None) == "redis"
    return request.getfixturevalue("redis_server").url if on_redis else f"sqlite:///{tmp_path}/logins.db"


@pytest.fixture
async def replicas(url, store):
    pair = Replica(url, store), Replica(url, store)
    yield pair
    for replica in pair:
        await replica.logins.aclose()


@pytest.fixture
def browser(oidc):
    return BrowserSession(oidc)


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
async def test_web_login_isolates_users_across_replicas(replicas, oidc, url, clock):
    first, second = replicas
    ann, ben = BrowserSession(oidc), BrowserSession(oidc)
    assert await ann.connect(first, second, "/ann/whoami") == "alice mcp"
    oidc.log_in_as("bob")
    assert await ben.connect(second, first, "/ben/whoami?fastmcp") == "bob mcp"
    assert await ben.connect(first, second, "/ben/write") == "bob files:write mcp"
    assert [(login.user, login.server) for login in second.completed_logins] == [("ann", url), ("ben", url)]
    assert len(oidc.get_requests("registration")) == 1

    clock.shift(3590)
    await first.logins.auth(url, "ben").logout()
    oidc.reset()
    oidc.configure_resource(url, lifetime=7200)
    results = await asyncio.gather(*(call_tool_as(url, replica.logins.auth(url, "ann")) for replica in replicas * 5))
    assert results == ["alice mcp"] * 10
    assert len(oidc.get_requests()) == 1


@pytest.mark.parametrize("store", ["redis"], indirect=True)
async def test_web_login_store_contains_no_plaintext(replicas, browser, oidc, store):
    await browser.connect(*replicas, "/annabel/whoami")
    with redis.Redis.from_url(store) as database:
        database.config_set("rdbcompression", "no")
        dump = b"".join(key + database.dump(key) for key in database.scan_iter())
    token_response = oidc.get_requests()[0]["response"]
    assert len(dump) > len(token_response["access_token"])
    assert not any(
        text.encode() in dump for text in (token_response["access_token"], token_response["refresh_token"], "annabel")
    )


async def test_login_required_bind_allows_url_as_link(replicas, browser, oidc):
    response = await browser.get(replicas[0], "/link")
    assert all(part in response.headers["set-cookie"] for part in ("__Host-", "HttpOnly", "Secure", "SameSite=lax"))
    assert response.headers["cache-control"] == "no-store"
    assert (await browser.get(replicas[1], "/link")).json() == response.json()
    assert (await browser.get(replicas[1], oidc.authorize(response.json()))).text == "connected"


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda url: url.copy_set_param("state", "another"), "unknown_login"),
        (lambda url: url.copy_set_param("iss", url.params["iss"] + "/"), "iss_mismatch"),
        (lambda url: url.copy_remove_param("iss"), "iss_missing"),
        (lambda url: url.copy_add_param("code", "second"), "malformed_response"),
        (lambda url: url.copy_merge_params({"iss": "https://other.test", "error": "attacker_text"}), "iss_mismatch"),
    ],
)
async def test_callback_tampered_response_reaches_neither_handler_nor_issuer(replicas, browser, oidc, tamper, reason):
    first, second = replicas
    response = await browser.get(second, tamper(await browser.get_callback_url(first, "/ann/whoami")))
    assert response.status_code == 400
    assert reason in response.text
    assert "attacker_text" not in response.text
    assert second.completed_logins == oidc.get_requests() == []


async def test_callback_from_other_browser_is_rejected(replicas, browser, oidc):
    first, second = replicas
    callback = await browser.get_callback_url(first, "/ann/whoami")
    victim = BrowserSession(oidc)
    await victim.get_callback_url(first, "/ben/whoami")
    assert "unknown_login" in (await victim.get(second, callback)).text
    assert second.completed_logins == oidc.get_requests() == []
    assert (await browser.get(second, callback)).text == "connected"


async def test_callback_replay_redeems_code_once(replicas, browser, oidc):
    callback = await browser.get_callback_url(replicas[0], "/ann/whoami")
    responses = await asyncio.gather(*(browser.get(replica, callback) for replica in replicas))
    assert sorted(response.status_code for response in responses) == [200, 303]
    assert sum(len(replica.completed_logins) for replica in replicas) == 1
    assert len(oidc.get_requests()) == 1


async def test_callback_failure_deletes_pending_login(replicas, browser, oidc):
    callback = await browser.get_callback_url(replicas[0], "/ann/whoami")
    await browser.get(replicas[1], callback.copy_remove_param("iss"))
    assert "unknown_login" in (await browser.get(replicas[1], callback)).text
    assert oidc.get_requests() == []


async def test_callback_from_older_tab_preserves_newer_login(replicas, browser, clock):
    older = await browser.get_callback_url(replicas[0], "/ann/whoami")
    clock.shift(6 * 60)
    newer = await browser.get_callback_url(replicas[0], "/ann/whoami")
    assert "state_mismatch" in (await browser.get(replicas[1], older)).text
    assert (await browser.get(replicas[1], newer)).text == "connected"


async def test_web_login_apps_sharing_store_do_not_share_sessions(replicas, browser, url, store):
    await browser.connect(*replicas, "/ann/whoami")
    other = WebLogin("https://other.example.com/callback", store=store, secret=SECRET)
    assert await other.auth(url, "ann").session() is None
    await other.aclose()


async def test_sealed_storage_record_copied_to_other_key_is_ignored():
    store = MemoryStore()
    storage = SealedTokenStorage(store, Secret(SECRET))
    ann, ben = ("session", "ann"), ("session", "ben")
    await storage.save_record(ann, LoginCookieData("https://id.test"))
    records = store.get_record_table("client-tokens", 10)
    assert await records.compare_and_swap(
        compute_record_name(ben), None, await records.get(compute_record_name(ann)), 60
    )
    assert [await storage.load_record(key, LoginCookieData) for key in (ann, ben)] == [
        LoginCookieData("https://id.test"),
        None,
    ]


async def test_callback_after_login_expiry_is_rejected(replicas, browser, oidc, clock):
    callback = await browser.get_callback_url(replicas[0], "/ann/whoami")
    for cookie in browser.cookies:
        cookie.expires = None
    clock.shift(16 * 60)
    assert "unknown_login" in (await browser.get(replicas[1], callback)).text
    assert oidc.get_requests() == []


async def test_callback_access_denied_does_not_reach_handler(replicas, browser, oidc):
    oidc.log_in_as(None)
    response = await browser.get(replicas[1], await browser.get_callback_url(replicas[0], "/ann/whoami"))
    assert (response.status_code, replicas[1].completed_logins) == (400, [])
    assert "access_denied" in response.text


def test_web_login_without_secret_or_user_raises(use_secrets):
    use_secrets()
    with pytest.raises(ValueError, match="MCPGUARD_SECRET"):
        WebLogin(CALLBACK_URL, store=None)
    with pytest.raises(ValueError, match="user must"):
        WebLogin(CALLBACK_URL, store=None, secret=SECRET).auth("https://mcp.example.com/mcp", None)


async def test_web_example_logs_in_and_lists_tools(url, store, live_server, monkeypatch):
    for name, value in {"MCPGUARD_SECRET": SECRET, "MCP_URL": url, "APP_URL": live_server.url, "STORE": store}.items():
        monkeypatch.setenv(name, value)
    example = runpy.run_path(ROOT / "examples/client_web.py")
    await live_server.serve(example["app"])
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        assert (await browser.get(live_server.url)).json() == ["whoami", "read", "write"]
    await example["logins"].aclose()


@pytest.fixture
def create_web_login(mock_oauth):
    store = MemoryStore()
    return lambda uri=CALLBACK_URL: WebLogin(uri, store=store, secret=SECRET, transport=mock_oauth.transport)


@pytest.fixture
def start_login(mock_oauth):
    async def start_login(logins):
        with pytest.raises(LoginRequired) as raised:
            await mock_oauth.post(logins.auth(SERVER, "ann"))
        return raised.value

    return start_login


@pytest.mark.parametrize("user", ["", None, 7])
def test_web_login_invalid_user_raises(create_web_login, user):
    with pytest.raises(ValueError, match="user must be a non-empty string"):
        create_web_login().auth(SERVER, user)


async def test_web_login_apps_sharing_store_do_not_share_pending_login(create_web_login, start_login):
    for uri in CALLBACK_URL, "https://other.example.com/callback":
        assert httpx2.URL((await start_login(create_web_login(uri))).url).params["redirect_uri"] == uri


async def test_callback_other_error_or_started_response_propagates_exception(create_web_login, start_login):
    logins = create_web_login()
    login_required = await start_login(logins)

    async def failing_app(scope, receive, send):
        raise ZeroDivisionError

    async def started_app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        raise login_required

    for app, error in (failing_app, ZeroDivisionError), (started_app, LoginRequired):
        with pytest.raises(error):
            await send_http(Callback(app, logins), "GET", "/")
