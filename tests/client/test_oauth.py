"""`OAuth` between a guarded SDK server and oidc-provider."""

import asyncio

import fastmcp
import httpx2
import jwt
import pytest
from joserfc.jwk import ECKey, OKPKey, RSAKey
from mcp import Client
from starlette.responses import RedirectResponse

from mcpguard.client import Browser, CachingTransport, ClientCredentials, JwtBearer, OAuth, OAuthClient, StoredOnly
from mcpguard.oauth.dpop_signer import DPoPSigner
from mcpguard.oauth.errors import OAuthError
from tests.support.asgi import RecordingApp, build_event_stream, build_message, build_notification, encode_event
from tests.support.logins import JSON_HEADERS, build_tool_call, call_tool_as


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


def get_grant_types(oidc):
    return [request["params"]["grant_type"] for request in oidc.get_requests()]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_oauth_with_sdk_client_logs_in_and_steps_up(url, new_auth, fake_browser, oidc, mode):
    async with Client(url, auth=new_auth(url), mode=mode) as client:
        results = [(await client.call_tool(name, {})).content[0].text for name in ("whoami", "read", "write")]
    assert results == ["alice mcp", "alice files:read mcp", "alice files:read files:write mcp"]
    assert [visit["resource"] for visit in fake_browser.visits] == [url] * 3
    assert len(oidc.get_requests("registration")) == 1


async def test_oauth_slow_login_does_not_trigger_sdk_legacy_fallback(url, new_auth, fake_browser, monkeypatch):
    async def open_slowly(login_url):
        # Advance the event loop's clock past the SDK's ten-second timeout for server/discover.
        loop = asyncio.get_running_loop()
        now = loop.time
        monkeypatch.setattr(loop, "time", lambda: now() + 11)
        await fake_browser(login_url)

    async with Client(url, auth=new_auth(url, login=Browser(open_slowly))) as client:
        assert client.protocol_version == "2026-07-28"


async def test_oauth_with_fastmcp_client_logs_in(url, new_auth):
    async with fastmcp.Client(url, auth=new_auth(url)) as client:
        assert (await client.call_tool("whoami")).content[0].text == "alice mcp"


async def test_refresh_before_expiry_requests_same_resource(url, new_auth, fake_browser, oidc, clock):
    await call_tool_as(url, new_auth(url))
    clock.shift(3590)
    assert await call_tool_as(url, new_auth(url)) == "alice mcp"
    assert get_grant_types(oidc) == ["authorization_code", "refresh_token"]
    assert [request["params"]["resource"] for request in oidc.get_requests()] == [url, url]
    assert len(fake_browser.visits) == 1


async def test_refresh_with_revoked_token_starts_new_login(
    start_guarded_server, oidc, new_auth, fake_browser, live_server, clock
):
    oidc.configure_resource(f"{live_server.url}/mcp", lifetime=60)
    url = await start_guarded_server(oidc.url, live_server=live_server)
    await call_tool_as(url, new_auth(url))
    oidc.disable("alice")
    oidc.log_in_as("bob")
    oidc.configure_resource(url, lifetime=3600)
    clock.shift(600)
    assert await call_tool_as(url, new_auth(url)) == "bob mcp"
    assert get_grant_types(oidc) == ["authorization_code", "refresh_token", "authorization_code"]


async def test_refresh_during_issuer_outage_preserves_tokens(
    start_guarded_server, start_oidc, new_auth, fake_browser, clock
):
    oidc = start_oidc()
    url = await start_guarded_server(oidc.url)
    auth = new_auth(url)
    await call_tool_as(url, auth)
    before = await auth.session()
    oidc.program.stop()
    clock.shift(3590)
    assert await call_tool_as(url, auth) == "alice mcp"
    clock.shift(600)
    with pytest.raises(OAuthError) as failure:
        await call_tool_as(url, auth)
    assert failure.value.reason == "issuer_unavailable"
    after = await auth.session()
    assert (after.access_token, after.refresh_token) == (before.access_token, before.refresh_token)
    assert len(fake_browser.visits) == 1


async def test_login_concurrent_requests_open_one_browser(url, new_auth, fake_browser):
    shared = new_auth(url)
    auths = [shared] * 5 + [new_auth(url) for _ in range(5)]
    assert await asyncio.gather(*(call_tool_as(url, auth) for auth in auths)) == ["alice mcp"] * 10
    assert len(fake_browser.visits) == 1


