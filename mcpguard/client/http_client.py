"""An HTTP client for one MCP server, with OAuth, the persistent cache and suitable timeouts."""

from collections.abc import Mapping
from typing import Any

import httpx2

from .auth import OAuth
from .caching import CachingTransport
from .persistent_cache import get_default_cache_url

CONNECT_TIMEOUT = 10
READ_TIMEOUT = 300
"""Time, in seconds, for which a tool call or an event stream may be silent."""
DEFAULT_TIMEOUT = httpx2.Timeout(30, connect=CONNECT_TIMEOUT, read=READ_TIMEOUT)


def create_http_client(
    url: str,
    *,
    auth: httpx2.Auth | None = None,
    cache: bool | Mapping[str, Any] = True,
    headers: Mapping[str, str] | None = None,
    timeout: httpx2.Timeout | float | None = None,
    follow_redirects: bool = False,
    transport: httpx2.AsyncBaseTransport | None = None,
    **oauth_options: Any,
) -> httpx2.AsyncClient:
    """Create an HTTP client for the MCP server at `url`. This does no network I/O.

    `functools.partial(create_http_client, url)` can serve as a framework's `httpx_client_factory`.

    Args:
        url: The URL of the MCP server.
        auth: The auth to use. Defaults to `OAuth(url, **oauth_options)`.
        cache: Whether to cache results in the user's cache directory, or the arguments of the `CachingTransport`,
            such as `{"stale_on_error": "1h"}` or `{"store": None}`.
        headers: Headers to send with each request to the server.
        timeout: The timeouts. Defaults to 10 seconds to connect, 300 to read, and 30 otherwise.
        follow_redirects: Whether the client follows redirects.
        transport: The transport beneath the cache, which the default `OAuth` uses too.
        **oauth_options: Keyword arguments for `OAuth`.

    Returns:
        A client that the caller must close. Its `auth` attribute is the `OAuth`.

    Raises:
        TypeError: An option is unknown, or both `auth` and `oauth_options` are given.
        ValueError: `url` or an option is invalid.
    """
    if auth is None:
        auth = OAuth(url, transport=transport, **oauth_options)
    elif oauth_options:
        raise TypeError(f"auth cannot be combined with options for a new OAuth, got {sorted(oauth_options)}")
    if not isinstance(cache, bool | Mapping):
        raise TypeError(f"cache must be a bool or a mapping such as {{'store': URL}}, got {type(cache).__name__}")
    if cache is not False:
        cache_options = {"store": get_default_cache_url(), **({} if cache is True else cache)}
        transport = CachingTransport(transport, **cache_options)
        if isinstance(auth, OAuth) and cache_options["store"] not in (None, get_default_cache_url()):
            auth.cache_store_urls.add(cache_options["store"])
    return httpx2.AsyncClient(
        auth=auth,
        transport=transport,
        headers=headers,
        timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
        follow_redirects=follow_redirects,
    )
