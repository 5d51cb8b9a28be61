"""The response interceptors that keep the cache current."""

import functools
from collections.abc import Awaitable, Callable

from ...asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ...cache import CacheFill, ForwardedRequest, NotCachedReason
from ...wire.messages import JSONRPCMessage

CACHE_STATUS = b"cache-status"  # RFC 9211

_NOTIFICATION_PATTERNS = (b"list_changed", b"updated")


class BypassInterceptor(ResponseInterceptor):
    """Show `forwarded` what it needs of a response that is not cached, before the client receives it."""

    def __init__(self, forwarded: ForwardedRequest, reason: NotCachedReason | None) -> None:
        self._forwarded = forwarded
        self._reason = reason

    def on_response_start(self, start: ResponseStart) -> Inspection:
        start.headers.append(_build_status_header(b"bypass", self._reason))
        self._forwarded.record_response_start(start.status, start.get_header)
        if self._forwarded.needs_result:
            return Inspection.INSPECT
        self.trigger_patterns = _NOTIFICATION_PATTERNS
        return Inspection.INSPECT if start.body_format is BodyFormat.SSE else Inspection.SKIP

    async def prepare_streaming(self, prefix: bytes) -> bool:
        await self._forwarded.finish()
        return True

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        await self._forwarded.process_message(message)
        return message


class StoringInterceptor(ResponseInterceptor):
    """Store the result of a miss.

    Args:
        forwarded: Gets every message.
        fill: Stores the result.
        forward_reason: The `fwd` parameter of `Cache-Status`.
        on_cacheable: Awaited before a result whose directives allow caching is sent.
    """

    def __init__(
        self,
        forwarded: ForwardedRequest,
        fill: CacheFill,
        forward_reason: bytes,
        on_cacheable: Callable[[], Awaitable[None]],
    ) -> None:
        self._forwarded = forwarded
        self._fill = fill
        self._forward_reason = forward_reason
        self._on_cacheable = on_cacheable

    def on_response_start(self, start: ResponseStart) -> Inspection:
        self._start, self._vary = start, start.get_header(b"vary")
        self._forwarded.record_response_start(start.status, start.get_header)
        # The headers of a stream are sent before its result is known, so they can only have the predicted reason.
        reason = self._fill.not_cached_reason if start.body_format is BodyFormat.SSE else None
        self._status_header = _build_status_header(self._forward_reason, reason)
        start.headers.append(self._status_header)
        if start.status != 200 or start.body_format is BodyFormat.OTHER:
            self._fill.fail()
        return Inspection.INSPECT if start.status == 200 else Inspection.SKIP

    async def prepare_streaming(self, prefix: bytes) -> bool:
        is_oversized = await self._fill.reject_oversized_result(len(prefix), self._vary)
        self._update_status_header()
        return is_oversized

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        await self._forwarded.process_message(message)
        message = await self._fill.process_message(message, self._vary)
        if message.result is None:
            return message
        if self._fill.is_cacheable:
            await self._on_cacheable()
        self._update_status_header()
        return message

    def _update_status_header(self) -> None:
        if self._start.body_format is BodyFormat.JSON:
            parameters = self._forward_reason + b"; stored" if self._fill.is_stored else self._forward_reason
            index = self._start.headers.index(self._status_header)
            self._status_header = _build_status_header(parameters, self._fill.not_cached_reason)
            self._start.headers[index] = self._status_header


@functools.cache
def _build_status_header(parameters: bytes, reason: NotCachedReason | None) -> tuple[bytes, bytes]:
    return CACHE_STATUS, b"mcpguard; fwd=" + parameters + (b"; detail=" + reason.encode() if reason else b"")
