import logging

import pytest

from mcpguard import Policy
from mcpguard.asgi.context import MiddlewareOrderError
from mcpguard.middleware import Authenticate, Authorize, Cache, Protocol
from tests.support.asgi import send_http, send_rpc
from tests.support.issuer import RESOURCE

both_eras = pytest.mark.parametrize("legacy", [False, True], ids=["stateless", "legacy"])

ANONYMOUS_RULE = {"tools": ["status"], "anonymous": True}
ADMIN_RULE = {"tools": ["secret"], "resources": ["docs://secret"], "scopes": ["admin"]}
WRITE_RULE = {"tools": ["write"], "scopes": ["write"]}


@pytest.fixture
def create_guard(new_guard):
    return lambda *rules, unmatched="deny", **settings: new_guard(rules=rules, unmatched=unmatched, **settings)


def call_tool(guard, name, **options):
    return send_rpc(guard, "tools/call", {"name": name}, **options)


def build_completion(ref, value="", **context):
    reference = {"type": "ref/resource", "uri": ref} if ":" in ref else {"type": "ref/prompt", "name": ref}
    return "completion/complete", {"ref": reference, "argument": {"name": "x", "value": value}, "context": context}


def build_subscription(*uris):
    return "subscriptions/listen", {"notifications": {"resourceSubscriptions": list(uris)}}


@both_eras
@pytest.mark.parametrize("id", [1, None], ids=["request", "notification"])
async def test_insufficient_scope_challenge_lists_all_required_scopes(create_guard, app, issuer, legacy, id):
    guard = create_guard(WRITE_RULE, {"tools": ["*"], "scopes": ["tools"]}, scopes=["mcp"])
    reply = await call_tool(guard, "write", token=issuer.create_token(scope="mcp tools"), legacy=legacy, id=id)
    assert reply.status_and_reason == (403, "insufficient_scope")
    assert 'error="insufficient_scope"' in reply.headers["www-authenticate"]
    assert 'scope="mcp tools write"' in reply.headers["www-authenticate"]
    assert not app.calls
    assert (
        await call_tool(guard, "write", token=issuer.create_token(scope="mcp tools write"), legacy=legacy)
    ).status == 200


async def test_implied_scopes_are_transitive(create_guard, issuer):
    guard = create_guard(WRITE_RULE, implies={"root": ["admin"], "admin": ["write"]})
    assert (await call_tool(guard, "write", token=issuer.create_token(scope="root"))).status == 200


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({"deny": True}, "denied"),
        ({"when": "claims.sub == 'bob'"}, "condition_failed"),
        ({"when": "claims.missing"}, "condition_failed"),
        ({"when": "claims.sub"}, "condition_failed"),
        ({"when": "name.startsWith('read')"}, "condition_failed"),
    ],
)
async def test_denial_unrelated_to_scopes_has_no_challenge(create_guard, app, issuer, rule, reason):
    reply = await call_tool(create_guard(WRITE_RULE, {"tools": ["w*"], **rule}), "write", token=issuer.create_token())
    assert reply.status_and_reason == (403, reason)
    assert "www-authenticate" not in reply.headers
    assert not app.calls


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", {"name": "other"}),
        ("tools/call", {"name": "WRITE"}),
        ("prompts/get", {"name": "write"}),
        ("resources/read", {"uri": "data://write"}),
        ("vendor/method", {}),
        build_completion("write"),
        build_subscription("data://write"),
    ],
)
async def test_unmatched_target_follows_unmatched_setting(create_guard, app, issuer, method, params):
    token = issuer.create_token(scope="write")
    assert (await send_rpc(create_guard(WRITE_RULE), method, params, token=token)).status_and_reason == (
        403,
        "unmatched",
    )
    assert not app.calls
    assert (await send_rpc(create_guard(WRITE_RULE, unmatched="allow"), method, params, token=token)).status == 200


@pytest.mark.parametrize(
    "method",
    [
        "server/discover",
        "initialize",
        "ping",
        "logging/setLevel",
        "tools/list",
        "resources/templates/list",
        "subscriptions/listen",
        "tasks/list",
        "notifications/cancelled",
    ],
)
async def test_exempt_method_needs_no_rule(create_guard, issuer, method):
    options = {"legacy": method in ("initialize", "tasks/list"), "id": None if method.startswith("notif") else 1}
    assert (await send_rpc(create_guard(WRITE_RULE), method, token=issuer.create_token(), **options)).status == 200
    assert (await send_rpc(create_guard(WRITE_RULE), method, **options)).status == 401
    assert (await send_rpc(create_guard(WRITE_RULE, ANONYMOUS_RULE), method, **options)).status == 200


