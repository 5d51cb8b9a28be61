"""A minimal Streamable HTTP client for both protocol eras, so that `call` and `doctor` need no `mcp` package."""

import contextlib
import functools
import itertools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NoReturn

import httpx2
import msgspec

from ..wire.constants import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LATEST_LEGACY_VERSION,
    NAME_PARAMS,
    STATELESS_VERSION,
    VERSION_KEY,
)
from ..wire.errors import METHOD_NOT_FOUND
from ..wire.headers import encode_header_value
from ..wire.messages import replace_lone_surrogates
from ..wire.sse import is_event_stream

MAX_MESSAGE_SIZE = 64 * 2**20
"""Maximum size, in bytes, of a JSON body or of one server-sent event."""

SESSION_ID_HEADER = "mcp-session-id"
VERSION_HEADER = "mcp-protocol-version"

JSONObject = dict[str, Any]
type HeaderMap = Mapping[str, str]


class MCPClientError(Exception):
    """A request failed, or its response is unusable.

    Attributes:
        status: The HTTP status of the response.
        code: The JSON-RPC error code, if `details` is a JSON-RPC error object.
    """

    def __init__(self, message: str, status: int = 200, details: Any = None) -> None:
        super().__init__(message if details is None else f"{message}: {json.dumps(details)}")
        self.status = status
        self.code = details.get("code") if isinstance(details, dict) else None


@dataclass(frozen=True)
class MCPResponse:
    """An HTTP response and the JSON-RPC message in it."""

    http_response: httpx2.Response
    body: bytes
    """The complete body. For an event stream, the data of the last event that was read."""
    request_id: int | None = None

    @property
    def status(self) -> int:
        return self.http_response.status_code

    @functools.cached_property
    def message(self) -> JSONObject:
        """The decoded `body`, or an empty object if it is not a JSON object."""
        try:
            message = json.loads(replace_lone_surrogates(self.body).decode(), parse_constant=_reject_constant)
        except ValueError, RecursionError:
            return {}
        return message if isinstance(message, dict) else {}

    @property
    def is_final(self) -> bool:
        """True if `message` is an error, or a result with the request's id."""
        if self.message.get("error") is not None:
            return True
        return isinstance(self.message.get("result"), dict) and self.message.get("id") == self.request_id

    @property
    def result(self) -> JSONObject | None:
        """The JSON-RPC result, or None if there is none or the status is not 200."""
        result = self.message.get("result")
        return result if self.status == 200 and isinstance(result, dict) else None

    @property
    def error_code(self) -> object:
        """The code of the JSON-RPC error, or None."""
        error = self.message.get("error")
        return error.get("code") if isinstance(error, dict) else None

    def get_header(self, name: str) -> str:
        """Return the value of the header `name`, or an empty string if it is absent."""
        return self.http_response.headers.get(name) or ""

    def get_session_headers(self) -> dict[str, str]:
        """Return the headers for further requests in the session that this `initialize` response started."""
        negotiated_version = (self.result or {}).get("protocolVersion", LATEST_LEGACY_VERSION)
        headers = _encode_headers({VERSION_HEADER: str(negotiated_version)})
        if session_id := self.get_header(SESSION_ID_HEADER):
            headers[SESSION_ID_HEADER] = session_id
        return headers

    def __str__(self) -> str:
        error = self.message.get("error")
        error_message = error.get("message") if isinstance(error, dict) else None
        text = error_message or self.body.decode(errors="replace")
        return f"HTTP {self.status} ({text!r:.200})" if text else f"HTTP {self.status}"


