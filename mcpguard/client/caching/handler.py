"""Serving a client's requests from the cache, and updating the cache from the responses."""

import contextlib
import functools
import logging
from collections.abc import Callable

import httpx2

from ...cache import CacheFill, CacheLookup, ForwardedRequest, HeaderSelector, NotCachedReason, Partition, ResultCache
from ...cache.sessions import FetchResult, LegacySession
from ...cache.tags import get_method_tag
from ...stores import CacheBackend
from ...wire.constants import CACHEABLE_METHODS
from ...wire.errors import INTERNAL_ERROR
from ...wire.headers import parse_header_list
from ...wire.messages import JSONRPCMessage, Result
from ...wire.requests import JSONRPCRequest
from .observed_stream import ObservedStream, is_json_response, is_sse_response
from .outgoing_request import OutgoingRequest
from .partitions import PartitionSelector
from .read_only_tools import ReadOnlyTools
from .settings import CacheStats, TransportSettings

_HIT_HEADERS, _STALE_HEADERS = (
    httpx2.Headers({"content-type": "application/json", "cache-status": f"mcpguard-client; {status}"}, "ascii")
    for status in ("hit", "fwd=stale; detail=error")
)


class CachingHandler:
    """Handle the requests of one event loop. The handlers of a `CachingTransport` share `backend` and `stats`."""

    def __init__(
        self,
        settings: TransportSettings,
        backend: CacheBackend,
        transport: httpx2.AsyncBaseTransport,
        stats: CacheStats,
    ) -> None:
        self.cache = ResultCache(settings, backend, log_level=logging.INFO)
        self.client_count = 0
        """The number of open clients in this event loop."""
        self._settings = settings
        self._transport = transport
        self._stats = stats
        self._header_selector = HeaderSelector(settings)
        self._read_only_tools = ReadOnlyTools()
        self._partition_selector = PartitionSelector(settings)

    async def handle_request(self, request: httpx2.Request, directive: bytes | None) -> httpx2.Response:
        """Serve or forward `request`. `directive` is a `Cache-Control` value to apply if it is cacheable."""
        outgoing = OutgoingRequest(request)
        if outgoing.message is None or outgoing.message.method not in CACHEABLE_METHODS:
            return await self._forward_request(outgoing)
        if directive:
            outgoing.set_cache_control(directive)  # The server may have a cache of its own.
        session = await self.cache.find_session(outgoing.server, outgoing.session_id) if outgoing.session_id else None
        if isinstance(session, NotCachedReason):
            return await self._forward_request(outgoing, session)
        lookup = self._build_lookup(outgoing, outgoing.message, session)
        if isinstance(lookup, NotCachedReason):
            return await self._forward_request(outgoing, lookup)

        fetch_result = functools.partial(outgoing.fetch_result, self._transport)
        if not lookup.refresh:
            result = await self.cache.get_result(lookup) or await self.cache.wait_for_inflight(lookup)
            if result and (session is None or await session.check_liveness(fetch_result)):
                self._stats.hits += 1
                self._read_only_tools.record_result(lookup, result)
                return _build_cached_response(lookup, result, _HIT_HEADERS)
        self._stats.misses += 1
        try:
            response, is_server_error = await self._fetch_and_store(outgoing, lookup, session, fetch_result)
        except httpx2.TransportError:
            if stale_response := await self._get_stale_response(lookup):
                return stale_response
            raise
        if is_server_error and (stale_response := await self._get_stale_response(lookup)):
            await response.aclose()
            return stale_response
        return response

    def _get_partition(self, outgoing: OutgoingRequest) -> Partition:
        headers = self._header_selector.select_headers(outgoing.headers)
        login_id = outgoing.request.extensions.get("mcpguard.login_id")
        return self._partition_selector.get_partition(outgoing.endpoint, login_id, *headers)

    def _build_lookup(
        self, outgoing: OutgoingRequest, message: JSONRPCRequest, session: LegacySession | None
    ) -> CacheLookup | NotCachedReason:
        if not message.is_stateless and outgoing.endpoint.has_session_id:
            return NotCachedReason.UNSUPPORTED_REQUEST
        headers, partition = outgoing.headers, self._get_partition(outgoing)
        target = outgoing.endpoint.target, headers.get(b"host")
        vary, fingerprint = self._settings.vary_names, session.fingerprint if session else None
        return CacheLookup.from_request(message, outgoing.server, target, headers, partition, vary, fingerprint)

    def _track_request(self, outgoing: OutgoingRequest) -> ForwardedRequest:
        message, server = outgoing.message, outgoing.server

        async def invalidate_after_write(response: JSONRPCMessage | None, has_failed: bool) -> None:
            # The client has no subscription, so a write may have changed any result but `server/discover`.
            partition = self._get_partition(outgoing)
            if not has_failed and self._read_only_tools.is_read_only_call(server, partition, message, response):
                return
            tags = [get_method_tag(server, method) for method in CACHEABLE_METHODS - {"server/discover"}]
            await self.cache.invalidate_tags(tags if partition.entry_tag is None else [partition.entry_tag])

        sender_id = None
        if message is not None and message.method == "initialize":
            partition = self._get_partition(outgoing)
            sender_id = partition.public or partition.private
        forwarded = ForwardedRequest(
            self.cache, server, message, outgoing.session_id, invalidate_after_write, sender_id
        )
        if outgoing.has_unreadable_body:
            forwarded.assume_write()
        return forwarded

    async def _forward_request(
        self, outgoing: OutgoingRequest, reason: NotCachedReason | None = None
    ) -> httpx2.Response:
        """Send an uncacheable request, and apply any invalidation that it implies."""
        if reason is not None:
            self._stats.not_cached[reason] += 1
        forwarded = self._track_request(outgoing)
        await forwarded.start(outgoing.request.method)
        async with contextlib.AsyncExitStack() as exit_stack:
            exit_stack.push_async_callback(forwarded.finish)
            response = await self._send_request(outgoing, forwarded)
            if not (is_sse_response(response) or (forwarded.needs_result and is_json_response(response))):
                return response
            stream = ObservedStream(response, forwarded.process_message)
            stream.exit_stack = exit_stack.pop_all()
        return stream.build_response()

    async def _send_request(self, outgoing: OutgoingRequest, forwarded: ForwardedRequest) -> httpx2.Response:
        response = await self._transport.handle_async_request(outgoing.request)
        if response.status_code in (401, 403):
            forwarded.is_write = False  # The server did not run the request.
        forwarded.record_response_start(
            response.status_code, lambda name: response.headers.get(name.decode(), "").encode()
        )
        return response

    async def _fetch_and_store(
        self, outgoing: OutgoingRequest, lookup: CacheLookup, session: LegacySession | None, fetch_result: FetchResult
    ) -> tuple[httpx2.Response, bool]:
        """Return the response to a cache miss, and whether it reports a server error."""
        forwarded = self._track_request(outgoing)

        def record_result(result: Result, fill: CacheFill) -> None:
            self._read_only_tools.record_result(lookup, result)
            if fill.not_cached_reason is not None:
                self._stats.not_cached[fill.not_cached_reason] += 1
            elif fill.is_stored:
                self._header_selector.record_miss(
                    (lookup.base_key, lookup.headers.get(b"authorization")), lookup.headers
                )

        async with contextlib.AsyncExitStack() as exit_stack:
            exit_stack.push_async_callback(forwarded.finish)
            fill = await exit_stack.enter_async_context(self.cache.start_fill(lookup, fetch_result, session))
            response = await self._send_request(outgoing, forwarded)
            observer = _MissObserver(self.cache, lookup, fill, forwarded, response, record_result)
            has_messages = is_json_response(response) or is_sse_response(response)
            if response.status_code not in (200, 400) or not has_messages:
                return response, observer.is_server_error
            stream = ObservedStream(response, observer.process_message, self.cache.backend.max_entry_size)
            stream.exit_stack = exit_stack.pop_all()
        try:
            await stream.read_ahead()
        except BaseException:
            await stream.aclose()
            raise
        return stream.build_response(), observer.is_server_error

    async def _get_stale_response(self, lookup: CacheLookup) -> httpx2.Response | None:
        if not self._settings.stale_on_error or lookup.refresh:
            return None
        result = await self.cache.get_result(lookup, self._settings.stale_on_error)
        if result is None:
            return None
        self._stats.stale += 1
        return _build_cached_response(lookup, result, _STALE_HEADERS)


