import asyncio
import base64
import gzip
import json

import pytest

from mcpguard.middleware import Protocol
from mcpguard.wire.headers import encode_header_value
from tests.support.asgi import CAPABILITIES_KEY, VERSION, VERSION_KEY, build_message, send_http, send_rpc

POST = {"type": "http", "method": "POST", "path": "/mcp", "headers": [(b"content-type", b"application/json")]}


@pytest.fixture
def protocol(app):
    return Protocol(app)


def encode_name(name):
    return f"=?base64?{base64.b64encode(name.encode()).decode()}?="


@pytest.mark.parametrize(
    "headers",
    [
        {"mcp-protocol-version": None},
        {"mcp-protocol-version": "2025-11-25"},
        {"mcp-protocol-version": [VERSION, VERSION]},
        {"mcp-method": None},
        {"mcp-method": "tools/list"},
        {"mcp-method": "Tools/Call"},
        {"mcp-method": encode_name("tools/call")},
        {"mcp-method": ["tools/call", "tools/call"]},
        {"mcp-name": None},
        {"mcp-name": "read"},
        {"mcp-name": ["erase", "erase"]},
        {"mcp-name": encode_name("read")},
        {"mcp-name": "=?base64?ZXJhc2U?="},
        {"mcp-name": "=?base64?ZXJhc2V=?="},
        {"mcp-name": "=?BASE64?ZXJhc2U=?="},
        {"mcp-name": "=?base64?/w==?="},
    ],
)
async def test_headers_that_differ_from_body_are_rejected(protocol, app, headers):
    reply = await send_rpc(protocol, "tools/call", {"name": "erase"}, id="mine", headers=headers)
    assert (reply.status_and_reason, reply.error["code"]) == ((400, "header_mismatch"), -32020)
    assert reply.messages[0]["id"] == "mine"
    assert not app.calls


@pytest.mark.parametrize(
    "indicator",
    [
        {"meta": {VERSION_KEY: VERSION}},
        {"headers": {"mcp-protocol-version": VERSION}},
        {"headers": {"mcp-protocol-version": "2099-01-01"}},
        {"headers": {"mcp-protocol-version": ["2025-11-25", VERSION]}},
    ],
)
async def test_any_stateless_indicator_enables_header_validation(protocol, app, indicator):
    assert (await send_rpc(protocol, "tools/list", legacy=True, **indicator)).status_and_reason == (
        400,
        "invalid_params",
    )
    assert not app.calls


async def test_repeated_header_does_not_match_value_with_newline(protocol, app):
    assert (await send_rpc(protocol, "a\nb", headers={"mcp-method": ["a", "b"]})).status_and_reason == (
        400,
        "header_mismatch",
    )
    assert not app.calls


@pytest.mark.parametrize("name", ["plain", "世界", " padded ", "a\nb", "=?base64?literal?="])
async def test_name_header_accepts_base64(protocol, name):
    assert (
        await send_rpc(protocol, "tools/call", {"name": name}, headers={"mcp-name": encode_name(name)})
    ).status == 200


@pytest.mark.parametrize(("name", "header"), [("é", "é"), ("a\nb", ["a", "b"]), ("a\x7f", "a\x7f")])
async def test_name_header_requires_base64_for_non_ascii(protocol, app, name, header):
    assert (await send_rpc(protocol, "tools/call", {"name": name}, headers={"mcp-name": header})).status == 400
    assert not app.calls


