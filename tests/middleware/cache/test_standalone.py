"""`Cache` without the other middleware, wrapped by a server's own authentication."""

import pytest
from mcp.server import CacheHint, MCPServer
from starlette.authentication import AuthCredentials, BaseUser, SimpleUser, UnauthenticatedUser

from mcpguard import Guard, Policy
from mcpguard.asgi.context import MiddlewareOrderError
from mcpguard.asgi.lifespan import run_lifespan
from mcpguard.middleware import Authenticate, Cache
from tests.support.asgi import send_http, send_rpc
from tests.support.counting import create_counting_app
from tests.support.issuer import RESOURCE


@pytest.fixture
def app():
    return create_counting_app()


async def get_call_number(cache, user=None, scopes=(), **options):
    scope = {} if user is None else {"user": user, "auth": AuthCredentials(scopes)}
    return (await send_rpc(cache, "tools/list", **scope, **options)).result["call"]


@pytest.mark.parametrize("user", [None, UnauthenticatedUser()])
async def test_unauthenticated_request_bypasses_cache(app, user):
    cache = Cache(app)
    assert [await get_call_number(cache, user, token="unchecked") for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("header", ["authorization", "x-api-key", "cookie"])
async def test_result_is_not_shared_between_credentials(app, header):
    cache, user = Cache(app), SimpleUser("client")
    assert [await get_call_number(cache, user, headers={header: key}) for key in "aab"] == [1, 1, 2]
    assert await get_call_number(cache, SimpleUser("another"), headers={header: "a"}) == 3
    assert await get_call_number(cache, user, ["more"], headers={header: "a"}) == 4


async def test_user_without_name_bypasses_cache(app):
    class UnnamedUser(BaseUser):
        is_authenticated = True

    cache = Cache(app)
    assert [await get_call_number(cache, UnnamedUser()) for _ in range(2)] == [1, 2]


async def test_share_public_shares_public_results_within_scopes(app):
    cache = Cache(app, share_public=True)
    users = ("a", ["read"]), ("b", ["read"]), ("c", [])
    assert [await get_call_number(cache, SimpleUser(name), scopes) for name, scopes in users] == [1, 1, 2]
    await cache.invalidate()
    app.hints["cacheScope"] = "private"
    assert [await get_call_number(cache, SimpleUser(name)) for name in "aab"] == [3, 3, 4]


async def test_no_authentication_caches_only_public_results_of_anonymous_requests(app):
    cache = Cache(app, no_authentication=True)
    assert [await get_call_number(cache), await get_call_number(cache)] == [1, 1]
    # The presence of `scope["user"]` shows that the server does authenticate.
    assert await get_call_number(cache, UnauthenticatedUser()) == 2
    await cache.invalidate("tools/list")
    app.hints["cacheScope"] = "private"
    assert [await get_call_number(cache), await get_call_number(cache)] == [3, 4]


async def test_hit_does_not_bypass_sdk_host_validation():
    server = MCPServer("local", cache_hints={"tools/list": CacheHint(ttl_ms=60_000, scope="public")})
    cache = Cache(server.streamable_http_app(), no_authentication=True)
    hosts = "localhost:8000", "localhost:8000", "rebound.example:8000"
    async with run_lifespan(cache):
        responses = [await send_rpc(cache, "tools/list", headers={"host": host}) for host in hosts]
    assert "hit" in responses[1].headers["cache-status"]
    assert responses[2].status == 421


async def test_other_routes_pass_through_and_mismatched_method_header_is_rejected(app):
    cache = Cache(app, no_authentication=True)
    assert (await send_http(cache, "PUT", "/upload", body=b"any bytes")).status == 200
    response = await send_rpc(cache, "tools/call", {"name": "a"}, headers={"mcp-method": "tools/list"})
    assert (response.status_and_reason, len(app.calls)) == ((400, "header_mismatch"), 1)


@pytest.mark.parametrize("inner", [Authenticate, Guard])
async def test_cache_wrapping_authentication_raises_at_construction(app, issuer, inner):
    inner_app = inner(app, Policy(resource=RESOURCE, issuers=[{"url": issuer.url}]))
    with pytest.raises(MiddlewareOrderError, match="a cache hit would skip it"):
        Cache(inner_app, no_authentication=True)


@pytest.mark.parametrize("inner", [Authenticate, Guard])
async def test_cache_wrapping_hidden_authentication_raises_on_request(app, issuer, inner):
    inner_app = inner(app, Policy(resource=RESOURCE, issuers=[{"url": issuer.url}]))

    async def opaque_wrapper(scope, receive, send):
        await inner_app(scope, receive, send)

    cache = Cache(opaque_wrapper, no_authentication=True)
    with pytest.raises(MiddlewareOrderError, match="a cache hit would skip it"):
        await send_rpc(cache, "tools/list", token=issuer.create_token())
    assert not app.calls
