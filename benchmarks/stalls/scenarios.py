"""Each scenario returns a guard and a request for it."""

import hashlib
import json
from functools import partial

from benchmarks.apps import create_event_stream_app, create_json_app
from benchmarks.context import FIVE_RULES
from benchmarks.growth.stdio import STDIO_SERVER
from benchmarks.messages import TTL_MS, MCPRequest, create_tool_list, encode_message, encode_response
from benchmarks.stalls.values import LARGE_OBJECTS
from mcpguard.proxy import StdioProxy

PLACEHOLDER = {"placeholder": True}
_PLACEHOLDER_TEXT = b'{"placeholder":true}'
_CONFIRMATION_RULE = {"tools": ["*"], "confirm": "Run this tool?"}
_NAME_RULE = {"resources": ["data://*"], "when": r'name.matches(r"^data://[\p{L}\d/]{1,200}$")'}


def _create_request(context, method, text, /, **params):
    """Return a request in which the JSON `text` replaces `PLACEHOLDER`."""
    request = MCPRequest(method, context.token, **params)
    request.replace_body(request.body.replace(_PLACEHOLDER_TEXT, text))
    return request


def _create_tool_app(schema=frozendict(), **members):
    return create_json_app({"tools": [{"name": "tool", "inputSchema": dict(schema)}], **members})


def create_call(context, text, app=None, params=frozendict(), **settings):
    guard = context.create_guard(app or _create_tool_app(), with_secret=True, **settings)
    params = {"name": "tool", "arguments": PLACEHOLDER, **params}
    return guard, _create_request(context, "tools/call", text, **params)


def create_validated_call(context, text, schema):
    return create_call(context, text, _create_tool_app({"properties": {"a": schema}}), validate_arguments=True)


def create_conditional_call(context, text, condition, **options):
    return create_call(context, text, rules=[{"tools": ["*"], "when": condition}], **options)


def create_call_with_conditions(context, text, condition_count):
    rules = [{"tools": ["*"], "when": f"size(args.a) > {index}"} for index in range(condition_count)]
    return create_call(context, text, rules=rules)


def create_tool_search(context):
    tools = create_tool_list(2000)["tools"]
    result = {"content": [{"type": "text", "text": json.dumps(tools)}], "structuredContent": {"result": tools}}
    guard = context.create_guard(create_json_app(result), rules=FIVE_RULES)
    return guard, MCPRequest("tools/call", context.token, name="search_tools", arguments={"query": "search"})


def create_call_with_meta(context, text):
    params = {"legacy": True, "arguments": {}, "_meta": {"example.com/data": PLACEHOLDER}}
    return create_call(context, text, params=params, validate_arguments=True)


def create_bulk_call(context, text):
    arguments = {"tool": "tool", "tool_arguments": [PLACEHOLDER, *[{}] * 30]}
    params = {"name": "call_tool_bulk", "arguments": arguments}
    return create_conditional_call(context, text, "!has(args.force)", params=params)


def create_bulk_call_with_names(context, name, key):
    calls = [{"tool": f"{name}{index}", key: 0, "arguments": {"a": [{"b": 0}] * 450}} for index in range(100)]
    params = {"name": "call_tools_bulk", "arguments": {"tool_calls": calls}}
    limits = [{"tools": ["*"], "rate": "1000/minute", "per": "all"}]
    return create_conditional_call(context, b"", "size(args.a) > 0", params=params, limits=limits)


def create_cached_list(context, text):
    guard = context.create_guard(_create_tool_app(ttlMs=TTL_MS, resultType="complete"))
    return guard, _create_request(context, "tools/list", text, filter=PLACEHOLDER)


def create_completion(context, text):
    params = {"ref": {"type": "ref/resource", "uri": "data://{a}"}, "context": {"arguments": PLACEHOLDER}}
    return context.create_guard(rules=[_NAME_RULE]), _create_request(context, "completion/complete", text, **params)


def create_prompt_response(context, text):
    request = MCPRequest("ping", context.token, legacy=True)
    body = encode_message(id="mcpguard-confirm-1", error={"code": 1, "message": "declined", "data": PLACEHOLDER})
    request.replace_body(body.replace(_PLACEHOLDER_TEXT, text))
    return context.create_guard(rules=[_CONFIRMATION_RULE]), request


