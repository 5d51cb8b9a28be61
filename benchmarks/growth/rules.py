"""Rules, list filtering, conditions, argument validation and rate limits."""

import itertools
from functools import partial

from benchmarks.apps import StubApp, create_event_stream_app, create_json_app
from benchmarks.context import FIVE_RULES
from benchmarks.growth import register_check
from benchmarks.messages import (
    DOCUMENT_URI,
    RESOURCE,
    MCPRequest,
    create_read_result,
    create_table_arguments,
    create_tool_call,
    create_tool_list,
    encode_response,
)
from mcpguard import Policy


@register_check("filter.tools", 100, "tools")
@register_check("filter.tools-event-stream", 100, "tools", as_events=True)
@register_check("filter.tools-condition", 100, "tools", rules=[{"tools": ["*"], "when": 'claims.sub == "alice"'}])
async def create_tool_filter(context, tool_count, as_events=False, rules=FIVE_RULES):
    result = create_tool_list(tool_count)
    app = create_event_stream_app(encode_response(result)) if as_events else create_json_app(result)
    return partial(MCPRequest("tools/list", context.token).send_to, context.create_guard(app, rules=rules))


@register_check("filter.resources", 1000, "resources")
async def create_resource_filter(context, resource_count):
    resources = [{"uri": f"data://reports/2026/q{n}.csv", "name": f"q{n}"} for n in range(resource_count)]
    guard = context.create_guard(create_json_app({"resources": resources}), rules=FIVE_RULES)
    return partial(MCPRequest("resources/list", context.token).send_to, guard)


@register_check("filter.new-resources", 100, "resources")
async def create_new_resource_filter(context, resource_count):
    template = encode_response({"resources": [{"uri": f"data://reports/DAY/q{n}.csv"} for n in range(resource_count)]})
    app, days = StubApp([], [(b"content-type", b"application/json")]), itertools.count()
    guard, request = context.create_guard(app, rules=FIVE_RULES), MCPRequest("resources/list", context.token)

    async def list_new_resources():
        app.chunks = [template.replace(b"DAY", b"%d" % next(days))]
        await request.send_to(guard)

    return list_new_resources


@register_check("filter.templates", 20, "templates and rules")
async def create_template_filter(context, count):
    templates = [{"uriTemplate": f"data://team-{n}/{{path}}", "name": f"team {n}"} for n in range(count)]
    rules = [{"resources": [f"data://team-{n}/*"], "scopes": [f"team-{n}"]} for n in range(count)]
    guard = context.create_guard(create_json_app({"resourceTemplates": templates}), rules=rules)
    return partial(MCPRequest("resources/templates/list", context.token).send_to, guard)


@register_check("rules.uri-length", 800, "characters")
async def create_long_uri_read(context, length):
    guard, serial_numbers = context.create_guard(rules=FIVE_RULES), itertools.count()
    prefix = "data://" + "Q3%20plans/2026/" * (length // 16 - 1)
    return lambda: MCPRequest("resources/read", context.token, uri=f"{prefix}{next(serial_numbers)}").send_to(guard)


@register_check("rules.subscription", 100, "resources")
async def create_subscription(context, uri_count):
    uris = [f"data://reports/2026/q{n}.csv" for n in range(uri_count)]
    request = MCPRequest("subscriptions/listen", context.token, notifications={"resourceSubscriptions": uris})
    return partial(request.send_to, context.create_guard(rules=FIVE_RULES))


@register_check("rules.private-result", 2**20, "bytes", cache_scope="private")
@register_check("rules.public-result", 2**20, "bytes", cache_scope="public")
async def create_protected_read(context, size, cache_scope):
    app = create_json_app(create_read_result(size, cacheScope=cache_scope))
    guard = context.create_guard(app, rules=[{"resources": ["data://*"], "scopes": ["mcp"]}])
    return partial(MCPRequest("resources/read", context.token, uri=DOCUMENT_URI).send_to, guard)


@register_check("condition.count", 2, "conditions")
async def create_many_conditions(context, count):
    return _create_conditional_call(context, context.token, 1, [f"args.rows[0].id <= {n}" for n in range(count)])


@register_check("condition.groups", 50, "groups")
async def create_group_condition(context, group_count):
    token = context.issuer.create_token(groups=[f"team-{n}" for n in range(group_count)])
    return _create_conditional_call(context, token, 1, ['"team-" + string(args.rows[0].id) in claims.groups'])


@register_check("condition.loop", 30, "objects", condition="args.rows.all(row, row.id >= 0)")
@register_check("condition.size", 300, "objects", condition="args.rows.size() > 0")
async def create_argument_condition(context, row_count, condition):
    return _create_conditional_call(context, context.token, row_count, [condition])


@register_check("validation.arguments", 1000, "objects")
async def create_argument_validation(context, row_count):
    guard = context.create_guard(create_json_app(create_tool_list(1)), validate_arguments=True)
    return partial(create_tool_call(context.token, create_table_arguments(row_count)).send_to, guard)


@register_check("validation.schema-fetch", 100, "tools")
async def create_schema_fetch(context, tool_count):
    guard = context.create_guard(create_json_app(create_tool_list(tool_count)), validate_arguments=True)
    request = create_tool_call(context.token, create_table_arguments(1))

    async def call_and_discard_schemas():
        await request.send_to(guard)
        await guard.reload(guard.policy)

    return call_and_discard_schemas


@register_check("limits.memory", 2, "limits")
@register_check("limits.redis", 2, "limits", store_kind="redis")
async def create_limited_call(context, limit_count, store_kind=None):
    settings = {"store": await context.create_store_url(store_kind)} if store_kind else {}
    guard = context.create_guard(limits=[{"rate": f"{10**9 + n}/hour"} for n in range(limit_count)], **settings)
    return partial(create_tool_call(context.token).send_to, await context.start_app(guard))


@register_check("limits.load", 100, "limits")
async def create_policy_load(context, limit_count):
    async def load_policy():
        Policy(resource=RESOURCE, limits=[{"tools": [f"tool_{n}"], "rate": "60/minute"} for n in range(limit_count)])

    return load_policy


def _create_conditional_call(context, token, row_count, conditions):
    rules = [{"tools": ["*"]}, *({"tools": ["search_*"], "when": condition} for condition in conditions)]
    guard = context.create_guard(create_json_app(create_tool_list(1)), rules=rules)
    return partial(create_tool_call(token, create_table_arguments(row_count)).send_to, guard)