class _MissObserver:
    """Update the cache from each message in the response to a miss."""

    def __init__(
        self,
        cache: ResultCache,
        lookup: CacheLookup,
        fill: CacheFill,
        forwarded: ForwardedRequest,
        response: httpx2.Response,
        on_result: Callable[[Result, CacheFill], None],
    ) -> None:
        self._forwarded = forwarded
        self._on_result = on_result
        self.is_server_error = response.status_code >= 500 or response.status_code == 429
        self._cache = cache
        self._lookup = lookup
        self._fill = fill
        self._response = response

    async def process_message(self, message: JSONRPCMessage) -> None:
        lookup, headers = self._lookup, self._response.headers
        await self._forwarded.process_message(message)
        if isinstance(message.error, dict) and message.error.get("code") == INTERNAL_ERROR:
            self.is_server_error = True
        if message.error is not None and lookup.request.params.get("cursor") is not None:
            # MCP specification, Caching, "Interaction with Pagination": the pages before this cursor are outdated.
            await self._cache.invalidate(lookup.request.method, server=lookup.server)
        if self._response.status_code == 200:
            # Treat `no-store` as `Vary: *`, which the cache never stores.
            is_no_store = b"no-store" in parse_header_list(headers.get("cache-control", "").encode())
            await self._fill.process_message(message, b"*" if is_no_store else headers.get("vary", "").encode())
            if message.result is not None:
                self._on_result(message.result, self._fill)


def _build_cached_response(lookup: CacheLookup, result: Result, headers: httpx2.Headers) -> httpx2.Response:
    body = JSONRPCMessage(lookup.request.id, result).encode()
    response = httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(body))
    response.read()  # This is much faster than reading through the client's asynchronous generators.
    return response
