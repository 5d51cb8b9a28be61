import asyncio

import pytest
from starlette.responses import JSONResponse, Response

from mcpguard.middleware import Authenticate, Authorize, Protocol
from tests.support.asgi import build_event_stream, encode_event, send_http, send_rpc

OWNER_SCHEMA = {"type": "object", "properties": {"owner": {"type": "string"}, "force": {"type": "boolean"}}}
SUCCESS_RESULT = {"content": [], "resultType": "complete"}


@pytest.fixture
def create_tool_caller(app, new_guard, issuer):
    """Provide a factory of functions that call a guarded tool whose input schema is `schema`.

    The guard has a rule with the condition `when` if one is given, and `validate_arguments` otherwise.
    """
    alice_token = issuer.create_token()

    def create_caller(schema, when=None):
        listed = {"tools": [{"name": "tool", "inputSchema": schema}]}
        app.handler = lambda call: listed if call.method == "tools/list" else SUCCESS_RESULT
        rules = {"rules": [{"tools": ["tool"], "when": when}], "unmatched": "allow"}
        guard = new_guard(**(rules if when else {"validate_arguments": True}))

        def call_tool(arguments, name="tool", token=alice_token, **options):
            return send_rpc(guard, "tools/call", {"name": name, "arguments": arguments}, token=token, **options)

        return call_tool

    return create_caller


def get_methods(app):
    return [call.method for call in app.calls]


def get_validation_message(reply, app):
    assert "tools/call" not in get_methods(app)
    assert reply.result["isError"]
    return reply.result["content"][0]["text"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
async def test_uncached_schema_is_fetched_as_the_principal(create_tool_caller, app, legacy, streams, caplog):
    call, app.streams = create_tool_caller(OWNER_SCHEMA), streams
    assert "At /force: the value is not of type" in get_validation_message(
        await call({"force": "hunter2"}, legacy=legacy), app
    )
    assert "hunter2" not in caplog.text
    assert app.calls[0].principal.subject == "alice"
    assert "mcp-name" not in app.calls[0].headers
    for _ in range(3):
        assert (await call({"force": True, "extra": 1}, legacy=legacy)).result == SUCCESS_RESULT
    assert get_methods(app) == ["tools/list"] * (1 + legacy) + ["tools/call"] * 3  # One asks for a cache hint.


async def test_notification_with_invalid_arguments_is_rejected(create_tool_caller, app):
    assert (await create_tool_caller(OWNER_SCHEMA)({"force": "yes"}, id=None)).status_and_reason == (
        400,
        "invalid_arguments",
    )
    assert "tools/call" not in get_methods(app)


async def test_schema_composition_and_local_references_are_applied(create_tool_caller, app):
    point = {"$anchor": "point", "type": "array", "prefixItems": [{"type": "integer"}], "items": False}
    either = {"oneOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}
    call = create_tool_caller(
        {"$defs": {"a/b": point}, "allOf": [{"properties": {"p": either, "q": {"$ref": "#point"}}}]}
    )
    for invalid in {"p": [1, 2]}, {"p": 1}, {"q": ["1"]}:
        assert get_validation_message(await call(invalid), app)
    assert (await call({"p": None, "q": [1]})).result == SUCCESS_RESULT


async def test_remote_schema_reference_is_not_fetched(create_tool_caller, app, issuer, tmp_path):
    issuer.documents["/schema"] = {}
    (tmp_path / "schema.json").write_text("{}")
    remote = f"{issuer.url}/schema", (tmp_path / "schema.json").as_uri()
    for schema in [{key: url} for key in ("$ref", "$schema") for url in remote]:
        assert (await create_tool_caller(schema)({})).status_and_reason == (502, "unusable_schema")
    assert "/schema" not in issuer.requests
    assert "tools/call" not in get_methods(app)


@pytest.mark.parametrize(("divisor", "valid_value", "invalid_value"), [(5, 10, 11), (0.1, 0.3, 0.35)])
async def test_multiple_of_rejects_only_other_values(create_tool_caller, app, divisor, valid_value, invalid_value):
    call = create_tool_caller({"properties": {"n": {"multipleOf": divisor}}})
    assert "multiple of" in get_validation_message(await call({"n": invalid_value}), app)
    assert (await call({"n": valid_value})).result == SUCCESS_RESULT


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {"type": 5},
        {"$ref": "#/nowhere"},
        {"allOf": [{"$ref": "#"}]},
        {"title": "x" * 2**20},
        {"patternProperties": {"(": {}}},
    ],
)
async def test_unusable_schema_returns_502(create_tool_caller, app, schema):
    assert (await create_tool_caller(schema)({})).status_and_reason == (502, "unusable_schema")
    assert "tools/call" not in get_methods(app)