async def test_request_with_notification_method_is_not_exempt(create_guard, app):
    guard = create_guard(ANONYMOUS_RULE)
    assert (await send_rpc(guard, "notifications/list", id=None)).status == 200
    assert (await send_rpc(guard, "notifications/list")).status_and_reason == (403, "unmatched")
    assert len(app.calls) == 1


async def test_legacy_response_and_stream_need_no_rule(create_guard, app):
    guard = create_guard(WRITE_RULE, ANONYMOUS_RULE)
    await send_http(guard, body=b'{"jsonrpc":"2.0","id":1,"result":{}}')
    await send_http(guard, "GET")
    await send_http(guard, "DELETE")
    assert len(app.calls) == 3


async def test_method_rule_restricts_but_does_not_grant_tools(create_guard, issuer):
    guard = create_guard({"methods": ["tools/*", "vendor/*"], "scopes": ["a"]}, {"tools": ["one"]})
    sufficient_token, insufficient_token = issuer.create_token(scope="a"), issuer.create_token()
    assert (await call_tool(guard, "one", token=sufficient_token)).status == 200
    assert (await send_rpc(guard, "vendor/x", token=sufficient_token)).status == 200
    assert (await call_tool(guard, "two", token=sufficient_token)).status_and_reason == (403, "unmatched")
    assert (await call_tool(guard, "one", token=insufficient_token)).status_and_reason == (403, "insufficient_scope")
    assert (await send_rpc(guard, "tools/list", token=insufficient_token)).status_and_reason == (
        403,
        "insufficient_scope",
    )


@pytest.mark.parametrize("name", ["Write", " write", "\uff57rite", "__0123456789ab_write"])
async def test_scope_rule_matches_name_variants(create_guard, app, issuer, name):
    reply = await call_tool(create_guard(WRITE_RULE, unmatched="allow"), name, token=issuer.create_token(), legacy=True)
    assert reply.status_and_reason == (403, "insufficient_scope")
    assert not app.calls


async def test_ambiguous_method_is_rejected(create_guard, app, issuer):
    reply = await send_rpc(
        create_guard(WRITE_RULE, unmatched="allow"), "Tools/Call", {"name": "write"}, token=issuer.create_token()
    )
    assert reply.status_and_reason == (400, "ambiguous_method")
    assert not app.calls


async def test_overlong_name_is_denied(create_guard, app, issuer):
    reply = await call_tool(
        create_guard(WRITE_RULE, unmatched="allow"), "a" * 10_000, token=issuer.create_token(), legacy=True
    )
    assert reply.status_and_reason == (403, "name_too_long")
    assert not app.calls


@both_eras
async def test_anonymous_and_protected_tools_share_endpoint(create_guard, app, issuer, legacy):
    guard = create_guard(
        WRITE_RULE, ANONYMOUS_RULE, {"tools": ["never"], "deny": True}, unmatched="allow", scopes=["mcp"]
    )
    reply = await call_tool(guard, "write", legacy=legacy)
    assert reply.status_and_reason == (401, "missing_token")
    assert 'scope="mcp write"' in reply.headers["www-authenticate"]
    assert (await call_tool(guard, "unnamed", legacy=legacy)).status == 401
    assert (await call_tool(guard, "STATUS", legacy=legacy)).status == 401
    assert (await call_tool(guard, "never", legacy=legacy)).status_and_reason == (403, "denied")
    assert (await call_tool(guard, "status", token=issuer.create_token(exp=1), legacy=legacy)).status_and_reason == (
        401,
        "token_expired",
    )
    assert (await call_tool(guard, "status", path="/other", legacy=legacy)).status == 401
    assert not app.calls
    assert (await call_tool(guard, "status", legacy=legacy)).status == 200
    assert app.calls[0].principal is None


@pytest.mark.parametrize("other_rule", [{"scopes": ["a"]}, {"when": "claims.sub == 'alice'"}, {}])
async def test_anonymous_rule_does_not_override_other_rules(create_guard, app, other_rule):
    assert (
        await call_tool(create_guard(ANONYMOUS_RULE, {"tools": ["*"], **other_rule}), "status")
    ).status_and_reason == (401, "missing_token")
    assert not app.calls


