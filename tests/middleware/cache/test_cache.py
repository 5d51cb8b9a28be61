"""The cache middleware as a part of `Guard`."""

import pytest
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse

from mcpguard import Guard
from mcpguard.wire.headers import encode_header_value
from tests.support.asgi import (
    CAPABILITIES_KEY,
    VERSION_KEY,
    build_event_stream,
    build_message,
    encode_event,
    send_http,
    send_rpc,
)
from tests.support.counting import create_counting_app
from tests.support.issuer import RESOURCE


@pytest.fixture
def app():
    return create_counting_app()


@pytest.fixture
def get_call_number(guard, issuer):
    token = issuer.create_token()

    async def get_call_number(method="tools/list", params=None, *, guard=guard, token=token, **options):
        return (await send_rpc(guard, method, params, token=token, **options)).result["call"]

    return get_call_number


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("server/discover", {}),
        ("tools/list", {}),
        ("prompts/list", {"cursor": "2"}),
        ("resources/list", {}),
        ("resources/templates/list", {}),
        ("resources/read", {"uri": "file:///a"}),
        ("skills/list", {}),
        ("skills/get", {"uri": "skill://a/SKILL.md"}),
        ("resources/directory/read", {"uri": "skill://a"}),
    ],
)
async def test_hit_has_request_id_and_remaining_ttl(guard, app, issuer, clock, method, params, streams):
    app.streams, app.headers = streams, {"set-cookie": "user=alice", "x-request-id": "1"}
    token = issuer.create_token()
    miss = await send_rpc(guard, method, params, token=token)
    clock.shift(20)
    hit = await send_rpc(guard, method, params, token=token, id='"quoted"')
    assert miss.headers["cache-status"] == "mcpguard; fwd=miss" + ("" if streams else "; stored")
    assert hit.headers["cache-status"].startswith("mcpguard; hit; ttl=3")
    assert hit.messages[0]["id"] == '"quoted"'
    assert 30_000 < hit.result["ttlMs"] <= 40_000
    assert hit.result | {"ttlMs": 60_000} == miss.result
    assert set(hit.headers) == {"cache-status", "content-type", "content-length"}
    clock.shift(40)
    assert (await send_rpc(guard, method, params, token=token)).result["call"] == 2


async def test_hit_with_large_result_is_complete(guard, app, issuer):
    app.hints["text"], token = "é" * 500_000, issuer.create_token()
    responses = [await send_rpc(guard, "tools/list", token=token) for _ in range(2)]
    assert [(response.result["call"], response.result["text"]) for response in responses] == [
        (1, app.hints["text"])
    ] * 2


@pytest.mark.parametrize("scope", ["private", "PUBLIC", "shared", None, ["public"], "absent"])
async def test_non_public_result_is_served_only_to_same_token(get_call_number, app, issuer, scope):
    app.hints = {"ttlMs": 60_000} | ({} if scope == "absent" else {"cacheScope": scope})
    actual = [await get_call_number(), await get_call_number(), await get_call_number(token=issuer.create_token())]
    assert actual == [1, 1, 2]


async def test_public_result_is_shared_within_issuer_and_scopes(get_call_number, new_guard, issuer, new_issuer):
    second = await new_issuer()
    guard = new_guard(issuers=[{"url": issuer.url}, {"url": second.url}])
    tokens = (
        issuer.create_token(scope="a b"),
        issuer.create_token(sub="bob", scope="b a"),
        issuer.create_token(scope="a"),
    )
    assert [
        await get_call_number(guard=guard, token=token) for token in (*tokens, second.create_token(scope="a b"))
    ] == [
        1,
        1,
        2,
        3,
    ]


async def test_result_is_not_served_after_token_loses_scope(get_call_number, app, new_guard):
    guard, app.hints = new_guard(implies={"mcp": ["admin"]}), {"ttlMs": 60_000}
    assert [await get_call_number(guard=guard), await get_call_number(guard=guard)] == [1, 1]
    await guard.reload(guard.policy.replace(implies={}))
    assert await get_call_number(guard=guard) == 2


async def test_hit_without_valid_token_is_rejected(get_call_number, guard, issuer):
    await get_call_number()
    for token in None, issuer.create_token(exp=1):
        assert (await send_rpc(guard, "tools/list", token=token)).status == 401


@pytest.mark.parametrize(
    "hints",
    [
        {},
        {"ttlMs": 0},
        {"ttlMs": -5},
        {"ttlMs": "60000"},
        {"ttlMs": True},
        {"ttlMs": 60_000, "resultType": "input_required"},
        {"ttlMs": 60_000, "resultType": "task"},
        {"ttlMs": 60_000, "requestState": "s"},
    ],
)
async def test_uncacheable_result_is_not_stored(get_call_number, app, hints):
    app.hints = hints
    assert [await get_call_number(), await get_call_number()] == [1, 2]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (200, {"id": 1, "error": {"code": -32603, "message": "failed"}}),
        (200, {"id": 1, "error": {"code": -32603, "message": "failed"}, "result": {"ttlMs": 60_000}}),
        (200, {"id": "another", "result": {"ttlMs": 60_000}}),
        (200, [{"id": 1, "result": {"ttlMs": 60_000}}]),
        (500, {"id": 1, "result": {"ttlMs": 60_000}}),
    ],
)
async def test_error_response_is_forwarded_unchanged_and_not_stored(guard, app, issuer, status, message):
    app.handler, token = lambda call: JSONResponse(message, status), issuer.create_token()
    for _ in range(2):
        response = await send_rpc(guard, "tools/list", token=token)
        assert (response.status, response.messages) == (status, [message])
    assert len(app.calls) == 2


