"""Splitting a response body into JSON-RPC messages for interceptors."""

import io
import logging
from collections.abc import Awaitable, Callable

import msgspec
from starlette.types import Message, Scope, Send

from ..wire.errors import BadGateway, Reason, RequestError
from ..wire.messages import JSONRPCMessage, is_result_prefix, parse_message, replace_lone_surrogates
from ..wire.sse import Event, EventSplitter
from .interceptors import ResponseInterceptor, ResponseStart
from .large_bodies import LARGE_BODY_SIZE, LargeBodySender, reserve_memory
from .responses import send_response

logger = logging.getLogger("mcpguard")

MAX_MESSAGE_SIZE = 64 * 2**20
"""Maximum size, in bytes, of a message that is buffered for inspection."""


class InterceptorChain(msgspec.Struct):
    """The interceptors that inspect the response body for `scope`, innermost first."""

    scope: Scope
    interceptors: list[ResponseInterceptor]
    blocks_unreadable: bool = False
    """At least one interceptor returned `Inspection.INSPECT_OR_BLOCK`."""
    streaming_threshold: int = LARGE_BODY_SIZE
    """The size of an incomplete message above which `prepare_streaming` is due."""

    def select_interceptors(self, data: bytes) -> list[ResponseInterceptor]:
        """Return the interceptors that have a trigger pattern in `data`."""
        selected = []
        for interceptor in self.interceptors:
            for pattern in interceptor.trigger_patterns:
                if data.find(pattern) >= 0:  # `in` is slower for bytes.
                    selected.append(interceptor)
                    break
        return selected

    async def prepare_streaming(self, prefix: bytes) -> bool:
        """Return True if the message that starts with `prefix`, and all that follows it, need not be inspected."""
        self.streaming_threshold = 2 * max(self.streaming_threshold, len(prefix))
        if self.blocks_unreadable or not is_result_prefix(prefix):
            return False
        return all([await interceptor.prepare_streaming(prefix) for interceptor in self.interceptors])

    def parse_message(self, data: bytes) -> JSONRPCMessage | None:
        """Parse `data`. Lone surrogates are replaced only if the message would otherwise be blocked."""
        message = parse_message(data)
        return parse_message(replace_lone_surrogates(data)) if message is None and self.blocks_unreadable else message

    async def process_message(
        self, original: JSONRPCMessage, selected: list[ResponseInterceptor]
    ) -> JSONRPCMessage | None:
        """Pass `original` through the `selected` interceptors. Return the result, or None if one of them dropped it.

        A replaced message may match other trigger patterns, so it passes through all remaining interceptors.
        """
        message = original
        for interceptor in self.interceptors:
            if message is not original or interceptor in selected:
                processed = await interceptor.process_message(message)
                if processed is None:
                    return None
                message = processed
        return message


class JSONBodyProcessor(msgspec.Struct):
    """The body of a JSON response. `start` is delayed until the body has been inspected.

    If the response must be blocked, `send_error` is called with the error to send instead.
    """

    send: Send
    start: ResponseStart
    chain: InterceptorChain
    send_error: Callable[[RequestError], Awaitable[None]]
    _buffer: io.BytesIO = msgspec.field(default_factory=io.BytesIO)
    _send_remainder: Send | None = None

    async def process_chunk(self, message: Message) -> None:
        """The ASGI `send` for the messages after the response start."""
        if self._send_remainder is not None:
            await self._send_remainder(message)
            return
        chunk, is_last = message.get("body", b""), not message.get("more_body")
        size = self._buffer.tell() + len(chunk)
        if message["type"] != "http.response.body" or size > MAX_MESSAGE_SIZE:
            await self._handle_unreadable_body(message, f"it is over {MAX_MESSAGE_SIZE} bytes, or sent as a file")
            return
        if size > LARGE_BODY_SIZE:
            is_due = not is_last and size > self.chain.streaming_threshold
            if is_due and await self.chain.prepare_streaming(self._buffer.getvalue() + chunk):
                await self._forward_unchanged(message)
                return
            self.send = await reserve_memory(self.chain.scope, self.send, size)
        if not is_last:
            self._buffer.write(chunk)
            return
        if size > len(chunk):
            self._buffer.write(chunk)
            chunk = self._take_buffer()
            message = {**message, "body": chunk}
        if not (interceptors := self.chain.select_interceptors(chunk)):
            await self._forward_unchanged(message)
        elif parsed := self.chain.parse_message(chunk):
            await self.send_message(parsed, interceptors, message)
        else:
            await self._handle_unreadable_body(message, "it is not one JSON-RPC message")

    async def send_message(
        self, message: JSONRPCMessage, interceptors: list[ResponseInterceptor], original: Message | None = None
    ) -> None:
        """Pass `message` through `interceptors` and send the result, as the ASGI message `original` if unchanged."""
        try:
            processed = await self.chain.process_message(message, interceptors)
            if processed is None:
                raise build_unreadable_response_error("its only message is not for this principal")
        except RequestError as error:
            await self._block_response(error)
            return
        if original is not None:
            if processed is message:
                await self._forward_unchanged(original)
                return
            self.start.remove_header(b"content-length")
        self._send_remainder = self.send
        await send_response(self.send, self.start.status, self.start.headers, processed.encode_chunks())

    def _take_buffer(self) -> bytes:
        buffer, self._buffer = self._buffer, io.BytesIO()
        return buffer.getvalue()

    async def _handle_unreadable_body(self, message: Message, cause: str) -> None:
        if self.chain.blocks_unreadable:
            await self._block_response(build_unreadable_response_error(cause))
        else:
            await self._forward_unchanged(message)

    async def _forward_unchanged(self, message: Message) -> None:
        send = self._send_remainder = self.send
        await send({"type": "http.response.start", "status": self.start.status, "headers": self.start.headers})
        if self._buffer.tell():
            await send({"type": "http.response.body", "body": self._take_buffer(), "more_body": True})
        await send(message)

    async def _block_response(self, error: RequestError) -> None:
        self._send_remainder = discard_message
        await self.send_error(error)


