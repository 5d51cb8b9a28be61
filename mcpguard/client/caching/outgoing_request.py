"""An httpx2 request as the cache sees it."""

import asyncio
import contextlib
import functools
import secrets
from typing import Any

import httpx2
import msgspec

from ...wire.constants import SESSION_HEADER
from ...wire.errors import RequestError
from ...wire.headers import encode_header_value, index_headers
from ...wire.legacy_sse import has_session_id
from ...wire.messages import JSONRPCMessage, Result
from ...wire.requests import JSONRPCRequest, parse_request
from .observed_stream import ObservedStream

SUBREQUEST_TIMEOUT = 10
_MAX_SUBREQUEST_RESULT_SIZE = 8 * 2**20


class Endpoint(msgspec.Struct, frozen=True):
    """The parts of a request's URL that the cache uses."""

    server: str
    """The URL without its query, which may contain a credential: an invalidation applies to all credentials."""
    host: str
    """The host and the port."""
    target: bytes
    """The path and the query."""
    has_session_id: bool
    """Whether the query identifies an HTTP+SSE session."""


@functools.lru_cache(maxsize=256)
def parse_endpoint(url: str) -> Endpoint:
    """Return the parts of `url`. A client sends all its requests to a few URLs, so the result is memoized."""
    parsed_url = httpx2.URL(url)
    host = parsed_url.netloc.decode()
    server = f"{parsed_url.scheme}://{host}{parsed_url.path.removesuffix('/')}"
    return Endpoint(server, host, parsed_url.raw_path, has_session_id(parsed_url.query))


class OutgoingRequest:
    """The endpoint, headers, session and JSON-RPC message of `request`."""

    def __init__(self, request: httpx2.Request) -> None:
        self.request = request
        self.endpoint = parse_endpoint(str(request.url))
        self.server = self.endpoint.server
        self.headers = index_headers([(name.lower(), value) for name, value in request.headers.raw])
        self.message: JSONRPCRequest | None = None
        is_json_post = request.method == "POST" and b"json" in self.headers.get(b"content-type", b"json")
        if is_json_post and isinstance(request.stream, httpx2.ByteStream):
            self.message = _try_parse_request(request.read(), self.headers.get(b"mcp-protocol-version", b""))
        self.has_unreadable_body = is_json_post and self.message is None
        is_stateless = self.message is not None and self.message.is_stateless
        self.session_id = None if is_stateless else self.headers.get(SESSION_HEADER)

    def set_cache_control(self, directive: bytes) -> None:
        self.headers[b"cache-control"] = directive
        self.request.headers["cache-control"] = directive.decode()

    async def fetch_result(
        self, transport: httpx2.AsyncBaseTransport, method: str, params: dict[str, Any]
    ) -> Result | None:
        """Send `method` through `transport` with this request's credentials. Return None on any failure."""
        if b"dpop" in self.headers:
            return None  # A DPoP proof is valid for only one request.
        results: list[Result | None] = []

        async def collect_result(message: JSONRPCMessage) -> None:
            if message.method is None:
                results.append(message.result)

        with contextlib.suppress(httpx2.HTTPError, TimeoutError):
            async with asyncio.timeout(SUBREQUEST_TIMEOUT):
                response = await transport.handle_async_request(self._build_subrequest(method, params))
                async with contextlib.aclosing(
                    ObservedStream(response, collect_result, _MAX_SUBREQUEST_RESULT_SIZE)
                ) as stream:
                    async for _ in stream:
                        if results:
                            break
        return results[0] if results else None

    def _build_subrequest(self, method: str, params: dict[str, Any]) -> httpx2.Request:
        envelope = {"jsonrpc": "2.0", "id": f"mcpguard-{secrets.token_hex(8)}", "method": method, "params": params}
        message, headers = parse_request(msgspec.json.encode(envelope)), self.request.headers.copy()
        headers["content-length"] = str(len(message.body))
        if message.is_stateless:
            headers.pop("mcp-session-id", None)
            headers.update({"mcp-protocol-version": message.version, "mcp-method": method})
            if message.name is not None:
                headers["mcp-name"] = encode_header_value(message.name).decode()
        request = self.request
        return httpx2.Request("POST", request.url, headers=headers, content=message.body, extensions=request.extensions)


def _try_parse_request(body: bytes, version_header: bytes) -> JSONRPCRequest | None:
    try:
        return parse_request(body, version_header)
    except RequestError:
        return None
