"""Requests whose size would block the event loop if they were processed like small ones."""

import asyncio

import pytest

from mcpguard._utils import time_slice
from tests.support.asgi import build_message, send_http, send_rpc

PADDING = "x" * 100_000
LONG_INTEGERS = [10**4000] * 200
INPUT_REQUIRED = {"resultType": "input_required", "requestState": "state"}


@pytest.mark.parametrize(
    "value", [b'{"a":1,"a":1}', b'[[{"b":{"a":1,"\\u0061":2}}]]', b'{"a":{"b:":1,"c":2},"a":"\\":"}', b"{,}", b"NaN"]
)
async def test_large_body_with_repeated_key_or_invalid_json_is_rejected(guard, app, issuer, value):
    body, headers = build_message("acme/import", {"padding": PADDING, "value": "VALUE"})
    response = await send_http(
        guard, body=body.replace(b'"VALUE"', value), headers=headers, token=issuer.create_token()
    )
    assert response.status_and_reason == (400, "invalid_json")
    assert not app.calls


async def test_large_body_with_delimiters_in_strings_is_forwarded(guard, app, issuer):
    rows = [{'a":': "\\", "\\": {"": '":{"b":'}, "c": "\\" * index} for index in range(700)]
    assert (await send_rpc(guard, "acme/import", {"rows": rows}, token=issuer.create_token())).status == 200
    assert app.calls[0].params["rows"] == rows


async def test_large_body_is_limited_to_50_000_containers(guard, app, issuer):
    response = await send_rpc(guard, "acme/import", {"rows": [[0]] * 50_000}, token=issuer.create_token())
    assert response.status_and_reason == (413, "body_too_large")
    assert not app.calls
    await send_rpc(guard, "acme/import", {"rows": [[0, 1]] * 49_900}, token=issuer.create_token())
    assert len(app.calls[0].params["rows"]) == 49_900


async def test_large_list_request_is_forwarded_and_not_cached(guard, app, issuer):
    app.handler, token = lambda call: {"resultType": "complete", "tools": [], "ttlMs": 60_000}, issuer.create_token()
    for _ in range(2):
        response = await send_rpc(guard, "tools/list", {"cursor": PADDING}, token=token)
        assert "unsupported-request" in response.headers["cache-status"]
    assert [call.method for call in app.calls].count("tools/list") == 2


@pytest.mark.parametrize("values", [LONG_INTEGERS, [0] * 30_000], ids=["long integers", "many values"])
async def test_request_state_of_large_call_is_bound_to_its_arguments(guard, app, issuer, values):
    app.handler = lambda call: {"resultType": "complete"} if "requestState" in call.params else INPUT_REQUIRED
    call, token = {"name": "tool", "arguments": {"values": values}}, issuer.create_token()
    retry = {"requestState": (await send_rpc(guard, "tools/call", call, token=token)).result["requestState"]} | call
    response = await send_rpc(guard, "tools/call", retry | {"arguments": {"values": [*values, 1]}}, token=token)
    assert (response.error["data"]["reason"], len(app.calls)) == ("invalid_request_state", 1)
    assert (await send_rpc(guard, "tools/call", retry, id=2, token=token)).result == {"resultType": "complete"}
    assert (app.calls[-1].params["requestState"], app.calls[-1].params["arguments"]) == ("state", call["arguments"])


async def test_validated_call_with_large_meta_is_rejected(new_guard, app, issuer):
    app.handler = lambda call: {"tools": [{"name": "tool", "inputSchema": {}}]}
    guard, token = new_guard(validate_arguments=True), issuer.create_token()
    response = await send_rpc(guard, "tools/call", {"name": "tool"}, meta={"a": LONG_INTEGERS}, token=token)
    assert response.status_and_reason == (413, "body_too_large")
    assert not app.calls
    await send_rpc(guard, "tools/call", {"name": "tool"}, meta={"a": PADDING}, token=token)
    assert app.calls[-1].method == "tools/call"


async def test_name_that_normalization_expands_over_limit_is_rejected(new_guard, app, issuer):
    guard = new_guard(rules=[{"tools": ["*"]}], unmatched="deny")
    response = await send_rpc(guard, "tools/call", {"name": "\ufdfa" * 500}, legacy=True, token=issuer.create_token())
    assert response.status_and_reason == (403, "name_too_long")
    assert not app.calls


async def test_dispatcher_with_long_argument_names_is_rejected(new_guard, app, issuer):
    guard = new_guard(rules=[{"tools": ["*"]}], unmatched="deny")
    params = {"name": "call_tool", "arguments": {"name": "tool", "-" * 2000: 1}}
    response = await send_rpc(guard, "tools/call", params, token=issuer.create_token())
    assert "at most 2000 characters" in response.result["content"][0]["text"]
    assert not app.calls


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("subscriptions/listen", {"notifications": {"resourceSubscriptions": [f"a://{index}" for index in range(50)]}}),
        ("tools/call", {"name": "call_tool_bulk", "arguments": {"tool": "tool", "tool_arguments": [{}] * 50}}),
    ],
)
async def test_request_with_many_targets_yields_between_them(new_guard, app, issuer, monkeypatch, method, params):
    guard = new_guard(rules=[{"tools": ["*"], "resources": ["a://*"]}], unmatched="deny", store="memory")
    token = issuer.create_token()
    await send_rpc(guard, "ping", token=token)
    monkeypatch.setattr(time_slice, "TIME_SLICE", -1)
    request, iteration_count = asyncio.create_task(send_rpc(guard, method, params, token=token)), 0
    while app.calls[-1].method != method and not request.done():
        iteration_count += 1
        await asyncio.sleep(0)
    assert (await request).status == 200
    assert iteration_count >= 50
