import json

import pytest

from mcpguard import Policy, PolicyError
from tests.support.asgi import CAPABILITIES_KEY, send_rpc
from tests.support.issuer import RESOURCE

SCHEMA = {"type": "object", "properties": {"force": {"type": "boolean"}}}
RULES = [
    {"tools": ["call_tool", "call_tool_bulk", "run", "find", "read"]},
    {"tools": ["delete"], "when": "args.force != true"},
]


@pytest.fixture
def call_tool(app, issuer):
    app.handler = lambda call: {"tools": [{"name": "delete", "inputSchema": SCHEMA}], "resultType": "complete"}

    async def send_call(guard, tool, arguments, **options):
        options = {"token": issuer.create_token()} | options
        return await send_rpc(guard, "tools/call", {"name": tool, "arguments": arguments}, **options)

    return send_call


def count_tool_calls(app):
    return sum(call.method == "tools/call" for call in app.calls)


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("call_tool", {"name": "unnamed"}, (403, "unmatched")),
        ("call_tool", {"name": "delete", "arguments": {"force": True}}, (403, "condition_failed")),
        ("call_tool", {"name": "call_tool", "arguments": {"name": "unnamed"}}, (403, "unmatched")),
        ("call_tool", {"name": "read", "Name": "unnamed"}, (400, "ambiguous_argument")),
        ("call_tool", {"NAME": "unnamed"}, (400, "ambiguous_argument")),
        (
            "call_tool_bulk",
            {"tool": "delete", "tool_arguments": [{"force": False}, {"force": True}]},
            (403, "condition_failed"),
        ),
        ("run", {"steps": [{"op": "read"}, {"op": "delete", "input": {"force": True}}]}, (403, "condition_failed")),
    ],
)
async def test_dispatched_target_is_authorized(new_guard, app, call_tool, tool, arguments, expected):
    dispatcher = {"tool": "run", "calls": "tools", "batch_argument": "steps"}
    dispatcher |= {"name_argument": "op", "arguments_argument": "input"}
    guard = new_guard(rules=RULES, unmatched="deny", dispatchers=[dispatcher])
    assert (await call_tool(guard, tool, arguments)).status_and_reason == expected
    assert app.calls == []


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("call_tool", {"name": "delete", "arguments": {"force": "yes"}}),
        ("call_tool", {"name": "delete", "arguments": '{"force": true}'}),
        ("call_tool", {"name": ["delete"]}),
        ("call_tool_bulk", {"tool": "read", "tool_arguments": [{}] * 101}),
        ("call_tool", {"name": "read"} | {f"extra{index}": 0 for index in range(100)}),
    ],
)
async def test_invalid_dispatched_arguments_are_tool_error(new_guard, app, call_tool, tool, arguments):
    reply = await call_tool(new_guard(rules=RULES, unmatched="deny"), tool, arguments)
    assert (reply.result["isError"], count_tool_calls(app)) == (True, 0)


async def test_allowed_dispatch_reaches_app_unchanged(new_guard, app, call_tool):
    arguments = {"name": "delete", "arguments": {"force": False}}
    await call_tool(new_guard(rules=RULES, unmatched="deny"), "call_tool", arguments)
    assert (app.calls[-1].params["name"], app.calls[-1].params["arguments"]) == ("call_tool", arguments)


async def test_challenge_names_scopes_of_dispatcher_and_target(new_guard, app, call_tool):
    rules = [{"tools": ["call_tool"], "scopes": ["a"]}, {"tools": ["read"], "scopes": ["b"]}]
    reply = await call_tool(new_guard(rules=rules, unmatched="deny"), "call_tool", {"name": "read"})
    assert 'scope="a b"' in reply.headers["www-authenticate"]
    assert app.calls == []


async def test_anonymous_dispatcher_does_not_expose_other_tools(new_guard, app, call_tool):
    guard = new_guard(rules=[{"tools": ["call_tool"], "anonymous": True}], unmatched="allow")
    assert (await call_tool(guard, "call_tool", {"name": "read"}, token=None)).status == 401
    assert app.calls == []


@pytest.mark.usefixtures("with_secret")
async def test_dispatched_target_requires_confirmation(new_guard, app, call_tool):
    guard = new_guard(rules=[{"tools": ["delete"], "confirm": "Delete it?"}], unmatched="allow")
    reply = await call_tool(guard, "call_tool", {"name": "delete"}, meta={CAPABILITIES_KEY: {"elicitation": {}}})
    assert reply.result["inputRequests"]["mcpguard/confirm"]["params"]["message"].startswith("Delete it?")
    assert app.calls == []


@pytest.mark.parametrize("pattern", ["read", "*"])
async def test_each_dispatched_call_counts_once_against_rate_limit(new_guard, app, call_tool, pattern):
    guard = new_guard(limits=[{"tools": [pattern], "rate": "3/hour"}])
    assert (await call_tool(guard, "call_tool_bulk", {"tool": "read", "tool_arguments": [{}, {}]})).status == 200
    statuses = [(await call_tool(guard, "call_tool", {"name": "read"})).status for _ in range(2)]
    assert (statuses, count_tool_calls(app)) == ([200, 429], 2)


@pytest.mark.parametrize(("dispatchers", "arguments"), [([{"tool": "call_tool"}], {"name": "x"}), ([], {"id": "x"})])
async def test_ordinary_tool_with_dispatcher_name_is_not_resolved(new_guard, call_tool, dispatchers, arguments):
    guard = new_guard(rules=RULES, unmatched="deny", dispatchers=dispatchers)
    assert (await call_tool(guard, "call_tool", arguments)).status == 200


async def test_declared_list_tool_is_filtered(new_guard, app, call_tool):
    found = {"matches": [{"name": "read", "score": 0.5}, {"name": "unnamed"}]}
    guard = new_guard(rules=RULES, unmatched="deny", dispatchers=[{"tool": "find", "lists": "tools"}])
    app.handler = lambda call: {"content": [{"type": "text", "text": json.dumps(found)}], "structuredContent": found}
    result = (await call_tool(guard, "find", {})).result
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"] == {"matches": found["matches"][:1]}


async def test_list_tool_result_with_non_finite_numbers_is_filtered(new_guard, app, call_tool):
    text = json.dumps([{"name": "read", "note": 'a " NaN'}, {"name": "unnamed", "default": [float("nan"), -1e999]}])
    guard = new_guard(rules=RULES, unmatched="deny", dispatchers=[{"tool": "find", "lists": "tools"}])
    app.handler = lambda call: {"content": [{"type": "text", "text": text}]}
    result = (await call_tool(guard, "find", {})).result
    assert json.loads(result["content"][0]["text"]) == [{"name": "read", "note": 'a " NaN'}]


@pytest.mark.parametrize(
    ("dispatchers", "expected_message"),
    [
        ([{"tool": "run_*", "calls": "tools"}], "has a wildcard"),
        ([{"tool": "run", "calls": "tools", "lists": "tools"}], "either"),
        ([{"tool": "run", "name_argument": "op"}], "no effect without calls"),
        ([{"tool": "run"}, {"tool": "run"}], "already describes"),
    ],
)
def test_invalid_dispatcher_raises_policy_error(dispatchers, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        Policy(resource=RESOURCE, dispatchers=dispatchers)