@pytest.mark.parametrize(
    "request_",
    [
        ("resources/read", {"uri": "file:///etc/passwd"}),
        ("resources/subscribe", {"uri": "file:///etc/passwd"}),
        ("resources/unsubscribe", {"uri": "file:///etc/passwd"}),
        ("prompts/get", {"name": "secret"}),
        build_subscription("file:///tmp/a", "FILE:/etc/passwd"),
        build_completion("secret"),
        build_completion("file:///etc/{name}"),
        build_completion("file:///{+path}"),
        build_completion("file://{/path*}{?query}"),
        build_completion("users://{name}/keys"),
    ],
)
async def test_rule_applies_to_indirect_access(create_guard, app, issuer, request_):
    rule = {"resources": ["file:///etc/*", "users://root/keys"], "prompts": ["secret"], "scopes": ["root"]}
    guard, legacy = create_guard(rule, unmatched="allow"), request_[0].endswith("subscribe")
    assert (await send_rpc(guard, *request_, token=issuer.create_token(), legacy=legacy)).status_and_reason == (
        403,
        "insufficient_scope",
    )
    assert not app.calls
    assert (await send_rpc(guard, *request_, token=issuer.create_token(scope="root"), legacy=legacy)).status == 200


async def test_completion_with_path_traversal_is_denied(create_guard, issuer):
    guard, token = (
        create_guard({"resources": ["file:///docs/*"]}, {"resources": ["file:///etc/*"], "deny": True}),
        issuer.create_token(),
    )
    assert (await send_rpc(guard, *build_completion("file:///docs/{name}", "re"), token=token)).status == 200
    assert (await send_rpc(guard, *build_completion("file:///docs/{name}", "../"), token=token)).status_and_reason == (
        403,
        "ambiguous_uri",
    )
    with_context = build_completion("file:///docs/{directory}/{name}", arguments={"directory": ".."})
    assert (await send_rpc(guard, *with_context, token=token)).status_and_reason == (403, "ambiguous_uri")


async def test_subscription_requires_access_to_every_resource(create_guard, app, issuer):
    rules = [{"resources": ["open://*"], "anonymous": True}]
    subscription = build_subscription("open://a", "data://b")
    assert (await send_rpc(create_guard(*rules), *subscription, token=issuer.create_token())).status_and_reason == (
        403,
        "unmatched",
    )
    assert (await send_rpc(create_guard(*rules, unmatched="allow"), *subscription)).status_and_reason == (
        401,
        "missing_token",
    )
    assert not app.calls
    assert (await send_rpc(create_guard(*rules), *build_subscription("open://a"))).status == 200


async def test_uri_with_template_placeholder_does_not_skip_condition(create_guard, app, issuer):
    guard = create_guard({"resources": ["home://*"], "when": "name.startsWith('home://' + claims.sub + '/')"})
    reply = await send_rpc(
        guard, "resources/read", {"uri": "home://bob/\ufffc"}, token=issuer.create_token(), legacy=True
    )
    assert reply.status_and_reason == (403, "condition_failed")
    assert not app.calls


async def test_non_object_arguments_are_rejected(create_guard, app, issuer):
    guard = create_guard({"prompts": ["p"], "when": "!has(args.force)"})
    reply = await send_rpc(
        guard, "prompts/get", {"name": "p", "arguments": '{"force": 1}'}, token=issuer.create_token()
    )
    assert reply.status_and_reason == (400, "invalid_params")
    assert not app.calls


async def test_anonymous_rule_with_claims_condition_requires_token(create_guard, app):
    assert (
        await call_tool(create_guard(ANONYMOUS_RULE | {"when": "claims.sub == 'alice'"}), "status")
    ).status_and_reason == (
        401,
        "missing_token",
    )
    assert not app.calls


@pytest.mark.parametrize("method", ["resources/read", "resources/subscribe"])
async def test_method_rule_applies_to_stateless_subscriptions(create_guard, issuer, method):
    guard, token = create_guard({"methods": [method], "deny": True}, unmatched="allow"), issuer.create_token()
    assert (await send_rpc(guard, *build_subscription("data://a"), token=token)).status_and_reason == (403, "denied")
    assert (await send_rpc(guard, *build_subscription(), token=token)).status == 200


