"""Serving cached results according to their `ttlMs` and `cacheScope`."""

import re
from collections.abc import Awaitable
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from ...asgi.context import CacheStatus, RequestContext
from ...asgi.response_pipeline import add_interceptor, send_jsonrpc_message
from ...cache import CacheLookup, ForwardedRequest, NotCachedReason, ResultCache
from ...cache.sessions import FetchResult, LegacySession
from ...policy import CacheSettings
from ...stores import MemoryStore
from ...wire.constants import CACHEABLE_METHODS, SESSION_HEADER
from ...wire.errors import RequestError
from ...wire.headers import Headers
from ...wire.legacy_sse import has_session_id
from ...wire.messages import JSONRPCMessage, Result
from ...wire.requests import JSONRPCRequest
from ..authorize.subrequest import fetch_result
from ..base import Middleware, Stage
from ..protocol import Protocol
from .interceptors import CACHE_STATUS, BypassInterceptor, StoringInterceptor
from .invalidation_listener import InvalidationListener
from .partitions import Partitioner

_accepts_json = re.compile(rb"application/json|\*/\*").search
_CACHEABLE_HEADER_VALUES = frozenset(method.encode() for method in CACHEABLE_METHODS)
_SERVER_KEY = ""
"""The `server` argument of `ResultCache`. It is empty, because this cache holds the results of only one server."""


