"""An httpx2 transport that caches MCP results for the `ttlMs` that the server specifies."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Self

import httpx2

from ..._utils.loop_local import LoopLocal
from ...crypto import Secret
from ...oauth.environment_transport import EnvironmentTransport
from ...stores import open_store
from ...stores.base import EnumerableCacheBackend
from ..network import validate_async_transport
from .handler import CachingHandler
from .outgoing_request import parse_endpoint
from .settings import CacheStats, TransportSettings

_cache_directive: ContextVar[bytes | None] = ContextVar("mcpguard_cache_directive", default=None)


class CachedResult(NamedTuple):
    """One item of `CachingTransport.list_entries`."""

    url: str
    """The server's URL without its query. This and `method` are empty for a result that version 0.2.0 stored."""
    method: str
    uri: str
    """The redacted URI of a resource, or an empty string."""
    size: int
    """The size of the result in bytes."""
    expires_at: float
    """The Unix time at which the result expires or has expired."""


class CachingTransport(httpx2.AsyncBaseTransport):
    """Cache the results of MCP requests for an `httpx2.AsyncClient`.

    Results are partitioned by the credentials in each request. Several clients may share one instance, also in
    different event loops and threads.

    Args:
        transport: The inner transport. The default honors the proxy environment variables.
        store: A `sqlite:///` or `redis://` URL. By default, results are cached in memory.
        **settings: The keys of a policy's `[cache]` section, and the options `share_public`, `stale_on_error` and
            `partition`, which [Reusing the cache in a client](client-cache.md#options) describes.

    Attributes:
        stats: The counts of `hits`, `misses` and `stale` responses, and the reasons in `not_cached`.

    Raises:
        TypeError: `transport` is not an asynchronous transport.
        PolicyError: A setting is unknown or invalid.
    """

    def __init__(
        self, transport: httpx2.AsyncBaseTransport | None = None, store: str | None = None, **settings: Any
    ) -> None:
        validate_async_transport(transport)
        self.stats = CacheStats()
        self._settings = TransportSettings(**settings)
        self._transport = transport or EnvironmentTransport()
        secret = None if store is None else Secret.from_environment()
        self._store = open_store(store, namespace="client", secret=secret)
        self._backend = self._store.create_cache_backend(self._settings.max_size)
        self._handlers = LoopLocal(lambda: CachingHandler(self._settings, self._backend, self._transport, self.stats))

    async def invalidate(self, url: str | httpx2.URL, method: str | None = None, *, uri: str | None = None) -> None:
        """Invalidate cached results of one server, for all credentials.

        Without `method` and `uri`, all of the server's results are invalidated.

        Args:
            url: The URL of the server.
            method: The MCP method whose results to invalidate.
            uri: The URI of the resource whose contents to invalidate.

        Raises:
            ValueError: `url` is not absolute.
        """
        server_url = httpx2.URL(url)
        if not server_url.is_absolute_url:
            raise ValueError(
                f"url must be the server's absolute URL, as in invalidate(url, 'tools/list'), got {server_url.path!r}"
            )
        await self._handlers.get_value().cache.invalidate(method, uri=uri, server=parse_endpoint(str(url)).server)

    async def clear(self, url: str | httpx2.URL | None = None) -> None:
        """Erase cached results, so that they cannot be recovered from a SQLite store's files.

        Args:
            url: Erase only the results from this URL's host and port. A Redis store requires it, and invalidates the
                results of that URL, which stay encrypted until they expire.

        Raises:
            ValueError: `url` is not absolute, or is missing for a Redis store.
            StoreError: The store has failed, and may still hold the results.
        """
        if url is None:
            await self._get_enumerable_backend().erase_entries(None)
            return
        await self.invalidate(url)
        if isinstance(self._backend, EnumerableCacheBackend):
            await self._backend.erase_entries(httpx2.URL(url).netloc.decode())

    async def list_entries(self) -> list[CachedResult]:
        """Describe the cached results of all servers and credentials.

        Returns:
            One item for each result that has not been invalidated, including expired ones.

        Raises:
            ValueError: The store is Redis.
            StoreError: The store has failed.
        """
        results = []
        for entry in await self._get_enumerable_backend().list_entries():
            url, method, uri = entry.description or ("", "", "")
            if not entry.vary:
                results.append(CachedResult(url, method, uri, len(entry.value), entry.expires_at))
        return results

    def refreshing(self) -> contextlib.AbstractContextManager[None]:
        """Replace cached results with new ones.

        Returns:
            A context manager within which cacheable requests are sent with `Cache-Control: no-cache`.
        """
        return _set_cache_directive(b"no-cache")

    def bypassing(self) -> contextlib.AbstractContextManager[None]:
        """Neither read nor store results.

        Returns:
            A context manager within which cacheable requests are sent with `Cache-Control: no-store`.
        """
        return _set_cache_directive(b"no-store")

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._handlers.get_value().handle_request(request, _cache_directive.get())

    async def __aenter__(self) -> Self:
        # Count the clients that share this transport, so that only the last one to exit closes the connections.
        handler = self._handlers.get_value()
        handler.client_count += 1
        if handler.client_count == 1:
            await self._transport.__aenter__()
        return self

    async def __aexit__(self, *_: Any) -> None:
        self._handlers.get_value().client_count -= 1
        await self.aclose()

    async def aclose(self) -> None:
        if not self._handlers.get_value().client_count:
            try:
                await self._transport.aclose()
            finally:
                await self._store.aclose()

    def _reject_sync_use(self, *_: Any) -> NoReturn:
        raise TypeError("CachingTransport requires an httpx2.AsyncClient, and does not support httpx2.Client")

    # A `with` statement looks up `__exit__` before it calls `__enter__`, so both must exist.
    handle_request = close = __enter__ = __exit__ = _reject_sync_use

    def _get_enumerable_backend(self) -> EnumerableCacheBackend:
        if not isinstance(self._backend, EnumerableCacheBackend):
            raise ValueError("The results in a Redis store cannot be enumerated. Use invalidate(url) instead.")
        return self._backend


@contextlib.contextmanager
def _set_cache_directive(directive: bytes) -> Iterator[None]:
    with _cache_directive.set(directive):
        yield
