"""`get_downstream_token` against a mock token endpoint."""

import asyncio
import itertools
from types import SimpleNamespace

import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from mcpguard import DownstreamError, Policy, PolicyError, discard_downstream_token, get_downstream_token
from tests.support.asgi import send_rpc
from tests.support.guards import build_stack
from tests.support.issuer import RESOURCE, build_public_jwk, get_rsa_key, sign_jwt
from tests.support.servers import wait_until

CLIENT = {"client_id": "orders-mcp", "client_secret_env": "ORDERS_SECRET"}
EXCHANGE = {"grant": "token-exchange", "resource": "https://api.example.com", "scopes": ["a", "b"], **CLIENT}
ON_BEHALF_OF = {"grant": "on-behalf-of", "scopes": ["https://graph.microsoft.com/User.Read"], **CLIENT}
ACCESS_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:access_token"


@pytest.fixture(autouse=True)
def token_tool(app, monkeypatch):
    async def return_token(call):
        try:
            return {"token": await get_downstream_token("api")}
        except DownstreamError as error:
            return {"error": type(error).__name__, "message": str(error)}

    monkeypatch.setenv("ORDERS_SECRET", "the-client-secret")
    app.handler = return_token


@pytest.fixture
def endpoint(issuer):
    """The issuer's token endpoint. Set `response` to override the token that it issues."""
    state, numbers = SimpleNamespace(forms=[], response=None, is_open=asyncio.Event()), itertools.count(1)
    state.is_open.set()

    async def issue_token(scope, receive, send):
        request = Request(scope, receive)
        state.forms.append(dict(httpx2.QueryParams(await request.body())))
        await state.is_open.wait()
        document = {"access_token": f"downstream-{next(numbers)}", "token_type": "Bearer", "expires_in": 600}
        await (state.response or JSONResponse(document))(scope, receive, send)

    issuer.documents["/.well-known/oauth-authorization-server"]["token_endpoint"] = f"{issuer.url}/token"
    issuer.documents["/token"] = issue_token
    return state


@pytest.fixture
def guard(new_guard, endpoint):
    return new_guard(downstream={"api": EXCHANGE | {"tools": ["list_*"], "audience": "orders"}})


async def call_tool(guard, token, name="list_orders"):
    return (await send_rpc(guard, "tools/call", {"name": name}, token=token)).result


async def test_token_exchange_sends_rfc_8693_request(guard, issuer, endpoint):
    token = issuer.create_token()
    assert await call_tool(guard, token) == {"token": "downstream-1"}
    assert endpoint.forms == [
        {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": token,
            "subject_token_type": ACCESS_TOKEN_TYPE,
            "requested_token_type": ACCESS_TOKEN_TYPE,
            "resource": "https://api.example.com",
            "audience": "orders",
            "scope": "a b",
        }
    ]


async def test_token_is_fetched_once_per_incoming_token_until_near_expiry(guard, issuer, endpoint, clock):
    alice, bob = issuer.create_token(), issuer.create_token(sub="bob")
    assert await asyncio.gather(*(call_tool(guard, alice) for _ in range(10))) == [{"token": "downstream-1"}] * 10
    assert await call_tool(guard, bob) == {"token": "downstream-2"}
    clock.shift(500)
    assert await call_tool(guard, alice) == {"token": "downstream-1"}
    clock.shift(50)
    assert await call_tool(guard, alice) == {"token": "downstream-3"}


async def test_cancelled_call_does_not_fail_concurrent_call(guard, app, issuer, endpoint):
    endpoint.is_open.clear()
    first, second = [asyncio.create_task(call_tool(guard, token)) for token in [issuer.create_token()] * 2]
    await wait_until(lambda: endpoint.forms and len(app.calls) == 2)
    first.cancel()
    endpoint.is_open.set()
    assert await second == {"token": "downstream-1"}


async def test_discarded_token_is_fetched_again(guard, app, issuer):
    async def fetch_twice(call):
        first = await get_downstream_token("api")
        discard_downstream_token("api")
        return {"tokens": [first, await get_downstream_token("api")]}

    app.handler = fetch_twice
    assert await call_tool(guard, issuer.create_token()) == {"tokens": ["downstream-1", "downstream-2"]}


async def test_unlisted_tool_is_denied_cached_token(guard, issuer):
    token = issuer.create_token()
    await call_tool(guard, token)
    assert (await call_tool(guard, token, "delete_order"))["error"] == "DownstreamDenied"
    reply = await send_rpc(guard, "prompts/get", {"name": "list_orders"}, token=token)
    assert reply.result["error"] == "DownstreamDenied"


async def test_anonymous_request_and_other_issuers_token_are_denied(new_guard, issuer, new_issuer, endpoint):
    other_issuer = await new_issuer()
    guard = new_guard(
        issuers=[{"url": issuer.url}, {"url": other_issuer.url}],
        downstream={"api": EXCHANGE | {"issuer": issuer.url}},
        unmatched="allow",
        rules=[{"tools": ["*"], "anonymous": True}],
    )
    for token in None, other_issuer.create_token():
        assert (await call_tool(guard, token))["error"] == "DownstreamDenied"
    assert endpoint.forms == []


async def test_revoked_subjects_running_tool_is_denied_cached_token(guard, app, issuer):
    return_token = app.handler

    async def revoke_while_running(call):
        await get_downstream_token("api")
        await guard.revoke_subject("alice")
        return await return_token(call)

    app.handler = revoke_while_running
    assert (await call_tool(guard, issuer.create_token()))["error"] == "DownstreamDenied"


