"""`OAuth` with malicious or misconfigured servers and issuers."""

import itertools
from types import SimpleNamespace

import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from mcpguard.client import Browser, JwtBearer, OAuthClient
from mcpguard.oauth.errors import OAuthError
from tests.support.logins import build_tool_call, call_tool_as
from tests.support.mock_oauth import ADDRESSES, ISSUER, SERVER


@pytest.mark.parametrize(
    "origin", ["https://intranet.test", "http://127.0.0.1:1", "https://[::ffff:a00:1]", "http://id.test"]
)
@pytest.mark.parametrize(
    "url_source", ["challenge", "issuer", "registration_endpoint", "authorization_endpoint", "token_endpoint"]
)
async def test_discovery_public_server_with_private_or_http_url_is_rejected(
    mock_oauth, create_machine_auth, url_source, origin
):
    opened = []
    options = {} if url_source == "token_endpoint" else {"login": Browser(opened.append, timeout=1), "client": ()}
    if url_source == "challenge":
        mock_oauth.challenge = f'Bearer resource_metadata="{origin}/forbidden"'
        mock_oauth.resource = {}
    elif url_source == "issuer":
        mock_oauth.resource["authorization_servers"] = [f"{origin}/forbidden"]
    else:
        mock_oauth.issuer[url_source] = f"{origin}/forbidden"
    with pytest.raises(OAuthError, match=r"private or reserved|must use https"):
        await mock_oauth.post(create_machine_auth(**options))
    assert [request for request in mock_oauth.requests if "forbidden" in request.url.path] == opened == []


async def test_discovery_allow_private_permits_private_endpoint(mock_oauth, create_machine_auth):
    mock_oauth.issuer["token_endpoint"] = "https://intranet.test/token"
    assert (await mock_oauth.post(create_machine_auth(allow_private=True))).status_code == 200


@pytest.mark.parametrize(
    ("peer", "allowed"),
    [
        (("10.0.0.1", 443), True),
        (("10.0.0.1", 3128), False),
        (("10.0.0.2", 443), False),
        (("93.184.216.34", 443), False),
    ],
)
async def test_discovery_private_access_depends_on_peer_address(mock_oauth, create_machine_auth, peer, allowed):
    server = mock_oauth.resource["resource"] = "https://intranet.test/mcp"
    mock_oauth.connection = {"network_stream": SimpleNamespace(get_extra_info={"server_addr": peer}.get)}
    if allowed:
        assert (await mock_oauth.post(create_machine_auth(server), server)).status_code == 200
    else:
        with pytest.raises(OAuthError, match="private or reserved"):
            await mock_oauth.post(create_machine_auth(server), server)


@pytest.mark.parametrize(
    ("document", "change", "reason"),
    [
        ("resource", {"resource": "https://bank.test/mcp"}, "resource_mismatch"),
        ("resource", {"authorization_servers": ["https://mcp.test"]}, "wrong_issuer"),
        ("resource", {"authorization_servers": 1}, "no_resource_metadata"),
        ("resource", {"scopes_supported": list(map(str, range(201)))}, "too_many_scopes"),
        ("issuer", {"issuer": f"{ISSUER}/tenant"}, "issuer_mismatch"),
    ],
)
async def test_discovery_invalid_metadata_sends_no_token_request(
    mock_oauth, create_machine_auth, document, change, reason
):
    getattr(mock_oauth, document).update(change)
    with pytest.raises(OAuthError) as failure:
        await mock_oauth.post(create_machine_auth())
    assert failure.value.reason == reason
    assert mock_oauth.get_requests("/token") == []


