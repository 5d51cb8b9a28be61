"""The app parses each request that `Protocol` forwards as the same message that the middleware validated."""

import json
from collections import Counter

import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import types
from mcp.server import Server

from mcpguard.asgi.context import get_context
from mcpguard.asgi.lifespan import run_lifespan
from mcpguard.middleware import Protocol
from mcpguard.wire.headers import encode_header_value
from tests.support.asgi import CAPABILITIES_KEY, VERSION, VERSION_KEY, send_http

NAME_KEYS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
META = json.dumps({VERSION_KEY: VERSION, CAPABILITIES_KEY: {}})
NAMES = ["read", "erase", "Erase", " erase", "era\0se", "é", "😀", "file:///a/../b", "FILE:///%61"]
EDGE_CASE_VALUES = [
    "null",
    "true",
    "-0",
    "1.0",
    "1e2",
    "1e999",
    "9" * 30,
    "0.1" + "1" * 30,
    "NaN",
    "01",
    '"\\ud800"',
    "[]",
]
KEY_VARIANTS = [str, str.upper, str.title, lambda key: key.replace("s", "\u017f"), "{} ".format, lambda key: "result"]

methods, names = st.sampled_from(list(NAME_KEYS)), st.sampled_from(NAMES)
string_encoders = st.sampled_from(
    [
        json.dumps,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: '"{}"'.format("".join(f"\\u{unit}" for unit in text.encode("utf-16-be").hex(" ", 2).split())),
    ]
)


def encode_json(value, encode_string):
    """Encode `value`: an object as a list of pairs, which may repeat a key, or a string that is already JSON."""
    if isinstance(value, str):
        return value
    return (
        "{" + ",".join(f"{encode_string(key)}\t: {encode_json(member, encode_string)}" for key, member in value) + "}"
    )


@st.composite
def requests(draw):
    """Generate the body and headers of a valid request, with up to two members changed or duplicated by variant."""
    method, name, is_legacy, encode_string = draw(methods), draw(names), draw(st.booleans()), draw(string_encoders)
    arguments = [("owner", encode_string("alice"))]
    params = [
        (NAME_KEYS[method], encode_string(name)),
        ("arguments", arguments),
        *([] if is_legacy else [("_meta", META)]),
    ]
    envelope = [("method", encode_string(method)), ("params", params), ("jsonrpc", '"2.0"'), ("id", "1")]
    values = (names | methods).map(encode_string) | st.sampled_from(EDGE_CASE_VALUES)
    for pairs in draw(st.lists(st.sampled_from([envelope, params, arguments]), max_size=2)):
        key, _ = pair = draw(st.sampled_from(pairs))
        if draw(st.booleans()):
            key = draw(st.sampled_from(KEY_VARIANTS))(key)
        else:
            pairs.remove(pair)
        pairs.insert(draw(st.sampled_from([0, len(pairs)])), (key, draw(values)))
    frame = draw(st.sampled_from(["{}"] * 20 + [" {}\n", "[{}]", "\ufeff{}", "{0}{0}", "{}\0"]))
    headers = {
        "mcp-protocol-version": "2025-11-25" if is_legacy else VERSION,
        "mcp-method": draw(st.sampled_from([method] * 10 + list(NAME_KEYS))),
        "mcp-name": encode_header_value(name).decode(),
    }
    return frame.format(encode_json(envelope, encode_string)).encode(), headers


def parse_like_sdk(body):
    message = types.jsonrpc_message_adapter.validate_python(pydantic_core.from_json(body), by_name=False)
    return message.method, message.params or {}


def parse_case_insensitively(body, order):
    """Parse like a parser that ignores the case of keys. `order` selects the first or last of duplicate keys."""

    def get_member(pairs, expected_key):
        return next((value for key, value in order(pairs or ()) if key.casefold() == expected_key), None)

    envelope = json.loads(body, object_pairs_hook=tuple)
    method = get_member(envelope, "method")
    return method, get_member(get_member(envelope, "params"), NAME_KEYS[method]) if method in NAME_KEYS else None


@pytest.fixture(scope="module")
async def server():
    """An SDK server that appends the parameters of each handler call to `handled_calls`."""

    def create_handler(method, result):
        async def handle(context, params):
            app.handled_calls.append((method, getattr(params, NAME_KEYS[method]), getattr(params, "arguments", None)))
            return result

        return handle

    app = Server(
        "parsers",
        on_call_tool=create_handler("tools/call", types.CallToolResult(content=[])),
        on_get_prompt=create_handler("prompts/get", types.GetPromptResult(messages=[])),
        on_read_resource=create_handler("resources/read", types.ReadResourceResult(contents=[])),
    ).streamable_http_app(stateless_http=True, json_response=True, host="mcp.example.com")
    app.handled_calls, app.outcomes = [], Counter()
    async with run_lifespan(app):
        yield app
    # A middleware that rejects every request would pass every other assertion.
    assert all(app.outcomes[outcome] for outcome in ("rejected", "ran legacy", "ran stateless")), app.outcomes


@settings(max_examples=1000)
@given(request=requests())
async def test_app_parses_same_method_name_and_arguments_as_protocol(server, request):
    forwarded = []

    async def recording_app(scope, receive, send):
        async def record_receive():
            received = await receive()
            forwarded.append((scope, received["body"]))
            return received

        await server(scope, record_receive, send)

    server.handled_calls.clear()
    body, headers = request
    response = await send_http(Protocol(recording_app), body=body, headers=headers)
    if not forwarded:
        assert response.status == 400
        server.outcomes["rejected"] += 1
        return

    [(scope, body)] = forwarded
    validated = get_context(scope).request
    assert (
        parse_case_insensitively(body, iter)
        == parse_case_insensitively(body, reversed)
        == (validated.method, validated.name)
    )
    # Compare by repr, because 1 == 1.0 == True.
    assert repr(parse_like_sdk(body)) == repr((validated.method, validated.params))
    forwarded_headers = dict(scope["headers"])
    if validated.name is not None and b"mcp-method" in forwarded_headers:
        assert (forwarded_headers[b"mcp-method"], forwarded_headers[b"mcp-name"]) == (
            validated.method.encode(),
            encode_header_value(validated.name),
        )
    if server.handled_calls:
        arguments = None if validated.method == "resources/read" else validated.params.get("arguments")
        assert repr(server.handled_calls) == repr([(validated.method, validated.name, arguments)])
        server.outcomes["ran stateless" if validated.version else "ran legacy"] += 1
