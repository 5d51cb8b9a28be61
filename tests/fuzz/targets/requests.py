"""Targets for the parsers of requests, results, headers and URIs."""

import asyncio
import contextlib
import json
from urllib.parse import parse_qsl, quote, urlsplit

from mcpguard import Policy, Principal
from mcpguard.authorization import RuleSet
from mcpguard.authorization.dispatch import MAX_DISPATCHED_CALLS, DispatcherSet
from mcpguard.authorization.visibility import Visibility
from mcpguard.crypto import Sealer, Secret, UnsealError
from mcpguard.middleware.authorize.list_tools import ListToolFilter
from mcpguard.middleware.authorize.tool_search import find_definition
from mcpguard.oauth.resource_metadata import is_within_resource
from mcpguard.oauth.urls import build_resource_metadata_url, canonicalize_resource, get_origin, validate_secure_url
from mcpguard.oauth.www_authenticate import parse_challenges
from mcpguard.wire.errors import RequestError
from mcpguard.wire.headers import (
    decode_header_value,
    encode_header_value,
    index_headers,
    validate_mcp_headers,
)
from mcpguard.wire.json_size import iter_delimiters
from mcpguard.wire.large_requests import parse_large_request
from mcpguard.wire.legacy_sse import has_session_id, replace_session_ids
from mcpguard.wire.messages import JSONRPCMessage, Result, parse_message, replace_lone_surrogates
from mcpguard.wire.raw_json import decode_items, decode_member, decode_object_member, decode_raw_object, rebuild_request
from mcpguard.wire.redaction import redact_uri
from mcpguard.wire.requests import LARGE_REQUEST_SIZE, parse_request, validate_params
from mcpguard.wire.sse import EventSplitter
from tests.fuzz.reference import load_json

RESOURCE = "https://mcp.example.com/mcp"
SEALER = Sealer(Secret("fuzzing " * 5), "fuzzing")
SEALED = SEALER.seal_text("value", ["alice"])
PRINCIPAL = Principal(issuer="https://id.example.com", subject="alice")
POLICY = Policy(
    resource=RESOURCE,
    unmatched="deny",
    rules=[{"resources": ["file:///*"], "tools": ["read_*"]}, {"resources": ["file:///etc/*"], "deny": True}],
)
RULE_SET = RuleSet(POLICY)
DISPATCHERS = DispatcherSet([])


def check_events(data):
    def split_events(size):
        splitter = EventSplitter()
        events = [event for start in range(0, len(data), size) for event in splitter.feed(data[start : start + size])]
        events.append(splitter.flush())
        assert b"".join(event.encode() for event in events) == data
        return [event.data for event in events if event.data]

    payloads = split_events(len(data) + 1)
    assert payloads == split_events(1) == split_events(3)
    for message in filter(None, map(parse_message, payloads)):
        assert parse_message(message.encode()) is not None
    for payload in payloads:
        if (message := parse_message(payload)) is not None:
            assert parse_message(replace_lone_surrogates(payload)).encode() == message.encode()


def check_headers(data):
    """Parse `data` as header lines, a blank line and a body, and run the request checks that precede the app."""
    header_block, _, body = data.partition(b"\n\n")
    indexed = index_headers([line.partition(b": ")[::2] for line in header_block.split(b"\n")])
    for value in indexed.values():
        if (text := decode_header_value(value)) is not None:
            assert decode_header_value(encode_header_value(text)) == text
    try:
        request = parse_request(body, indexed.get(b"mcp-protocol-version", b""))
        validate_params(request)
        if request.is_stateless:
            validate_mcp_headers(request, indexed)
        asyncio.run(RULE_SET.is_allowed(request, PRINCIPAL))
    except RequestError as error:
        assert "\n" not in str(error)
        JSONRPCMessage(error=error.to_jsonrpc_error()).encode()


def check_challenges(data):
    for parameters in parse_challenges(data.decode("latin-1")).values():
        assert all(name == name.lower() for name in parameters)


