"""The queue of messages for one HTTP response, and its delivery as JSON or as an event stream."""

import asyncio
from collections import deque

from starlette.types import Receive, Send

from ...asgi.body import ClientDisconnected
from ...asgi.context import RequestContext
from ...asgi.responses import JSON_CONTENT_TYPE, send_response
from ...wire.errors import BadGateway, Reason, RequestError
from ...wire.messages import JSONRPCMessage
from ...wire.sse import build_message_event
from ..base import build_timeout_error, logger
from ..disconnect import DisconnectWatcher

MAX_QUEUED_SIZE = 4 * 2**20
"""Bytes of unsent messages at which a stream fails. Pausing the server instead would block its other requests."""
KEEPALIVE_INTERVAL = 15

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class Channel:
    """Messages for one consumer. It fails after `timeout` seconds without one; None means that it never does."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.status = 200
        self.is_closed = False
        self.has_timed_out = False
        self._messages = deque[bytes]()
        self._queued_size = 0
        self._response: bytes | None = None
        self._error: RequestError | None = None
        self._is_disconnected = False
        self._waiter: asyncio.Future[None] | None = None

    def put(self, message: bytes) -> None:
        """Queue a notification or a request from the server."""
        if self._queued_size > MAX_QUEUED_SIZE:
            self._messages.clear()
            self.fail(BadGateway(Reason.UPSTREAM_FAILED, "The server sent messages faster than the client read them."))
        elif not self.is_closed:
            self._messages.append(message)
            self._queued_size += len(message)
            self._wake_consumer()

    def close(self, response: bytes | None = None) -> None:
        """End the channel after the queued messages and `response`."""
        if not self.is_closed:
            self.is_closed, self._response = True, response
            self._wake_consumer()

    def fail(self, error: RequestError) -> None:
        if not self.is_closed:
            self._error = error
            self.close()

    async def read_response(self) -> bytes:
        """Return the response, and discard other messages. Raise `RequestError` if the channel failed."""
        while not self.is_closed:
            self._messages.clear()
            await self._wait_for_message()
        self._raise_if_failed()
        return self._response or b""

    async def relay(self, receive: Receive, send: Send, context: RequestContext) -> None:
        """Send the messages as an HTTP response, which is JSON if the JSON-RPC response is the only one.

        Raises:
            RequestError: The channel failed before its first message.
            ClientDisconnected: The client closed the connection.
        """
        watcher = DisconnectWatcher(receive, self._handle_disconnect)
        try:
            if context.request is not None:  # The response to a GET starts at once.
                await self._wait_for_message()
            if not self._messages:
                self._raise_if_failed()
                if self._response is not None:
                    await send_response(send, self.status, [JSON_CONTENT_TYPE], (self._response,))
                    return
            await self._relay_stream(send, context)
        finally:
            watcher.cancel()

    async def _relay_stream(self, send: Send, context: RequestContext) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        while self._messages or not self.is_closed:
            events = [build_message_event(message).encode() for message in self._messages]
            self._messages.clear()
            self._queued_size = 0
            await send({"type": "http.response.body", "body": b"".join(events) or b":\r\n\r\n", "more_body": True})
            await self._wait_for_message(is_streaming=True)
        if self._error is not None:
            context.outcome.record_error(self._error)
            logger.warning("Ended a stream that had already started. %s", self._error)
            if context.request is not None:
                self._response = JSONRPCMessage(context.request.id, error=self._error.to_jsonrpc_error()).encode()
        last_event = build_message_event(self._response).encode() if self._response else b""
        await send({"type": "http.response.body", "body": last_event})

    async def _wait_for_message(self, *, is_streaming: bool = False) -> None:
        """Wait for a message or the end. A stream without a timeout also returns when a keep-alive comment is due."""
        if not self._messages and not self.is_closed:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            if self.timeout is None and is_streaming:
                timer = loop.call_later(KEEPALIVE_INTERVAL, self._wake_consumer)
            else:
                timer = loop.call_later(self.timeout or KEEPALIVE_INTERVAL, self._handle_timeout)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if self._is_disconnected:
            raise ClientDisconnected

    def _wake_consumer(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _handle_timeout(self) -> None:
        self.has_timed_out = True
        self.fail(build_timeout_error(self.timeout or KEEPALIVE_INTERVAL))

    def _handle_disconnect(self) -> None:
        self._is_disconnected = True
        self.close()

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback refers to this object.