async def test_schema_dialect_is_applied_or_rejected(create_tool_caller, app):
    def build_tuple_schema(draft):
        return {"$schema": f"http://json-schema.org/{draft}/schema#", "properties": {"p": {"items": [{"const": 1}]}}}

    assert (
        "dialect that is not supported"
        in (await create_tool_caller(build_tuple_schema("draft-03"))({})).error["message"]
    )
    assert get_validation_message(await create_tool_caller(build_tuple_schema("draft-07"))({"p": [2]}), app)
    assert (await create_tool_caller(build_tuple_schema("draft-07"))({"p": [1, 2]})).result == SUCCESS_RESULT


async def test_recursive_union_rejects_deep_nesting(create_tool_caller, app):
    branches = [{"properties": {"next": {"$ref": "#"}, "op": {"const": op}}} for op in "ab"]
    call = create_tool_caller({"type": "object", "anyOf": branches})

    def build_nested_value(depth, leaf):
        return {"next": build_nested_value(depth - 1, leaf), "op": "b"} if depth else leaf

    assert "nested too deeply" in get_validation_message(await call(build_nested_value(60, 5)), app)
    assert (await call(build_nested_value(10, {}))).result == SUCCESS_RESULT


@pytest.mark.parametrize("pattern", ["^(a+)+$", "^(?=a)(a+)+\\1$"])
async def test_backtracking_pattern_terminates(create_tool_caller, app, pattern):
    call = create_tool_caller({"properties": {"text": {"pattern": pattern}}})
    assert get_validation_message(await call({"text": "a" * 200 + "!"}), app)


async def test_lookahead_pattern_accepts_long_text(create_tool_caller, app):
    call = create_tool_caller({"properties": {"text": {"pattern": "^(?!x)"}}})
    assert "does not match" in get_validation_message(await call({"text": "x"}), app)
    assert (await call({"text": "a" * 400_000})).result == SUCCESS_RESULT


async def test_large_invalid_arguments_skip_error_collection(create_tool_caller, app):
    call = create_tool_caller({"properties": {"names": {"anyOf": [{"items": {"type": "string"}}, {"type": "null"}]}}})
    assert "too large to locate the error" in get_validation_message(await call({"names": [1] * 100_000}), app)
    assert (await call({"names": ["a"] * 100_000})).result == SUCCESS_RESULT


async def test_schema_cache_is_partitioned_by_principal_and_headers(create_tool_caller, app, issuer):
    call = create_tool_caller({})

    def handle_call(call):
        limit = 100 if call.principal.subject == "alice" and "x-tenant" not in call.headers else 1
        return {"tools": [{"name": "tool", "inputSchema": {"properties": {"n": {"maximum": limit}}}}], **SUCCESS_RESULT}

    app.handler = handle_call
    assert "isError" not in (await call({"n": 50})).result
    assert (await call({"n": 50}, token=issuer.create_token(sub="bob"))).result["isError"]
    assert (await call({"n": 50}, headers={"x-tenant": "small"})).result["isError"]


@pytest.mark.parametrize(
    "override",
    [{"path": "/other"}, {"query_string": b"tenant=small"}, {"meta": {"tenant": "small"}}, {"name": "other"}],
)
async def test_schema_is_not_reused_for_different_request(create_tool_caller, app, override):
    call = create_tool_caller({})
    assert (await call({"n": 50})).result == SUCCESS_RESULT
    strict = [{"name": name, "inputSchema": {"maxProperties": 0}} for name in ("tool", "other")]
    app.handler = lambda call: {"tools": strict}
    assert (await call({"n": 50}, **override)).result["isError"]


