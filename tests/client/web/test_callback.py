"""`Callback` without `WebLogin`, in front of an Authlib callback handler that does not validate `iss`."""

import httpx2
import pytest
from authlib.integrations.starlette_client import OAuth as Authlib
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.routing import Route

from mcpguard.client import Callback
from tests.support.asgi import send_http

APP_URL = "https://app.example.com"
CALLBACK_URL = f"{APP_URL}/callback"
SECRET = "a secret that every replica has been given"


@pytest.fixture
def handler_calls():
    return []


@pytest.fixture
def browser(oidc, issuer, handler_calls):
    """A client of an app with two issuers. The second issuer redirects browsers to the first."""
    oidc.add_client("web", secret="secret", redirect_uris=[CALLBACK_URL])
    authlib, session = Authlib(), {}
    common = {"client_secret": "secret", "client_kwargs": {"scope": "openid", "code_challenge_method": "S256"}}
    metadata_url = f"{oidc.url}/.well-known/openid-configuration"
    authlib.register("legitimate", client_id="web", server_metadata_url=metadata_url, **common)
    endpoints = {"authorize_url": f"{oidc.url}/auth", "access_token_url": f"{issuer.url}/token"}
    authlib.register("other", client_id="other", **endpoints, **common)

    async def login(request):
        session["provider"] = request.path_params["provider"]
        return await authlib.create_client(session["provider"]).authorize_redirect(request, CALLBACK_URL)

    async def callback(request):
        handler_calls.append(request)
        tokens = await authlib.create_client(session["provider"]).authorize_access_token(request)
        return PlainTextResponse(tokens["userinfo"]["sub"])

    routes = [Route(path, callback, methods=["GET", "POST"]) for path in ("/callback", "/rewritten")]
    router = Starlette(routes=[Route("/login/{provider}", login), *routes])

    async def app(scope, receive, send):
        await router(scope | {"session": session}, receive, send)

    async def new_replica(scope, receive, send):
        clients = {"web": oidc.url, "other": issuer.url}
        await Callback(app, redirect_uri=CALLBACK_URL, clients=clients, secret=SECRET)(scope, receive, send)

    return httpx2.AsyncClient(transport=httpx2.ASGITransport(new_replica), base_url=APP_URL)


@pytest.fixture
async def callback_url(browser, oidc):
    return httpx2.URL(oidc.authorize((await browser.get("/login/legitimate")).headers["location"]))


async def test_callback_valid_response_reaches_handler(browser, callback_url):
    assert (await browser.get(callback_url)).text == "alice"
    assert not browser.cookies


@pytest.mark.parametrize("path", ["/callback", "/rewritten"])
async def test_callback_mix_up_attack_is_rejected_before_handler(browser, oidc, issuer, handler_calls, path):
    location = httpx2.URL((await browser.get("/login/other")).headers["location"])
    callback = httpx2.URL(oidc.authorize(location.copy_set_param("client_id", "web")))
    assert "code" in callback.params
    for _ in range(2):
        assert "iss_mismatch" in (await browser.get(callback.copy_with(path=path))).text
    assert handler_calls == issuer.requests == oidc.get_requests() == []


async def test_callback_missing_advertised_iss_is_rejected(browser, callback_url, handler_calls):
    assert "iss_missing" in (await browser.get(callback_url.copy_remove_param("iss"))).text
    assert handler_calls == []


async def test_callback_without_cookie_is_rejected(browser, callback_url, handler_calls):
    browser.cookies.clear()
    assert "unknown_login" in (await browser.get(callback_url)).text
    assert handler_calls == []


async def test_callback_post_is_rejected(browser, callback_url, handler_calls):
    assert "malformed_response" in (await browser.post(callback_url, data={"code": "unvalidated"})).text
    assert handler_calls == []


async def test_callback_without_iss_and_issuer_down_returns_503(browser, issuer, handler_calls):
    state = httpx2.URL((await browser.get("/login/other")).headers["location"]).params["state"]
    issuer.down = True
    response = await browser.get("/callback", params={"state": state, "code": "c"})
    assert response.status_code == 503
    assert issuer.url not in response.text
    assert handler_calls == []


@pytest.mark.parametrize("path", ["/callback", "/api/callback"])
async def test_callback_route_is_matched_with_root_path(app, path):
    middleware = Callback(
        app, redirect_uri=f"{APP_URL}/api/callback", clients={"web": "https://id.test"}, secret=SECRET
    )
    response = await send_http(middleware, "GET", path, root_path="/api", query_string=b"code=c&state=s")
    assert (response.status, app.calls) == (400, [])


async def test_callback_cookie_of_other_state_is_rejected(browser, callback_url, handler_calls):
    [first] = browser.cookies
    await browser.get("/login/legitimate")
    [second] = set(browser.cookies) - {first}
    swapped = {"cookie": f"{first}={browser.cookies[second]}"}
    assert "unknown_login" in (await browser.get(callback_url, headers=swapped)).text
    assert handler_calls == []


async def test_callback_redirect_with_two_client_ids_sets_no_cookie():
    redirect = RedirectResponse("https://id.test/auth?client_id=web&client_id=other&state=s")
    middleware = Callback(redirect, redirect_uri=CALLBACK_URL, clients={"web": "https://id.test"}, secret=SECRET)
    assert "set-cookie" not in (await send_http(middleware, "GET", "/login")).headers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"redirect_uri": "http://app.example.com/callback"}, "must use https"),
        ({"clients": {"https://id.test": "web"}}, "must map client ids to issuer URLs"),
    ],
)
def test_callback_invalid_option_raises(app, options, message):
    with pytest.raises(ValueError, match=message):
        Callback(app, **{"redirect_uri": APP_URL, "clients": {"web": "https://id.test"}, "secret": SECRET} | options)


async def test_callback_expired_cookie_is_rejected(app, mock_oauth, clock):
    async def redirect_app(scope, receive, send):
        await PlainTextResponse("", 303, {"location": "/authorize?client_id=web&state=s"})(scope, receive, send)

    options = {"redirect_uri": CALLBACK_URL, "clients": {"web": "https://id.test"}, "secret": SECRET}
    cookie = (
        (await send_http(Callback(redirect_app, **options), "GET", "/login")).headers["set-cookie"].partition(";")[0]
    )
    request_options = {"query_string": b"code=c&state=s&iss=https://id.test", "headers": {"cookie": cookie}}
    assert (await send_http(Callback(app, **options), "GET", "/callback", **request_options)).status == 200
    clock.shift(16 * 60)
    assert (await send_http(Callback(app, **options), "GET", "/callback", **request_options)).status == 400
    assert len(app.calls) == 1


def test_callback_without_logins_or_clients_raises(app):
    with pytest.raises(ValueError, match="either logins, or redirect_uri and clients"):
        Callback(app, redirect_uri=CALLBACK_URL)