async def test_login_denied_by_user_is_not_repeated(url, new_auth, fake_browser, oidc):
    oidc.log_in_as(None)
    auth = new_auth(url)
    async with httpx2.AsyncClient(auth=auth) as http:
        failures = await asyncio.gather(
            *(http.post(url, **build_tool_call()) for _ in range(5)), return_exceptions=True
        )
    assert [failure.error for failure in failures] == ["access_denied"] * 5
    assert len(fake_browser.visits) == 1


async def test_step_up_for_ungranted_scope_is_attempted_once(start_guarded_server, oidc, new_auth, fake_browser):
    oidc.add_client("known", application_type="native")
    url = await start_guarded_server(
        oidc.url, rules=[{"tools": ["write"], "scopes": ["unknown-scope"], "visible": True}]
    )
    auth = new_auth(url, client=OAuthClient(issuer=oidc.url, id="known"))
    assert [await call_tool_as(url, auth, name) for name in ("whoami", "write", "write")] == ["alice mcp", 403, 403]
    assert len(fake_browser.visits) == 2
    assert oidc.get_requests("registration") == []


async def test_sessions_are_isolated_by_account_and_server(url, start_guarded_server, oidc, new_auth):
    await call_tool_as(url, new_auth(url))
    oidc.log_in_as("bob")
    other = await start_guarded_server(oidc.url)
    assert await call_tool_as(url, new_auth(url, account="work")) == "bob mcp"
    assert await call_tool_as(other, new_auth(other)) == "bob mcp"
    assert await call_tool_as(url, new_auth(url)) == "alice mcp"


async def test_logout_revokes_and_deletes_tokens(url, oidc, new_auth):
    auth = new_auth(url)
    await auth.login()
    assert [await auth.logout(), await auth.logout()] == [True, False]
    revocation = oidc.get_requests("revocation")[0]
    assert (revocation["params"]["token"], revocation["status"]) == (
        oidc.get_requests()[0]["response"]["refresh_token"],
        200,
    )
    with pytest.raises(OAuthError, match="mcpguard login"):
        await call_tool_as(url, new_auth(url, login=StoredOnly()))


async def test_client_credentials_with_secret_does_not_store_secret(url, oidc, new_auth, token_directory):
    client = OAuthClient(issuer=oidc.url, id=oidc.client_id, secret=oidc.client_secret)
    for _ in range(2):
        assert await call_tool_as(url, new_auth(url, login=ClientCredentials(), client=client)) == "tests mcp"
    assert get_grant_types(oidc) == ["client_credentials"]
    assert not any(oidc.client_secret in path.read_text() for path in token_directory.iterdir())


@pytest.mark.parametrize(("key_type", "size"), [(RSAKey, 2048), (ECKey, "P-256"), (OKPKey, "Ed25519")])
async def test_client_credentials_with_private_key_sends_assertion(url, oidc, new_auth, key_type, size):
    key, name = key_type.generate_key(size), f"machine-{size}"
    jwks = {"keys": [key.as_dict(private=False)]}
    options = {"grant_types": ["client_credentials"], "response_types": [], "jwks": jwks}
    oidc.add_client(name, token_endpoint_auth_method="private_key_jwt", **options)
    client = OAuthClient(issuer=oidc.url, id=name, private_key=key.as_pem(private=True).decode())
    assert await call_tool_as(url, new_auth(url, login=ClientCredentials(), client=client)) == f"{name} mcp"
    assert (
        jwt.decode(oidc.get_requests()[0]["params"]["client_assertion"], options={"verify_signature": False})["aud"]
        == oidc.url
    )


@pytest.mark.parametrize("nonces", [False, True])
@pytest.mark.parametrize("dpop", ["offered", "required"])
async def test_dpop_binds_tokens_across_login_refresh_and_step_up(
    start_guarded_server, start_oidc, new_auth, fake_browser, nonces, dpop
):
    oidc = start_oidc(dpop=True, dpop_nonces=nonces)
    url = await start_guarded_server(oidc.url, dpop=dpop)
    auth = new_auth(url)
    assert await call_tool_as(url, auth) == "alice mcp"
    assert fake_browser.visits[0]["dpop_jkt"] == DPoPSigner((await auth.session()).dpop_key).thumbprint
    await auth.session_manager.refresh_session(await auth.session())
    assert await call_tool_as(url, new_auth(url)) == "alice mcp"
    assert await call_tool_as(url, auth, "write") == "alice files:write mcp"
    token_responses = [request["response"] for request in oidc.get_requests()]
    assert [response["token_type"] for response in token_responses if "error" not in response] == ["DPoP"] * 3
    assert [response["error"] for response in token_responses if "error" in response] == ["use_dpop_nonce"] * 3 * nonces