async def test_schema_is_not_shared_between_anonymous_clients(new_guard, app):
    guard = new_guard(rules=[{"tools": ["tool"], "anonymous": True}], unmatched="deny", validate_arguments=True)
    for host, schema in ("192.0.2.1", {}), ("192.0.2.2", {"required": ["n"]}):
        app.handler = lambda call, schema=schema: {"tools": [{"name": "tool", "inputSchema": schema}]}
        reply = await send_rpc(guard, "tools/call", {"name": "tool"}, client=(host, 1))
        assert ("isError" in reply.result) == bool(schema)


async def test_schema_request_omits_accept_encoding(new_guard, create_tool_caller, app, issuer):
    gzip = {"accept-encoding": "gzip"}
    await create_tool_caller(OWNER_SCHEMA)({"owner": 1}, headers=gzip, legacy=True)
    policy = new_guard(validate_arguments=True).policy
    await send_http(
        Authenticate(Protocol(Authorize(app, policy)), policy), "GET", token=issuer.create_token(), headers=gzip
    )
    assert [call.headers.get("accept-encoding") for call in app.calls] == [None] * 3


async def test_changed_schema_allows_immediately_and_rejects_after_ttl(create_tool_caller, app, clock):
    schema = {"maxProperties": 0}
    call = create_tool_caller(schema)
    assert (await call({})).result == SUCCESS_RESULT
    schema["maxProperties"] = 1
    assert (await call({"a": 1})).result == SUCCESS_RESULT
    schema["maxProperties"] = 0
    clock.shift(11)
    assert (await call({"a": 1})).result["isError"]


async def test_schema_lookup_follows_bounded_page_count(create_tool_caller, app):
    call = create_tool_caller({})

    def handle_call(call):
        page = int(call.params.get("cursor", 0))
        return {"tools": [{"name": f"tool{page}", "inputSchema": OWNER_SCHEMA}], "nextCursor": str(page + 1)}

    app.handler = handle_call
    assert get_validation_message(await call({"owner": 1}, name="tool3"), app)
    assert (await call({}, name="nowhere")).status_and_reason == (502, "subrequest_failed")
    assert "tools/call" not in get_methods(app)


async def test_unlisted_tool_returns_unknown_tool(create_tool_caller, app):
    reply = await create_tool_caller(OWNER_SCHEMA)({}, name="hidden")
    assert (reply.error["code"], reply.error["data"]["reason"]) == (-32602, "unknown_tool")
    assert get_methods(app) == ["tools/list"]


@pytest.mark.parametrize(
    ("response", "status"),
    [
        (JSONResponse({"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "No session"}}, 404), 404),
        (JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "Oops"}}), 502),
        (Response(status_code=500), 502),
        ({"tools": 5}, 502),
    ],
)
async def test_failed_tools_list_rejects_call(create_tool_caller, app, response, status):
    call = create_tool_caller(OWNER_SCHEMA)
    app.handler = lambda call: response
    assert (await call({}, legacy=True)).status_and_reason == (status, "subrequest_failed")
    assert set(get_methods(app)) == {"tools/list"}


async def test_legacy_sse_schema_lookup_survives_reload(new_guard, app, issuer):
    outbox, opened, token = asyncio.Queue(), asyncio.Event(), issuer.create_token()

    async def stream_events():
        opened.set()
        while message := await outbox.get():
            yield encode_event(message)

    def handle_call(call):
        if call.method == "tools/list":
            listed = {"tools": [{"name": "tool", "inputSchema": OWNER_SCHEMA}]}
            outbox.put_nowait({"jsonrpc": "2.0", "id": call.id, "result": listed})
        return Response(status_code=202) if call.method else build_event_stream(stream_events())

    app.handler, guard = handle_call, new_guard(validate_arguments=True)
    stream_task = asyncio.create_task(send_http(guard, "GET", token=token))
    await opened.wait()
    await guard.reload(guard.policy)
    for owner, status in (1, 400), ("ann", 202):
        params = {"name": "tool", "arguments": {"owner": owner}}
        reply = await send_rpc(guard, "tools/call", params, token=token, legacy=True, query_string=b"session_id=1")
        assert reply.status == status
    outbox.put_nowait(None)
    assert (await stream_task).messages == []