@pytest.mark.parametrize(
    ("token_response", "reason"),
    [
        (httpx2.Response(307, headers={"location": "https://mcp.test/forbidden"}), "issuer_unavailable"),
        (httpx2.Response(200, json={"access_token": "a\r\nx-injected: 1"}), "issuer_unavailable"),
        (httpx2.Response(200, json={"access_token": "a", "token_type": "mac"}), "unknown_token_type"),
        (httpx2.Response(503, json={"error": "invalid_grant"}), "issuer_unavailable"),
        (httpx2.Response(200, json={"error": "bad_credentials"}), "issuer_refused"),
    ],
)
async def test_token_response_invalid_raises(mock_oauth, create_machine_auth, token_response, reason):
    mock_oauth.token = lambda: token_response
    with pytest.raises(OAuthError) as failure:
        await mock_oauth.post(create_machine_auth())
    assert failure.value.reason == reason
    assert mock_oauth.requests[-1].url.path == "/token"


async def test_step_up_repeated_challenges_stop_after_three_tokens(mock_oauth, create_machine_auth):
    challenges = (f'Bearer error="insufficient_scope", scope="s{number}"' for number in itertools.count())
    mock_oauth.serve = lambda request: httpx2.Response(403, headers={"www-authenticate": next(challenges)})
    assert (await mock_oauth.post(create_machine_auth())).status_code == 403
    assert len(mock_oauth.get_requests("/token")) == 3
    assert b"scope=s0+s1" in mock_oauth.get_requests("/token")[-1].content


async def test_login_with_every_token_rejected_runs_once_per_minute(mock_oauth, create_machine_auth, clock):
    mock_oauth.serve = lambda request: httpx2.Response(401)
    auth = create_machine_auth()
    assert [(await mock_oauth.post(auth)).status_code for _ in range(3)] == [401] * 3
    assert len(mock_oauth.get_requests("/token")) == 1
    clock.shift(61)
    await mock_oauth.post(auth)
    assert len(mock_oauth.get_requests("/token")) == 2


async def test_dpop_nonce_challenge_is_retried_once_per_token(mock_oauth, create_machine_auth):
    mock_oauth.resource["dpop_bound_access_tokens_required"] = True
    mock_oauth.token = lambda: httpx2.Response(200, json={"access_token": "bound", "token_type": "DPoP"})
    headers = {"www-authenticate": 'DPoP error="use_dpop_nonce"', "dpop-nonce": "n"}
    mock_oauth.serve = lambda request: httpx2.Response(401, headers=headers)
    assert (await mock_oauth.post(create_machine_auth())).status_code == 401
    assert len(mock_oauth.get_requests("/mcp")) == 3


async def test_jwt_bearer_different_assertions_do_not_share_tokens(mock_oauth, create_machine_auth):
    for assertion in ("alice", "bob"):
        await mock_oauth.post(create_machine_auth(login=JwtBearer(assertion)))
    assert [b"assertion=bob" in request.content for request in mock_oauth.get_requests("/token")] == [False, True]


@pytest.mark.parametrize("url", ["https://id.test/other", "https://mcp.test/other", "https://mcp.test/mcp2"])
async def test_oauth_url_outside_resource_gets_no_token_or_login(mock_oauth, create_machine_auth, url):
    auth = create_machine_auth()
    await mock_oauth.post(auth)
    mock_oauth.requests.clear()
    mock_oauth.serve = lambda request: httpx2.Response(401)
    await mock_oauth.post(auth, url)
    assert ["authorization" in request.headers for request in mock_oauth.requests] == [False]


async def test_oauth_challenge_after_redirect_outside_resource_is_ignored(mock_oauth, create_machine_auth):
    auth = create_machine_auth()
    await mock_oauth.post(auth)
    mock_oauth.requests.clear()
    redirect = httpx2.Response(307, headers={"location": "https://intranet.test/other"})
    mock_oauth.serve = lambda request: redirect if request.url.path == "/mcp" else httpx2.Response(401)
    assert (await mock_oauth.post(auth, follow_redirects=True)).status_code == 401
    assert [request.url.path for request in mock_oauth.requests] == ["/mcp", "/other"]