def check_seals(data):
    text = data.decode(errors="replace")
    with contextlib.suppress(UnsealError):
        SEALER.unseal_text(text, ["alice"])
        assert text == SEALED
    with contextlib.suppress(UnsealError):
        assert SEALER.unseal(data, ["alice"]) == b"value"
    assert SEALER.unseal_text(SEALER.seal_text(text, [text]), [text]) == text


def check_resources(data):
    url = data.decode(errors="replace")
    if canonicalize_resource(url) == RESOURCE:
        assert get_origin(url) == "https://mcp.example.com"
    is_within_resource(url, RESOURCE)
    if is_within_resource(RESOURCE, url):
        assert get_origin(url) == "https://mcp.example.com"
    with contextlib.suppress(RequestError):
        assert not (Visibility(RULE_SET, PRINCIPAL).is_listed("resources", url) and url.startswith("file:///etc/"))
    try:
        validate_secure_url(url)
    except ValueError:
        return
    assert get_origin(build_resource_metadata_url(url)) == get_origin(url)


def check_normalization(data):
    """The body that the app receives has no repeated key, and differs from `data` only in null members."""

    def build_object(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    def remove_null_members(message):
        return {key: value for key, value in message.items() if value is not None}

    try:
        request = parse_request(data)
    except RequestError:
        return
    forwarded = load_json(request.body, object_pairs_hook=build_object)
    for select_pairs in list, reversed:  # A parser keeps either the last or the first value of a repeated key.
        original = load_json(data, object_pairs_hook=lambda pairs, select=select_pairs: dict(select(pairs)))
        assert remove_null_members(forwarded) == remove_null_members(original)
    assert request.method == forwarded.get("method")
    assert request.method is None or request.params == (json.loads(request.body).get("params") or {})
    assert parse_request(request.body) == request


def check_value_count(data):
    """The count is exact for valid JSON, wherever a chunk ends."""

    def count_values(value):
        if type(value) is tuple:
            return 1 + (sum(1 + count_values(member) for _, member in value) or 1)
        return 1 + (sum(map(count_values, value)) or 1) if type(value) is list else 1

    try:
        value_count = count_values(load_json(data, object_pairs_hook=tuple))
    except ValueError, RecursionError:
        list(iter_delimiters(data))
        return
    for chunk_size in 1, 2, 3, 7, len(data):
        assert 1 + sum(map(len, iter_delimiters(data, chunk_size))) == value_count


def check_large_request(data):
    """Parsing in steps has the same outcome as parsing at once. The padding disables normalization."""
    body, outcomes = data.ljust(LARGE_REQUEST_SIZE + 1), []
    for parse in parse_request, lambda body: asyncio.run(parse_large_request(body, b"", 3 * len(body))):
        try:
            outcomes.append(parse(body))
        except RequestError as error:
            outcomes.append(error.reason)
    assert outcomes[0] == outcomes[1]


def check_rebuilt_request(data):
    """An edited request equals the result of parsing its new body."""
    try:
        original = parse_request(data)
    except RequestError:
        return
    raw_request = decode_raw_object(original)
    params = decode_object_member(raw_request, "params")
    params["requestState"] = "state"
    decode_object_member(params, "_meta")["key"] = [1]
    if type(items := decode_member(params, "items")) is list:
        items[:] = decode_items(items[1:])
    request = rebuild_request(original, raw_request)
    assert request == parse_request(request.body)


def check_redaction(data):
    """No password or query value that `urlsplit` finds is in the result."""
    uri = data.decode(errors="replace")
    redacted = redact_uri(uri)
    try:
        parts = urlsplit(uri)
    except ValueError:
        return
    secrets = [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    if parts.scheme and uri.isprintable() and uri.count("secret") == 1 and any("secret" in text for text in secrets):
        assert "secret" not in redacted


def check_session_ids(data):
    """Each session ID that `parse_qsl` finds in a query is detected and replaced."""
    assert replace_session_ids(data, lambda session_id: session_id) == data
    query = quote(data, safe="%&;=?+[]")
    for name, value in parse_qsl(replace_session_ids(query.encode(), lambda _: b"replaced").decode()):
        if name in ("session_id", "sessionId") and not value.startswith(";"):
            assert value.startswith("replaced")
            assert has_session_id(query.encode())


def check_dispatchers(data):
    """A call through FastMCP's dispatchers is rejected, or resolves to every tool that it invokes."""

    def iter_invoked_tools(name, arguments):
        if type(name) is not str or type(arguments) is not dict:
            return
        calls = []
        if name == "call_tool":
            calls = [(arguments.get("name"), arguments.get("arguments") or {})]
        elif name == "call_tool_bulk" and type(batch := arguments.get("tool_arguments")) is list:
            calls = [(arguments.get("tool"), item) for item in batch]
        elif name == "call_tools_bulk" and type(batch := arguments.get("tool_calls")) is list:
            calls = [(item.get("tool"), item.get("arguments") or {}) for item in batch if type(item) is dict]
        for call in calls:
            if type(call[0]) is str:
                yield call
                yield from iter_invoked_tools(*call)

    try:
        request = parse_request(b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":%b}' % data)
        children = list(DISPATCHERS.iter_dispatched_requests(request))
    except RequestError:
        return
    assert len(children) <= MAX_DISPATCHED_CALLS
    resolved_calls = [(child.name, child.params["arguments"]) for child in children]
    for call in iter_invoked_tools(request.name, request.params.get("arguments")):
        assert call in resolved_calls


def check_search_results(data):
    """Filtering removes the tool `hidden` from each encoding of a search result, and changes nothing else."""

    def filter_result(hidden_name):
        async def is_listed(_, entry):
            return entry.name != hidden_name

        return asyncio.run(ListToolFilter(DISPATCHERS.find_dispatcher("search_tools"), is_listed).filter_result(result))

    def get_names(entries):
        return [entry.get("name") for entry in entries if type(entry) is dict]

    try:
        entries = load_json(data)
    except ValueError, RecursionError:
        entries = None
    text = data.decode(errors="replace")
    members = {"content": [{"type": "text", "text": text}]}
    if type(entries) is list and (message := parse_message(b'{"id":1,"result":{"a":{"result":%b}}}' % data)):
        members["structuredContent"] = message.result.get_members()["a"]
    result = Result.from_members(members)
    assert filter_result(None).text == result.text
    filtered = filter_result("hidden")
    assert find_definition(filtered, "search_tools", "hidden") is None
    if definition := find_definition(result, "search_tools", "read"):
        assert load_json(definition)["name"] == "read"
    filtered_text = load_json(bytes(filtered.get_members()["content"]))[0]["text"]
    if type(entries) is list:
        names = get_names(load_json(filtered_text.encode()))
        assert "hidden" not in names
        assert len(names) == len(get_names(entries)) - get_names(entries).count("hidden")
    elif text.startswith("### hidden\n"):
        assert len(filtered_text) < len(text)


_META = (
    b'"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}'
)

CORPUS = {
    check_events: [
        b'id: 1\r\nevent: message\r\ndata: {"id":1,"result":{"ttlMs":5,"a":[]}}\r\n\r\n: ping\n',
        b'data: {"id":1,"result":{"a":"\\ud83d\\ude00 \\\\ud83d"}}\n\n',
        b'\xef\xbb\xbfdata: {"method":"a",\rdata:"params":{"b":1.5}}\r\rdata: {"id":"a","error":{"code":1}}\n\n',
    ],
    check_headers: [
        b"mcp-protocol-version: 2026-07-28\nmcp-method: resources/read\nmcp-name: =?base64?ZmlsZTovLy9h?=\n\n"
        b'{"jsonrpc":"2.0","id":1,"method":"resources/read","params":{"uri":"file:///a",%b}}' % _META,
        b'\n\n{"jsonrpc":"2.0","id":"a","method":"completion/complete","params":{"ref":{"type":"ref/resource","uri":"a"}}}',
        b'\n\n{"jsonrpc":"2.0","method":"tools/call","params":{"name":"read_a","arguments":{"a":[1]}}}',
        b"mcp-protocol-version: 2026-07-28\nmcp-method: subscriptions/listen\n\n"
        b'{"jsonrpc":"2.0","id":1,"method":"subscriptions/listen","params":'
        b'{"notifications":{"resourceSubscriptions":["file:///a"]},%b}}' % _META,
    ],
    check_challenges: [
        b'Basic abc==, Bearer error="invalid_token", scope="a \\"b", resource_metadata=https://a/b, DPoP'
    ],
    check_seals: [SEALED.encode(), SEALER.seal(b"value", ["alice"])],
    check_resources: [
        b"HTTPS://MCP.example.com:443/mcp/",
        b"http://[::1]:80/a?b#c",
        b"file:///etc/%2e/a",
        b"api://orders",
    ],
    check_normalization: [
        b'{"jsonrpc":"2.0","id":1,"id":1,"method":"tools/call","params":{"name":"a","arguments":{"b":1.10,"b":1.10}}}',
        b'{"jsonrpc":"2.0","id":null,"method":"notifications/a","result":null,"error":null,"params":{"a":[1e2,-0]}}',
        b'{"jsonrpc":"2.0","jsonrpc":"2.0","id":"a","method":null,"result":{"a":"\\u00e9","\\u0061":"\xc3\xa9"}}',
    ],
    check_value_count: [
        b'{"a":[1,{},[],"b,:[{"],"c\\"":"\\\\","d":{"e":null}}',
        b'["\\\\\\",",[[0]],"",""]',
        b"1",
        b"[1]",
    ],
    check_large_request: [
        b'{"jsonrpc":"2.0","id":1,"method":"a","params":{"a:":[{"b\\\\":":","c\\"":{}},{"b":1}]},"error":null}',
        b'{"jsonrpc":"2.0","id":1,"method":"a","params":{"a":[{"b":1,"\\u0062":{"c":2}}]}}',
        b'{"jsonrpc":"2.0","id":1,"result":{"a":{"b":1},"a":1}}',
    ],
    check_rebuilt_request: [
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","_meta":{"b":1e999},"items":[1,{"c":2.0}]}}',
        b'{"jsonrpc":"2.0","id":1,"result":{"a":[1]},"params":{"b":2}}',
        b'{"jsonrpc":"2.0","method":"a","params":null}',
    ],
    check_redaction: [
        b"postgres://app:secret@db:5432/orders?a=b#c",
        b"https://example.com:8443/@a;b=c?key=secret&d",
        b"redis://:secret@[::1]/0",
        b"https://a:b?c=@=secret",
    ],
    check_session_ids: [b"a=b&session_id=abc&sessionId=d;e", b"session%5Fid=a%20b&sessionId[]=c"],
    check_dispatchers: [
        b'{"name":"call_tool","arguments":{"name":"call_tool","arguments":{"name":"read","arguments":{"a":1}}}}',
        b'{"name":"call_tool_bulk","arguments":{"tool":"read","tool_arguments":[{"a":1},{}]}}',
        b'{"name":"call_tools_bulk","arguments":{"tool_calls":[{"tool":"read","arguments":{"a":1}},{"tool":"b"}]}}',
        b'{"name":"a_read_resource","arguments":{"uri":"file:///a"}}',
    ],
    check_search_results: [
        b'[{"name":"read","description":"a","inputSchema":{"maximum":1.50}},{"name":"hidden"},"[1]"]',
        b"### hidden\n\na\n\n**Parameters**\n- b\n\n### read\n\n**Parameters**\n- c",
        b"### read",
        b'[{"name":"read","description":"\\ud83d"},{"name":"hidden"}]',
    ],
}