async def test_schema_lookup_timeout_returns_504(create_tool_caller, app, monkeypatch):
    monkeypatch.setattr("mcpguard.middleware.authorize.subrequest.SUBREQUEST_TIMEOUT", 0.01)
    call = create_tool_caller(OWNER_SCHEMA)
    app.handler = lambda call: asyncio.Event().wait()
    assert (await call({})).status_and_reason == (504, "subrequest_failed")


PARAM_HEADER_SCHEMA = {
    "properties": {
        "region": {"type": ["string", "null"], "x-mcp-header": "Region"},
        "options": {"properties": {"n": {"x-mcp-header": "N"}, "dry": {"x-mcp-header": "Dry"}}},
    }
}


@pytest.mark.parametrize(
    ("arguments", "headers", "is_match"),
    [
        ({"region": "eu"}, {"region": "eu"}, True),
        ({"region": "é"}, {"region": "=?base64?w6k=?="}, True),
        ({"region": None}, {"unknown": "x"}, True),
        ({"options": {"n": 42, "dry": True}}, {"n": "42.0", "dry": "true"}, True),
        ({"region": "eu"}, {"region": "us"}, False),
        ({"region": "eu"}, {"region": ["eu", "eu"]}, False),
        ({"region": "é"}, {"region": "é"}, False),
        ({"region": "eu"}, {}, False),
        ({}, {"region": "eu"}, False),
        ({"options": {"n": 42}}, {"n": "4_2"}, False),
        ({"options": {"dry": True}}, {"dry": "1"}, False),
    ],
)
async def test_param_headers_must_match_arguments(create_tool_caller, app, arguments, headers, is_match):
    reply = await create_tool_caller(PARAM_HEADER_SCHEMA)(
        arguments, headers={f"mcp-param-{name}": value for name, value in headers.items()}
    )
    assert ("tools/call" in get_methods(app)) == is_match
    assert is_match or (reply.status, reply.error["code"]) == (400, -32020)


async def test_legacy_param_headers_are_optional_but_validated(create_tool_caller, app):
    call = create_tool_caller(PARAM_HEADER_SCHEMA)
    assert (await call({"region": "eu"}, legacy=True)).result == SUCCESS_RESULT
    assert (await call({"region": "eu"}, legacy=True, headers={"mcp-param-region": "us"})).status == 400


async def test_argument_condition_enables_validation_only_for_its_tool(create_tool_caller, app):
    call = create_tool_caller(OWNER_SCHEMA, when="!has(args.force) || args.force != true")
    assert get_validation_message(await call({"force": "yes"}), app)
    assert (await call({"force": True})).status_and_reason == (403, "condition_failed")
    assert (await call({"force": False})).result == SUCCESS_RESULT
    assert (await call({"force": "yes"}, name="other")).result == SUCCESS_RESULT


@pytest.mark.parametrize(
    "arguments", [{"DryRun": False}, {"dry_run": False}, {"options": {"Force": True}}, {"OPTIONS": {"force": True}}]
)
async def test_argument_condition_rejects_lookalike_key(create_tool_caller, app, arguments):
    call = create_tool_caller({}, when="!has(args.dryRun) && (!has(args.options) || !('force' in args.options))")
    assert (await call(arguments)).status_and_reason == (400, "ambiguous_argument")
    assert not app.calls


async def test_argument_condition_rejects_undeclared_property(create_tool_caller, app):
    target = {"anyOf": [{"$ref": "#/$defs/owned"}, {"type": "null"}]}
    labels = {"type": "object", "properties": {}, "additionalProperties": {"type": "string"}}
    schema = {"$defs": {"owned": OWNER_SCHEMA}, "properties": {"targets": {"items": target}, "labels": labels}}
    call = create_tool_caller(schema, when="args.targets.all(t, t.owner == claims.sub) && !has(args.labels.admin)")
    valid = {"targets": [{"owner": "alice"}], "labels": {"any": "thing"}}
    assert "no property 'user'" in get_validation_message(await call(valid | {"user": "bob"}), app)
    assert "no property 'as'" in get_validation_message(
        await call(valid | {"targets": [{"owner": "alice", "as": "bob"}]}), app
    )
    assert (await call(valid)).result == SUCCESS_RESULT


