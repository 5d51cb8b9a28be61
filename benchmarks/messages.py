"""MCP requests with the headers that the SDK's client sends, and response payloads."""

import asyncio
import itertools
import json

HOST = "mcp.example.com"
RESOURCE = f"https://{HOST}/mcp"
DOCUMENT_URI = "data://document"
STATELESS_VERSION = "2026-07-28"
LEGACY_VERSION = "2025-11-25"
CLIENT_INFO = {"name": "benchmark", "version": "1.0"}
TTL_MS = 3_600_000

_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
    "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
}
_SCOPE = {
    "type": "http",
    "asgi": {"version": "3.0", "spec_version": "2.4"},
    "http_version": "1.1",
    "scheme": "https",
    "method": "POST",
    "path": "/mcp",
    "raw_path": b"/mcp",
    "root_path": "",
    "query_string": b"",
    "client": ("127.0.0.1", 1),
    "server": ("127.0.0.1", 443),
}
_CHUNK_SIZE = 64 * 1024


class MCPRequest:
    """A JSON-RPC request, encoded once so that it can be sent repeatedly. `headers` override the defaults."""

    def __init__(self, method, token, *, legacy=False, request_id=1, headers=frozendict(), **params):
        id_member = {} if method.startswith("notifications/") else {"id": request_id}
        if not legacy:
            params["_meta"] = _META | params.get("_meta", {})
        self.body = encode_message(**id_member, method=method, params=params)
        self.headers = {
            "host": HOST,
            "accept": "application/json, text/event-stream",
            "accept-encoding": "gzip, deflate",
            "user-agent": "benchmark",
            "content-type": "application/json",
            "content-length": str(len(self.body)),
            "authorization": f"Bearer {token}",
            "mcp-protocol-version": LEGACY_VERSION if legacy else STATELESS_VERSION,
        }
        if not legacy:
            self.headers["mcp-method"] = method
            if target := params.get("name") or params.get("uri"):
                self.headers["mcp-name"] = target
        self.headers |= headers
        self._scope = self._build_scope()

    def replace_body(self, body):
        self.body, self.headers["content-length"] = body, str(len(body))
        self._scope = self._build_scope()

    async def send_to(self, app):
        """Call `app` in process and return the ASGI messages of its response, whose status must be 200."""
        messages = await call_app(app, self._scope.copy(), self.body)
        assert messages[0]["status"] == 200, messages
        return messages

    async def fetch_result(self, app):
        """Return the JSON-RPC result of the response, which must not be an error."""
        _, *body_messages = await self.send_to(app)
        return parse_result(b"".join(message.get("body", b"") for message in body_messages))

    async def fetch_status(self, app):
        start_message, *_ = await call_app(app, self._scope.copy(), self.body)
        return start_message["status"]

    async def fetch_cache_status(self, app):
        start_message, *_ = await self.send_to(app)
        return dict(start_message["headers"]).get(b"cache-status", b"").decode()

    def encode_head(self):
        """Return the HTTP/1.1 request line and headers."""
        return "\r\n".join(["POST /mcp HTTP/1.1", *map(": ".join, self.headers.items()), "", ""]).encode()

    def _build_scope(self):
        return _SCOPE | {"headers": [(name.encode(), value.encode()) for name, value in self.headers.items()]}


async def call_app(app, scope, body):
    """Send an HTTP request to `app` in process, and return the ASGI messages of its response."""
    pending, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return pending.pop() if pending else await asyncio.Future()

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    return sent


def create_tool_call(token, arguments=frozendict(query="ducks", limit=5), **options):
    return MCPRequest("tools/call", token, name="search_0", arguments=dict(arguments), **options)


def cycle_requests(app, requests):
    """Return an operation that sends the next of `requests` to `app`, in round-robin order."""
    iterator = itertools.cycle(requests)
    return lambda: next(iterator).send_to(app)


def is_cache_hit(cache_status):
    return "; hit" in cache_status


def parse_result(body):
    """Return the result in a JSON body, or in the last event of an event stream."""
    message = json.loads(body if body.startswith(b"{") else body.rpartition(b"\ndata:")[2])
    assert "result" in message and not message["result"].get("isError"), message
    return message["result"]


def encode_message(**members):
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")).encode()


def encode_response(result):
    return encode_message(id=1, result=result)


def encode_event(message):
    return b"event: message\r\ndata: %b\r\n\r\n" % message


def encode_progress_messages(count):
    """Return `count` progress notifications followed by a response."""
    parameters = ({"progressToken": 1, "progress": step} for step in range(count))
    notifications = (encode_message(method="notifications/progress", params=params) for params in parameters)
    return [*notifications, encode_response({"content": []})]


def split_into_chunks(data):
    """Split `data` as reads from a socket would."""
    return [data[start : start + _CHUNK_SIZE] for start in range(0, len(data), _CHUNK_SIZE)]


def create_read_result(size, **members):
    return {"contents": [{"uri": DOCUMENT_URI, "text": "x" * size}], **members}


def create_tool_list(tool_count, **members):
    """Return a `tools/list` result of about 500 bytes per tool."""
    row_schema = {"type": "object", "properties": {"id": {"type": "integer"}, "text": {"type": "string"}}}
    properties = {"rows": {"type": "array", "items": {"$ref": "#/$defs/row"}}}
    schema = {"type": "object", "properties": properties, "$defs": {"row": row_schema}}
    tool = {"description": "words " * 42, "inputSchema": schema}
    return {"tools": [{"name": f"search_{index}", **tool} for index in range(tool_count)], **members}


def create_table_arguments(row_count):
    """Return arguments of about 100 bytes per row that match the schema in `create_tool_list`."""
    return {"rows": [{"id": index, "text": "x" * 80} for index in range(row_count)]}