@pytest.mark.parametrize(
    "request_options",
    [
        {"method": "prompts/get", "params": {"name": "a"}},
        {"params": {"inputResponses": {}}},
        {"params": {"requestState": "s"}},
        {"legacy": True, "method": "server/discover"},
        {"legacy": True, "params": {"task": {}}},
        {"meta": {VERSION_KEY: "2099-01-01"}, "headers": {"mcp-protocol-version": "2099-01-01"}},
        {"id": None},
        {"headers": {"cache-control": "no-store"}},
        {"headers": {"accept": "text/event-stream"}},
    ],
)
async def test_uncacheable_request_bypasses_cache(get_call_number, request_options):
    assert [
        await get_call_number(),
        await get_call_number(**request_options),
        await get_call_number(**request_options),
        await get_call_number(),
    ] == [1, 2, 3, 1]


async def test_no_cache_request_replaces_or_deletes_entry(get_call_number, app):
    refresh = {"cache-control": "no-cache"}
    assert [await get_call_number(), await get_call_number(headers=refresh), await get_call_number()] == [1, 2, 2]
    app.hints = {}
    assert [await get_call_number(headers=refresh), await get_call_number()] == [3, 4]


@pytest.mark.parametrize("headers", [{}, {"vary": "x-tenant"}])
async def test_no_cache_request_deletes_public_entry_with_longer_ttl(get_call_number, app, headers):
    app.headers = headers
    await get_call_number()
    app.hints = {"ttlMs": 10_000}
    assert [await get_call_number(headers={"cache-control": "no-cache"}), await get_call_number()] == [2, 2]


@pytest.mark.parametrize(
    "difference",
    [
        {"method": "prompts/list"},
        {"path": "/other"},
        {"query_string": b"tenant=2"},
        {"headers": {"host": "tenant.example.com"}},
        {"headers": {"host": "mcp.example.com:1@evil.example:1"}},
        {"params": {"cursor": "2"}},
        {"params": {"filter": {"a": True}}},
        {"meta": {CAPABILITIES_KEY: {"elicitation": {}}}},
        {"meta": {"com.example/locale": "de"}},
    ],
)
async def test_cache_key_differs_by_method_url_and_params(get_call_number, difference):
    actual = [await get_call_number(), await get_call_number(**difference), await get_call_number(**difference)]
    assert actual == [1, 2, 2]


async def test_cache_key_differs_for_similar_json_values(guard, issuer):
    (body, headers), token = build_message("tools/list", {"limit": "?"}), issuer.create_token()
    values = [b"null", b"1e999", b"-1e999", b"1", b"1.0", b"true", b'"1"']
    for call, value in enumerate([*values, *(b"[%d,%b]" % (2**64, value) for value in values)], 1):
        response = await send_http(guard, body=body.replace(b'"?"', value), headers=headers, token=token)
        assert response.result["call"] == call


async def test_cache_key_ignores_tracking_fields_key_order_and_port(get_call_number):
    tracking_meta = {"io.modelcontextprotocol/clientInfo": {"name": "x"}, "progressToken": 1}
    tracking_meta |= {"traceparent": "00-1", "tracestate": "a=1", "baggage": "b=2"}
    assert await get_call_number(params={"a": 1, "b": {"c": 1, "d": 2}}) == 1
    assert (
        await get_call_number(params={"b": {"d": 2, "c": 1}, "a": 1}, meta=tracking_meta, headers={"x-request-id": "1"})
        == 1
    )
    assert await get_call_number(params={"a": 1, "b": {"c": 1, "d": 2}}, headers={"host": "mcp.example.com:8001"}) == 1


@pytest.mark.parametrize("vary_source", ["policy", "response"])
async def test_vary_header_selects_variant(get_call_number, app, new_guard, vary_source):
    guard = new_guard(cache={"vary": ["X-Tenant"] if vary_source == "policy" else []})
    app.headers = {"vary": "Accept-Language,X-Tenant"} if vary_source == "response" else {}
    tenants = ["a", "b", None, "", ["a", "b"]] * 2
    actual = [await get_call_number(guard=guard, headers={"x-tenant": tenant}) for tenant in tenants]
    assert actual == [1, 2, 3, 4, 5] * 2


async def test_vary_key_includes_header_name(get_call_number, app):
    app.headers = {"vary": "x-tenant"}
    await get_call_number(headers={"x-tenant": "a"})
    app.headers = {"vary": "x-region"}
    assert [await get_call_number(headers={"x-region": region}) for region in "ba"] == [2, 3]


