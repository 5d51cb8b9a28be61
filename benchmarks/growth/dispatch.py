"""Roles, and tools that call or list other tools."""

import json
from functools import partial

from benchmarks.apps import create_json_app
from benchmarks.context import FIVE_RULES
from benchmarks.growth import register_check
from benchmarks.messages import MCPRequest, create_table_arguments, create_tool_call, create_tool_list


@register_check("roles.call", 20, "roles")
async def create_call_with_roles(context, role_count):
    guard, token = _create_guard_with_roles(context, role_count, lambda _: "search_*", tool_count=1)
    return partial(create_tool_call(token).fetch_result, guard)


@register_check("roles.list", 20, "roles and tools")
async def create_list_with_roles(context, count):
    guard, token = _create_guard_with_roles(context, count, "search_{}".format, tool_count=count)
    return partial(MCPRequest("tools/list", token).send_to, guard)


@register_check("dispatcher.bulk", 10, "calls", rules=FIVE_RULES)
@register_check(
    "dispatcher.bulk-condition", 10, "calls", rules=[{"tools": ["search_*"], "when": "size(args.rows) > 0"}]
)
async def create_bulk_call(context, call_count, rules):
    guard = context.create_guard(create_json_app(create_tool_list(1)), rules=[*rules, {"tools": ["call_tool_bulk"]}])
    arguments = {"tool": "search_0", "tool_arguments": [create_table_arguments(1)] * call_count}
    request = MCPRequest("tools/call", context.token, name="call_tool_bulk", arguments=arguments)
    return partial(request.fetch_result, guard)


@register_check("dispatcher.search", 50, "tools")
async def create_tool_search(context, tool_count):
    tools = create_tool_list(tool_count)["tools"]
    result = {"content": [{"type": "text", "text": json.dumps(tools)}], "structuredContent": {"result": tools}}
    guard = context.create_guard(create_json_app(result), rules=FIVE_RULES)
    request = MCPRequest("tools/call", context.token, name="search_tools", arguments={"query": "search"})
    return partial(request.fetch_result, guard)


def _create_guard_with_roles(context, role_count, get_pattern, tool_count):
    """Return a guard, and a token that holds only its last role."""
    roles = [
        {"name": f"team-{n}", "when": f'"team-{n}" in claims.groups', "tools": [get_pattern(n)]}
        for n in range(role_count)
    ]
    guard = context.create_guard(create_json_app(create_tool_list(tool_count)), roles=roles, unmatched="deny")
    return guard, context.issuer.create_token(groups=[f"team-{role_count - 1}"])