async def test_argument_condition_rejects_json_encoded_string(create_tool_caller, app):
    schema = {"properties": {"to": {"type": ["string", "array", "null"]}, "text": {"type": "string"}}}
    call = create_tool_caller(schema, when="type(args.to) == string && args.text != ''")
    assert "JSON inside a string" in get_validation_message(await call({"to": '["a", "b"]', "text": "hi"}), app)
    assert "JSON inside a string" in get_validation_message(await call({"to": "null", "text": "hi"}), app)
    call_with_key_condition = create_tool_caller(schema, when="'to' in args")
    assert "JSON inside a string" in get_validation_message(await call_with_key_condition({"to": "[]"}), app)
    assert (await call({"to": "[a]", "text": "[1]"})).result == SUCCESS_RESULT


@pytest.mark.parametrize(
    ("when", "limit"),
    [
        ("size(args.ids) > 0", 10_000),
        ("args.ids.all(id, id > 0)", 1000),
        ("args.ids.all(id, args.ids.exists(other, other == id))", 200),
    ],
)
async def test_argument_condition_limits_value_count(create_tool_caller, app, when, limit):
    call = create_tool_caller({}, when=when)
    assert (await call({"ids": [1] * limit})).status_and_reason == (403, "condition_failed")
    assert (await call({"ids": [1] * (limit - 10), "unread": [1] * limit})).result == SUCCESS_RESULT


@pytest.mark.parametrize("wrap", [str, lambda text: {text: 1}], ids=["value", "key"])
async def test_argument_condition_counts_long_text_as_multiple_values(create_tool_caller, app, wrap):
    call = create_tool_caller({}, when="args.lines.all(line, size(line) > 0)")
    assert (await call({"lines": [wrap("a" * 10_000)] * 100})).status_and_reason == (403, "condition_failed")
    assert (await call({"lines": [wrap("a" * 100)] * 100})).result == SUCCESS_RESULT


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("property_schema", "text", "is_decoded"),
    [
        # The app coerces the decoded value, and its parser accepts more than strict JSON.
        ({"anyOf": [TEXT, {"type": "array", "items": {"type": "integer"}}]}, '["1"]', True),
        ({"oneOf": [TEXT, {"$ref": "#/$defs/list"}]}, '["\\ud800"]', True),
        ({"type": ["string", "object"]}, ' {"a": NaN}', True),
        pytest.param({}, "[" * 400 + "]" * 400, True, id="deep"),
        pytest.param(True, "[" * 40_000 + "]" * 40_000, True, id="too deep to read"),
        ({"anyOf": [TEXT, {"$ref": "#/$defs/list"}]}, '{"a": 1}', False),
        ({"allOf": [{"$ref": "#/$defs/text"}, {"minLength": 1}]}, "[1]", False),
        (TEXT | {"anyOf": [{"minLength": 1}, {"format": "uri"}]}, "null", False),
        ({}, "nullable", False),
        ({"enum": ["null", "zero"]}, "null", False),
        ({"enum": ["null", None]}, "null", True),
        ({"anyOf": [{"const": "[]"}, {"const": {}}]}, "[]", False),
    ],
)
async def test_json_encoded_string_is_rejected_if_decoded_type_is_allowed(
    create_tool_caller, app, property_schema, text, is_decoded
):
    schema = {"$defs": {"text": TEXT, "list": {"type": "array", "items": TEXT}}, "properties": {"to": property_schema}}
    reply = await create_tool_caller(schema, when="args.to != ''")({"to": text})
    assert (
        "JSON inside a string" in get_validation_message(reply, app) if is_decoded else reply.result == SUCCESS_RESULT
    )


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TO_TEXT = {"properties": {"to": TEXT}}
TO_SHORT = {"properties": {"to": {"maxLength": 99}}}
TEXT_OR_LIST = {"type": ["string", "array"]}
REF_WITH_SIBLING = {"definitions": {"a": TEXT_OR_LIST}, "properties": {"to": TEXT | {"$ref": "#/definitions/a"}}}