async def test_dpop_redirect_within_resource_succeeds(start_guarded_server, start_oidc, new_auth, live_server):
    redirecting_app = RecordingApp(
        lambda call: {"content": [{"text": "here"}]} if call.scope["path"] == "/mcp/" else RedirectResponse("/mcp/")
    )
    url = await start_guarded_server(
        start_oidc(dpop=True).url, app=redirecting_app, live_server=live_server, rules=[], dpop="required"
    )
    async with httpx2.AsyncClient(auth=new_auth(url), follow_redirects=True) as http:
        assert (await http.post(url, **build_tool_call())).status_code == 200
    assert [call.scope["path"] for call in redirecting_app.calls[-2:]] == ["/mcp", "/mcp/"]


async def test_dpop_with_cache_needs_no_request_after_restart(
    start_guarded_server, start_oidc, new_auth, live_server, tmp_path
):
    oidc = start_oidc(dpop=True)
    server = RecordingApp(lambda call: {"resultType": "complete", "tools": [], "ttlMs": 60_000})
    url = await start_guarded_server(oidc.url, app=server, live_server=live_server, rules=[], dpop="required")
    body, headers = build_message("tools/list")
    del headers["mcp-name"]

    async def list_tools():
        cache = CachingTransport(store=f"sqlite:///{tmp_path}/cache.db")
        async with httpx2.AsyncClient(auth=new_auth(url), transport=cache) as http:
            return (await http.post(url, content=body, headers=JSON_HEADERS | headers)).json()["result"]["tools"]

    assert await list_tools() == []
    await live_server.stop()
    oidc.program.stop()
    assert await list_tools() == []


async def test_dpop_not_offered_by_server_uses_bearer_token(start_guarded_server, start_oidc, new_auth):
    url = await start_guarded_server(start_oidc(dpop=True).url)
    assert (await new_auth(url).login()).scheme == "Bearer"


async def test_oauth_event_stream_is_not_buffered(start_guarded_server, oidc, new_auth):
    async def generate_events():
        yield encode_event(build_notification("notifications/progress"))
        await asyncio.Event().wait()

    url = await start_guarded_server(
        oidc.url, app=RecordingApp(lambda call: build_event_stream(generate_events())), rules=[]
    )
    async with (
        httpx2.AsyncClient(auth=new_auth(url)) as http,
        http.stream("POST", url, **build_tool_call()) as response,
    ):
        assert b"notifications/progress" in await anext(response.aiter_bytes())


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: OAuth("http://mcp.example.com/mcp"), "must use https"),
        (lambda: OAuth("https://999.0.0.1/mcp"), "server is not a valid URL"),
        (lambda: Browser(redirect_uri="callback"), "on loopback"),
        (lambda: OAuthClient(issuer="https://id.example.com", id="app", auth_method="client_secret_post"), "a secret"),
        (lambda: OAuth("https://mcp.example.com", login=JwtBearer("jwt")), "requires client"),
        (lambda: OAuth("https://mcp.example.com", client_metadata_url="https://app.example.com"), "have a path"),
        (lambda: Browser(redirect_uri="https://app.example.com/callback"), "on loopback"),
        (lambda: OAuthClient(issuer="https://id.example.com", id="app", private_key="invalid"), "PEM"),
    ],
)
def test_oauth_invalid_option_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()


def test_oauth_login_class_instead_of_instance_raises():
    with pytest.raises(TypeError, match=r"login=Browser\(\)"):
        OAuth("https://mcp.example.com/mcp", login=Browser)


def test_oauth_machine_client_of_other_issuer_raises(create_machine_auth):
    with pytest.raises(ValueError, match="requires client="):
        create_machine_auth(issuer="https://id2.test")


def test_oauth_http_client_metadata_url_raises(create_browser_auth):
    with pytest.raises(ValueError, match="must use https"):
        create_browser_auth(client_metadata_url="http://app.test/client.json")
