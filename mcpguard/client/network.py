"""The client's own HTTP requests: the default transport, and SSRF protection for URLs that a server supplies."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress

import httpx2

from ..oauth import ssrf
from ..oauth.environment_transport import EnvironmentTransport
from ..oauth.errors import OAuthError
from ..oauth.http import REQUEST_TIMEOUT
from ..oauth.urls import is_loopback


class NetworkPolicy:
    """Decide whether a server may supply private addresses, and create HTTP clients that enforce the decision."""

    def __init__(self, transport: httpx2.AsyncBaseTransport | None, allow_private: bool) -> None:
        validate_async_transport(transport)
        self._transport = transport
        self._allow_private = allow_private

    @asynccontextmanager
    async def open_http_client(self, allow_private: bool) -> AsyncIterator[httpx2.AsyncClient]:
        """Yield an HTTP client that connects only to public addresses, unless `allow_private` is true.

        The application's client is not reused, because it may add headers and cookies meant only for the MCP server.
        """
        async with nullcontext(self._transport) if self._transport else EnvironmentTransport() as transport:
            # `PublicTransport` passes the validated address to a proxy, which therefore cannot resolve another one.
            yield httpx2.AsyncClient(
                transport=transport if allow_private else ssrf.PublicTransport(transport), timeout=REQUEST_TIMEOUT
            )

    async def is_private_access_allowed(self, response: httpx2.Response) -> bool:
        """Return whether `allow_private` is set, or the server that sent `response` has a private address itself."""
        url = response.request.url
        if self._allow_private or is_loopback(f"{url.scheme}://{url.netloc.decode()}"):
            return True
        with suppress(ValueError):  # The host is a name, not an IP address.
            return not ssrf.is_public_address(url.host)
        # Use the peer address of the connection, because DNS rebinding can falsify a second lookup. If the peer is
        # a proxy, its address gives no information about the server.
        stream = response.extensions.get("network_stream")
        with suppress(OSError):
            if peer := stream and stream.get_extra_info("server_addr"):
                address, port = peer[:2]
                is_direct = port == (url.port or 443) and address in await ssrf.resolve_host(url.raw_host.decode())
                return is_direct and not ssrf.is_public_address(address)
        return False


def validate_async_transport(transport: object) -> None:
    """Raise `TypeError` unless `transport` is an asynchronous transport or None."""
    if isinstance(transport, httpx2.AsyncBaseTransport | None):
        return
    hint = "pass a store URL as store=" if isinstance(transport, str) else "this applies to synchronous clients too"
    raise TypeError(
        "transport must be an asynchronous transport, such as httpx2.AsyncHTTPTransport(), "
        f"got {type(transport).__name__}; {hint}"
    )


async def validate_authorization_url(url: str) -> None:
    """Raise `OAuthError` unless the host of `url` resolves only to public addresses.

    The browser opens this URL, so `PublicTransport` never validates it.
    """
    try:
        await ssrf.resolve_public_addresses(httpx2.URL(url).raw_host.decode())
    except (httpx2.ConnectError, httpx2.InvalidURL) as error:
        raise OAuthError("unsafe_url", f"The issuer's authorization_endpoint is not allowed: {error}.") from None