class Cache(Middleware):
    """Serve repeated requests from the cache. This must be the innermost mcpguard middleware.

    It can also be used alone, inside a server's own authentication. It then shares no result between credentials,
    unless `share_public` or `no_authentication` is set.

    Args:
        app: The MCP server's ASGI app.
        result_cache: The shared cache of a `Guard`. By default it is created in memory from `settings`.
        listener: The invalidation listener of a `Guard`.
        share_public: When used alone, share `public` results between users with equal scopes and shared claims.
        no_authentication: The server has no authentication, so share `public` results with everyone.
        **settings: Keys of the policy's `[cache]` table.

    Raises:
        PolicyError: A key or a value in `settings` is invalid.
    """

    stage = Stage.CACHE

    def __init__(
        self,
        app: ASGIApp,
        result_cache: ResultCache | None = None,
        listener: InvalidationListener | None = None,
        *,
        share_public: bool = False,
        no_authentication: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(app)
        if result_cache is None:
            cache_settings = CacheSettings(**settings)
            result_cache = ResultCache(cache_settings, MemoryStore().create_cache_backend(cache_settings.max_size))
        self._cache = result_cache
        self._listener = listener
        self._protocol = Protocol(self)
        self._partitioner = Partitioner(
            self._cache.settings, share_public=share_public, no_authentication=no_authentication
        )
        self._has_cacheable_reads: bool | None = None

    async def invalidate(self, method: str | None = None, *, uri: str | None = None) -> None:
        """Invalidate cached results. The arguments and exceptions are those of `Guard.invalidate`."""
        await self._cache.invalidate(method, uri=uri)

    def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> Awaitable[None]:
        if not context.is_mcp_request:
            if scope["type"] != "http":
                return self.app(scope, receive, send)
            if self._should_parse_body(scope, context):
                # There is no outer `Protocol`. This one parses the body, and then calls this middleware again.
                return self._protocol(scope, receive, send)
        request = context.request
        if request is None or request.method not in CACHEABLE_METHODS:
            return self._bypass_cache(scope, receive, send, context)
        return self._serve_cacheable_request(scope, receive, send, context, request)

    async def _serve_cacheable_request(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext, request: JSONRPCRequest
    ) -> None:
        headers, session = context.get_headers(scope), None
        if session_id := headers.get(SESSION_HEADER):
            found = await self._cache.find_session(_SERVER_KEY, session_id)
            if isinstance(found, NotCachedReason):
                await self._bypass_cache(scope, receive, send, context, found)
                return
            session = found
        lookup = self._create_lookup(scope, context, request, headers, session)
        if not isinstance(lookup, CacheLookup):
            await self._bypass_cache(scope, receive, send, context, lookup)
            return

        status, result = CacheStatus.HIT, None
        if not lookup.refresh and (result := await self._cache.get_result(lookup)) is None:
            status, result = CacheStatus.COLLAPSED, await self._cache.wait_for_inflight(lookup)
        if result is None or (
            session and not await session.check_liveness(self._create_subrequest_fetcher(scope, context))
        ):
            await self._forward_miss(scope, receive, send, context, lookup, session)
            return

        if self._listener and self._listener.needs_list_subscription:
            # A miss starts the subscription, but a shared store can give this process a hit before its first miss.
            await self._listener.watch_lists(self._listener.find_endpoint(scope))
        context.outcome.cache_status = status
        status_header = CACHE_STATUS, _format_cache_status(status, result)
        await send_jsonrpc_message(send, JSONRPCMessage(request.id, result), [status_header], is_cached=True)

    async def _forward_miss(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        context: RequestContext,
        lookup: CacheLookup,
        session: LegacySession | None,
    ) -> None:
        context.outcome.cache_status = CacheStatus.MISS
        context.is_inside_cache = context.will_be_cached = True
        listener, uri = self._listener, lookup.request.name
        endpoint = listener.find_endpoint(scope) if listener else None

        async def handle_cacheable_result() -> None:
            self._partitioner.header_selector.record_miss((lookup.base_key, lookup.partition.owner), lookup.headers)
            if uri is not None:
                self._has_cacheable_reads = True
            if listener:
                await listener.watch_lists(endpoint)

        forwarded = self._track_request(scope, context)
        async with self._cache.start_fill(lookup, self._create_subrequest_fetcher(scope, context), session) as fill:
            if listener and endpoint and uri is not None and listener.is_watch_needed(uri):
                # Subscribing before the read leaves no gap. It is skipped for an app whose reads are never cached.
                if self._has_cacheable_reads is not False:
                    self._has_cacheable_reads = bool(self._has_cacheable_reads)
                    await listener.watch_resource(endpoint, uri)
                fill.may_store = not listener.is_watch_needed(uri)
            forward_reason = b"request" if lookup.refresh else b"miss"
            interceptor = StoringInterceptor(forwarded, fill, forward_reason, handle_cacheable_result)
            await self.app(context.remove_accept_encoding(scope), receive, add_interceptor(scope, send, interceptor))
        await forwarded.finish()

    async def _bypass_cache(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext, reason: NotCachedReason | None = None
    ) -> None:
        context.outcome.cache_status, context.is_inside_cache = CacheStatus.BYPASS, True
        forwarded = self._track_request(scope, context)
        await forwarded.start(scope["method"])
        listener = self._listener
        if (
            forwarded.is_write
            and listener
            and listener.needs_list_subscription
            and await self._cache.writes.must_track_writes()
        ):
            # The call may change a list that another process has cached.
            await listener.watch_lists(listener.find_endpoint(scope))
        if context.is_mcp_request:
            scope = context.remove_accept_encoding(scope)
        try:
            await self.app(scope, receive, add_interceptor(scope, send, BypassInterceptor(forwarded, reason)))
        finally:
            await forwarded.finish()

    def _track_request(self, scope: Scope, context: RequestContext) -> ForwardedRequest:
        async def record_write(response: JSONRPCMessage | None, has_failed: bool) -> None:
            if (user_tag := self._partitioner.get_user_tag(scope, context)) is not None:
                await self._cache.writes.record_write(user_tag, has_failed=has_failed)

        headers, sender_id = context.get_headers(scope), None
        if context.request is not None and context.request.method == "initialize":
            partition = self._partitioner.get_partition(scope, context, headers)
            sender_id = (partition.public or partition.private) if partition else None
        session_id = headers.get(SESSION_HEADER)
        forwarded = ForwardedRequest(self._cache, _SERVER_KEY, context.request, session_id, record_write, sender_id)
        if not context.is_mcp_request and scope["method"] == "POST":
            forwarded.assume_write()
        return forwarded

    def _create_subrequest_fetcher(self, scope: Scope, context: RequestContext) -> FetchResult:
        async def fetch_or_none(method: str, params: dict[str, Any]) -> Result | None:
            try:
                return await fetch_result(self.app, scope, context, method, params)
            except RequestError:
                return None

        return fetch_or_none

    def _should_parse_body(self, scope: Scope, context: RequestContext) -> bool:
        """When used alone, read only the bodies whose `Mcp-Method` header names a cacheable method."""
        headers = context.get_headers(scope)
        has_cacheable_method = headers.get(b"mcp-method") in _CACHEABLE_HEADER_VALUES
        return has_cacheable_method and self._partitioner.get_partition(scope, context, headers) is not None

    def _create_lookup(
        self,
        scope: Scope,
        context: RequestContext,
        request: JSONRPCRequest,
        headers: Headers,
        session: LegacySession | None,
    ) -> CacheLookup | NotCachedReason:
        partition = self._partitioner.get_partition(scope, context, headers)
        if partition is None:
            return NotCachedReason.NO_PARTITION
        query = scope.get("query_string")
        # With HTTP+SSE, the response to a POST is sent on another stream.
        is_legacy_sse = query and not request.is_stateless and has_session_id(query)
        if is_legacy_sse or not _accepts_json(headers.get(b"accept", b"*/*")):
            return NotCachedReason.UNSUPPORTED_REQUEST
        vary, fingerprint = self._cache.settings.vary_names, session.fingerprint if session else None
        return CacheLookup.from_request(
            request, _SERVER_KEY, (scope["path"], query), headers, partition, vary, fingerprint
        )


def _format_cache_status(status: CacheStatus, result: Result) -> bytes:
    if status is CacheStatus.COLLAPSED:
        return b"mcpguard; fwd=miss; collapsed"
    return b"mcpguard; hit" if result.ttl_ms is None else b"mcpguard; hit; ttl=%d" % (result.ttl_ms // 1000)