async def test_oauth_narrowed_resource_stops_sending_token_to_sibling_path(mock_oauth, create_machine_auth):
    """The 401 comes from /mcp2, and the metadata then names a narrower resource than before."""
    mock_oauth.resource["resource"] = "https://mcp.test"
    auth = create_machine_auth()
    await mock_oauth.post(auth)
    mock_oauth.resource["resource"] = SERVER
    had_token = []
    mock_oauth.serve = lambda request: had_token.append("authorization" in request.headers) or httpx2.Response(401)
    await mock_oauth.post(auth, f"{SERVER}2")
    assert had_token == [True, False]


@pytest.mark.parametrize("redirect_handler", ["httpx2", "caller"])
@pytest.mark.parametrize("target_type", ["subpath", "sibling", "other_origin"])
async def test_redirect_carries_credentials_only_within_resource(
    start_guarded_server, start_oidc, new_auth, new_live_server, live_server, target_type, redirect_handler
):
    url = await start_guarded_server(start_oidc(dpop=True).url, live_server=live_server, dpop="offered")
    auth = new_auth(url)
    await auth.login()
    other = new_live_server()
    target = {"subpath": f"{url}/v2", "sibling": f"{live_server.url}/other/mcp", "other_origin": f"{other.url}/mcp"}[
        target_type
    ]
    credential_headers = []

    async def redirecting_app(scope, receive, send):
        request = Request(scope)
        credential_headers.append({"authorization", "dpop"} & set(request.headers))
        await (RedirectResponse(target) if request.url == url else Response())(scope, receive, send)

    for server in (live_server, other):
        await server.serve(redirecting_app, lifespan="off")
    async with httpx2.AsyncClient(auth=auth, follow_redirects=redirect_handler == "httpx2") as http:
        if redirect := (await http.post(url, **build_tool_call())).next_request:
            await http.send(redirect)
    assert credential_headers == [
        {"authorization", "dpop"},
        {"authorization", "dpop"} if target_type == "subpath" else set(),
    ]


async def test_login_mix_up_attack_sends_code_to_no_token_endpoint(start_guarded_server, oidc, issuer, new_auth):
    """The server's issuer redirects the browser to a legitimate issuer, to obtain that issuer's code."""
    oidc.add_client("victim", application_type="native")
    codes = []

    async def authorize(scope, receive, send):
        redirect = httpx2.URL(f"{oidc.url}/auth", params=dict(Request(scope).query_params) | {"client_id": "victim"})
        await RedirectResponse(str(redirect))(scope, receive, send)

    async def browse(url):
        async with httpx2.AsyncClient(follow_redirects=True) as browser:
            codes.append((await browser.get(url)).url.params["code"])

    issuer.documents["/authorize"] = authorize
    issuer.documents["/.well-known/oauth-authorization-server"] |= {
        "authorization_endpoint": f"{issuer.url}/authorize",
        "token_endpoint": f"{issuer.url}/token",
        "code_challenge_methods_supported": ["S256"],
    }
    url = await start_guarded_server(issuer.url)
    with pytest.raises(OAuthError) as failure:
        await call_tool_as(url, new_auth(url, login=Browser(browse), client=OAuthClient(issuer=issuer.url, id="app")))
    assert failure.value.reason == "iss_mismatch"
    assert len(codes) == 1
    assert "/token" not in issuer.requests
    assert oidc.get_requests() == []


async def test_discovery_public_peer_address_forbids_private_endpoint(mock_oauth, create_machine_auth):
    peer = ADDRESSES["mcp.test"], 443
    mock_oauth.connection = {"network_stream": SimpleNamespace(get_extra_info={"server_addr": peer}.get)}
    mock_oauth.issuer["token_endpoint"] = "https://intranet.test/token"
    with pytest.raises(OAuthError, match="private or reserved"):
        await mock_oauth.post(create_machine_auth())
    assert not mock_oauth.get_requests("/token")