class SSEBodyProcessor:
    """The body of an SSE response. Each event is forwarded as soon as it is complete."""

    def __init__(self, send: Send, chain: InterceptorChain) -> None:
        self._send = send
        self._chain = chain
        self._splitter = EventSplitter()
        self._send_remainder: Send | None = None

    async def process_chunk(self, message: Message) -> None:
        """The ASGI `send` for the messages after the response start."""
        if self._send_remainder is not None:
            await self._send_remainder(message)
            return
        body = message.get("body", b"")
        if (size := self._splitter.pending_size + len(body)) > LARGE_BODY_SIZE:
            self._send = await reserve_memory(self._chain.scope, self._send, size)
        events = self._splitter.feed(body)
        is_last = not message.get("more_body", False)
        if is_last:
            self._send_remainder = self._send
            if self._splitter.pending_size:
                events.append(self._splitter.flush())  # A lenient client might parse an incomplete event.
        chunks = [(await self._process_event(event)).encode() for event in events]
        pending_size = self._splitter.pending_size
        if pending_size > MAX_MESSAGE_SIZE and self._chain.blocks_unreadable:
            logger.error("Closed a stream: an event from the app is over %d bytes.", MAX_MESSAGE_SIZE)
            self._send_remainder, is_last = discard_message, True
        elif pending_size > MAX_MESSAGE_SIZE or (
            pending_size > self._chain.streaming_threshold
            and await self._chain.prepare_streaming(self._splitter.get_pending_data())
        ):
            self._send_remainder = self._send
            chunks.append(self._splitter.flush().encode())
        if chunks or is_last:
            await self._send({"type": "http.response.body", "body": b"".join(chunks), "more_body": not is_last})
            if isinstance(self._send, LargeBodySender):  # A large event may have been dropped instead of sent.
                self._send.release_memory()

    async def _process_event(self, event: Event) -> Event:
        data = event.data
        if not (interceptors := self._chain.select_interceptors(data)):
            return event
        message = self._chain.parse_message(data)
        if message is None:
            return self._process_unparsed_event(event, data)
        try:
            processed = await self._chain.process_message(message, interceptors)
        except RequestError as error:
            logger.error("Blocked an event from the app. %s", error)
            processed = JSONRPCMessage(message.id, error=error.to_jsonrpc_error()) if message.method is None else None
        return event if processed is message else event.replace_data(processed.encode() if processed else None)

    def _process_unparsed_event(self, event: Event, data: bytes) -> Event:
        if not data.lstrip().startswith((b"{", b"[")):
            url = data
            for interceptor in self._chain.interceptors:
                url = interceptor.process_endpoint_url(url)
            return event if url == data else event.replace_data(url)
        if self._chain.blocks_unreadable:
            logger.error("Blocked an event from the app: it is not one JSON-RPC message.")
            return event.replace_data(None)
        return event


async def discard_message(message: Message) -> None:
    """An ASGI `send` that does nothing."""


def build_unreadable_response_error(cause: str) -> BadGateway:
    """Return the error that replaces a response which cannot be inspected. `cause` is only logged."""
    message = "The server's response could not be inspected, so it was blocked."
    return BadGateway(Reason.UNREADABLE_RESPONSE, message, log_fields={"cause": cause})
