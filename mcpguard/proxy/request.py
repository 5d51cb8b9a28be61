"""One proxied request: reading and sending its body, and relaying the response."""

import asyncio

from starlette.types import Receive, Scope, Send

from ..asgi.body import prepend_message, read_body
from ..asgi.context import RequestContext, may_open_stream
from ..policy.policy import DEFAULT_MAX_BODY
from ..wire.errors import Reason, UnsupportedMediaType
from ..wire.headers import index_headers
from ..wire.sse import is_event_stream
from . import filters
from .connection import Connection, Response
from .disconnect import DisconnectWatcher, wait_for_disconnect
from .pool import ConnectionPool

MAX_BUFFERED_SIZE = 2**20
"""How many bytes of a JSON response are buffered before any are sent, so that a truncated one can become a 502."""

_METHODS_WITH_BODY = "POST", "PUT", "PATCH"


class ProxiedRequest:
    """One request that `Proxy` is forwarding. `timeout` is the read timeout for the upstream, in seconds."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, context: RequestContext, timeout: float) -> None:
        self.is_response_started = False
        self._scope = scope
        self._context = context
        self._receive = receive
        self._send = send
        self._timeout = timeout

    async def forward(self, pool: ConnectionPool, head: bytes, origin: str) -> None:
        """Send the request to the upstream at `origin`, and stream its response to the client.

        Args:
            pool: Supplies the connection.
            head: The request line and the header lines, without those that frame the body.
            origin: The upstream's origin, which is removed from `Location`.

        Raises:
            RequestError: The body must not be forwarded, or the upstream failed.
            ClientDisconnected: The client closed the connection.
        """
        body = await self._read_inspected_body()
        length = self._get_streamed_length() if body is None else len(body)
        if length is None:
            head += b"transfer-encoding: chunked\r\n"
        elif length or self._scope["method"] in _METHODS_WITH_BODY:
            head += b"content-length: %d\r\n" % length
        connection = await pool.acquire_connection()
        response = connection.start_request(head + b"\r\n", body or b"")
        is_streamed = body is None and length != 0
        del body  # A subscription would keep it for as long as it is open.
        watcher: asyncio.Task[None] | DisconnectWatcher
        if is_streamed:
            watcher = asyncio.create_task(self._upload_body(connection, is_chunked=length is None))
        else:
            watcher = DisconnectWatcher(self._receive, connection.cancel_request)
        try:
            await self._relay_response(connection, response, origin)
        finally:
            watcher.cancel()
            if is_streamed:  # If the response preceded the end of the body, the next request would be read as its rest.
                connection.close()
            pool.release_connection(connection)

    async def _read_inspected_body(self) -> bytes | None:
        """Return the body if it is MCP or may be JSON, or None if it is to be streamed.

        Raises:
            RequestError: The path bypasses the rules, and the body is JSON-RPC or cannot be checked.
        """
        if self._context.is_mcp_request:
            body: bytes = (await self._receive()).get("body", b"")
            return body
        headers = self._context.get_headers(self._scope)
        content_type = headers.get(b"content-type", b"")
        if filters.is_json(content_type) or (self._scope["method"] == "POST" and await self._peek_for_jsonrpc()):
            body = await read_body(self._receive, headers, DEFAULT_MAX_BODY)
            filters.reject_jsonrpc_body(body, content_type)
            return body
        return None

    async def _peek_for_jsonrpc(self) -> bool:
        """Return True if the body may be JSON-RPC, without consuming its first chunk."""
        if self._context.get_headers(self._scope).get(b"content-encoding", b"identity") != b"identity":
            raise UnsupportedMediaType(Reason.ENCODED_BODY, "The body of a POST must not be compressed.")
        first_message = await self._receive()
        self._receive = prepend_message(first_message, self._receive)
        return filters.may_be_jsonrpc(first_message.get("body", b""))

    def _get_streamed_length(self) -> int | None:
        """Return the length that the client declared, which the ASGI server enforces, or None if it is unknown."""
        headers = self._context.get_headers(self._scope)
        length = headers.get(b"content-length", b"0")
        return int(length) if length.isdigit() and b"transfer-encoding" not in headers else None

    async def _upload_body(self, connection: Connection, *, is_chunked: bool) -> None:
        """Stream the body to the upstream, and then watch for a disconnect."""
        while (message := await self._receive())["type"] == "http.request":
            if chunk := message.get("body"):
                await connection.write_body(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
            if not message.get("more_body"):
                if is_chunked:
                    await connection.write_body(b"0\r\n\r\n")
                await wait_for_disconnect(self._receive)
                break
        connection.cancel_request()

    async def _relay_response(self, connection: Connection, response: Response, origin: str) -> None:
        while response.status is None:
            await connection.wait(self._timeout)
        upstream_headers = index_headers(response.headers)
        is_mcp, method = self._context.is_mcp_request, self._scope["method"]
        filters.validate_upstream_response(
            response.status, upstream_headers, origin=origin, method=method, is_mcp=is_mcp
        )
        content_type = upstream_headers.get(b"content-type", b"").lower()
        if content_type.startswith(b"application/json"):
            while not response.is_complete and response.unread_size < MAX_BUFFERED_SIZE:
                await connection.wait(self._timeout)

        self.is_response_started = True
        headers = filters.filter_response_headers(response.headers, upstream_headers, origin)
        await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
        if not response.is_complete:
            is_subscription = is_event_stream(content_type) and may_open_stream(self._scope, self._context)
            await self._relay_chunks(connection, response, None if is_subscription else self._timeout)
        await self._send({"type": "http.response.body", "body": response.take_body()})

    async def _relay_chunks(self, connection: Connection, response: Response, read_timeout: float | None) -> None:
        while not response.is_complete:
            if response.chunks:
                await self._send({"type": "http.response.body", "body": response.take_body(), "more_body": True})
            else:
                await connection.wait(read_timeout)