@pytest.mark.parametrize(
    "meta", [{VERSION_KEY: None}, {VERSION_KEY: 7}, {CAPABILITIES_KEY: None}, {CAPABILITIES_KEY: []}]
)
async def test_stateless_request_requires_meta(protocol, app, meta):
    reply = await send_rpc(protocol, "tools/list", meta=meta)
    assert (reply.status, reply.error["code"]) == (400, -32602)
    assert not app.calls


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "invalid_json"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping"} {}', "invalid_json"),
        (b'\xef\xbb\xbf{"jsonrpc":"2.0","id":1,"method":"ping"}', "invalid_json"),
        ('{"jsonrpc":"2.0","id":1,"method":"ping"}'.encode("utf-16"), "invalid_json"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","\\u006dethod":"tools/call"}', "invalid_json"),
        (b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"arguments":{"a":1,"a":2}}}', "invalid_json"),
        (b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"a":NaN}}', "invalid_json"),
        (b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"a":%b}}' % (b"[" * 300 + b"]" * 300), "invalid_json"),
        (b'[{"jsonrpc":"2.0","id":1,"method":"ping"}]', "invalid_message"),
        (b'{"id":1,"method":"ping"}', "invalid_message"),
        (b'{"jsonrpc":"2.0","id":1}', "invalid_message"),
        (b'{"jsonrpc":"2.0","id":1,"method":["ping"]}', "invalid_message"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","result":{}}', "invalid_message"),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', "invalid_message"),
        (b'{"jsonrpc":"2.0","id":true,"method":"ping"}', "invalid_message"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["erase"]}', "invalid_params"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":["erase"]}}', "invalid_params"),
        (b'{"jsonrpc":"2.0","id":1,"method":"subscriptions/listen"}', "invalid_params"),
        (b'{"jsonrpc":"2.0","id":1,"result":{},"Method":"tools/call"}', "ambiguous_key"),
        ('{"jsonrpc":"2.0","id":1,"method":"ping","paramſ":{}}'.encode(), "ambiguous_key"),  # noqa: RUF001
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","NAME":"b"}}', "ambiguous_key"),
        (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","request_state":""}}', "ambiguous_key"),
        (
            b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"_meta":{"%b":""}}}' % VERSION_KEY.upper().encode(),
            "ambiguous_key",
        ),
    ],
)
async def test_ambiguous_body_is_rejected(protocol, app, body, reason):
    reply = await send_http(protocol, body=body)
    assert reply.status_and_reason == (400, reason)
    assert reply.error["code"] in (-32700, -32600, -32602)
    assert not app.calls


async def test_parse_error_does_not_log_body(protocol, caplog):
    await send_http(protocol, body=b'{"hunter2":1,"hunter2":2}')
    assert "invalid_json" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"headers": {"content-encoding": "gzip"}, "body": gzip.compress(b"{}")}, (415, "encoded_body")),
        ({"headers": {"content-type": "application/json; charset=utf-7"}}, (415, "unsupported_content_type")),
        ({"headers": {"content-type": "application/x-www-form-urlencoded"}}, (415, "unsupported_content_type")),
        ({"headers": {"content-type": None}}, (415, "unsupported_content_type")),
        ({"method": "PUT"}, (405, "method_not_allowed")),
        ({"method": "GET"}, (400, "unexpected_body")),
        ({"method": "DELETE"}, (400, "unexpected_body")),
    ],
)
async def test_unsupported_transport_is_rejected(protocol, app, options, expected_error):
    reply = await send_http(protocol, **{"body": build_message("ping", legacy=True)[0]} | options)
    assert reply.status_and_reason == expected_error
    assert not -32768 <= reply.error["code"] <= -32000 or reply.error["code"] == -32600
    assert not app.calls


async def test_websocket_with_token_is_rejected(guard, app, issuer):
    sent = asyncio.Queue()
    headers = [(b"authorization", f"Bearer {issuer.create_token()}".encode())]
    await guard({"type": "websocket", "path": "/mcp", "headers": headers}, None, sent.put)
    assert sent.get_nowait()["type"] == "websocket.close"
    assert not app.calls


async def test_body_over_max_body_is_rejected(new_guard, app, issuer):
    guard, token = new_guard(max_body="2KB"), issuer.create_token()
    declared = await send_http(guard, token=token, headers={"content-length": "2001"})
    assert declared.status_and_reason == (413, "body_too_large")
    assert not declared.body_was_read
    assert (await send_http(guard, token=token, body=b" " * 2001)).status == 413
    assert (await send_http(guard, token=token, body=[b" " * 1000] * 100)).status == 413
    assert not app.calls
    assert (await send_http(guard, token=token, body=build_message("ping", legacy=True)[0].ljust(2000))).status == 200


async def test_endless_body_is_not_read_past_limit(protocol):
    chunks, sent = [b" " * 2**20] * 10, asyncio.Queue()

    async def receive():
        return {"type": "http.request", "body": chunks.pop(), "more_body": True}

    await protocol(POST, receive, sent.put)
    assert (sent.get_nowait()["status"], len(chunks)) == (413, 5)


