import gzip
import json

import pytest
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, Response

from mcpguard import Guard
from mcpguard.middleware import Authenticate, Authorize, Protocol
from tests.support.asgi import build_event_stream, build_notification, encode_event, send_http, send_rpc
from tests.support.issuer import RESOURCE

RULES = [
    {"tools": ["read"]},
    {"tools": ["status"], "anonymous": True},
    {"tools": ["secret"], "scopes": ["admin"]},
    {"tools": ["step_up"], "scopes": ["admin"], "visible": True},
    {"tools": ["bobs"], "when": "claims.sub == 'bob'", "visible": True},
    {"tools": ["own"], "when": "args.owner == claims.sub"},
    {"prompts": ["open"], "resources": ["docs://*", "file:///public/*"]},
    {"resources": ["docs://secret/*"], "scopes": ["admin"]},
    {"resources": ["users://*"], "when": "name == 'users://' + claims.sub"},
]
TOOLS = {"tools": [{"name": name} for name in ("read", "status", "secret", "step_up", "bobs", "own", "unnamed")]}
ALICE_TOOL_NAMES = ["read", "status", "step_up", "own"]
LIST_RESPONSE = {"jsonrpc": "2.0", "id": 7, "result": TOOLS}


@pytest.fixture
def guard(new_guard, app):
    app.handler = lambda call: TOOLS
    return new_guard(rules=RULES, unmatched="deny")


def get_tool_names(reply):
    return [tool["name"] for tool in reply.result["tools"]]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
async def test_tools_list_contains_allowed_and_visible_tools(guard, app, issuer, streams, legacy):
    app.streams = streams
    for token, expected in [
        (issuer.create_token(), ALICE_TOOL_NAMES),
        (issuer.create_token(scope="admin"), ["read", "status", "secret", "step_up", "own"]),
        (issuer.create_token(sub="bob"), ["read", "status", "step_up", "bobs", "own"]),
        (None, ["status", "step_up", "bobs"]),
    ]:
        assert get_tool_names(await send_rpc(guard, "tools/list", token=token, legacy=legacy)) == expected


@pytest.mark.parametrize(
    ("method", "member", "key", "listed", "hidden"),
    [
        ("prompts/list", "prompts", "name", ["open"], ["other", 5]),
        (
            "resources/list",
            "resources",
            "uri",
            ["docs://a", "users://alice"],
            ["docs://SECRET/a", "users://bob", "docs://../a", "users://bob/\ufffc", "users://bob/%EF%BF%BC"],
        ),
        (
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
            ["docs://{page}", "file:///{+path}", "users://{id}{?fields}"],
            ["docs://secret/{page}", "file:///etc/{name}", "db://{table}"],
        ),
    ],
)
async def test_prompt_resource_and_template_lists_are_filtered(guard, app, issuer, method, member, key, listed, hidden):
    app.handler = lambda call: {member: [{key: name} for name in hidden + listed] + [{}, "text"], "nextCursor": "2"}
    result = (await send_rpc(guard, method, token=issuer.create_token())).result
    assert result == {member: [{key: name} for name in listed], "nextCursor": "2"}


async def test_cached_list_is_filtered_per_principal(guard, app, issuer):
    app.handler = lambda call: TOOLS | {"ttlMs": 60_000, "cacheScope": "public"}
    for subject in "alice", "bob", "alice":
        reply = await send_rpc(guard, "tools/list", token=issuer.create_token(sub=subject), id=subject)
        assert ("bobs" in get_tool_names(reply)) == (subject == "bob")
        assert reply.messages[0]["id"] == subject
        assert reply.result["cacheScope"] == "private"
        assert 0 < reply.result["ttlMs"] <= 60_000
    assert len(app.calls) == 1


async def test_filtered_result_is_not_reused_for_other_scopes(new_guard, app, issuer):
    app.handler = lambda call: TOOLS | {"ttlMs": 60_000}
    guard = new_guard(rules=[{"tools": ["secret"], "scopes": ["admin"]}], unmatched="deny")
    assert get_tool_names(await send_rpc(guard, "tools/list", token=issuer.create_token(scope="admin"))) == ["secret"]
    assert get_tool_names(await send_rpc(guard, "tools/list", token=issuer.create_token())) == []


async def test_list_in_read_response_is_not_reused_for_other_principals(guard, app, issuer):
    app.handler = lambda call: TOOLS | {"ttlMs": 60_000}
    for subject in "bob", "alice":
        reply = await send_rpc(guard, "resources/read", {"uri": "docs://a"}, token=issuer.create_token(sub=subject))
        assert ("bobs" in get_tool_names(reply)) == (subject == "bob")


