"""Which headers and claims separate cached results."""

import pytest

from tests.support.asgi import build_event_stream, build_notification, encode_event, send_rpc
from tests.support.counting import create_counting_app

PER_REQUEST_HEADERS = {
    "nginx": "x-forwarded-for x-real-ip x-request-id",
    "Envoy": "x-envoy-attempt-count x-envoy-expected-rq-timeout-ms x-envoy-external-address x-b3-traceid",
    "Cloudflare": "cdn-loop cf-connecting-ip cf-ray",
    "AWS": "x-amz-cf-id x-amzn-trace-id via",
    "Google": "x-cloud-trace-context traceparent",
    "Azure": "x-appgw-trace-id x-arr-log-id x-azure-ref x-azure-socketip request-id",
    "tracers": "baggage sentry-trace tracestate x-datadog-trace-id",
}


@pytest.fixture
def app():
    return create_counting_app()


@pytest.fixture
def fetch_call_number(guard, issuer):
    async def fetch_call_number(headers=None, *, guard=guard, method="tools/list", **claims):
        return (await send_rpc(guard, method, token=issuer.create_token(**claims), headers=headers)).result["call"]

    return fetch_call_number


@pytest.mark.parametrize("name", ["x-tenant", "accept-language", "cookie", "x-forwarded-host", "cf-ipcountry"])
@pytest.mark.parametrize("scope", ["public", "private"])
async def test_header_values_separate_results_of_one_token(guard, app, issuer, name, scope):
    app.hints["cacheScope"], token = scope, issuer.create_token()
    responses = [await send_rpc(guard, "tools/list", token=token, headers={name: value}) for value in "abab"]
    assert [response.result["call"] for response in responses] == [1, 2, 1, 2]


@pytest.mark.parametrize("names", PER_REQUEST_HEADERS.values(), ids=PER_REQUEST_HEADERS)
async def test_balancer_and_tracer_headers_do_not_prevent_hits(fetch_call_number, names):
    assert [await fetch_call_number(dict.fromkeys(names.split(), value)) for value in "12"] == [1, 1]


async def test_forwarded_header_separates_hosts_but_not_addresses(fetch_call_number):
    values = "for=192.0.2.1;host=a", "for=192.0.2.2;host=a", "for=192.0.2.1;host=b"
    assert [await fetch_call_number({"forwarded": value}) for value in values] == [1, 1, 2]


async def test_changing_header_is_logged_once_and_can_be_ignored(fetch_call_number, new_guard, caplog):
    for index in range(8):
        await fetch_call_number({"x-nonce": f"secret-{index}"})
    [message] = [message for message in caplog.messages if "ignore_headers" in message]
    assert "x-nonce" in message and "secret" not in message
    guard = new_guard(cache={"ignore_headers": ["X-Nonce"]})
    assert [await fetch_call_number({"x-nonce": value}, guard=guard) for value in "12"] == [9, 9]


@pytest.mark.parametrize(
    "claims", [{"roles": ["admin"]}, {"groups": ["a"]}, {"tid": "t"}, {"realm_access": {"roles": ["a"]}}, {"plan": 1}]
)
async def test_public_result_is_shared_only_with_equal_claims(fetch_call_number, claims):
    assert await fetch_call_number(sub="alice", **claims) == 1
    assert await fetch_call_number(sub="bob") == 2
    assert await fetch_call_number(sub="carol", email="carol@example.com", client_id="other", sid="9", **claims) == 1


async def test_public_result_is_shared_despite_order_of_roles(fetch_call_number):
    assert [await fetch_call_number(sub=sub, roles=list(sub)) for sub in ("ab", "ba")] == [1, 1]


@pytest.mark.parametrize("notification", ["list_changed", "updated"])
async def test_skill_list_is_invalidated_by_resource_notifications(fetch_call_number, app, guard, issuer, notification):
    assert [await fetch_call_number(method="skills/list") for _ in range(2)] == [1, 1]
    event = encode_event(build_notification(f"notifications/resources/{notification}", uri="skill://a/notes.md"))
    handler, app.handler = app.handler, lambda call: build_event_stream([event])
    await send_rpc(guard, "ping", token=issuer.create_token(sub="bob"))
    app.handler = handler
    assert await fetch_call_number(method="skills/list") == 3


@pytest.mark.parametrize(
    ("hints", "detail"),
    [({}, "no-ttl"), ({"ttlMs": 1000, "resultType": "input_required"}, "incomplete")],
)
async def test_cache_status_names_why_result_is_not_stored(guard, app, issuer, hints, detail):
    app.hints = hints
    response = await send_rpc(guard, "tools/list", token=issuer.create_token())
    assert response.headers["cache-status"] == f"mcpguard; fwd=miss; detail={detail}"


async def test_missing_hint_is_logged_once_with_setting(fetch_call_number, app, caplog):
    app.hints = {}
    assert [await fetch_call_number() for _ in range(3)] == [1, 2, 3]
    assert len([message for message in caplog.messages if '[cache.hints."tools/list"]' in message]) == 1
