"""Protection against server-side request forgery (SSRF): untrusted URLs must not reach non-public addresses."""

import asyncio
import functools
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import anyio
import httpx2

from .environment_transport import EnvironmentTransport
from .http import REQUEST_TIMEOUT, get_ssl_context

_NAT64_NETWORK = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST_NETWORK = ip_network("2000::/3")
# Protocol assignments, 6to4 and documentation. `is_global` is true for some of these, such as 192.0.0.9.
_SPECIAL_PURPOSE_NETWORKS = [
    ip_network(network) for network in ("192.0.0.0/24", "192.88.99.0/24", "2002::/16", "3fff::/20")
]


class PrivateAddress(httpx2.ConnectError):
    """A host is, or resolves to, an address that is not public."""

    def __init__(self, host: str) -> None:
        super().__init__(f"{host!r} is a loopback, private or reserved address, or resolves to one")


def is_public_address(address: str) -> bool:
    """Return True if `address` is global unicast. For IPv4-mapped and NAT64 addresses, test the IPv4 address."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.ipv4_mapped or ip in _NAT64_NETWORK:
            ip = IPv4Address(ip.packed[-4:])
        elif ip not in _GLOBAL_UNICAST_NETWORK:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL_PURPOSE_NETWORKS)


async def resolve_host(host: str) -> list[str]:
    """Return the distinct IP addresses of `host`."""
    # Each lookup has its own thread, so that deliberately slow names cannot exhaust the shared thread pool.
    lookup = functools.partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    address_infos = await anyio.to_thread.run_sync(lookup, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return list(dict.fromkeys(str(address[0]) for *_, address in address_infos))


async def resolve_public_addresses(host: str) -> Sequence[str]:
    """Return the IP addresses of `host`.

    Raises:
        PrivateAddress: There is no address, or one that is not public.
        httpx2.ConnectError: The DNS lookup failed.
    """
    try:
        addresses = await resolve_host(host)
    except (OSError, UnicodeError) as error:
        raise httpx2.ConnectError(f"{host!r} does not resolve: {error}") from error
    if not addresses or not all(map(is_public_address, addresses)):
        raise PrivateAddress(host)
    return addresses


class PublicTransport(httpx2.AsyncBaseTransport):
    """Resolve the host once, validate its addresses, and make `transport` connect to those instead of the name.

    This prevents DNS rebinding, in which a second lookup returns a different address.
    """

    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        *other_addresses, last_address = await resolve_public_addresses(request.url.raw_host.decode())
        for address in other_addresses:
            try:
                return await self._send_to_address(address, request)
            except httpx2.ConnectError, httpx2.ProxyError:
                continue
        return await self._send_to_address(last_address, request)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _send_to_address(self, address: str, request: httpx2.Request) -> httpx2.Response:
        pinned_request = httpx2.Request(
            request.method,
            request.url.copy_with(host=address),
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "sni_hostname": request.url.raw_host.decode()},
        )
        # The pool is keyed by address, and a connection that was verified for this host must not serve another.
        pinned_request.headers["connection"] = "close"
        return await self._transport.handle_async_request(pinned_request)


async def create_public_http_client() -> httpx2.AsyncClient:
    """Return a new client for public addresses only. A proxy gets the validated address, so it resolves no name."""
    await asyncio.to_thread(get_ssl_context)  # The first call blocks, and the transport would make it on the loop.
    return httpx2.AsyncClient(transport=PublicTransport(EnvironmentTransport()), timeout=REQUEST_TIMEOUT)
