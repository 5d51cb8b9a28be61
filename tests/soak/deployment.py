"""The policy of the replicas, the server behind them, and a client that selects a replica for each request."""

import asyncio
import collections
import itertools

import httpx2
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.support.asgi import (
    CAPABILITIES_KEY,
    RecordedResponse,
    build_event_stream,
    build_message,
    build_notification,
    encode_event,
)

RATE_LIMIT = 10
LISTED_RESOURCE_COUNT = 1000
DOWNLOAD_SIZE = 50_000_000

_POLICY = r"""
resource = "{resource}"
{store_settings}
unmatched = "allow"
validate_arguments = true
scopes = ["mcp"]
issuers = [{{url = "{issuer}"}}]
cache = {{max_size = "16MB"}}
limits = [{{tools = ["limited"], rate = "{rate_limit}/hour"}}, {{tools = ["edit"], rate = "100000/minute"}}]
rules = [
  {{tools = ["delete"], confirm = "Delete it?"}},
  {{tools = ["greet"], when = 'args.a.all(x, x.matches(r"^[\p{{L}} ]{{1,100}}$"))'}},
  {{resources = ["files://*"], when = 'name.matches(r"^files://[\p{{L}}/]{{1,100}}\d+$")'}},
  {prefix_rules}
]

[broker]
upstream = "{provider}"
client_id = "broker"
client_secret_env = "PROVIDER_SECRET"
allow = true
scopes = {{mcp = true}}
"""
_ARRAY_SCHEMAS = {"deduplicate": {"items": {"type": "integer"}, "uniqueItems": True}, "greet": {}}
_TOOLS = [
    {"name": name, "inputSchema": {"type": "object", "properties": {"a": {"type": "array"} | schema}}}
    for name, schema in _ARRAY_SCHEMAS.items()
] + [{"name": name, "inputSchema": {"type": "object"}} for name in ("edit", "delete", "limited", "download")]


def build_policy(**fields):
    rules = (f'{{resources = ["files://shared/*{index}"], scopes = ["mcp"]}},' for index in range(1000))
    return _POLICY.format(rate_limit=RATE_LIMIT, prefix_rules="\n".join(rules), **fields)


class Upstream:
    """An MCP server that trusts the identity headers. Unlike `RecordingApp`, it keeps no requests."""

    def __init__(self):
        self.revisions = collections.Counter()
        self.deletion_counts = collections.Counter()
        self.download_count = 0
        self._uris = (f"files://shared/{index}" for index in itertools.count())  # New URIs defeat memoization.

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        if request.method == "POST":
            response = self._build_response(await request.json(), request.headers.get("mcpguard-subject"))
        else:
            response = Response(status_code=405)
        await response(scope, receive, send)

    def _build_response(self, message, subject):
        envelope = {"jsonrpc": "2.0", "id": message["id"]}
        method, params = message["method"], message.get("params", {})
        if (method, params.get("name")) == ("tools/call", "edit"):
            uri = params["arguments"]["uri"]
            self.revisions[uri] += 1
            notification = build_notification("notifications/resources/updated", uri=uri)
            messages = notification, envelope | {"result": {"revision": self.revisions[uri]}}
            return build_event_stream([b"".join(map(encode_event, messages))])
        if "download" in (params.get("name"), params.get("cursor")):
            self.download_count += 1
            return StreamingResponse(_generate_download(message["id"]), media_type="application/json")
        # The replicas' own subscriptions are rejected, because `edit` notifies only on its own response.
        if method == "subscriptions/listen" and "padding" in params:
            return StreamingResponse(_generate_idle_subscription(), media_type="text/event-stream")
        if result := self._build_result(method, params, subject):
            return JSONResponse(envelope | {"result": result})
        return JSONResponse(envelope | {"error": {"code": -32601, "message": "Unknown method"}}, 404)

    def _build_result(self, method, params, subject):
        match method, params:
            case "tools/list", _:
                return {"tools": _TOOLS, "ttlMs": 600_000, "cacheScope": "public"}
            case "resources/list", _:
                return {"resources": [{"uri": next(self._uris), "name": "file"} for _ in range(LISTED_RESOURCE_COUNT)]}
            case "resources/read", {"uri": uri}:
                text = "." * 1_000_000 if uri.startswith("large:") else f"{subject} {self.revisions[uri]}"
                return {"contents": [{"uri": uri, "text": text}], "ttlMs": 600_000}
            case "tools/call", {"name": name}:
                if name == "delete":
                    self.deletion_counts[params["arguments"]["marker"]] += 1
                return {"content": []}
        return None


async def _generate_download(request_id):
    yield b'{"jsonrpc": "2.0", "id": %d, "result": {"resources": [], "content": [{"text": "' % request_id
    for _ in range(DOWNLOAD_SIZE // 250_000):
        yield b"." * 250_000
        await asyncio.sleep(0)
    yield b'"}]}}'


async def _generate_idle_subscription():
    yield encode_event(build_notification("notifications/subscriptions/acknowledged", notifications={}))
    await asyncio.Future()


class LoadBalancer(httpx2.AsyncHTTPTransport):
    """Sends each request for `public_port` to one of `replica_ports`, selected by `rng`."""

    def __init__(self, public_port, replica_ports, rng):
        # Plain HTTP needs no trust store. Idle connections expire before the server closes them.
        super().__init__(verify=False, limits=httpx2.Limits(keepalive_expiry=1))
        self._public_port, self._replica_ports, self._rng = public_port, replica_ports, rng

    async def handle_async_request(self, request):
        if request.url.port == self._public_port:
            url = request.url.copy_with(port=self._rng.choice(self._replica_ports))
            options = {"headers": request.headers, "stream": request.stream, "extensions": request.extensions}
            request = httpx2.Request(request.method, url, **options)
        return await super().handle_async_request(request)


def encode_request(method, **params):
    """Return the body and the headers of a request from a client that supports elicitation."""
    body, headers = build_message(method, params, meta={CAPABILITIES_KEY: {"elicitation": {"form": {}}}})
    headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    return body, {name: value for name, value in headers.items() if value is not None}


async def post_request(http, resource, token, request):
    body, headers = request
    headers = headers | {"authorization": f"Bearer {token}"}
    response = await http.send(httpx2.Request("POST", resource, content=body, headers=headers))  # Without cookies.
    return RecordedResponse(response.status_code, Headers(response.headers), [response.content], complete=True)
