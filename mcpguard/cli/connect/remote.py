"""HTTP exchanges with the remote server, in either protocol era."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass

import httpx2
import msgspec

from ...wire.messages import replace_lone_surrogates
from ...wire.sse import is_event_stream
from ..mcp_client import SESSION_ID_HEADER, limit_body_size
from .messages import MAX_MESSAGE_SIZE, JSONObject, build_message, decode_message, get_object

type HandleMessage = Callable[[JSONObject], None]

MIN_RECONNECT_DELAY = 1.0
MAX_RECONNECT_DELAY = 60.0
MAX_FAILED_RESUMPTIONS = 3


class BridgeError(Exception):
    """A request has no response from the server. The message is sent to the host."""


@dataclass
class Exchange:
    """What the server has sent for one request, or on one stream."""

    handle_message: HandleMessage
    """Receives every request and notification."""
    request_id: object = None
    status: int = 0
    session_id: str | None = None
    response: JSONObject | None = None
    last_event_id: str | None = None
    retry_delay: float = MIN_RECONNECT_DELAY

    @property
    def error_code(self) -> object:
        """The code of the JSON-RPC error in `response`, or None."""
        return get_object(self.response, "error").get("code")

    def require_response(self) -> JSONObject:
        """Return `response`, or raise `BridgeError` if the server has sent none."""
        if self.response is None:
            raise BridgeError(f"The server responded with HTTP status {self.status} and no JSON-RPC response.")
        return self.response

    def add_message(self, data: bytes) -> None:
        message = decode_message(data) or decode_message(replace_lone_surrogates(data)) or {}
        if isinstance(message.get("method"), str):
            self.handle_message(message)
        elif get_object(message, "error") or ("result" in message and message.get("id") == self.request_id):
            # A transport error has no ID, and the host could not match it to its request.
            self.response = message | {"id": self.request_id}


class RemoteServer:
    """The MCP endpoint at `url`. Methods raise `MCPClientError` and the errors of `http_client`."""

    def __init__(self, http_client: httpx2.AsyncClient, url: str) -> None:
        self._http_client = http_client
        self.url = url

    async def post_message(self, message: JSONObject, headers: Mapping[str, str], exchange: Exchange) -> Exchange:
        """Send `message`, and read into `exchange` until the response. A legacy stream that closes early is resumed."""
        is_request = "method" in message and "id" in message
        exchange.request_id = message["id"] if is_request else None
        post_headers = {**headers, "content-type": "application/json", "accept": "application/json, text/event-stream"}
        try:
            await self._send_request("POST", post_headers, exchange, msgspec.json.encode(message))
        except httpx2.TransportError:
            if exchange.last_event_id is None:
                raise
        failure_count = 0
        while is_request and exchange.response is None and exchange.last_event_id and "mcp-method" not in headers:
            previous_event_id = exchange.last_event_id
            await asyncio.sleep(exchange.retry_delay)
            with contextlib.suppress(httpx2.TransportError):
                await self.read_stream(headers, exchange)
            failure_count = failure_count + 1 if exchange.last_event_id == previous_event_id else 0
            if exchange.response is None and failure_count == MAX_FAILED_RESUMPTIONS:
                break
            exchange.status = 200  # The POST was accepted, so the caller must not repeat it after a 404 for the GET.
        if is_request and exchange.response is None and exchange.last_event_id:
            raise BridgeError("The server closed the response stream, and the stream could not be resumed.")
        return exchange

    async def read_stream(self, headers: Mapping[str, str], exchange: Exchange) -> None:
        """Read a legacy GET stream, from the last event of `exchange`, until it ends or has the response."""
        headers = {**headers, "accept": "text/event-stream"}
        if exchange.session_id:
            headers[SESSION_ID_HEADER] = exchange.session_id
        if exchange.last_event_id:
            headers["last-event-id"] = exchange.last_event_id
        await self._send_request("GET", headers, exchange)

    async def delete_session(self, headers: Mapping[str, str]) -> None:
        await self._send_request("DELETE", headers, Exchange(lambda _: None))

    async def _send_request(
        self, method: str, headers: Mapping[str, str], exchange: Exchange, body: bytes | None = None
    ) -> None:
        async with self._http_client.stream(method, self.url, headers=headers, content=body) as response:
            exchange.status = response.status_code
            exchange.session_id = response.headers.get(SESSION_ID_HEADER) or exchange.session_id
            if not is_event_stream(response.headers.get("content-type", "").encode()):
                chunks = limit_body_size(response.aiter_bytes(), MAX_MESSAGE_SIZE, response.status_code)
                exchange.add_message(b"".join([chunk async for chunk in chunks]))
                return
            async for event in httpx2.EventSource(response, max_event_size=MAX_MESSAGE_SIZE):
                if event.id and event.id.isascii() and event.id.isprintable():
                    exchange.last_event_id = event.id
                if event.retry is not None:
                    exchange.retry_delay = min(max(event.retry, 10), MAX_RECONNECT_DELAY * 1000) / 1000
                exchange.add_message(event.data.encode())
                if exchange.response is not None and exchange.request_id is not None:
                    return


def build_own_request(method: str, params: JSONObject) -> JSONObject:
    """Return a request of the bridge itself, with an ID that no request of the host or the server has."""
    return build_message(id=f"mcpguard-connect-{secrets.token_hex(8)}", method=method, params=params)


async def iter_reconnect_attempts() -> AsyncIterator[None]:
    """Yield at once, and then after a delay that doubles whenever an attempt ends within `MAX_RECONNECT_DELAY`."""
    loop, delay = asyncio.get_running_loop(), MIN_RECONNECT_DELAY
    while True:
        start_time = loop.time()
        yield
        if loop.time() - start_time > MAX_RECONNECT_DELAY:
            delay = MIN_RECONNECT_DELAY
        await asyncio.sleep(delay)
        delay = min(2 * delay, MAX_RECONNECT_DELAY)