async def test_list_too_large_to_cache_is_filtered(new_guard, app, issuer, monkeypatch):
    monkeypatch.setattr("mcpguard.middleware.authorize.response_filters.MAX_CACHE_BYTES", 100)
    app.handler = lambda call: TOOLS | {"ttlMs": 60_000}
    assert (
        get_tool_names(
            await send_rpc(new_guard(rules=RULES, unmatched="deny"), "tools/list", token=issuer.create_token())
        )
        == ALICE_TOOL_NAMES
    )


@pytest.mark.parametrize(
    ("rule", "unmatched", "has_token"),
    [
        ({"methods": ["tools/call"], "scopes": ["admin"]}, "allow", True),
        ({"prompts": ["open"]}, "deny", True),
        ({"prompts": ["open"], "anonymous": True}, "allow", False),
    ],
)
async def test_tools_are_hidden_by_policy_without_tool_rules(new_guard, app, issuer, rule, unmatched, has_token):
    app.handler = lambda call: TOOLS
    guard = new_guard(rules=[rule], unmatched=unmatched)
    assert get_tool_names(await send_rpc(guard, "tools/list", token=issuer.create_token() if has_token else None)) == []


async def test_dry_run_rule_lists_no_tools_or_templates(new_guard, app, issuer):
    app.handler = lambda call: TOOLS | {"resourceTemplates": [{"uriTemplate": "docs://{page}"}]}
    dry_run_rule = {"tools": ["*"], "resources": ["docs://a"], "visible": True, "enforce": False}
    guard = new_guard(rules=[{"tools": ["*"], "scopes": ["admin"]}, dry_run_rule], unmatched="deny")
    assert get_tool_names(await send_rpc(guard, "tools/list", token=issuer.create_token())) == []
    assert (await send_rpc(guard, "resources/templates/list", token=issuer.create_token())).result[
        "resourceTemplates"
    ] == []


async def test_filterable_list_is_private_even_if_unchanged(new_guard, app, issuer):
    app.handler = lambda call: {call.method.partition("/")[0]: [{"name": "a"}], "cacheScope": "public"}
    guard = new_guard(rules=[{"tools": ["b"], "scopes": ["b"]}], unmatched="allow")
    assert (await send_rpc(guard, "tools/list", {"cursor": "2"}, token=issuer.create_token())).result[
        "cacheScope"
    ] == "private"
    assert (await send_rpc(guard, "prompts/list", token=issuer.create_token())).result["cacheScope"] == "public"


@pytest.mark.parametrize(
    ("rules", "scope"),
    [
        ([{"resources": ["docs://*"], "scopes": ["admin"]}], "private"),
        ([{"resources": ["docs://*"], "when": "claims.sub == 'alice'"}], "private"),
        ([{"resources": ["docs://*"]}, {"tools": ["status"], "anonymous": True}], "private"),
        ([{"resources": ["docs://*"]}], "public"),
        ([{"resources": ["docs://*"], "anonymous": True}], "public"),
    ],
)
async def test_resource_is_private_if_access_varies_by_principal(new_guard, app, issuer, rules, scope):
    guard, uri = new_guard(rules=rules, unmatched="deny"), "docs://a"
    app.handler = lambda call: {"contents": [], "cacheScope": "public"}
    reply = await send_rpc(guard, "resources/read", {"uri": uri}, token=issuer.create_token(scope="admin"))
    assert reply.result["cacheScope"] == scope


async def test_restricted_resource_is_private_despite_identical_public_result(guard, app, issuer):
    app.handler = lambda call: {"contents": [], "cacheScope": "public", "ttlMs": 60_000}
    token = issuer.create_token(scope="admin")
    assert (await send_rpc(guard, "prompts/list", token=token)).result["cacheScope"] == "public"
    assert (await send_rpc(guard, "resources/read", {"uri": "docs://secret/a"}, token=token)).result[
        "cacheScope"
    ] == "private"


@pytest.mark.parametrize(("member", "key"), [("prompts", "name"), ("resources", "uri")])
async def test_prompts_and_resources_on_legacy_stream_are_filtered(guard, app, issuer, member, key):
    app.handler = lambda call: build_event_stream(
        [encode_event(LIST_RESPONSE | {"result": {member: [{key: "db://hidden"}]}})]
    )
    # The stack omits other middleware, whose interceptors could cause the event to be parsed anyway.
    stack = Authenticate(Protocol(Authorize(app, guard.policy)), guard.policy)
    reply = await send_rpc(stack, "ping", token=issuer.create_token(), legacy=True, headers={"mcp-session-id": "one"})
    assert reply.result[member] == []


