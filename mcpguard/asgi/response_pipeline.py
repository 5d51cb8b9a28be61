"""The ASGI `send` wrapper that passes a response through interceptors."""

import functools
from collections.abc import Awaitable, Sequence

import msgspec
from starlette.types import Message, Scope, Send

from ..wire.errors import RequestError
from ..wire.headers import HeaderList, index_headers
from ..wire.messages import JSONRPCMessage
from .body_processors import (
    InterceptorChain,
    JSONBodyProcessor,
    SSEBodyProcessor,
    build_unreadable_response_error,
    discard_message,
)
from .interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from .responses import JSON_CONTENT_TYPE, send_error_response, send_response

_BODY_FORMATS = {b"application/json": BodyFormat.JSON, b"text/event-stream": BodyFormat.SSE}


class ResponsePipeline(msgspec.Struct):
    """An ASGI `send` that shows the response for `scope` to `interceptors`, innermost first, and calls `send`.

    A body that no interceptor inspects is forwarded chunk by chunk.
    """

    scope: Scope
    send: Send
    interceptors: tuple[ResponseInterceptor, ...]
    _process_chunk: Send | None = None

    def __call__(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            return self._start_response(message)
        return (self._process_chunk or self.send)(message)

    def send_message(self, start: ResponseStart, message: JSONRPCMessage) -> Awaitable[None]:
        """Send `message` as the complete response, without encoding it and parsing it again for the interceptors."""
        if chain := self._start_interceptors(start):
            return self._create_json_processor(start, chain).send_message(message, chain.interceptors)
        return send_response(self.send, start.status, start.headers, message.encode_chunks())

    async def _start_response(self, message: Message) -> None:
        headers = [(name.lower(), value) for name, value in message.get("headers", ())]
        index = index_headers(headers)
        body_format = _get_body_format(index.get(b"content-type", b""), index.get(b"content-encoding", b"identity"))
        start = ResponseStart(message["status"], headers, body_format)
        if chain := self._start_interceptors(start):
            if body_format is BodyFormat.JSON:
                self._process_chunk = self._create_json_processor(start, chain).process_chunk
                return
            if body_format is BodyFormat.SSE:
                self._process_chunk = SSEBodyProcessor(self.send, chain).process_chunk
                start.remove_header(b"content-length")
            elif chain.blocks_unreadable:
                self._process_chunk = discard_message
                error = build_unreadable_response_error("it is not uncompressed JSON or SSE")
                await _send_error(self.scope, self.send, self.interceptors, chain, error)
                return
        await self.send({**message, "headers": headers})

    def _start_interceptors(self, start: ResponseStart) -> InterceptorChain | None:
        chain = None
        for interceptor in self.interceptors:
            inspection = interceptor.on_response_start(start)
            if inspection is not Inspection.SKIP:
                chain = chain or InterceptorChain(self.scope, [])
                chain.interceptors.append(interceptor)
                chain.blocks_unreadable |= inspection is Inspection.INSPECT_OR_BLOCK
        return chain

    def _create_json_processor(self, start: ResponseStart, chain: InterceptorChain) -> JSONBodyProcessor:
        # A bound method here would form a reference cycle that keeps the body alive until a garbage collection.
        send_error = functools.partial(_send_error, self.scope, self.send, self.interceptors, chain)
        return JSONBodyProcessor(self.send, start, chain, send_error)


def add_interceptor(scope: Scope, send: Send, interceptor: ResponseInterceptor) -> ResponsePipeline:
    """Return a `send` that passes the response through `interceptor` first.

    If `send` is already a pipeline, the two are merged, so that each message is parsed only once.
    """
    if isinstance(send, ResponsePipeline):
        return ResponsePipeline(send.scope, send.send, (interceptor, *send.interceptors))
    return ResponsePipeline(scope, send, (interceptor,))


def send_jsonrpc_message(
    send: Send, message: JSONRPCMessage, headers: HeaderList, *, is_cached: bool = False
) -> Awaitable[None]:
    """Respond with `message` and status 200 instead of calling the app. Outer interceptors see it as usual."""
    headers = [*headers, JSON_CONTENT_TYPE]
    if isinstance(send, ResponsePipeline):
        return send.send_message(ResponseStart(200, headers, BodyFormat.JSON, is_cached), message)
    return send_response(send, 200, headers, message.encode_chunks())


@functools.lru_cache(maxsize=32)
def _get_body_format(content_type: bytes, content_encoding: bytes) -> BodyFormat:
    if content_encoding != b"identity":
        return BodyFormat.OTHER
    return _BODY_FORMATS.get(content_type.partition(b";")[0].strip().lower(), BodyFormat.OTHER)


async def _send_error(
    scope: Scope, send: Send, interceptors: Sequence[ResponseInterceptor], chain: InterceptorChain, error: RequestError
) -> None:
    """Send `error` through the `interceptors` that are not in `chain`, so that it still gets CORS headers."""
    remaining = tuple(interceptor for interceptor in interceptors if interceptor not in chain.interceptors)
    await send_error_response(scope, ResponsePipeline(scope, send, remaining), error)
