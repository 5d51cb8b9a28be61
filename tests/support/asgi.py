"""A minimal MCP app that records its requests, and functions that send requests directly to an ASGI app."""

import asyncio
import inspect
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from mcpguard import Guard, current_principal
from tests.support.issuer import RESOURCE

VERSION = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"


def encode_event(message):
    return f"event: message\r\ndata: {json.dumps(message)}\r\n\r\n".encode()


def build_notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


def build_event_stream(chunks, **options):
    return StreamingResponse(chunks, media_type="text/event-stream", **options)


class RecordingApp:
    """An ASGI app that appends each request to `calls` and responds with `handler(call)`.

    `handler` may be async. It returns a JSON-RPC result or a Starlette response.
    """

    def __init__(self, handler=lambda call: {"resultType": "complete"}):
        self.handler = handler
        self.streams = False
        self.headers = {}
        self.calls = []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            self.calls.append(SimpleNamespace(scope=scope))
            return
        request = Request(scope, receive)
        body = await request.body()
        message = json.loads(body) if body.startswith(b"{") else {}
        call = SimpleNamespace(scope=scope, headers=request.headers, body=body, principal=current_principal())
        call.id, call.method, call.params = message.get("id"), message.get("method"), message.get("params")
        self.calls.append(call)
        response = self.handler(call)
        response = await response if inspect.isawaitable(response) else response
        if not isinstance(response, Response):
            payload = {"jsonrpc": "2.0", "id": call.id, "result": response}
            response = build_event_stream([encode_event(payload)]) if self.streams else JSONResponse(payload)
            response.headers.update(self.headers)
        await response(scope, receive, send)


@dataclass
class RecordedResponse:
    status: int | None = None
    headers: Headers | None = None
    chunks: list = field(default_factory=list)
    complete: bool = False
    body_was_read: bool = False

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def messages(self):
        if self.headers["content-type"].startswith("text/event-stream"):
            return [json.loads(line[5:]) for line in self.body.splitlines() if line.startswith(b"data: {")]
        return [json.loads(self.body)]

    @property
    def result(self):
        return self.messages[-1]["result"]

    @property
    def error(self):
        return self.messages[-1]["error"]

    @property
    def status_and_reason(self):
        """The HTTP status and the reason code."""
        return self.status, self.error["data"]["reason"]


async def send_http(app, method="POST", path="/mcp", *, body=b"", headers=None, token=None, reply=None, **scope):
    """Send one HTTP request to `app` and return the `RecordedResponse`.

    A header whose value is None is omitted, and one whose value is a list is repeated. `body` may be a list of
    chunks. Pass a `RecordedResponse` as `reply` to inspect a stream before it completes.
    """
    default_headers = {"host": "mcp.example.com", "content-type": "application/json"}
    default_headers |= {"accept": "application/json, text/event-stream", "authorization": token and f"Bearer {token}"}
    raw_headers = [
        (name.encode(), value.encode("latin-1"))
        for name, values in (default_headers | (headers or {})).items()
        for value in (values if isinstance(values, list) else [values])
        if value is not None
    ]
    chunks = list(body) if isinstance(body, list) else [body]
    reply = reply or RecordedResponse()

    async def receive():
        if not chunks:
            await asyncio.Event().wait()
        reply.body_was_read = True
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send(message):
        assert not reply.complete
        if message["type"] == "http.response.start":
            assert reply.status is None
            reply.status, reply.headers = message["status"], Headers(raw=list(message["headers"]))
        else:
            reply.chunks.append(message.get("body", b""))
            reply.complete = not message.get("more_body")

    scope = {"type": "http", "method": method, "path": path, "headers": raw_headers} | scope
    await app({"query_string": b"", "root_path": "", "client": ("127.0.0.1", 1)} | scope, receive, send)
    if reply.complete and "content-length" in reply.headers:
        assert reply.headers.getlist("content-length") == [str(len(reply.body))]
    return reply


def build_message(method, params=None, *, id=1, meta=None, legacy=False):
    """Return the body and the MCP headers of a JSON-RPC request, or of a notification if `id` is None."""
    params = dict(params or {})
    headers = {"mcp-protocol-version": "2025-11-25"}
    if not legacy:
        meta = {VERSION_KEY: VERSION, CAPABILITIES_KEY: {}} | (meta or {})
        name = params.get("name") or params.get("uri") or params.get("taskId")
        headers = {"mcp-protocol-version": VERSION, "mcp-method": method, "mcp-name": name}
    if meta:
        params["_meta"] = {key: value for key, value in meta.items() if value is not None}
    message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})
    return json.dumps(message).encode(), headers


async def send_rpc(app, method, params=None, *, id=1, meta=None, legacy=False, headers=None, **options):
    body, default_headers = build_message(method, params, id=id, meta=meta, legacy=legacy)
    return await send_http(app, body=body, headers=default_headers | (headers or {}), **options)


@pytest.fixture
def app():
    return RecordingApp()


@pytest.fixture
def new_guard(app, issuer):
    """A factory of guards that wrap `app` and trust `issuer`. Keyword arguments are policy keys."""
    return lambda **settings: Guard(app, **{"resource": RESOURCE, "issuers": [{"url": issuer.url}]} | settings)


@pytest.fixture
def guard(new_guard):
    return new_guard()