@pytest.mark.parametrize(
    ("status", "error", "description", "expected"),
    [
        (400, "invalid_target", "", "DownstreamDenied"),
        (401, "invalid_client", "", "DownstreamDenied"),
        (400, "invalid_grant", "AADSTS65001: The user or administrator has not consented", "DownstreamConsentRequired"),
        (400, "interaction_required", "AADSTS50079", "DownstreamConsentRequired"),
        (400, "invalid_scope", "Missing consents for Token Exchange in client a", "DownstreamConsentRequired"),
        (400, "temporarily_unavailable", "", "DownstreamUnavailable"),
        (503, "server_error", "", "DownstreamUnavailable"),
    ],
)
async def test_issuer_error_is_classified_and_not_cached(
    guard, issuer, endpoint, caplog, status, error, description, expected
):
    token = issuer.create_token()
    document = {"error": error, "error_description": f"{description} the-client-secret {token}"}
    endpoint.response = JSONResponse(document, status)
    result = await call_tool(guard, token)
    assert result["error"] == expected and "'api'" in result["message"]
    assert "No downstream token" in caplog.text
    for secret in token[:60], "the-client-secret":
        assert secret not in caplog.text + result["message"]
    endpoint.response = None
    assert "token" in await call_tool(guard, token)


@pytest.mark.parametrize("token_type", ["Bearer", "N_A"])
async def test_response_with_incoming_token_or_other_type_is_denied(guard, issuer, endpoint, token_type):
    token = issuer.create_token()
    endpoint.response = JSONResponse(
        {"access_token": token if token_type == "Bearer" else "a", "token_type": token_type}
    )
    assert (await call_tool(guard, token))["error"] == "DownstreamDenied"


@pytest.mark.parametrize("downstream", [{}, {"apis": EXCHANGE}])
async def test_unknown_api_raises_lookup_error(new_guard, issuer, downstream):
    with pytest.raises(LookupError, match=r"no \[downstream.api\]"):
        await call_tool(new_guard(downstream=downstream), issuer.create_token())


@pytest.mark.parametrize(
    "url", ["https://login.microsoftonline.com/{tenantid}/v2.0", "https://sts.windows.net/{tenantid}/"]
)
async def test_on_behalf_of_uses_v2_endpoint_of_users_tenant(app, url):
    tenants = [f"aaaaaaaa-0000-0000-0000-00000000000{number}" for number in "12"]
    audience, key, forms = "cccccccc-0000-0000-0000-000000000001", get_rsa_key("provider"), []
    base_url = f"https://login.microsoftonline.com/{tenants[1]}"

    def handle_request(request):
        if request.url == f"{base_url}/v2.0/.well-known/openid-configuration":
            endpoints = {"token_endpoint": f"{base_url}/oauth2/v2.0/token", "jwks_uri": f"{base_url}/discovery/keys"}
            return httpx2.Response(200, json={"issuer": f"{base_url}/v2.0", **endpoints})
        if request.url == f"{base_url}/discovery/keys":
            return httpx2.Response(200, json={"keys": [build_public_jwk(key, "k")]})
        if request.url != f"{base_url}/oauth2/v2.0/token":
            return httpx2.Response(404)
        forms.append(dict(httpx2.QueryParams(request.content)))
        return httpx2.Response(200, json={"token_type": "Bearer", "access_token": "graph", "expires_in": 3269})

    async def create_client():
        return httpx2.AsyncClient(transport=httpx2.MockTransport(handle_request))

    issuers = [{"provider": "entra", "url": url, "tenants": tenants, "audiences": [audience]}]
    stack = build_stack(
        app, Policy(resource=RESOURCE, issuers=issuers, downstream={"api": ON_BEHALF_OF}), create_client
    )
    claims = {"iss": url.format(tenantid=tenants[1]), "aud": audience, "sub": "a", "azp": "c", "scp": "mcp"}
    token = sign_jwt(claims | {"exp": 2**40}, key, "RS256", {"kid": "k"})
    assert await call_tool(stack, token) == {"token": "graph"}
    assert forms == [
        {
            "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "client_id": "orders-mcp",
            "client_secret": "the-client-secret",
            "assertion": token,
            "scope": "https://graph.microsoft.com/User.Read",
            "requested_token_use": "on_behalf_of",
        }
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (EXCHANGE | {"resource": None}, "requires `resource` or `audience`"),
        (EXCHANGE | {"resource": "orders"}, "absolute URI"),
        (EXCHANGE | {"client_id": None}, "'client_id' is required"),
        (EXCHANGE | {"client_secret_env": "UNSET_SECRET"}, "downstream.api: the environment variable UNSET_SECRET"),
        (EXCHANGE | {"issuer": "https://other.example.com"}, "name the issuer"),
        (EXCHANGE | {"tools": []}, "would deny every tool"),
        (EXCHANGE | {"token_url": "http://id.example.com/token"}, "invalid URL"),
        (ON_BEHALF_OF | {"scopes": []}, "names the API in `scopes`"),
        ({"grant": "provider"}, r"needs \[broker\]"),
        ({"grant": "provider", "scopes": ["repo"]}, "the broker's own settings"),
    ],
)
async def test_invalid_settings_are_rejected(new_guard, settings, message):
    with pytest.raises(PolicyError, match=message):
        new_guard(downstream={"api": settings})
