"""The SSE response of a legacy call, which starts before the app is called."""

import io

from starlette.types import Message, Send

from ...asgi.body_processors import MAX_MESSAGE_SIZE
from ...wire.errors import BadGateway, Reason, RequestError
from ...wire.headers import index_headers
from ...wire.messages import JSONRPCMessage, parse_message, replace_lone_surrogates
from ...wire.requests import RequestId
from ...wire.sse import build_message_event, is_event_stream

_HEADERS = (b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")


class CallStream:
    """An SSE response to the request `request_id`. It carries mcpguard's messages, and then one relayed response."""

    def __init__(self, send: Send, request_id: RequestId) -> None:
        self.is_closed = False
        self.is_relaying_events = False
        """The relayed response is an SSE stream. Its last chunk may end inside an event."""
        self.relay_error: RequestError | None = None
        """The error that was sent instead of a response that could not be relayed."""
        self._send = send
        self._request_id = request_id
        self._relayed_status = 0
        self._relayed_body = io.BytesIO()

    async def open(self) -> None:
        """Send the status and the headers."""
        await self._send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS]})

    async def send_message(self, message: JSONRPCMessage, *, is_last: bool = False) -> None:
        """Send `message` as one event."""
        await self._send_chunk(build_message_event(message.encode()).encode(), is_last=is_last)

    async def send_keepalive(self) -> None:
        """Send a comment, so that no proxy closes the connection as idle."""
        await self._send_chunk(b": keepalive\r\n\r\n")

    async def close(self) -> None:
        """End the stream."""
        await self._send_chunk(b"", is_last=True)

    async def relay_response(self, message: Message) -> None:
        """An ASGI `send` that appends a JSON or SSE response to the stream. Its status and headers are dropped."""
        if self.is_closed:
            return
        chunk, is_last = message.get("body", b""), not message.get("more_body")
        if message["type"] == "http.response.start":
            headers = index_headers([(name.lower(), value) for name, value in message.get("headers", ())])
            is_compressed = headers.get(b"content-encoding", b"identity") != b"identity"
            self.is_relaying_events = is_event_stream(headers.get(b"content-type", b"")) and not is_compressed
            self._relayed_status, self._relayed_body = message["status"], io.BytesIO()
        elif self.is_relaying_events:
            await self._send_chunk(chunk, is_last=is_last)
        elif self._relayed_body.tell() + len(chunk) > MAX_MESSAGE_SIZE:
            await self.send_relay_error(f"a body over {MAX_MESSAGE_SIZE} bytes")
        else:
            self._relayed_body.write(chunk)
            if is_last:
                await self._relay_json(self._relayed_body.getvalue())

    async def send_relay_error(self, description: str) -> None:
        """End the stream with an error which says that the app responded with `description`."""
        message = f"The call was confirmed and forwarded, but the server responded with {description}."
        self.relay_error = BadGateway(Reason.UNREADABLE_RESPONSE, message)
        await self.send_message(
            JSONRPCMessage(self._request_id, error=self.relay_error.to_jsonrpc_error()), is_last=True
        )

    async def _relay_json(self, body: bytes) -> None:
        response = parse_message(body) or parse_message(replace_lone_surrogates(body))
        if response is not None and response.method is None and response.id == self._request_id:
            await self._send_chunk(build_message_event(body).encode(), is_last=True)
        elif response is not None and isinstance(response.error, dict):
            # A transport error, such as an unknown session, has no ID. The client could not match it to the call.
            await self.send_message(JSONRPCMessage(self._request_id, error=response.error), is_last=True)
        else:
            await self.send_relay_error(f"status {self._relayed_status} and no JSON-RPC response")

    async def _send_chunk(self, chunk: bytes, *, is_last: bool = False) -> None:
        self.is_closed = is_last
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})
