"""Stacks that are built by hand from the individual middleware classes."""

import itertools

import pytest
from starlette.applications import Starlette
from starlette.authentication import SimpleUser
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response

from mcpguard.asgi.context import MiddlewareOrderError
from mcpguard.asgi.lifespan import run_lifespan
from mcpguard.middleware import (
    Audit,
    Authenticate,
    Authorize,
    Bind,
    Cache,
    Confirm,
    Metadata,
    Origin,
    Protocol,
    RateLimit,
)
from mcpguard.oauth.dpop_signer import DPoPSigner, generate_key
from tests.support.asgi import build_event_stream, build_notification, encode_event, send_rpc
from tests.support.counting import create_counting_app

FORBIDDEN = Response(status_code=403)


def build_with_subclass(app, policy):
    class RejectAll(Protocol):
        async def __call__(self, scope, receive, send):
            await FORBIDDEN(scope, receive, send)

    return Origin(RejectAll(app), policy)


def build_with_replaced_app(app, policy):
    stack = Origin(Protocol(app), policy)
    stack.app = FORBIDDEN
    return stack


@pytest.mark.parametrize("build", [build_with_subclass, build_with_replaced_app])
async def test_custom_middleware_is_not_skipped(build, app, guard):
    assert (await send_rpc(build(app, guard.policy), "ping")).status == 403
    assert not app.calls


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ({"rules": [{"tools": ["a"], "deny": True}], "unmatched": "allow"}, "Authorize"),
        ({"validate_arguments": True}, "Authorize"),
        ({"limits": [{"tools": ["a"], "rate": "1/minute"}]}, "RateLimit"),
    ],
)
async def test_stack_without_required_middleware_is_rejected(guard, app, settings, missing):
    with pytest.raises(RuntimeError, match=f"needs {missing} inside Authenticate"):
        Authenticate(Protocol(app), guard.policy.replace(**settings))


async def test_middleware_without_outer_dependency_fails_closed(guard, app):
    with pytest.raises(RuntimeError, match="Authenticate must wrap"):
        await send_rpc(Protocol(Authorize(app, guard.policy)), "ping")
    assert not app.calls


async def test_anonymous_request_replaces_outer_user(new_guard, app):
    guard = new_guard(rules=[{"tools": ["status"], "anonymous": True}], unmatched="deny")
    await send_rpc(guard, "tools/call", {"name": "status"}, user=SimpleUser("root"))
    assert not app.calls[0].scope["user"].is_authenticated


async def test_cache_varies_by_header_set_between_middleware(guard, issuer):
    app, tenants, token = create_counting_app(), iter([b"a", b"b", b"a"]), issuer.create_token()
    cache = Cache(app, vary=["x-tenant"])

    async def add_tenant_header(scope, receive, send):
        await cache(scope | {"headers": [*scope["headers"], (b"x-tenant", next(tenants))]}, receive, send)

    stack = Authenticate(Protocol(add_tenant_header), guard.policy)
    assert [(await send_rpc(stack, "tools/list", token=token)).result["call"] for _ in range(3)] == [1, 2, 1]


async def test_server_request_with_same_id_is_not_cached_as_response(guard, app, issuer):
    result = {"tools": [], "ttlMs": 60_000}
    messages = [build_notification("ping") | {"id": 1}, {"jsonrpc": "2.0", "id": 1, "result": result}]
    app.handler, token = lambda call: build_event_stream(map(encode_event, messages)), issuer.create_token()
    for _ in range(2):
        assert (await send_rpc(guard, "tools/list", token=token)).result["tools"] == []
    assert len(app.calls) == 1


ORDER = [Audit, Origin, Metadata, Authenticate, Protocol, RateLimit, Authorize, Bind, Confirm, Cache]


@pytest.mark.usefixtures("with_secret")
@pytest.mark.parametrize(("earlier", "later"), list(itertools.combinations(ORDER, 2)))
async def test_wrong_order_is_rejected_at_construction(guard, app, earlier, later):
    def wrap(middleware_class, inner):
        return middleware_class(inner) if middleware_class in (Audit, Cache) else middleware_class(inner, guard.policy)

    wrap(earlier, GZipMiddleware(wrap(later, app)))
    with pytest.raises(MiddlewareOrderError, match=f"{later.__name__} must not wrap {earlier.__name__}"):
        wrap(later, GZipMiddleware(wrap(earlier, app)))


async def test_cache_outside_opaque_wrapper_fails_closed(guard, app, issuer):
    async def call_guard(scope, receive, send):
        await guard(scope, receive, send)

    with pytest.raises(MiddlewareOrderError, match="a cache hit would skip it"):
        await send_rpc(Cache(call_guard, no_authentication=True), "tools/list", token=issuer.create_token())
    assert not app.calls


async def test_dpop_proof_is_accepted_once_across_custom_stacks_with_shared_store(guard, app, issuer, tmp_path):
    policy = guard.policy.replace(store=f"sqlite:///{tmp_path}/store.db")
    signer = DPoPSigner(generate_key())
    token = issuer.create_token(cnf={"jkt": signer.thumbprint})
    headers = {"authorization": f"DPoP {token}", "dpop": signer.create_proof("POST", policy.resource, token)}
    first, second = (Authenticate(Protocol(Bind(app, policy)), policy) for _ in range(2))
    async with run_lifespan(first), run_lifespan(second):
        assert (await send_rpc(first, "ping", headers=headers)).status == 200
        assert (await send_rpc(second, "ping", headers=headers)).status_and_reason == (401, "proof_replayed")
    assert [call.method for call in app.calls if call.scope["type"] == "http"] == ["ping"]


async def test_custom_stack_opens_one_store_and_closes_it_at_shutdown(guard, monkeypatch):
    async def close(store):
        closed_stores.append(store)

    closed_stores = []
    monkeypatch.setattr("mcpguard.stores.MemoryStore.aclose", close)
    policy = guard.policy
    async with run_lifespan(Authenticate(Protocol(RateLimit(Bind(Starlette(), policy), policy)), policy)):
        assert not closed_stores
    assert len(closed_stores) == 1