@pytest.mark.parametrize("headers", [{}, {"last-event-id": "3"}], ids=["standalone", "resumed"])
async def test_list_on_legacy_stream_is_detected_by_structure(guard, app, issuer, headers):
    data = b"event: endpoint\r\ndata: /messages\r\n\r\nid: 4\r\n" + encode_event(LIST_RESPONSE)
    app.handler = lambda call: build_event_stream([data[start : start + 9] for start in range(0, len(data), 9)])
    reply = await send_http(guard, "GET", token=issuer.create_token(), headers=headers)
    assert get_tool_names(reply) == ALICE_TOOL_NAMES
    assert b"data: /messages" in reply.body
    assert b"id: 4" in reply.body


@pytest.mark.parametrize("streams", [False, True])
async def test_list_in_response_to_other_session_request_is_filtered(guard, app, issuer, streams):
    app.headers, app.streams, token = {"mcp-session-id": "one"}, streams, issuer.create_token()
    session = (await send_rpc(guard, "initialize", token=token, legacy=True)).headers["mcp-session-id"]
    assert (
        get_tool_names(await send_rpc(guard, "ping", token=token, legacy=True, headers={"mcp-session-id": session}))
        == ALICE_TOOL_NAMES
    )


async def test_list_request_disables_compression(app, issuer):
    app.handler = lambda call: TOOLS
    guard = Guard(GZipMiddleware(app, 1), resource=RESOURCE, issuer=issuer.url, rules=RULES, unmatched="deny")
    reply = await send_rpc(
        guard, "tools/list", token=issuer.create_token(), legacy=True, headers={"accept-encoding": "gzip"}
    )
    assert get_tool_names(reply) == ALICE_TOOL_NAMES


def build_gzip_response(body, media_type):
    return Response(gzip.compress(body), headers={"content-encoding": "gzip"}, media_type=media_type)


@pytest.mark.parametrize(
    "response",
    [
        build_gzip_response(json.dumps(LIST_RESPONSE).encode(), "application/json"),
        build_gzip_response(encode_event(LIST_RESPONSE), "text/event-stream"),
        PlainTextResponse(json.dumps(LIST_RESPONSE)),
        JSONResponse([LIST_RESPONSE]),
        {"tools": {"secret": {}}},
    ],
)
async def test_unfilterable_list_is_blocked(guard, app, issuer, response):
    app.handler = lambda call: response
    reply = await send_rpc(guard, "tools/list", token=issuer.create_token())
    assert reply.status_and_reason == (502, "unreadable_answer")
    assert b"secret" not in reply.body


async def test_unreadable_stream_is_blocked(guard, app, issuer):
    for media_type in "text/event-stream", "application/json":
        app.handler = lambda call, media_type=media_type: build_gzip_response(encode_event(LIST_RESPONSE), media_type)
        assert (await send_http(guard, "GET", token=issuer.create_token())).status_and_reason == (
            502,
            "unreadable_answer",
        )
        assert (await send_rpc(guard, "subscriptions/listen", token=issuer.create_token())).status_and_reason == (
            502,
            "unreadable_answer",
        )
    app.handler = lambda call: build_event_stream([encode_event([LIST_RESPONSE])])
    assert b"secret" not in (await send_http(guard, "GET", token=issuer.create_token())).body


async def test_list_with_escaped_key_on_stream_is_filtered(guard, app, issuer):
    app.handler = lambda call: build_event_stream([encode_event(LIST_RESPONSE).replace(b'"tools"', b'"\\u0074ools"')])
    assert get_tool_names(await send_http(guard, "GET", token=issuer.create_token())) == ALICE_TOOL_NAMES


async def test_app_error_response_passes_through(guard, app, issuer):
    app.handler = lambda call: PlainTextResponse("Invalid Host header", 421)
    for reply in (
        await send_rpc(guard, "tools/list", token=issuer.create_token()),
        await send_http(guard, "GET", token=issuer.create_token()),
    ):
        assert (reply.status, reply.body) == (421, b"Invalid Host header")


async def test_resource_notification_requires_read_access(guard, app, issuer):
    uris = "docs://secret/a", "docs://a", "docs://a/../secret/a", None
    notifications = [build_notification("notifications/resources/updated", uri=uri) for uri in uris]
    changed, token = build_notification("notifications/tools/list_changed"), issuer.create_token()
    escaped = encode_event(notifications[0]).replace(b"resources/updated", rb"\u0072esources/\u0075pdated")
    app.handler = lambda call: build_event_stream([escaped, *map(encode_event, [*notifications, changed])])
    for reply in (
        await send_http(guard, "GET", token=token),
        await send_rpc(guard, "subscriptions/listen", token=token),
        await send_rpc(guard, "tools/call", {"name": "read"}, token=token),
    ):
        assert reply.messages == [notifications[1], changed]


