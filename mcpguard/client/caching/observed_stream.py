"""Pass the JSON-RPC messages of an httpx2 response to a callback before the application reads them unchanged."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

import httpx2

from ...wire.messages import JSONRPCMessage, parse_message
from ...wire.sse import EventSplitter, is_event_stream

type MessageCallback = Callable[[JSONRPCMessage], Awaitable[None]]

_MIN_BUFFER_LIMIT = 2**20


def is_sse_response(response: httpx2.Response) -> bool:
    return is_event_stream(response.headers.get("content-type", "").encode())


def is_json_response(response: httpx2.Response) -> bool:
    return bool(response.headers.get("content-type", "").lower().startswith("application/json"))


class ObservedStream(httpx2.AsyncByteStream):
    """The decoded body of `source`, which passes each of its messages to `on_message` before yielding it.

    The buffer is limited to twice `max_message_size`, and at least 1 MiB. A larger message is streamed unobserved.
    """

    def __init__(self, source: httpx2.Response, on_message: MessageCallback, max_message_size: int = 0) -> None:
        self.exit_stack = contextlib.AsyncExitStack()
        """Closed as soon as no more messages can be observed."""
        self._source = source
        self._on_message = on_message
        self._buffer_limit = max(2 * max_message_size, _MIN_BUFFER_LIMIT)
        self._chunks = self._iter_sse_chunks() if is_sse_response(source) else self._iter_json_chunks()
        self._first_chunk = b""

    def build_response(self) -> httpx2.Response:
        """Return a copy of the source response that has this stream as its body."""
        source = self._source
        headers = source.headers.copy()
        if headers.pop("content-encoding", None):
            headers.pop("content-length", None)
        return httpx2.Response(source.status_code, headers=headers, stream=self, extensions=source.extensions)

    async def read_ahead(self) -> None:
        """Read and observe a JSON body, or the first chunk of an event stream."""
        self._first_chunk = await anext(self._chunks, b"")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._first_chunk:
            yield self._first_chunk
        async for chunk in self._chunks:
            yield chunk

    async def aclose(self) -> None:
        async with self.exit_stack:
            await self._source.aclose()

    async def _iter_json_chunks(self) -> AsyncGenerator[bytes]:
        chunks, body = self._source.aiter_bytes(), bytearray()
        async for chunk in chunks:
            body += chunk
            if len(body) > self._buffer_limit:
                break
        else:
            await self._observe_message(bytes(body))
        await self.exit_stack.aclose()
        yield bytes(body)
        async for chunk in chunks:
            yield chunk

    async def _iter_sse_chunks(self) -> AsyncGenerator[bytes]:
        splitter = EventSplitter()
        async for chunk in self._source.aiter_bytes():
            for event in splitter.feed(chunk):
                await self._observe_message(event.data)
            if splitter.pending_size > self._buffer_limit:
                splitter.flush()
            yield chunk

    async def _observe_message(self, data: bytes) -> None:
        if message := parse_message(data):
            await self._on_message(message)