async def test_stream_with_two_results_stores_first(get_call_number, guard, app, issuer):
    results = [{"call": call, "ttlMs": 60_000, "cacheScope": "public"} for call in ("first", "second")]
    app.handler = lambda call: build_event_stream(
        [encode_event({"jsonrpc": "2.0", "id": 1, "result": result}) for result in results]
    )
    await get_call_number()
    assert await get_call_number() == "first"


async def test_result_with_vary_star_is_not_stored(get_call_number, app):
    app.headers = {"vary": "*"}
    assert [await get_call_number(), await get_call_number()] == [1, 2]


async def test_entry_expires_after_max_ttl(get_call_number, new_guard, clock):
    guard = new_guard(cache={"max_ttl": "10s"})
    assert [await get_call_number(guard=guard), await get_call_number(guard=guard)] == [1, 1]
    clock.shift(10)
    assert await get_call_number(guard=guard) == 2


async def test_policy_hint_applies_to_result_without_ttl(get_call_number, app, new_guard, issuer):
    guard = new_guard(cache={"hints": {"tools/list": {"ttl": "60s"}, "prompts/list": {"ttl": 5, "scope": "public"}}})
    app.hints = {"ttlMs": 0, "cacheScope": "public"}
    token = issuer.create_token()
    miss = await send_rpc(guard, "tools/list", token=token)
    assert miss.result == {"call": 1, "ttlMs": 60_000, "cacheScope": "private"}
    assert [await get_call_number(guard=guard, token=token), await get_call_number(guard=guard)] == [1, 2]
    assert [await get_call_number("prompts/list", guard=guard, token=issuer.create_token()) for _ in range(2)] == [3, 3]


async def test_negative_ttl_is_treated_as_zero(get_call_number, app, new_guard):
    guard, app.hints = new_guard(cache={"hints": {"tools/list": {"ttl": "60s"}}}), {"ttlMs": -5}
    assert [await get_call_number(guard=guard), await get_call_number(guard=guard)] == [1, 1]


async def test_app_hint_overrides_policy_hint(get_call_number, app, new_guard, issuer):
    guard = new_guard(cache={"hints": {"tools/list": {"ttl": "60s", "scope": "public"}}})
    app.hints["cacheScope"] = "private"
    assert [await get_call_number(guard=guard, token=issuer.create_token()) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    ("uri", "calls"),
    [
        ("docs://open/a", [1, 1]),
        ("docs://me", [1, 2]),
        ("docs://open/../me", [1, 2]),
        ("docs://open/%2e%2e/me", [1, 2]),
        ("docs://open/.. ", [1, 2]),
        ("docs://open/a?page=2", [1, 1]),
        ("docs://any/README", [1, 1]),
        ("docs://me?/README", [1, 2]),
        ("docs://me#/README", [1, 2]),
        ("docs://search?q=a", [1, 1]),
    ],
)
async def test_public_read_hint_applies_only_to_matching_uris(get_call_number, app, new_guard, issuer, uri, calls):
    uris = ["docs://open/*", "docs://*/README", "docs://search?q=*"]
    guard = new_guard(cache={"hints": {"resources/read": {"ttl": 60, "scope": "public", "uris": uris}}})
    app.hints = {}
    options = {"guard": guard, "headers": {"mcp-name": encode_header_value(uri).decode()}}
    assert [
        await get_call_number("resources/read", {"uri": uri}, token=issuer.create_token(), **options) for _ in range(2)
    ] == calls


async def test_one_principal_cannot_evict_entries_of_others(get_call_number, app, new_guard, issuer):
    guard, heavy_user_token = new_guard(cache={"max_size": "100KB"}), issuer.create_token(sub="heavy user")
    assert await get_call_number(guard=guard) == 1
    app.hints["text"] = "x" * 90_000
    assert [await get_call_number("prompts/list", guard=guard, token=heavy_user_token) for _ in range(2)] == [2, 3]
    app.hints["text"] = "x" * 10_000
    for page in range(30):
        await get_call_number(params={"cursor": str(page)}, guard=guard, token=issuer.create_token(sub="heavy user"))
    assert await get_call_number(guard=guard) == 1
    assert await get_call_number(params={"cursor": "29"}, guard=guard) == 33
    assert await get_call_number(params={"cursor": "0"}, guard=guard) == 34


async def test_entry_over_one_eighth_of_max_size_is_not_stored(get_call_number, app, new_guard):
    guard, app.hints["text"] = new_guard(cache={"max_size": "80KB"}), "x" * 9_500
    assert [await get_call_number(guard=guard), await get_call_number(guard=guard)] == [1, 2]


async def test_zero_max_size_disables_cache(get_call_number, new_guard):
    guard = new_guard(cache={"max_size": 0})
    assert [await get_call_number(guard=guard), await get_call_number(guard=guard)] == [1, 2]


async def test_app_with_compression_is_cached(get_call_number, app, issuer):
    guard = Guard(GZipMiddleware(app, minimum_size=1), resource=RESOURCE, issuer=issuer.url)
    assert [await get_call_number(guard=guard, headers={"accept-encoding": "gzip"}) for _ in range(2)] == [1, 1]