ADMIN_RULE = {"tools": ["secret"], "resources": ["docs://secret"], "scopes": ["admin"]}
READ_AND_SECRET_TOOLS = {"tools": [{"name": "read"}, {"name": "secret"}]}
READ_AND_SECRET_EVENT = encode_event(LIST_RESPONSE | {"result": READ_AND_SECRET_TOOLS})


async def test_list_in_subscription_stream_is_filtered(new_guard, app, issuer):
    guard = new_guard(rules=[ADMIN_RULE], unmatched="allow")
    app.handler = lambda call: build_event_stream([READ_AND_SECRET_EVENT])
    assert get_tool_names(await send_rpc(guard, "subscriptions/listen", token=issuer.create_token())) == ["read"]


async def test_list_with_escaped_key_in_session_is_filtered(new_guard, app, issuer):
    guard = new_guard(rules=[ADMIN_RULE], unmatched="allow")
    app.handler = lambda call: READ_AND_SECRET_TOOLS
    app.headers["mcp-session-id"] = "1"
    session = (await send_rpc(guard, "initialize", legacy=True, token=issuer.create_token())).headers["mcp-session-id"]
    app.handler = lambda call: build_event_stream([READ_AND_SECRET_EVENT.replace(b'"tools"', b'"\\u0074ools"')])
    reply = await send_rpc(guard, "ping", legacy=True, token=issuer.create_token(), headers={"mcp-session-id": session})
    assert get_tool_names(reply) == ["read"]


async def test_filtered_result_is_cached_per_resource(new_guard, app, issuer):
    guard, token = (
        new_guard(rules=[{"resources": ["docs://*"], "scopes": ["mcp"]}], unmatched="deny"),
        issuer.create_token(),
    )
    app.handler = lambda call: {"contents": [{"uri": call.params["uri"]}], "ttlMs": 60_000, "cacheScope": "public"}
    for uri in "docs://one", "docs://two":
        assert (await send_rpc(guard, "resources/read", {"uri": uri}, token=token)).result["contents"] == [{"uri": uri}]


async def test_template_without_variables_is_filtered_by_name_condition(new_guard, app, issuer):
    guard = new_guard(rules=[{"resources": ["docs://*"], "when": "name != 'docs://secret'"}], unmatched="deny")
    templates = [{"uriTemplate": uri} for uri in ("docs://secret", "docs://open")]
    app.handler = lambda call: {"resourceTemplates": templates}
    reply = await send_rpc(guard, "resources/templates/list", token=issuer.create_token())
    assert reply.result["resourceTemplates"] == templates[1:]


async def test_filtered_result_is_cached_per_page(new_guard, app, issuer):
    guard = new_guard(rules=[ADMIN_RULE], unmatched="allow")
    app.handler, token = (
        lambda call: {"tools": [{"name": call.params["cursor"]}], "ttlMs": 60_000},
        issuer.create_token(),
    )
    for page in "one", "two":
        assert get_tool_names(await send_rpc(guard, "tools/list", {"cursor": page}, token=token)) == [page]


async def test_method_rule_filters_list(new_guard, app, issuer):
    guard = new_guard(rules=[{"methods": ["tools/call"], "scopes": ["admin"]}], unmatched="allow")
    app.handler = lambda call: READ_AND_SECRET_TOOLS
    assert get_tool_names(await send_rpc(guard, "tools/list", token=issuer.create_token())) == []


async def test_anonymous_list_is_empty_for_type_without_rules(new_guard, app):
    guard = new_guard(rules=[{"prompts": ["hello"], "anonymous": True}], unmatched="allow")
    app.handler = lambda call: READ_AND_SECRET_TOOLS
    assert get_tool_names(await send_rpc(guard, "tools/list")) == []


async def test_dry_run_visible_rule_does_not_list_tool(new_guard, app, issuer):
    dry_run_rule = {"tools": ["secret"], "visible": True, "enforce": False}
    guard = new_guard(rules=[ADMIN_RULE, dry_run_rule], unmatched="allow")
    app.handler = lambda call: READ_AND_SECRET_TOOLS
    assert get_tool_names(await send_rpc(guard, "tools/list", token=issuer.create_token())) == ["read"]
