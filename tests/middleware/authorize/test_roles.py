"""Roles, the variable `tool`, a rule's `message`, and the warning about rules that match no tool."""

import json

import pytest

from mcpguard import Guard, Policy, PolicyError
from tests.support.asgi import send_rpc
from tests.support.findings import run_command
from tests.support.issuer import RESOURCE

ROLES = [
    {"name": "staff", "when": "'staff' in claims.groups", "tools": ["read_*"], "resources": ["docs://public/*"]},
    {"name": "admin", "when": "'admin' in claims.groups", "tools": ["*"], "resources": ["*"]},
]
TOOLS = [
    {"name": "read_file", "inputSchema": {}, "annotations": {"readOnlyHint": True}},
    {"name": "delete_file", "inputSchema": {}},
]
RESULTS = {
    "tools/list": {"tools": TOOLS},
    "resources/templates/list": {
        "resourceTemplates": [{"uriTemplate": "docs://{+path}"}, {"uriTemplate": "db://{id}"}]
    },
}


@pytest.fixture(autouse=True)
def serve_lists(app):
    hints = {"resultType": "complete", "ttlMs": 60_000, "cacheScope": "public"}
    app.handler = lambda call: RESULTS.get(call.method, {}) | hints


async def get_allowed_tools(guard, app, token):
    """Return the listed tools, after asserting that exactly those reach the app when they are called."""
    listed_names = [tool["name"] for tool in (await send_rpc(guard, "tools/list", token=token)).result["tools"]]
    app.calls.clear()
    for tool in TOOLS:
        await send_rpc(guard, "tools/call", {"name": tool["name"]}, token=token)
    assert [call.params["name"] for call in app.calls if call.method == "tools/call"] == listed_names
    return listed_names


async def test_roles_add_up_in_calls_and_cached_lists(new_guard, app, issuer):
    guard = new_guard(roles=ROLES, unmatched="deny")
    for groups, expected in [
        (["admin"], ["read_file", "delete_file"]),
        (["staff"], ["read_file"]),
        (["staff", "admin"], ["read_file", "delete_file"]),
        ([], []),
        (None, []),
    ]:
        assert await get_allowed_tools(guard, app, issuer.create_token(groups=groups)) == expected


@pytest.mark.parametrize(("grants", "expected"), [(True, ["delete_file"]), (False, [])])
async def test_rule_restricts_roles_and_grants_unless_disabled(new_guard, app, issuer, grants, expected):
    rule = {"tools": ["delete_file"], "scopes": ["write"], "grants": grants}
    guard = new_guard(roles=ROLES, rules=[rule], unmatched="deny")
    assert await get_allowed_tools(guard, app, issuer.create_token(groups=["admin"])) == ["read_file"]
    assert await get_allowed_tools(guard, app, issuer.create_token(scope="write")) == expected


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("resources/read", {"uri": "docs://secret"}),
        ("skills/get", {"uri": "docs://secret/SKILL.md"}),
        ("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["docs://public/a", "docs://secret"]}}),
    ],
)
async def test_resource_without_role_is_denied(new_guard, app, issuer, method, params):
    guard = new_guard(roles=ROLES, unmatched="deny")
    reply = await send_rpc(guard, method, params, token=issuer.create_token(groups=["staff"]))
    assert (reply.status_and_reason, app.calls) == ((403, "missing_role"), [])
    assert (await send_rpc(guard, method, params, token=issuer.create_token(groups=["admin"]))).status == 200


async def test_resource_of_role_is_private_and_its_template_is_listed(new_guard, issuer):
    guard, token = new_guard(roles=ROLES, unmatched="deny"), issuer.create_token(groups=["staff"])
    reply = await send_rpc(guard, "resources/read", {"uri": "docs://public/a"}, token=token)
    assert reply.result["cacheScope"] == "private"
    reply = await send_rpc(guard, "resources/templates/list", token=token)
    assert reply.result["resourceTemplates"] == [{"uriTemplate": "docs://{+path}"}]


async def test_role_is_not_held_without_token(new_guard, app):
    rules, roles = [{"tools": ["status"], "anonymous": True}], [{"name": "user", "tools": ["*"]}]
    guard = new_guard(rules=rules, roles=roles, unmatched="deny")
    assert ((await send_rpc(guard, "tools/call", {"name": "read_file"})).status, app.calls) == (401, [])