def create_stdio_call(context, text):
    return create_call(context, text, StdioProxy(STDIO_SERVER), {"_meta": {"progressToken": 1}})


def create_subscription(context, rule, segment):
    uris = [f"data://{index}/{segment}" for index in range(1000)]
    request = MCPRequest("subscriptions/listen", context.token, notifications={"resourceSubscriptions": uris})
    return context.create_guard(rules=[rule]), request


def create_resource_list(context, rules, as_events=False):
    result = {"resources": [{"uri": f"data://reports/{index}", "name": "report"} for index in range(1000)]}
    app = create_event_stream_app(encode_response(result)) if as_events else create_json_app(result)
    return context.create_guard(app, rules=rules), MCPRequest("resources/list", context.token)


def _create_irregular_text(length):
    """Return `a` and `b` in an order that defeats the state cache of a regular expression engine."""
    return bytes(b"ab"[byte & 1] for byte in hashlib.shake_128().digest(length))


def _create_with_large_object(create_scenario, create_text, context):
    return create_scenario(context, create_text())


_LARGE_OBJECT_SCENARIOS = {
    "call": partial(create_call, audit=True, telemetry=True, audit_arguments={"*": ["a"]}),
    "condition": partial(create_conditional_call, condition="size(args.a) > 0"),
    "unread-argument": partial(create_conditional_call, condition="!has(args.force)"),
    "validation": partial(create_validated_call, schema={"uniqueItems": True, "items": {"minimum": 0}}),
    "meta": create_call_with_meta,
    "dispatcher": create_bulk_call,
    "confirmation": partial(create_call, rules=[_CONFIRMATION_RULE]),
    "request-state": partial(create_call, app=_create_tool_app(resultType="input_required", requestState="state")),
    "prompt-response": create_prompt_response,
    "stdio": create_stdio_call,
    "cache-key": create_cached_list,
    "completion": create_completion,
}
_LARGE_INTEGERS = b'{"a":%a}' % [10**30 + index for index in range(5000)]
_SHORT_STRINGS = b'{"a":[%b]}' % b",".join(['"Müller"'.encode()] * 99)
_MANY_KEYS = json.dumps({"a": {f"key-{index}": index for index in range(9000)}}).encode()
_IRREGULAR_TEXT = b'{"a":"%b"}' % _create_irregular_text(100_000)

SCENARIOS = {
    **{
        f"{group}.{name}": partial(_create_with_large_object, create_scenario, create_text)
        for group, create_scenario in _LARGE_OBJECT_SCENARIOS.items()
        for name, create_text in LARGE_OBJECTS.items()
    },
    "validation.unique-items": partial(create_validated_call, text=_LARGE_INTEGERS, schema={"uniqueItems": True}),
    "validation.pattern": partial(create_validated_call, text=_IRREGULAR_TEXT, schema={"pattern": "a[ab]{200}c"}),
    "condition.pattern": partial(
        create_conditional_call, text=_SHORT_STRINGS, condition=r'args.a.all(x, x.matches(r"^[\p{L} ]{1,100}$"))'
    ),
    "condition.many-values": partial(create_call_with_conditions, text=_MANY_KEYS, condition_count=1),
    "condition.many-conditions": partial(create_call_with_conditions, text=_MANY_KEYS, condition_count=20),
    "list.search": create_tool_search,
    "dispatcher.many-calls": partial(create_bulk_call_with_names, name="tool", key="key"),
    "dispatcher.long-names": partial(create_bulk_call_with_names, name="aB" * 4000, key="\ufdfa" * 1900),
    "dispatcher.expanding-names": partial(create_bulk_call_with_names, name="\ufdfa" * 4000, key="key"),
    "list.condition": partial(create_resource_list, rules=[_NAME_RULE]),
    "list.event-stream": partial(create_resource_list, rules=[_NAME_RULE], as_events=True),
    "list.rules": partial(create_resource_list, rules=[{"resources": [f"data://reports/{n}*"]} for n in range(1000)]),
    "subscription.condition": partial(create_subscription, rule=_NAME_RULE, segment="x" * 180),
    "subscription.encoded": partial(create_subscription, rule={"resources": ["data://*"]}, segment="%2541/" * 30),
    "subscription.non-ascii": partial(create_subscription, rule={"resources": ["data://*"]}, segment="\ufdfa" * 180),
}
