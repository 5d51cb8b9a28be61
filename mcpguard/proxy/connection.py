"""One HTTP/1.1 connection to the upstream. httptools (llhttp) parses the responses.

With pyreqwest, pyqwest or aiohttp instead, the `gateway.call` benchmark takes at least 1.6 times the CPU time.
"""

import asyncio
import functools
from typing import Any, override

import httptools

from ..asgi.body import ClientDisconnected
from ..wire.errors import BadGateway, Reason
from ..wire.headers import HeaderList
from .base import build_timeout_error
from .batching import BatchingTransport
from .deadline import DeadlineTimer

MAX_HEAD_SIZE = 64 * 1024
"""Bytes that may arrive without completing the response head, or without adding to the body."""
MAX_UNREAD_SIZE = 256 * 1024
"""Bytes of unread body at which reading from the socket pauses."""

_FAILURE_MESSAGE = "The upstream response was incomplete or malformed. The server may still have processed the request."


class Response:
    """The response to one request, as far as it has arrived. The `on_*` methods are the parser's callbacks."""

    def __init__(self, *, is_head_request: bool) -> None:
        self.status: int | None = None
        """None until the head of the final response is complete."""
        self.headers: HeaderList = []
        self.chunks: list[bytes] = []
        self.unread_size = self.size_since_progress = 0
        self.is_complete = self.is_persistent = False
        self.parser: Any = httptools.HttpResponseParser(self)
        self._is_head_request = is_head_request

    def take_body(self) -> bytes:
        """Return the part of the body that has arrived since the last call."""
        chunks, self.chunks, self.unread_size = self.chunks, [], 0
        return b"".join(chunks)

    def is_delimited_by_close(self) -> bool:
        """Return True if the body has no framing (RFC 9112 §6.3)."""
        names = {name for name, _ in self.headers}
        return self.status is not None and names.isdisjoint((b"content-length", b"transfer-encoding"))

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("the upstream sent two responses to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.status is None:  # Trailers are dropped.
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self.parser.get_status_code()
        if 100 <= status < 200:
            self.headers.clear()
        else:
            # The parser expects a body even after HEAD, so that connection is not reused.
            self.status, self.is_complete, self.size_since_progress = status, self._is_head_request, 0

    def on_body(self, chunk: bytes) -> None:
        if not self.is_complete:
            self.chunks.append(chunk)
            self.unread_size += len(chunk)
            self.size_since_progress = 0

    def on_message_complete(self) -> None:
        if self.status is not None and not self.is_complete:
            self.is_complete, self.is_persistent = True, self.parser.should_keep_alive()


class Connection(asyncio.Protocol):
    """A connection that carries one request at a time."""

    _transport: BatchingTransport

    def __init__(self) -> None:
        self.idle_since = 0.0
        """The earliest time at which the upstream may have finished the last response and started its idle timeout."""
        self._paused_at = self._paused_duration = 0.0
        self._loop = asyncio.get_running_loop()
        self._response: Response | None = None
        self._failure: str | None = None
        self._is_client_disconnected = False
        self._is_reading_paused = False
        self._waiter: asyncio.Future[bool] | None = None
        self._timer = DeadlineTimer(self._loop, functools.partial(self._wake_waiter, has_timed_out=True))
        self._is_writable = asyncio.Event()
        self._is_writable.set()

    @property
    def is_open(self) -> bool:
        return self._failure is None and not self._transport.is_closing()

    def start_request(self, head: bytes, body: bytes) -> Response:
        """Send the request's `head` and the start of its `body`. Call `end_request` afterwards."""
        self._paused_duration = 0.0
        self._response = Response(is_head_request=head.startswith(b"HEAD "))
        self._transport.write(head)
        self._transport.write(body)
        return self._response

    async def write_body(self, data: bytes) -> None:
        """Send more of the body, and wait until the upstream accepts it. This restarts the timeout of `wait`."""
        if self.is_open:
            self._transport.write(data)
            await self._is_writable.wait()
            self._wake_waiter()

    async def wait(self, timeout: float | None) -> None:
        """Wait until more of the incomplete response may have arrived.

        Raises:
            BadGateway: The connection failed.
            GatewayTimeout: Nothing was sent or received for `timeout` seconds.
            ClientDisconnected: `cancel_request` was called.
        """
        if self._is_client_disconnected:
            raise ClientDisconnected
        if self._failure is not None:
            raise BadGateway(Reason.UPSTREAM_FAILED, _FAILURE_MESSAGE, log_fields={"cause": self._failure})
        self._resume_reading()
        self._waiter = self._loop.create_future()
        self._timer.restart(timeout)
        if await self._waiter:
            raise build_timeout_error(timeout or 0)

    def cancel_request(self) -> None:
        """Close the connection, which tells the upstream that the client has disconnected."""
        self._is_client_disconnected = True
        self.close("the client disconnected")

    def end_request(self) -> bool:
        """Release the response. Return True if the connection can carry another request."""
        response, self._response = self._response, None
        assert response is not None
        response.parser = None  # The two refer to each other.
        self._resume_reading()
        return response.is_persistent and self.is_open and not self._transport.transport.get_write_buffer_size()

    def close(self, cause: str = "the connection was closed") -> None:
        if self._failure is None:
            self._failure = cause
            self._transport.abort()
            self._is_writable.set()
            self._wake_waiter()
            self._timer.close()

    @override
    def connection_made(self, transport: Any) -> None:
        self._transport = BatchingTransport(transport, self._loop)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        response = self._response
        if exc is None and self._failure is None and response is not None and response.is_delimited_by_close():
            response.is_complete = True
        self.close("the upstream closed the connection" if exc is None else type(exc).__name__)

    @override
    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None:  # It must not be taken for the response to the next principal's request.
            self.close("the upstream sent data without a request")
            return
        response.size_since_progress += len(data)
        try:
            response.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close(type(error).__name__)  # The error's message may quote the response.
        if response.size_since_progress > MAX_HEAD_SIZE:
            self.close(f"the response head is over {MAX_HEAD_SIZE} bytes")
        elif response.unread_size > MAX_UNREAD_SIZE and self.is_open:
            self._is_reading_paused, self._paused_at = True, self._loop.time()
            self._transport.pause_reading()
        if response.is_complete:
            self.idle_since = self._loop.time() - self._paused_duration
        self._wake_waiter()

    @override
    def pause_writing(self) -> None:
        self._is_writable.clear()

    @override
    def resume_writing(self) -> None:
        self._is_writable.set()

    def _resume_reading(self) -> None:
        if self._is_reading_paused and self.is_open:
            self._is_reading_paused = False
            self._paused_duration += self._loop.time() - self._paused_at
            self._transport.resume_reading()

    def _wake_waiter(self, has_timed_out: bool = False) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(has_timed_out)