@pytest.mark.parametrize(
    ("schema", "is_decoded"),
    [
        (TO_TEXT | {"if": {"required": ["cc"]}, "then": TO_SHORT}, False),
        (TO_TEXT | {"anyOf": [TO_SHORT, {"required": ["cc"]}]}, False),
        ({"allOf": [TO_TEXT, TO_SHORT]}, False),
        ({"anyOf": [TO_TEXT, {"additionalProperties": False}]}, False),
        ({"patternProperties": {"^t": TEXT}, "additionalProperties": False}, False),
        ({"unevaluatedProperties": TEXT}, False),
        (REF_WITH_SIBLING, False),
        (REF_WITH_SIBLING | DRAFT_7, True),
        ({"unevaluatedProperties": TEXT} | DRAFT_7, True),
        ({"anyOf": [TO_TEXT, {"required": ["to"]}]}, True),
        ({"if": TO_TEXT, "then": {"required": ["to"]}}, True),
        ({"not": {"properties": {"to": {"type": "integer"}}}}, True),
        ({"properties": {"to": True}, "additionalProperties": TEXT}, True),
        ({"patternProperties": {"^t": TEXT_OR_LIST}, "additionalProperties": TEXT}, True),
        ({"allOf": [TO_SHORT], "unevaluatedProperties": TEXT}, True),
    ],
)
async def test_json_encoded_string_check_uses_entire_schema(create_tool_caller, app, schema, is_decoded):
    reply = await create_tool_caller(schema, when="args.to != ''")({"to": '["a"]'})
    assert (
        "JSON inside a string" in get_validation_message(reply, app) if is_decoded else reply.result == SUCCESS_RESULT
    )


INTEGER_TOOL_LIST = {
    "tools": [{"name": "read", "inputSchema": {"properties": {"n": {"type": "integer"}}}}, {"name": "secret"}]
}


@pytest.fixture
def call_with_n(new_guard, app, issuer):
    guard = new_guard(validate_arguments=True)
    app.handler = lambda call: INTEGER_TOOL_LIST
    return lambda n, **options: send_rpc(
        guard, "tools/call", {"name": "read", "arguments": {"n": n}}, token=issuer.create_token(), **options
    )


async def test_tools_list_with_result_and_error_rejects_call(call_with_n, app):
    app.handler = lambda call: JSONResponse(
        {"jsonrpc": "2.0", "id": call.id, "result": INTEGER_TOOL_LIST, "error": {"code": 1}}
    )
    assert (await call_with_n(1)).status_and_reason == (502, "subrequest_failed")
    assert [call.method for call in app.calls] == ["tools/list"]


async def test_unknown_session_is_reported_before_schema_lookup(call_with_n, app, caplog):
    assert (await call_with_n(1, legacy=True, headers={"mcp-session-id": "made-up"})).status_and_reason == (
        404,
        "unknown_session",
    )
    assert "subrequest_failed" not in caplog.text and not app.calls


async def test_validation_message_is_truncated(call_with_n, app):
    schema = {"properties": {"n": {"additionalProperties": {"type": "integer"}}}}
    app.handler = lambda call: {"tools": [{"name": "read", "inputSchema": schema}]}
    assert len((await call_with_n({"k" * 5000: "one"})).result["content"][0]["text"]) < 600


async def test_stateless_validation_error_is_in_band_despite_session_query(call_with_n, app):
    assert (await call_with_n("one", query_string=b"sessionId=1")).result["isError"]
    assert [call.method for call in app.calls] == ["tools/list"]


async def test_param_header_with_different_number_is_rejected(call_with_n, app):
    schema = {"properties": {"n": {"type": "integer", "x-mcp-header": "N"}}}
    app.handler = lambda call: {"tools": [{"name": "read", "inputSchema": schema}]}
    assert (await call_with_n(1, headers={"mcp-param-n": "2"})).status_and_reason == (400, "header_mismatch")
    assert [call.method for call in app.calls] == ["tools/list"]