async def test_anonymous_body_has_lower_limit(new_guard, app, issuer):
    guard = new_guard(rules=[{"tools": ["a"], "anonymous": True}], unmatched="deny")
    body = build_message("ping", legacy=True)[0].ljust(64 * 1024)
    assert (await send_http(guard, body=body + b" ")).status_and_reason == (401, "missing_token")
    assert not app.calls
    assert (await send_http(guard, body=body)).status == 200
    assert (await send_http(guard, body=body + b" ", token=issuer.create_token())).status == 200


async def test_stalled_or_aborted_body_does_not_reach_app(protocol, app, monkeypatch):
    monkeypatch.setattr("mcpguard.asgi.body.BODY_TIMEOUT", 0.05)
    start = {"type": "http.request", "body": build_message("ping", legacy=True)[0], "more_body": True}
    for messages, statuses in ([start], [408]), ([start, {"type": "http.disconnect"}], []):
        received, sent = asyncio.Queue(), asyncio.Queue()
        for message in messages:
            received.put_nowait(message)
        await protocol(POST, received.get, sent.put)
        assert ([] if sent.empty() else [sent.get_nowait()["status"]]) == statuses
    assert not app.calls


async def test_app_receives_original_body(protocol, app):
    body, headers = build_message("tools/call", {"name": "a", "arguments": {"Name": 1, "name": 2}})
    headers |= {"content-type": "Application/JSON;charset=UTF-8", "mcp-param-zone": "north"}
    await send_http(protocol, body=[body[:9], b"", body[9:]], headers=headers)
    assert (app.calls[0].body, app.calls[0].headers["mcp-param-zone"]) == (body, "north")


@pytest.mark.parametrize("mismatched_headers", [{"mcp-method": "tools/list"}, {"mcp-name": "read"}])
async def test_legacy_request_loses_unvalidated_headers(protocol, app, mismatched_headers):
    await send_rpc(protocol, "tools/call", {"name": "erase"}, legacy=True, headers=mismatched_headers)
    assert app.calls[0].params == {"name": "erase"}
    assert not mismatched_headers.keys() & set(app.calls[0].headers)


async def test_posted_response_is_accepted_only_in_legacy_era(protocol, app):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {}}).encode()
    assert (await send_http(protocol, body=body, headers={"mcp-protocol-version": VERSION})).status == 400
    assert not app.calls
    assert (await send_http(protocol, body=body)).status == 200


async def test_notification_headers_are_optional_but_validated(protocol):
    options = {"id": None, "meta": {VERSION_KEY: None, CAPABILITIES_KEY: None}}
    assert (await send_rpc(protocol, "notifications/cancelled", headers={"mcp-method": None}, **options)).status == 200
    assert (
        await send_rpc(protocol, "notifications/cancelled", headers={"mcp-method": "ping"}, **options)
    ).status == 400


async def test_custom_method_allows_any_parameter_names(protocol):
    assert (await send_rpc(protocol, "acme/search", {"Name": "a", "task_id": 1})).status == 200


async def test_removed_method_is_rejected_in_stateless_era(protocol, app):
    reply = await send_rpc(protocol, "resources/subscribe")
    assert (reply.status_and_reason, reply.error["code"]) == ((404, "removed_method"), -32601)
    assert not app.calls


@pytest.mark.parametrize(
    ("method", "params"),
    [
        *(("tools/call", {key: {}}) for key in ("URI", "Arguments", "Ref", "Notifications", "InputResponses")),
        *(("tools/call", {key: "x"}) for key in ("TaskId", "task_id", "request_state")),
        ("tools/call", {"_meta": {"io.modelcontextprotocol/Related-Task": {"taskId": "1"}}}),
        ("acme/custom", {"_META": {}}),
    ],
)
async def test_variant_of_known_key_is_rejected(guard, app, issuer, method, params):
    reply = await send_rpc(guard, method, {"name": "add"} | params, token=issuer.create_token(), legacy=True)
    assert reply.status_and_reason == (400, "ambiguous_key") and not app.calls


def test_header_value_with_outer_space_is_base64_encoded():
    assert encode_header_value("alice ") == b"=?base64?YWxpY2Ug?="


PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("content-type", "application/json; charset = 'UTF-8'; version=1;", ["application/json"]),
        ("content-type", "application/json; charset=ISO-8859-1", ["application/json"]),
        ("content-type", "application/json, application/json", ["application/json"]),
        ("content-type", ["application/json", "application/json"], ["application/json"]),
        ("content-encoding", "", []),
        ("content-encoding", "Identity", []),
        ("content-encoding", "UTF-8", []),
        ("mcp-protocol-version", ["2025-11-25", "2025-11-25"], ["2025-11-25"]),
    ],
)
async def test_unambiguous_header_is_normalized(protocol, app, name, value, expected):
    assert (await send_http(protocol, body=json.dumps(PING).encode(), headers={name: value})).status == 200
    assert app.calls[0].headers.getlist(name) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (json.dumps(PING | {"result": None, "error": None}), PING),
        (json.dumps(INITIALIZED | {"id": None}), INITIALIZED),
        ('{"jsonrpc":"2.0","id":1,"method":null,"result":{}}', {"jsonrpc": "2.0", "id": 1, "result": {}}),
        ('{"jsonrpc":"2.0","id":1,"id":1,"method":"ping","params":{"a":0.5,"a":0.5}}', PING | {"params": {"a": 0.5}}),
    ],
)
async def test_redundant_members_are_removed(protocol, app, body, expected):
    assert (await send_http(protocol, body=body.encode(), headers={"content-length": str(len(body))})).status == 200
    [call] = app.calls
    assert call.body == json.dumps(expected, separators=(",", ":")).encode()
    assert call.headers["content-length"] == str(len(call.body))


async def test_repeated_key_with_equal_value_of_other_type_is_rejected(protocol, app):
    body = b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"a":1,"a":true}}'
    assert (await send_http(protocol, body=body)).status_and_reason == (400, "invalid_json")
    assert not app.calls


async def test_empty_object_in_delete_is_discarded(protocol, app):
    assert (await send_http(protocol, "DELETE", body=b"{}", headers={"content-length": "2"})).status == 200
    assert (app.calls[0].body, app.calls[0].headers.get("content-length")) == (b"", None)


@pytest.mark.parametrize(
    ("body", "expected"),
    [(b"{", {}), (b'{"id":null}', {}), (b'{"id":7}', {"id": 7}), (b'{"id":"a","b":1,"b":2}', {"id": "a"})],
)
async def test_error_has_request_id_or_none_at_all(protocol, body, expected):
    [message] = (await send_http(protocol, body=body)).messages
    assert message == {"jsonrpc": "2.0", "error": message["error"]} | expected


@pytest.mark.parametrize("item", [[], "", 0, "\\", {"a": '"'}])
async def test_body_with_too_many_values_is_rejected(protocol, app, item):
    response = await send_rpc(protocol, "acme/import", {"rows": [item] * 150_000})
    assert (response.status_and_reason, response.messages[0]["id"]) == ((413, "body_too_large"), 1)
    assert not app.calls


@pytest.mark.parametrize("value", [[0] * 149_000, '{"a":[1,"\\"]},' * 150_000], ids=["array", "JSON in a string"])
async def test_body_within_value_limit_is_forwarded(protocol, app, value):
    assert (await send_rpc(protocol, "acme/import", {"value": value})).status == 200
    assert app.calls[0].params["value"] == value


async def test_value_limit_grows_with_max_body(new_guard, issuer):
    response = await send_rpc(new_guard(max_body="8MiB"), "a/b", {"rows": [0] * 250_000}, token=issuer.create_token())
    assert response.status == 200


async def test_meta_with_too_many_keys_is_rejected(protocol, app):
    response = await send_rpc(protocol, "tools/list", meta=dict.fromkeys(map(str, range(1000)), 1))
    assert response.status_and_reason == (400, "invalid_params")
    assert not app.calls


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"content-length": "45"}, {"id": 1}),
        ({"content-length": "5000"}, {}),
        ({"expect": "100-continue"}, {}),
        ({}, {}),
    ],
)
async def test_unauthenticated_request_gets_id_only_from_small_body(guard, app, headers, expected):
    response = await send_http(guard, body=json.dumps(PING).encode(), headers=headers)
    assert (response.status, response.body_was_read) == (401, bool(expected))
    assert response.messages == [{"jsonrpc": "2.0", "error": response.error} | expected]
    assert not app.calls
