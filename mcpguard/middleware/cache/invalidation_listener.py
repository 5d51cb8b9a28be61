"""The guard's own subscriptions, which invalidate cached results when no client is subscribed."""

import asyncio
import functools
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...asgi.identity import ExposePrincipal
from ...asgi.scope import get_route_path
from ...cache import ResultCache
from ...cache.tags import get_resource_tag
from ...oauth.urls import split_url
from ...policy import Policy
from ...wire.constants import STATELESS_VERSION
from .subscription import Subscription, SubscriptionState

MAX_URIS_PER_STREAM = 256
MAX_URI_STREAMS = 16
MAX_URI_LENGTH = 2048

_LIST_NOTIFICATIONS = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}


class EndpointPath(NamedTuple):
    """The `root_path` and `path` at which the app serves MCP."""

    root_path: str
    path: str


class _URIStream(NamedTuple):
    uris: frozenset[str]
    subscription: Subscription


class InvalidationListener:
    """Subscribe to the lists and the cached resources of `app`, while its lifespan is running.

    The filter of a stream cannot change, so the newest resource stream is replaced whenever a URI is added to it.
    """

    def __init__(self, app: ASGIApp, result_cache: ResultCache, policy: Policy) -> None:
        self.policy = policy
        """The active policy. A reload replaces it."""
        self._app = app
        self._cache = result_cache
        self._lifespan_scope: Scope | None = None
        self._list_subscription: Subscription | None = None
        self._uri_streams = deque[_URIStream]()
        self._pending_uris: set[str] = set()
        self._uri_lock = asyncio.Lock()
        result_cache.receives_list_changes = self._receives_list_changes

    @property
    def needs_list_subscription(self) -> bool:
        """True if the app's lifespan is running and the subscription to its lists is not."""
        is_running = self._list_subscription is not None and self._list_subscription.is_running
        return self._lifespan_scope is not None and not is_running

    async def run_app_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the app's lifespan. A shared store may hold another version's results, so both ends invalidate all."""

        async def receive_event() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await self._close_subscriptions()
            if await self._cache.writes.is_cache_in_use():
                await self._cache.invalidate()
            return message

        self._lifespan_scope, self._uri_lock = scope, asyncio.Lock()
        await self._app(scope, receive_event, send)

    def find_endpoint(self, scope: Scope) -> EndpointPath | None:
        """Return the path of the request, if a subscription may be opened there. A client cannot choose it."""
        # A mount adds a prefix to the path, and a proxy may have removed one.
        is_endpoint = self.policy.may_be_endpoint(scope["path"]) or self.policy.may_be_endpoint(get_route_path(scope))
        return EndpointPath(scope.get("root_path", ""), scope["path"]) if is_endpoint else None

    async def watch_lists(self, endpoint: EndpointPath | None) -> None:
        """Subscribe to list changes, unless that is done already."""
        if endpoint is not None and self.needs_list_subscription:
            self._list_subscription = self._subscribe(endpoint, _LIST_NOTIFICATIONS, self._cache.invalidate)
            await self._list_subscription.wait_for_acknowledgement()

    def is_watch_needed(self, uri: str) -> bool:
        """Return True if the app may announce changes of `uri`, and no stream would receive them."""
        if self._lifespan_scope is None or any(uri in stream.uris for stream in self._uri_streams):
            return False
        newest = self._uri_streams[-1].subscription if self._uri_streams else None
        return newest is None or newest.state is SubscriptionState.ACKNOWLEDGED or not newest.is_running

    async def watch_resource(self, endpoint: EndpointPath | None, uri: str) -> None:
        """Subscribe to `uri`. Past the limit, the oldest stream is closed and its resources are invalidated."""
        if endpoint is None or len(uri) > MAX_URI_LENGTH:
            return
        if len(self._pending_uris) < MAX_URIS_PER_STREAM:
            self._pending_uris.add(uri)
        async with self._uri_lock:
            if self._pending_uris and self.is_watch_needed(uri):
                await self._add_uri_stream(endpoint, frozenset(self._pending_uris))
            self._pending_uris.discard(uri)

    async def _add_uri_stream(self, endpoint: EndpointPath, uris: frozenset[str]) -> None:
        self._pending_uris.clear()
        streams = self._uri_streams
        replaced = streams[-1] if streams and len(streams[-1].uris | uris) <= MAX_URIS_PER_STREAM else None
        if replaced is not None:
            uris |= replaced.uris
        on_gap = functools.partial(self._invalidate_resources, uris)
        subscription = self._subscribe(endpoint, {"resourceSubscriptions": sorted(uris)}, on_gap)
        try:
            await subscription.wait_for_acknowledgement()
        finally:
            streams.append(_URIStream(uris, subscription))
            if replaced is not None:
                streams.remove(replaced)
                await replaced.subscription.aclose()
            elif len(streams) > MAX_URI_STREAMS:
                evicted = streams.popleft()
                await self._invalidate_resources(evicted.uris)
                await evicted.subscription.aclose()

    def _subscribe(
        self, endpoint: EndpointPath, notifications: dict[str, Any], on_gap: Callable[[], Awaitable[None]]
    ) -> Subscription:
        resource, state = self.policy.resource, (self._lifespan_scope or {}).get("state", {})
        build_scope = functools.partial(_build_scope, resource, endpoint, state)
        return Subscription(ExposePrincipal(self._app, resource), build_scope, notifications, self._cache, on_gap)

    async def _invalidate_resources(self, uris: frozenset[str]) -> None:
        await self._cache.invalidate_tags([get_resource_tag("", uri) for uri in uris])

    def _receives_list_changes(self) -> bool:
        subscription = self._list_subscription
        return subscription is not None and subscription.state is not SubscriptionState.DISCONNECTED

    async def _close_subscriptions(self) -> None:
        self._lifespan_scope = None
        async with self._uri_lock:
            while self._uri_streams:
                await self._uri_streams.pop().subscription.aclose()
        if self._list_subscription is not None:
            subscription, self._list_subscription = self._list_subscription, None
            await subscription.aclose()


def _build_scope(resource: str, endpoint: EndpointPath, state: dict[str, Any]) -> Scope:
    url = split_url(resource)
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": url.scheme,
        "root_path": endpoint.root_path,
        "path": endpoint.path,
        "raw_path": quote(endpoint.path).encode(),
        "query_string": b"",
        "headers": [
            (b"host", url.netloc.encode()),
            (b"accept", b"application/json, text/event-stream"),
            (b"content-type", b"application/json"),
            (b"mcp-protocol-version", STATELESS_VERSION.encode()),
        ],
        "state": dict(state),
    }