@pytest.mark.parametrize(("section", "entry"), [("rules", {}), ("roles", {"name": "reader"})])
async def test_condition_on_annotations_decides_calls_and_lists(new_guard, app, issuer, section, entry):
    guard = new_guard(
        **{section: [entry | {"tools": ["*"], "when": "tool.annotations.readOnlyHint"}]}, unmatched="deny"
    )
    assert await get_allowed_tools(guard, app, issuer.create_token()) == ["read_file"]
    reply = await send_rpc(guard, "tools/call", {"name": "unlisted"}, token=issuer.create_token())
    assert reply.status == 200 and "unlisted" not in [call.params.get("name") for call in app.calls]
    assert reply.result["isError"] if section == "roles" else reply.status_and_reason == (200, "unknown_tool")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "staff_role",
    [{"tools": ["read_file"]}, {"tools": ["*"], "when": "'staff' in claims.groups && tool.annotations.readOnlyHint"}],
)
async def test_tool_call_without_role_gets_same_tool_error_as_unknown_tool(new_guard, app, issuer, staff_role, legacy):
    roles = [{"name": "staff", **staff_role}, ROLES[1] | {"tools": ["delete_file"]}]
    rule = {
        "tools": ["delete_file"],
        "grants": False,
        "scopes": ["write"],
        "when": "args.force",
        "message": "Read-only.",
    }
    guard = new_guard(roles=roles, rules=[rule], unmatched="deny")
    options = {"token": issuer.create_token(groups=["staff"]), "legacy": legacy}
    results = [
        (await send_rpc(guard, "tools/call", {"name": name, "arguments": {"uri": "docs://a"}}, **options)).result
        for name in ("delete_file", "unlisted", "read_resource")
    ]
    assert results[0]["isError"] and results == [results[0]] * 3
    text = results[0]["content"][0]["text"]
    assert "Logging in again will not help" in text and "admin" not in text
    assert "tools/call" not in [call.method for call in app.calls]


@pytest.mark.parametrize(("groups", "expected_text"), [([], "This account has no access"), (["admin"], "Only /tmp.")])
async def test_explain_with_role_that_reads_tool_agrees_with_guard(app, issuer, policy_file, groups, expected_text):
    path = policy_file(
        """unmatched = "deny"
        roles = [
            {name = "staff", tools = ["*"], when = '"staff" in claims.groups && tool.annotations.readOnlyHint'},
            {name = "admin", tools = ["*"], when = '"admin" in claims.groups'},
        ]
        rules = [{tools = ["delete_file"], grants = false, when = 'args.path.within("/tmp")', message = "Only /tmp."}]
        """
    )
    params = {"name": "delete_file", "arguments": {"path": "/etc/x"}}
    reply = await send_rpc(Guard(app, path), "tools/call", params, token=issuer.create_token(groups=groups))
    text = reply.result["content"][0]["text"]
    assert text.startswith(expected_text) and "tools/call" not in [call.method for call in app.calls]
    claims = json.dumps({"sub": "alice", "groups": groups})
    result = await run_command(
        "explain", path, "--tool", "delete_file", "--args", '{"path": "/etc/x"}', "--claims", claims
    )
    outcome = result.stdout.splitlines()[-1]
    assert "rejected with a tool error" in outcome and text in outcome


async def test_dry_run_on_annotations_logs_and_allows(new_guard, app, issuer, caplog):
    rule = {"tools": ["*"], "when": "tool.annotations.readOnlyHint", "enforce": False}
    guard = new_guard(rules=[rule], unmatched="allow")
    for name, expected_count in ("read_file", 0), ("delete_file", 1), ("unlisted", 2):
        await send_rpc(guard, "tools/call", {"name": name}, token=issuer.create_token())
        assert (app.calls[-1].params["name"], caplog.text.count("Dry run")) == (name, expected_count)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("restriction", [{"deny": True}, {"when": "claims.sub == 'bob'"}])
async def test_rule_message_is_sent_in_band(new_guard, app, issuer, restriction, legacy):
    rule = {"tools": ["delete_file"], "prompts": ["draft"], **restriction}
    guard = new_guard(rules=[rule, rule | {"message": "Archive it instead."}], unmatched="allow")
    options = {"token": issuer.create_token(), "legacy": legacy}
    result = (await send_rpc(guard, "tools/call", {"name": "delete_file"}, **options)).result
    assert (result["isError"], result["content"]) == (True, [{"type": "text", "text": "Archive it instead."}])
    reply = await send_rpc(guard, "prompts/get", {"name": "draft"}, **options)
    assert (reply.status, reply.error["code"], reply.error["message"]) == (200, 403, "Archive it instead.")
    assert app.calls == []


async def test_restricting_pattern_without_tool_is_logged_once(new_guard, issuer, caplog):
    guard = new_guard(rules=[{"tools": ["delete-file", "drop_tabel"], "deny": True}], unmatched="allow")
    for scope in "a", "b":
        await send_rpc(guard, "tools/list", token=issuer.create_token(scope=scope))
    [message] = [message for message in caplog.messages if "matches no tool" in message]
    assert message.startswith("rules #1: the pattern 'drop_tabel'")


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"roles": ROLES, "unmatched": "allow"}, 'require unmatched = "deny"'),
        ({"roles": [{"name": "a"}]}, "at least one of"),
        ({"roles": [{"name": "a", "tools": ["*"], "enforce": False}]}, "no dry run"),
        ({"roles": [{"name": "a", "prompts": ["*"], "when": "tool.annotations.readOnlyHint"}]}, "only tools"),
        ({"rules": [{"prompts": ["*"], "when": "tool.annotations.readOnlyHint"}]}, "only tools"),
        ({"rules": [{"tools": ["*"], "scopes": ["a"], "message": "No."}]}, "has neither"),
        ({"rules": [{"tools": ["*"], "grants": False}]}, "neither grants nor restricts"),
        ({"rules": [{"tools": ["*"], "grants": False, "anonymous": True}]}, "conflicts"),
    ],
)
def test_ineffective_role_or_rule_raises_policy_error(settings, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        Policy(**{"resource": RESOURCE, "unmatched": "deny"} | settings)