@pytest.mark.parametrize("method", ["subscriptions/listen", "resources/subscribe"])
@pytest.mark.parametrize("hidden_uri", ["data://secret", "data://%73ecret"])
async def test_method_condition_applies_to_each_subscribed_resource(create_guard, app, issuer, method, hidden_uri):
    guard, token = (
        create_guard({"methods": [method], "when": "name != 'data://secret'"}, unmatched="allow"),
        issuer.create_token(),
    )
    assert (await send_rpc(guard, *build_subscription("data://a", hidden_uri), token=token)).status_and_reason == (
        403,
        "condition_failed",
    )
    assert not app.calls
    assert (await send_rpc(guard, *build_subscription("data://a", "data://b"), token=token)).status == 200


async def test_subscription_challenge_lists_scopes_of_all_resources(create_guard, issuer):
    guard = create_guard({"resources": ["a://*"], "scopes": ["a"]}, {"resources": ["b://*"], "scopes": ["b"]})
    reply = await send_rpc(guard, *build_subscription("a://1", "b://1"), token=issuer.create_token(scope="a"))
    assert 'scope="a b"' in reply.headers["www-authenticate"]


@pytest.mark.parametrize(
    "request_",
    [
        ("subscriptions/listen", {"notifications": {"resource_subscriptions": ["data://a"]}}),
        ("subscriptions/listen", {"notifications": {"resourceSubscriptions": "data://a"}}),
        build_subscription(["data://a"]),
        build_subscription(*["data://a"] * 1001),
        build_subscription(*["data://" + "a" * 8000] * 30),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "open", "Name": "secret"}}),
        ("completion/complete", {"ref": {"type": "ref/tool", "name": "write"}}),
        ("completion/complete", {}),
    ],
)
async def test_malformed_indirect_access_is_rejected(create_guard, app, issuer, request_):
    assert (
        await send_rpc(create_guard(WRITE_RULE, unmatched="allow"), *request_, token=issuer.create_token())
    ).status == 400
    assert not app.calls


async def test_prompt_argument_condition_applies_to_completions(create_guard, issuer):
    guard, token = create_guard({"prompts": ["inbox"], "when": "args.owner == claims.sub"}), issuer.create_token()
    for owner, status in ("alice", 200), ("bob", 403):
        arguments = {"arguments": {"owner": owner}}
        assert (await send_rpc(guard, "prompts/get", {"name": "inbox", **arguments}, token=token)).status == status
        assert (await send_rpc(guard, *build_completion("inbox", **arguments), token=token)).status == status


@pytest.mark.parametrize(
    ("uri", "status"),
    [("home://alice/a%20b", 200), ("home://bob/a", 403), ("home://alice/../bob/a", 403), ("home://alice/%2Essh", 403)],
)
async def test_uri_condition_applies_to_raw_and_decoded_uri(create_guard, issuer, uri, status):
    when = "name.startsWith('home://' + claims.sub + '/') && !name.contains('/.ssh')"
    reply = await send_rpc(
        create_guard({"resources": ["home://*"], "when": when}),
        "resources/read",
        {"uri": uri},
        token=issuer.create_token(),
    )
    assert reply.status == status


@pytest.mark.parametrize(
    ("when", "allowed", "denied"),
    [
        (r"args.a.matches('^\\w{2,40}$')", "a_1", "\uff41_1"),
        (r"args.a.matches(r'^[\w.]+\D\d$') && args.a.matches('^a')", "a.b-1", "a.b-\u0661"),
        (r"""args.a.matches('^\\\\w"\\W$')""", '\\w"é', 'a"é'),
        ("args.a.lowerAscii() == 'ké'", "Ké", "\u212aé"),
    ],
)
async def test_condition_character_classes_are_ascii(create_guard, issuer, when, allowed, denied):
    guard, token = create_guard({"prompts": ["p"], "when": when}), issuer.create_token()
    for text, status in (allowed, 200), (denied, 403):
        assert (
            await send_rpc(guard, "prompts/get", {"name": "p", "arguments": {"a": text}}, token=token)
        ).status == status