class MCPClient:
    """Send requests to the MCP endpoint at `url`. The caller holds any session state. Redirects are not followed.

    A method that returns a response does so for any HTTP status. It raises `httpx2.HTTPError` if the request fails,
    and `MCPClientError` if a message is larger than `MAX_MESSAGE_SIZE`.

    Args:
        http_client: Provides authentication, caching and timeouts.
        url: The MCP endpoint.
        client_name: The `name` in the client information.
        elicitation_handler: Returns the result for a legacy server's `elicitation/create` request. If it is given,
            the client declares form elicitation in both eras.
    """

    def __init__(
        self,
        http_client: httpx2.AsyncClient,
        url: str,
        client_name: str = "mcpguard",
        elicitation_handler: Callable[[JSONObject], JSONObject] | None = None,
    ) -> None:
        self.http_client = http_client
        self.url = url
        self.default_headers = {"accept": "application/json, text/event-stream"}
        self._client_info = {"name": client_name, "version": version("mcpguard-asgi")}
        self._elicitation_handler = elicitation_handler
        self._capabilities: JSONObject = {"elicitation": {"form": {}}} if elicitation_handler else {}
        self._request_ids = itertools.count(1)

    async def send_stateless_request(
        self, method: str, params: JSONObject | None = None, headers: HeaderMap = frozendict()
    ) -> MCPResponse:
        """Send a request with the `_meta` keys and the mirrored headers that the stateless protocol requires."""
        params = params or {}
        meta = {
            VERSION_KEY: STATELESS_VERSION,
            CAPABILITIES_KEY: self._capabilities,
            CLIENT_INFO_KEY: self._client_info,
        }
        mirrored_headers = build_mirrored_headers(STATELESS_VERSION, method, params)
        params = params | {"_meta": params.get("_meta", {}) | meta}
        return await self.send_request(method, params, {**headers, **mirrored_headers})

    async def initialize_session(self, headers: HeaderMap = frozendict()) -> MCPResponse:
        """Send the legacy `initialize` request."""
        params = {
            "protocolVersion": LATEST_LEGACY_VERSION,
            "capabilities": self._capabilities,
            "clientInfo": self._client_info,
        }
        return await self.send_request("initialize", params, headers)

    async def delete_session(self, session_headers: HeaderMap) -> None:
        """End the legacy session, if `session_headers` has a session id. A failure is ignored."""
        if SESSION_ID_HEADER in session_headers:
            with contextlib.suppress(httpx2.HTTPError, MCPClientError):
                await self.send_http_request("DELETE", session_headers)

    async def send_request(self, method: str, params: JSONObject, headers: HeaderMap) -> MCPResponse:
        """Send a JSON-RPC request with exactly these `params`."""
        request = {"id": next(self._request_ids), "method": method, "params": params}
        return await self.send_http_request("POST", headers, request)

    async def post_message(self, message: JSONObject, headers: HeaderMap) -> None:
        """Send a JSON-RPC notification or response. The body of the HTTP response is not read."""
        async with self._open_stream("POST", headers, message):
            pass

    async def send_http_request(
        self, http_method: str, headers: HeaderMap, message: JSONObject | None = None
    ) -> MCPResponse:
        """Send an HTTP request. Read the complete body, or an event stream up to the response to `message`."""
        request_id = message.get("id") if message else None
        async with self._open_stream(http_method, headers, message) as http_response:
            if is_event_stream(http_response.headers.get("content-type", "").encode()):
                return await self._read_event_stream(http_response, request_id)
            chunks = limit_body_size(self.iter_body_chunks(http_response), MAX_MESSAGE_SIZE, http_response.status_code)
            return MCPResponse(http_response, b"".join([chunk async for chunk in chunks]), request_id)

    def iter_body_chunks(self, http_response: httpx2.Response) -> AsyncIterator[bytes]:
        """Return an iterator over the decompressed body."""
        return http_response.aiter_bytes()

    async def handle_server_request(self, event: MCPResponse) -> None:
        """Respond to the request in `event`, because a legacy server waits for that."""
        message: JSONObject = {"id": event.message["id"]}
        if event.message["method"] == "ping":
            message["result"] = {}
        elif event.message["method"] == "elicitation/create" and self._elicitation_handler:
            message["result"] = self._elicitation_handler(event.message)
        else:
            message["error"] = {"code": METHOD_NOT_FOUND, "message": "This client does not support the method."}
        request_headers = event.http_response.request.headers
        headers = {
            name: request_headers[name] for name in (VERSION_HEADER, SESSION_ID_HEADER) if name in request_headers
        }
        if session_id := event.get_header(SESSION_ID_HEADER):  # During `initialize`, only the response has the id.
            headers.setdefault(SESSION_ID_HEADER, session_id)
        await self.post_message(message, headers)

    def _open_stream(
        self, http_method: str, headers: HeaderMap, message: JSONObject | None
    ) -> contextlib.AbstractAsyncContextManager[httpx2.Response]:
        headers = {**self.default_headers, **headers}
        body = None
        if message is not None:
            headers["content-type"] = "application/json"
            body = msgspec.json.encode({"jsonrpc": "2.0", **message})
        return self.http_client.stream(http_method, self.url, headers=headers, content=body, follow_redirects=False)

    async def _read_event_stream(self, http_response: httpx2.Response, request_id: int | None) -> MCPResponse:
        # EventSource reads from a response object. This one yields the chunks of `iter_body_chunks`, and decodes them
        # as the SSE standard requires: as UTF-8 with an optional byte order mark, whatever the declared charset.
        stream = httpx2.Response(
            http_response.status_code,
            headers={"content-type": "text/event-stream"},
            content=self.iter_body_chunks(http_response),
            request=http_response.request,
            default_encoding="utf-8-sig",
        )
        response = MCPResponse(http_response, b"", request_id)
        try:
            async for event in httpx2.EventSource(stream, max_event_size=MAX_MESSAGE_SIZE):
                response = MCPResponse(http_response, event.data.encode(), request_id)
                if response.is_final:
                    break
                if response.message.get("method") and response.message.get("id") is not None:
                    await self.handle_server_request(response)
        except httpx2.SSEError:
            raise _build_size_error(MAX_MESSAGE_SIZE, http_response.status_code) from None
        return response


def build_mirrored_headers(protocol_version: str, method: str, params: JSONObject) -> dict[str, str]:
    """Return the headers that repeat the version, the method and the name of a stateless request."""
    headers = {VERSION_HEADER: protocol_version, "mcp-method": method}
    if method in NAME_PARAMS and isinstance(name := params.get(NAME_PARAMS[method]), str):
        headers["mcp-name"] = name
    return _encode_headers(headers)


async def limit_body_size(chunks: AsyncIterator[bytes], max_size: int, status: int) -> AsyncGenerator[bytes]:
    """Yield `chunks`. Raise `MCPClientError` with `status` once their total size exceeds `max_size` bytes."""
    total_size = 0
    async for chunk in chunks:
        total_size += len(chunk)
        if total_size > max_size:
            raise _build_size_error(max_size, status)
        yield chunk


def _build_size_error(max_size: int, status: int) -> MCPClientError:
    return MCPClientError(f"The response is over {max_size} bytes", status)


def _encode_headers(headers: HeaderMap) -> dict[str, str]:
    return {name: encode_header_value(value).decode() for name, value in headers.items()}


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not valid JSON")
