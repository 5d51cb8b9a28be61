"""uvicorn's HTTP/1.1 protocol, with limits on a request's head, and fewer system calls and timers per response."""

from typing import Any, override

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...proxy.batching import BatchingTransport
from ...proxy.deadline import DeadlineTimer

MAX_HEAD_SIZE = 64 * 1024
"""Maximum size, in bytes, of the URL and the headers. It also applies to trailers."""

_REJECTION = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


class HTTPProtocol(HttpToolsProtocol):
    """Responds with 431 and closes the connection as soon as a head exceeds `MAX_HEAD_SIZE`.

    The keep-alive timeout runs from the connection's start or its last response until a head is complete. In uvicorn,
    it runs only after a response and stops at the first byte, so a client could hold a connection indefinitely.
    """

    _size_since_progress = 0
    """Bytes received since the last complete head or body chunk."""

    @override
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._batching_transport = BatchingTransport(transport, self.loop)
        self.transport = self._batching_transport  # type: ignore[assignment]
        self._idle_timer = DeadlineTimer(self.loop, self.timeout_keep_alive_handler)
        self._idle_timer.restart(self.timeout_keep_alive)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.close()
        super().connection_lost(exc)

    @override
    def handle_websocket_upgrade(self) -> None:
        self._idle_timer.close()
        self._batching_transport.flush()
        self.transport = self._batching_transport.transport
        super().handle_websocket_upgrade()

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        self._size_since_progress += len(data)
        super().data_received(data)
        if self._size_since_progress > MAX_HEAD_SIZE and not self.transport.is_closing():
            self.send_400_response("")

    @override
    def on_headers_complete(self) -> None:
        # The count is only an upper bound, because the last read may include the body.
        if self._size_since_progress > MAX_HEAD_SIZE and self._measure_head() > MAX_HEAD_SIZE:
            raise ValueError("the head is too large")  # uvicorn then calls `send_400_response`.
        self._size_since_progress = 0
        self._idle_timer.restart(None)
        super().on_headers_complete()

    @override
    def on_body(self, body: bytes) -> None:
        self._size_since_progress = 0
        super().on_body(body)

    @override
    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
            return
        # The base class would also create a timer for this response.
        self.server_state.total_requests += 1
        self.flow.resume_reading()
        self._idle_timer.restart(self.timeout_keep_alive)

    @override
    def send_400_response(self, msg: str) -> None:
        if self._size_since_progress <= MAX_HEAD_SIZE:
            super().send_400_response(msg)
            return
        self.logger.warning("Rejected with 431. The request's head is over %d bytes.", MAX_HEAD_SIZE)
        if self.cycle is None or self.cycle.response_complete:
            self.transport.write(_REJECTION)
        self.transport.close()

    def _measure_head(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + len(b": \r\n") for name, value in self.headers)