async def test_dry_run_rule_only_logs(create_guard, issuer, caplog):
    dry_run_rules = (
        {"tools": ["*"], "deny": True, "enforce": False},
        {"resources": ["a://b"], "deny": True, "enforce": False},
    )
    guard, token = create_guard({"tools": ["one"]}, *dry_run_rules), issuer.create_token()
    with caplog.at_level(logging.WARNING):
        assert (await call_tool(guard, "one", token=token)).status == 200
    assert "rules #2 would have rejected the request with 403. denied" in caplog.text
    assert (await call_tool(guard, "two", token=token)).status_and_reason == (403, "unmatched")
    assert (
        await send_rpc(
            create_guard(*dry_run_rules, unmatched="allow"), "resources/read", {"uri": "a://../c"}, token=token
        )
    ).status == 200


async def test_denial_log_has_rule_number_and_no_arguments(create_guard, issuer, caplog):
    guard = create_guard({"prompts": ["p"], "when": "claims[args.key] == int(args.key)"})
    await send_rpc(guard, "prompts/get", {"name": "p", "arguments": {"key": "hunter2"}}, token=issuer.create_token())
    assert "rules=[1]" in caplog.text
    assert "hunter2" not in caplog.text


async def test_reload_applies_immediately_to_cached_results(create_guard, app, issuer):
    app.handler = lambda call: {"contents": [], "ttlMs": 60_000}
    guard, token = create_guard({"resources": ["data://*"]}), issuer.create_token()
    assert (await send_rpc(guard, "resources/read", {"uri": "data://a"}, token=token)).status == 200
    await guard.reload(guard.policy.replace(rules=[{"resources": ["data://a"], "deny": True}]))
    assert (await send_rpc(guard, "resources/read", {"uri": "data://a"}, token=token)).status_and_reason == (
        403,
        "denied",
    )


async def test_confirm_rule_applies_only_to_invocation(create_guard, app, issuer, with_secret):
    guard, token = create_guard({"resources": ["data://*"], "confirm": "Sure?"}), issuer.create_token()
    assert "error" in (await send_rpc(guard, "resources/read", {"uri": "data://a"}, token=token)).messages[0]
    assert not app.calls
    assert (await send_rpc(guard, *build_subscription("data://a"), token=token)).result


async def test_authorize_in_manual_stack_requires_correct_order(app, issuer):
    policy = Policy(resource=RESOURCE, issuers=[{"url": issuer.url}], rules=[WRITE_RULE], unmatched="deny")
    stack = Authenticate(Protocol(Authorize(app, policy)), policy)
    assert (await call_tool(stack, "write", token=issuer.create_token())).status_and_reason == (
        403,
        "insufficient_scope",
    )
    with pytest.raises(MiddlewareOrderError):
        await call_tool(Authorize(app, policy), "write", token=issuer.create_token())
    with pytest.raises(MiddlewareOrderError, match="Cache must not wrap Authorize"):
        Cache(Authorize(app, policy))
    assert not app.calls


async def test_anonymous_wildcard_rule_does_not_override_scope_rule(new_guard, app):
    guard = new_guard(rules=[{"tools": ["*"], "anonymous": True}, ADMIN_RULE], unmatched="deny")
    assert (await send_rpc(guard, "tools/call", {"name": "secret"})).status_and_reason == (401, "missing_token")
    assert not app.calls


@pytest.mark.parametrize("name", [" secret ", "__0123456789ab_secret"])
async def test_scope_rule_matches_tool_aliases(new_guard, app, issuer, name):
    guard = new_guard(rules=[ADMIN_RULE], unmatched="allow")
    reply = await send_rpc(guard, "tools/call", {"name": name}, token=issuer.create_token(), legacy=True)
    assert reply.status_and_reason == (403, "insufficient_scope") and not app.calls


async def test_uri_condition_applies_to_decoded_uri(new_guard, app, issuer):
    guard = new_guard(rules=[{"resources": ["docs://*"], "when": "!name.contains('secret')"}], unmatched="deny")
    reply = await send_rpc(guard, "resources/read", {"uri": "docs://%73ecret"}, token=issuer.create_token())
    assert reply.status_and_reason == (403, "condition_failed") and not app.calls


async def test_condition_exception_logs_only_its_type(new_guard, app, issuer, caplog):
    guard = new_guard(rules=[{"tools": ["add"], "when": "int(claims.sub) > 0"}], unmatched="deny")
    assert (await send_rpc(guard, "tools/call", {"name": "add"}, token=issuer.create_token())).status_and_reason == (
        403,
        "condition_failed",
    )
    assert "failure_reason='raised RuntimeError'" in caplog.text and not app.calls
